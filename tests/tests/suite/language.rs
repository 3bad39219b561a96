//! Tests the language's slices, functions, loops and groups of params. The conformance cases `language/` have their
//! values from PyTorch.

use proptest::prelude::{Rng, RngExt};
use proptest::test_runner::{RngAlgorithm, TestRng};
use tenweft::prelude::*;
use tenweft::topi::Subscript;
use tenweft_abi::Scalar;
use tenweft_tests::{cpu, filled, floats, random_array, run_program, scaled_difference, setting};

const GPT2: &str = include_str!("../../../examples/gpt2/gpt2.te");

fn evaluator() -> Device {
    Device::open("reference").unwrap()
}

fn graph_of(text: &str) -> Result<tenweft::Graph> {
    Program::parse(text)?.graph()
}

/// The elements of a program's last output.
fn values(text: &str, arrays: &[(&str, NdArray)]) -> Result<Vec<f64>> {
    let outputs = run_program(text, arrays, &evaluator())?;
    let last = outputs.last().unwrap();
    let host = last.host()?;
    Ok((0..last.shape().iter().product()).map(|position| host.get(position).to_f64()).collect())
}

/// The names and shapes in a checkpoint of GPT-2, for 12 heads of 2, 7 tokens and 6 positions.
fn gpt2_shapes() -> Vec<(String, Vec<usize>)> {
    let mut layers = vec![("ln_f".to_owned(), vec![24])];
    for number in 0..12 {
        layers.push((format!("h.{number}.ln_1"), vec![24]));
        layers.push((format!("h.{number}.ln_2"), vec![24]));
        layers.push((format!("h.{number}.attn.c_attn"), vec![24, 72]));
        layers.push((format!("h.{number}.attn.c_proj"), vec![24, 24]));
        layers.push((format!("h.{number}.mlp.c_fc"), vec![24, 16]));
        layers.push((format!("h.{number}.mlp.c_proj"), vec![16, 24]));
    }
    let mut shapes = vec![("wte.weight".to_owned(), vec![7, 24]), ("wpe.weight".to_owned(), vec![6, 24])];
    for (layer, shape) in layers {
        shapes.push((format!("{layer}.bias"), shape[shape.len() - 1..].to_vec()));
        shapes.push((format!("{layer}.weight"), shape));
    }
    shapes
}

/// GPT-2 for two sequences of three tokens, with no slice, function, loop or group.
fn gpt2_written_out() -> String {
    let layer = "
        n#a = layer_norm(x#, h_#_ln_1_weight, h_#_ln_1_bias)
        q#, k#, v# = split(reshape(n#a @ h_#_attn_c_attn_weight + h_#_attn_c_attn_bias, [2, 3, 36, 2]), 3, axis=2)
        p# = softmax(einsum('nihd,njhd->nhij', q#, k#) / sqrt(2.0) + mask)
        o# = reshape(einsum('nhij,njhd->nihd', p#, v#), [2, 3, 24])
        r# = x# + o# @ h_#_attn_c_proj_weight + h_#_attn_c_proj_bias
        m# = layer_norm(r#, h_#_ln_2_weight, h_#_ln_2_bias) @ h_#_mlp_c_fc_weight + h_#_mlp_c_fc_bias
        g# = m# * sigmoid(1.5957691216 * (m# + 0.044715 * m# ** 3))
        NEXT = r# + g# @ h_#_mlp_c_proj_weight + h_#_mlp_c_proj_bias";
    let mut text = "mask[I, J] = const(0.0).when(J <= I, -inf) where I in 3, J in 3
        x0 = take(wte_weight, tokens, 0) + strided_slice(wpe_weight, [0], [3])"
        .to_owned();
    for number in 0..12 {
        text += &layer.replace('#', &number.to_string()).replace("NEXT", &format!("x{}", number + 1));
    }
    text + "\nlast[N, C] = x12[N, 2, C]; logits = dense(layer_norm(last, ln_f_weight, ln_f_bias), wte_weight)"
}

/// Tokens, and random weights under the given names.
fn gpt2_arrays(shapes: &[(String, Vec<usize>)]) -> Vec<(&str, NdArray)> {
    let mut arrays = vec![("tokens", filled(&[2, 3], DType::I32, |at| Scalar::Int(at as i64 * 3 % 7)))];
    for (seed, (name, shape)) in (0..).zip(shapes) {
        arrays.push((name, random_array(shape, DType::F32, seed)));
    }
    arrays
}

