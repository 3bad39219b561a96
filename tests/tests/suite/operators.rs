//! Tests the Rust side of the operators, and the forms that they are built on.

use ndarray::array;
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{Problem, assert_matches_evaluator, cpu, difference, filled};

fn both_devices() -> [Device; 2] {
    [cpu(), Device::open("reference").unwrap()]
}

/// The first output on each device, where each input holds 0, 1, 2 and so on.
fn on_ramps(text: &str, sizes: &[(&str, usize)]) -> [Result<NdArray>; 2] {
    let problem = Problem::new(text, sizes);
    let ramp = |like: &&NdArray| filled(like.shape(), like.dtype(), |position| Scalar::Int(position as i64));
    both_devices().map(|device| {
        let module = compile(problem.graph.inputs(), problem.graph.outputs(), &device)?;
        Ok(module.run(problem.inputs().iter().map(ramp))?.remove(0))
    })
}

#[track_caller]
fn assert_gives(text: &str, sizes: &[(&str, usize)], shape: &[usize], values: &[i64]) {
    for got in on_ramps(text, sizes) {
        let got = got.unwrap_or_else(|error| panic!("{text}: {error}"));
        let want = filled(shape, got.dtype(), |position| Scalar::Int(values[position]));
        assert_eq!(difference(&got, &want, 0.0, 0.0), None, "{text}");
    }
}

#[track_caller]
fn assert_call_fails(text: &str, sizes: &[(&str, usize)], words: &str) {
    for got in on_ramps(text, sizes) {
        assert!(got.as_ref().is_err_and(|error| error.to_string().contains(words)), "{text}: {got:?}");
    }
}

#[test]
fn call_takes_attributes_as_text() -> Result<()> {
    let x = te::placeholder("x", (1, 1, 6, 5), DType::F32)?;
    let shapes = |name, count, attributes: &[(&str, &str)]| -> Result<String> {
        let results = topi::call(name, vec![&x; count], attributes.iter().copied())?;
        Ok(format!("{:?}", results.iter().map(Tensor::declaration).collect::<Vec<_>>()).replace('"', ""))
    };
    assert_eq!(
        shapes("split", 1, &[("indices_or_sections", "(2,)"), ("axis", "-2")])?,
        "[f32[1, 1, 2, 5], f32[1, 1, 4, 5]]"
    );
    assert_eq!(shapes("conv2d", 2, &[("padding", "same"), ("stride", "[2, 1]")])?, "[f32[1, 1, 3, 5]]");
    assert_eq!(shapes("concatenate", 3, &[("axis", "1")])?, "[f32[1, 3, 6, 5]]");
    assert_eq!(shapes("einsum", 2, &[("equation", "...ij,...kj->ik")])?, "[f32[6, 6]]");
    assert_eq!(shapes("cast", 1, &[("dtype", "int8")])?, "[i8[1, 1, 6, 5]]");
    assert_eq!(shapes("cummax", 1, &[("axis", "2")])?, "[f32[1, 1, 6, 5], i64[1, 1, 6, 5]]");
    assert_eq!(shapes("cross_entropy", 2, &[("reduction", "none")])?, "[f32[1, 6, 5]]");
    assert_eq!(shapes("matmul", 2, &[("transpose_b", "true"), ("out_dtype", "f64")])?, "[f64[1, 1, 6, 6]]");
    assert!(shapes("sum", 1, &[("keepdim", "True")]).unwrap_err().to_string().contains("did you mean `keepdims`"));
    assert!(shapes("relu", 2, &[]).unwrap_err().to_string().contains("too many"));
    Ok(())
}

#[test]
fn scatter_and_scan_from_rust() -> Result<()> {
    let bins = te::placeholder("bins", 3, DType::I32)?;
    let at = te::placeholder("at", te::var("n"), DType::I8)?;
    let counts = te::scatter_add("counts", &bins, at.shape(), |[n]| (at.at(n), 1))?;
    let running = te::scan("running", &counts, 0, |before, count| before.max(count))?;
    for device in both_devices() {
        let module = compile([&bins, &at], [&counts, &running, &bins], &device)?;
        let run = |at: &[i8]| module.run([device.upload(&array![0, 10, 0])?, device.upload(&ndarray::aview1(at))?]);
        let got: Vec<_> = run(&[0, -1, 0, 2, 2])?
            .iter()
            .map(|output| output.to_device(cpu()).unwrap().to_ndarray::<i32>().unwrap())
            .collect();
        assert_eq!(got, [array![2, 10, 3], array![2, 10, 10], array![0, 10, 0]].map(|want| want.into_dyn()));
        for bad in [3, -4] {
            let message = run(&[0, bad]).unwrap_err().to_string();
            assert_eq!(message, format!("an index of `bins` (i32[3]) is out of range: `at` holds {bad}"));
        }
    }
    Ok(())
}