#[test]
fn the_gpt2_example_matches_the_model_written_out() -> Result<()> {
    let shapes = gpt2_shapes();
    let stored = gpt2_arrays(&shapes);
    let graph = Program::parse(GPT2)?.graph_with(stored.iter().map(|(name, array)| (name, array)))?;
    assert_eq!(format!("{:?}", graph.inputs()), "[tokens: i32[B, T]]");
    assert_eq!(graph.params().len(), shapes.len());

    let flat_shapes: Vec<_> = shapes.iter().map(|(name, shape)| (name.replace('.', "_"), shape.clone())).collect();
    let want = run_program(&gpt2_written_out(), &gpt2_arrays(&flat_shapes), &evaluator())?;
    let got = run_program(GPT2, &stored, &cpu())?;
    assert_eq!(scaled_difference(&got[0], &want[0], 1e-4), None);
    Ok(())
}

#[test]
fn stages_are_named_after_their_calls() -> Result<()> {
    let graph = graph_of(
        "input x: f32[4]
        def square(x) { s = x * x; return s + 1 }
        def layer(x) { return exp(square(x) - square(-x)) }
        for i in range(3) { x = layer(x) }",
    )?;
    let schedule = Schedule::new(graph.outputs())?;
    for name in ["layer_0_square_0_s", "layer_0_square_1_add", "layer_0_subtract", "layer_1_square_1_s", "x_0", "x_1"] {
        schedule.stage(name)?;
    }
    assert_eq!(graph.outputs()[0].name(), "x");
    Ok(())
}

#[test]
fn the_new_words_are_still_names() -> Result<()> {
    let text = "def = 1; for, const = split(arange(2), 2)
        return = def + const
        in = return * range
        def2[I] = in[I] + for[I]
        scan = def2 + const(1)
        output scan";
    assert_eq!(values(text, &[("range", floats(&[1], &[5.0]))])?, [11.0]);
    Ok(())
}

#[test]
fn a_name_with_brackets_starts_a_statement_only_where_an_expression_has_ended() -> Result<()> {
    assert_eq!(values("x = arange(4) y = x\nz[I] >= y[I] w = z[1:] >= z[\n:3] v = w[0]", &[])?, [1.0]);
    Ok(())
}

#[test]
fn a_function_has_names_of_its_own_and_hides_an_operator() -> Result<()> {
    let text = "input x: [N]
        const offset = 100
        def relu(a) { x = a[:2]; total[] += x[N]; return total + offset }
        total = relu(x)
        y = total + x";
    assert_eq!(values(text, &[("x", floats(&[3], &[1.0, 2.0, 4.0]))])?, [104.0, 105.0, 107.0]);
    Ok(())
}

#[test]
fn a_loop_may_change_a_declared_input_and_may_have_no_turns() -> Result<()> {
    let x = [("x", floats(&[2], &[1.0, 2.0]))];
    assert_eq!(values("input x; for i in range(1, 4) { for k in [1, 10] { x = x + i * k } }", &x)?, [67.0, 68.0]);
    assert_eq!(values("input x; for i in range(0) { x = -x }", &x)?, [1.0, 2.0]);
    assert_eq!(values("for i in range(2) { x[i] +=. i + 1 }", &x)?, [2.0, 4.0]);
    assert_eq!(values("for i in range(2) { y = x[i] } total[] += x[i]", &x)?, [3.0]);
    Ok(())
}

#[test]
fn members_are_the_params_that_their_flat_names_are() -> Result<()> {
    let graph = graph_of(
        "const width = 4
        input x: f32[B, width]
        param h.*, h_1_w: f16[width]
        param h[0].w: f32[width]
        a[I] = h.0.w[I] + h[1].w[I]
        y = x * a + h_0_w",
    )?;
    assert_eq!(format!("{:?} {:?}", graph.inputs(), graph.params()), "[x: f32[B, 4]] [h_1_w: f16[4], h_0_w: f32[4]]");
    Ok(())
}

#[test]
fn only_the_top_level_asks_for_arrays() -> Result<()> {
    let text = "input x; param h.*; const n = 2
        def f(a, dtype) { b = cast(a, dtype); return b }
        for i in range(n) { x = f(x + s.shape[0], f64) * z[i] }";
    let program = Program::parse(text)?;
    let names: Vec<String> = program.given().into_iter().map(|given| given.name).collect();
    assert_eq!(names, ["x", "h", "s", "z"]);
    assert!(program.mentions("h_0_bias") && !program.mentions("hidden") && !program.mentions("b"));
    Ok(())
}

#[test]
fn a_shape_without_a_dtype_takes_the_supplied_dtype() -> Result<()> {
    let program = Program::parse("input x: [B, 3]; y = x[:, 0]")?;
    let array = random_array(&[2, 3], DType::F16, 0);
    assert_eq!(format!("{:?}", program.graph_with([("x", &array)])?.outputs()), "[y: f16[B]]");
    let tensor = te::placeholder("t", (te::var("n"), 3), DType::I8)?;
    assert_eq!(format!("{:?}", program.graph_with([("x", &tensor)])?.outputs()), "[y: i8[n]]");
    let narrow = te::placeholder("t", (2, 2), DType::I8)?;
    assert!(program.graph_with([("x", &narrow)]).unwrap_err().to_string().contains("must be i8[2, 3]"));
    Ok(())
}

#[test]
fn rust_has_the_same_subscripts() -> Result<()> {
    let x = topi::reshape(topi::arange(0, 12, 1)?, (2, 2, 3))?;
    let backward = Subscript::slice(None, None, -2);
    let y = topi::index(&x, [(-1).into(), Subscript::NEW_AXIS, (1..).into(), Subscript::ELLIPSIS, backward])?;
    let results = compile([&x; 0], [y], &evaluator())?.run(Vec::<NdArray>::new())?;
    assert_eq!(results[0].to_ndarray::<i64>()?, ndarray::array![[[11, 9]]].into_dyn());
    Ok(())
}

/// What Python's `list(range(length))[start:end:step]` holds.
fn sliced(length: i64, start: Option<i64>, end: Option<i64>, step: i64) -> Vec<f64> {
    let (lowest, highest) = if step > 0 { (0, length) } else { (-1, length - 1) };
    let clamped = |bound: i64| (if bound < 0 { bound + length } else { bound }).clamp(lowest, highest);
    let mut position = start.map_or(if step > 0 { lowest } else { highest }, clamped);
    let end = end.map_or(if step > 0 { highest } else { lowest }, clamped);
    let mut positions = Vec::new();
    while (end - position) * step > 0 {
        positions.push(position as f64);
        position += step;
    }
    positions
}

/// A bound of a slice as text, and its value when `N` is `length`.
fn random_bound(length: i64, random: &mut impl Rng) -> (String, Option<i64>) {
    let number = random.random_range(-7..=7_i64);
    match random.random_range(0..5) {
        0 => (String::new(), None),
        1 => (format!("N + {number}"), Some(length + number)),
        2 => (format!("{number} - N // 2"), Some(number - length / 2)),
        _ => (number.to_string(), Some(number)),
    }
}