#[test]
fn a_bad_index_fails_the_call_exactly_where_it_is_read() -> Result<()> {
    for (statement, fails) in [
        ("y = strided_slice(take(x, i), [0], [1])", true),
        ("y[N] = x[i[N]].when(N < 1, 0.0)", false),
        ("y[] += x[i[N]].when(i[N] < 2, 0.0)", false),
        ("y[N, M] = x[i[N]] where M in 0", false),
        ("y[N] = x[i[i[N]]].when(N < 1, 0.0)", true),
    ] {
        let graph = Program::parse(&format!("input x: f32[2], i: i64[2]; {statement}"))?.graph()?;
        for device in both_devices() {
            let inputs = [device.zeros(2, DType::F32)?, device.upload(&array![1, i64::MAX])?];
            assert_eq!(compile(graph.inputs(), graph.outputs(), &device)?.run(inputs).is_err(), fails, "{statement}");
        }
    }
    Ok(())
}

/// With a loop up to the limit for each row, this would be 10^11 iterations.
#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn sparse_rows_stop_at_their_own_length() {
    for width in [1, 5] {
        let text = "input v: f32[300000], x: f32[7, W]; y = sparse_matmul(v, arange(300000) % 7, arange(300001), x)";
        assert_matches_evaluator(&text.replace('W', &width.to_string()), &[]);
    }
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn run_time_sizes_work_in_every_kind_of_operator() {
    let text = "input x: f32[B, C, H, W], w: f32[F, C, 3, 3], g: f32[W]
        a = avg_pool2d(conv2d(x, w, stride=2, padding='same', dilation=[1, 2]), 3, 2, 1, true, false)
        b = layer_norm(x, g, g) + rms_norm(x, g) + cumsum(x, 2)
        c = tile(strided_slice(x, [-2, 1], [0, 9223372036854775807], [-3, 2], [2, 3]), [2, 1, 3])
        d = einsum('bchw,bkhw->ck', x, pad(x, [0, 1, 0, 0], [0, 2, 0, 0])) * 0.1
        e = take(x, arange(B) - 1) + one_hot(argmax(g), B)
        output a, b, c, d, e";
    assert_matches_evaluator(text, &[("B", 2), ("C", 3), ("H", 11), ("W", 37), ("F", 5)]);
}

#[test]
fn norms_do_not_overflow() -> Result<()> {
    let l2 = "l2_normalize(x, epsilon=E)";
    let rms = "rms_norm(x, g, E)";
    let layer = "layer_norm(x, g, g - 1, E)";
    let root = 2_f64.sqrt();
    let third = 3_f64.sqrt() / 5.0;
    let cases = [
        (l2, [3.0, -4.0, 0.0], [0.6, -0.8, 0.0]),
        (rms, [3.0, -4.0, 0.0], [3.0 * third, -4.0 * third, 0.0]),
        (layer, [4.0, -4.0, -4.0], [root, -1.0 / root, -1.0 / root]),
    ];
    let ranges = [
        (DType::F32, "1e-5", &[1e30, 8e37][..], 1e-6),
        (DType::F32, "0", &[2_f64.powi(-140), 1.0, 8e37], 1e-6),
        (DType::F64, "1e-5", &[1e99, 1e200, 4e307], 1e-14),
        (DType::F64, "0", &[5e-324, 1e-200, 1.0, 4e307], 1e-14),
    ];
    let run = |norm: &str, dtype, epsilon, lines: &[[f64; 3]]| {
        let text = format!("input x: {dtype}[N, 3]; g = full([3], 1); y = {}", norm.replace('E', epsilon));
        let graph = Program::parse(&text)?.graph()?;
        let x = filled(&[lines.len(), 3], dtype, |at| Scalar::Float(lines[at / 3][at % 3]));
        compile(graph.inputs(), graph.outputs(), &cpu())?.run([x]).map(|mut results| results.remove(0))
    };
    for (dtype, epsilon, scales, tolerance) in ranges {
        for (norm, line, want) in cases {
            let lines: Vec<_> = scales.iter().map(|scale| line.map(|value| value * scale)).collect();
            let want = filled(&[lines.len(), 3], dtype, |at| Scalar::Float(want[at % 3]));
            let got = run(norm, dtype, epsilon, &lines)?;
            assert_eq!(difference(&got, &want, tolerance, 0.0), None, "{norm} with {epsilon}");
        }
    }
    let first = |norm, epsilon, line| {
        run(norm, DType::F64, epsilon, &[line]).map(|output| output.host().unwrap().get(0).to_f64())
    };
    assert_eq!(first(layer, "1e-5", [2_f64.powi(700); 3])?, 0.0);
    assert_eq!(first(rms, "0.25", [1e-200; 3])?, 2e-200);
    Ok(())
}