#[test]
fn random_slices_pick_what_pythons_do() -> Result<()> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for _ in 0..setting("SLICES", 500) {
        let length = random.random_range(0..6_i64);
        let (start_text, start) = random_bound(length, &mut random);
        let (end_text, end) = random_bound(length, &mut random);
        let step = [-3, -2, -1, 1, 2, 3][random.random_range(..6_usize)];
        let x = [("x", filled(&[length as usize], DType::F32, |at| Scalar::Int(at as i64)))];
        for size in ["input x: [N]".to_owned(), format!("const N = {length}")] {
            let text = format!("{size}; y = x[{start_text}:{end_text}:{step}]");
            let want = sliced(length, start, end, step);
            match values(&text, &x) {
                Ok(got) => assert_eq!(got, want, "{text}, of {length}"),
                // On an axis of a run-time size, a slice of one fixed position needs that position.
                Err(error) => {
                    let is_one_position = step == 1 && sliced(100, start, end, step).len() == 1;
                    assert!(size.starts_with("input") && is_one_position && want.is_empty(), "{text}: {error}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_slice_of_one_position_broadcasts_along_a_run_time_size() -> Result<()> {
    let x = [("x", filled(&[3], DType::F32, |at| Scalar::Int(at as i64)))];
    let want = values("y = x - 2 + 1", &x)?;
    assert_eq!(values("input x: [N]; y = x - x[:1] - x[-1:] + x[1:2]", &x)?, want);
    Ok(())
}

/// `count` functions, each of which has `body` with `@` for the function before.
fn chain_of_functions(count: usize, body: &str) -> String {
    let function =
        |number: usize| format!("def f{}(x) {{ {} }}\n", number + 1, body.replace('@', &format!("f{number}")));
    format!("def f0(x) {{ return x + 1 }}\n{}y = f{count}(x)", (0..count).map(function).collect::<String>())
}

#[test]
fn expansion_and_nesting_have_limits() {
    let programs = [
        (chain_of_functions(30, "return @(@(x))"), "250000 terms"),
        (chain_of_functions(1000, "return @(x)"), "32 deep"),
        ("for i in range(9223372036854775807) { y = x }".to_owned(), "250000 terms"),
        ("for i in range(999) { for j in range(999) { for k in range(999) {} } }".to_owned(), "250000 terms"),
        ("for a in [1] { for i in range(99) { a = [a, a] } }".to_owned(), "250000 terms"),
        ("for a in [1] { for i in range(999) { a = [a] } }".to_owned(), "200 deep"),
        ("param h.*; for i in range(999) { h = h.next }".to_owned(), "1024 bytes"),
        ("for i in [1] {".repeat(100_000), "32 deep"),
        (format!("y = {}", "x[:".repeat(100_000)), "200 deep"),
        (format!("y = x{}", "[:]".repeat(100_000)), "200 deep"),
        (format!("def {}(x) {{ return x }}", "f".repeat(300)), "256 bytes"),
    ];
    let work = move || {
        for (text, words) in programs {
            let message = graph_of(&format!("input x: f32[3]\n{text}")).unwrap_err().to_string();
            assert!(message.contains(words) && message.len() < 3000, "{message}");
        }
        let deepest = format!("return {}@(x){}", "x[0] + (".repeat(198), ")".repeat(198));
        graph_of(&format!("input x: f32[3]\n{}", chain_of_functions(31, &deepest))).unwrap();
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap();
}

#[test]
fn errors() {
    let programs = [
        "y = x[N]",
        "y = x[::0]",
        "y = x[:B / 2]",
        "y = x[..., 0, ...]",
        "y = x[(0, 1)]",
        "y = x[0.5]",
        "y[I] = x[I, 1:]",
        "y[I] = relu(x)[I, 0]",
        "y = split(x, 3, 1)[3]",
        "y = x.T",
        "n = 3; y = reshape(x, [n, -1])",
        "input z: [B]; y = z",
        "def f(a) { return a + z }\ny = f(x)",
        "def f(a, b=1) { return a }\ny = f(b=2)",
        "def f(a, scale=1) { return a }\ny = f(x, scal=2)",
        "def layer(a) { return a }\ny = layr(x)",
        "def relu(a) { return relu(a) }\ny = relu(x)",
        "def f(a): return a",
        "def f(a) { b = a }",
        "def f(a) { input b; return a }",
        "def f(a, a) { return a }",
        "def f(a, i) { return a[:, i] }\nfor i in range(9) { y = f(x, i) }",
        "def total(a) { s[] += a[i]; return s }\nfor i in range(2) { y = total(x[0]) }",
        "for i in range(B) { y = x }",
        "for i in 3 { y = x }",
        "for i in range(3) { z = z + 1 }",
        "const n = 1; for i in range(3) { n = n + 1 }",
        "y = x @ h[0].wieght",
        "y = x @ h[0]",
        "y = x @ h[-1].weight",
        "param h.0.weight: f32[3]; y = x",
    ];
    let message = |text: &str| {
        let declarations = "input x: f32[B, 3]; param h.*, h.0.weight: f32[3, 3]";
        graph_of(&format!("{declarations}\n{text}")).unwrap_err().to_string()
    };
    insta::assert_snapshot!(programs.map(message).join("\n\n"));
}