#[test]
fn sizes_that_are_differences_can_be_merged_and_parted() {
    let sizes = [("N", 2), ("H", 5), ("W", 6)];
    for use_of_c in ["flatten(c)", "argmax(c)", "take(c, arange(5))", "reshape(flatten(c), [N, W - 2, 4, H - 2])"] {
        let text = format!("input x: i32[N, 3, H, W], w: i32[4, 3, 3, 3]; c = conv2d(x, w); y = {use_of_c}");
        assert_matches_evaluator(&text, &sizes);
    }
    let inner = "input x: f32[H, W]; c[I, J] = x[I + 1, J + 1] where I in H - 2, J in W - 2; y = reshape(c, [-1])";
    assert_gives(inner, &[("H", 4), ("W", 4)], &[4], &[5, 6, 9, 10]);
    assert_gives(inner, &[("H", 4), ("W", 2)], &[0], &[]);
    assert_call_fails(inner, &[("H", 1), ("W", 1)], "negative");
    assert_gives("input x: f32[N]; y = repeat(x, N - 1, 0)", &[("N", 3)], &[6], &[0, 0, 1, 1, 2, 2]);
    assert_call_fails("input x: f32[N]; y[I] = x[I % (N - 5)] where I in 2", &[("N", 3)], "out of bounds");
}

#[test]
fn a_minimum_in_an_index_is_proven_by_cases() {
    assert_gives("input x: f32[2]; y[I] = x[abs(I - 1)] where I in 3", &[], &[3], &[1, 0, 1]);
    assert_gives("input x: f32[5]; y[I] = x[min(I, 8 - I)] where I in 7", &[], &[7], &[0, 1, 2, 3, 4, 3, 2]);
    let reflected = "input x: f32[N]; y[I] = x[N - 1 - abs(N - 1 - abs(I - 2))] where I in N + 4";
    assert_gives(reflected, &[("N", 3)], &[7], &[2, 1, 0, 1, 2, 1, 0]);
    assert_call_fails(reflected, &[("N", 2)], "out of bounds");
}

#[test]
fn an_index_made_of_axes_does_not_count_from_the_end() {
    for index in ["(I - 1).cast(i32)", "(I >> 1) - 1"] {
        assert_call_fails(&format!("input x: f32[3]; y[I] = x[{index}] where I in 3"), &[], "out of range");
    }
    assert_gives("input x: f32[3]; y[I] = x[(I >> 1) - 1].when(I > 1, 7.0) where I in 5", &[], &[5], &[7, 7, 0, 0, 1]);
}

#[test]
fn run_time_bounds_count_from_the_end_as_in_python() {
    let check = |statement: &str, k, values: &[i64]| {
        let text = format!("input x: f32[N], k: f32[K]; {statement}");
        assert_gives(&text, &[("N", 3), ("K", k)], &[values.len()], values);
    };
    check("y = strided_slice(x, [-K], [N])", 2, &[1, 2]);
    check("y = strided_slice(x, [-K], [N])", 0, &[0, 1, 2]);
    check("y = strided_slice(x, [0], [N - 5])", 0, &[0]);
    check("y = strided_slice(x, [-K], [-9], [-1])", 2, &[1, 0]);
    check("a, b = split(x, [-K])", 1, &[0, 1]);
}

#[test]
fn squeeze_checks_a_named_run_time_size() {
    assert_gives("input x: f32[B, 3]; y = squeeze(x, 0)", &[("B", 1)], &[3], &[0, 1, 2]);
    assert_gives("input x: f32[B, 1]; y = squeeze(x)", &[("B", 1)], &[1], &[0]);
    for operator in ["squeeze(x, 0)", "reshape(x, [])"] {
        let text = format!("input x: f32[B]; y = {operator}");
        assert_gives(&text, &[("B", 1)], &[], &[0]);
        for size in [0, 2] {
            assert_call_fails(&text, &[("B", size)], &operator[..7]);
        }
    }
}

#[test]
fn windows_may_be_larger_than_the_image() {
    for height in ["1", "H"] {
        let text = format!("input x: f32[1, {height}, 5]; y = max_pool2d(x, 2, ceil_mode=true)");
        assert_gives(&text, &[("H", 1)], &[1, 1, 3], &[1, 3, 4]);
    }
    assert_gives("input x: f32[1, 3]; y = avg_pool2d(x, 4, ceil_mode=true)", &[], &[1, 1], &[1]);
    assert_call_fails("input x: f32[H, 3]; y = max_pool2d(x, 3, 2, ceil_mode=true)", &[("H", 1)], "does not fit");
    for (height, window) in [("0", "conv2d(x, w"), ("H", "conv2d(x, w"), ("H", "max_pool2d(x, 3, 1")] {
        let text = format!("input x: f32[1, 1, {height}, 5], w: f32[1, 1, 3, 3]; y = {window}, padding='same')");
        assert_gives(&text, &[("H", 0)], &[1, 1, 0, 5], &[]);
    }
}

#[test]
fn arguments_go_by_keyword_and_may_be_absent() {
    let check =
        |statement: &str, values: [i64; 3]| assert_gives(&format!("input x: u8[3]; {statement}"), &[], &[3], &values);
    check("y = clip(x, min=x * 300.0)", [0, 300, 600]);
    check("y = clip(x, max=x * -1.0)", [0, -1, -2]);
    check("y[N] = x[N].call(`clip`, max=1)", [0, 1, 1]);
    check("y[N] = x[N].when(other=7, condition=N > 0)", [7, 1, 2]);
    check("y = arange(end=3)", [0, 1, 2]);
}

#[test]
fn a_named_size_agrees_with_the_dimensions_that_it_indexes() {
    let text = "input x: f32[N, K], w: f32[3, 2]; y[N, M] += x[N, K] * w[K, M]";
    assert_gives(text, &[("N", 1), ("K", 3)], &[1, 2], &[10, 13]);
    assert_call_fails(text, &[("N", 1), ("K", 2)], "`K` runs over K as a named size, and over 3 in `w`");
    assert_gives(&format!("{text} where K in K"), &[("N", 1), ("K", 2)], &[1, 2], &[2, 3]);
}

#[test]
fn einsum_sums_and_checks_as_pytorch_does() {
    assert_gives("input x: u8[10, 10]; y = einsum('ij->', x)", &[], &[], &[4950]);
    assert_gives("input x: u8[10]; y = einsum('i,i->', x, x)", &[], &[], &[285 % 256]);
    assert_call_fails("input x: f32[1, N]; y = einsum('ii->i', x)", &[("N", 3)], "share a letter");
}

#[test]
fn a_failed_call_names_the_operator() {
    let inputs = "input x: f32[M, 2], i: i64[N, 2], v: f32[2];";
    for (statement, words) in [
        ("y = gather(x, 1, i % 2)", "gather: the indices"),
        ("y = stack([x, i])", "stack: `x` (f32[M, 2]) and `i` (i64[N, 2])"),
        ("r = arange(4); y = sparse_matmul(v, arange(2), r, x)", "a bound of a sum is out of range: `r` holds 3"),
    ] {
        assert_call_fails(&format!("{inputs} {statement}"), &[("M", 2), ("N", 3)], words);
    }
}

#[test]
fn windows_of_each_rank_take_their_options_from_rust() -> Result<()> {
    use topi::{ConvOptions, Padding, Pair, PoolOptions};
    let signal = te::placeholder("signal", (1, 1, 5), DType::I8)?;
    let image = te::placeholder("image", (1, 1, 5, 6), DType::F32)?;
    let volume = te::placeholder("volume", (1, 1, 4, 5, 6), DType::F32)?;
    let widening = ConvOptions::new().padding([1, 2]).out_dtype(DType::I32);
    let doubling = ConvOptions::new().stride(Pair::from(2)).padding(Padding::Same);
    let uneven = PoolOptions::new().stride([1, 2, 3]).padding([1, 0, 0, 0, 1, 0]);
    for (result, declaration) in [
        (topi::conv1d_with(&signal, &signal, widening)?, "i32[1, 1, 4]"),
        (topi::conv_transpose2d_with(&image, &image, doubling)?, "f32[1, 1, 10, 12]"),
        (topi::avg_pool3d_with(&volume, 2, uneven)?, "f32[1, 1, 4, 3, 2]"),
        (topi::max_pool2d_with_indices(&image, (2, 3), PoolOptions::new())?.1, "i64[1, 1, 2, 2]"),
        (topi::adaptive_avg_pool3d(&volume, (te::var("n"), 2, 1))?, "f32[1, 1, n, 2, 1]"),
        (topi::resize_by(&image, &[0.5, 1.5])?, "f32[1, 1, 2, 9]"),
    ] {
        assert_eq!(result.declaration(), declaration);
    }
    let error = topi::conv1d_with(&signal, &signal, ConvOptions::new().output_padding(1)).unwrap_err();
    assert!(error.to_string().contains("only a transposed convolution"), "{error}");
    Ok(())
}

/// The axis is half as long as `N`, but its size is written with a large numerator and denominator.
#[test]
fn a_quotient_in_an_extent_is_not_taken_for_an_overflow() {
    let text = "input x: f32[N]; y[I] = x[I * 2**36 // (2**36 + 1)] where I in N * 2**30 // (2**31 - 1)";
    assert_gives(text, &[("N", 8)], &[4], &[0, 0, 1, 2]);
}
