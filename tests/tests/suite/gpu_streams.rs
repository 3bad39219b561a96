//! Tests attention and its relatives on CUDA GPUs, where they keep their scores out of memory.

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_schedule::{Choices, auto_with};
use tenweft_tests::{Problem, filled, gpus, models};

fn problem(text: &str) -> Problem {
    Problem::new(text, &[("L", 37), ("S", 83), ("B", 2)])
}

fn target() -> Target {
    "cuda:sm_80".parse().unwrap()
}

/// The declarations of `q`, `k` and `v`, for so many queries and keys.
fn heads(dtype: &str, [batch, queries, keys, width]: [&str; 4]) -> String {
    let [q, k] = [queries, keys].map(|length| format!("{dtype}[{batch}, {length}, {width}]"));
    format!("input q: {q}, k: {k}, v: {k}\n")
}

fn with_gradients(program: String) -> String {
    program + "\ndq, dk, dv = grad(sum(sin(cast(y, f32) * 3)), [q, k, v]); output y, dq, dk, dv"
}

fn tolerance(text: &str) -> f64 {
    if text.contains("f16") { 2e-2 } else { 1e-4 }
}

fn stream_count(schedule: &Schedule) -> usize {
    schedule.trace().to_string().lines().filter(|line| line.starts_with("stream ")).count()
}

fn streaming_gpus() -> Vec<Device> {
    let mut devices = gpus("streams", &["cuda"]);
    devices.retain(|device| device.target().has_matrix_instructions());
    devices
}

/// Checks that each program has so many streams, which needs no GPU, and then its results.
fn check(programs: &[(String, usize)]) {
    let devices = streaming_gpus();
    let fault = |(text, streams): &(String, usize)| {
        let problem = problem(text);
        let schedule = schedule::auto(problem.graph.outputs(), &target()).unwrap();
        lower(&schedule, problem.graph.inputs(), &target()).unwrap();
        let mut faults =
            devices.iter().filter_map(|device| problem.fault(&problem.auto(device), device, tolerance(text)));
        let fault = match stream_count(&schedule) {
            count if count == *streams => faults.next()?,
            count => format!("has {count} streams, not {streams}"),
        };
        Some(format!("{fault}\n{text}"))
    };
    assert_eq!(programs.par_iter().filter_map(fault).collect::<Vec<_>>().join("\n\n"), "");
}

#[test]
fn long_attention_is_one_launch_with_no_temporary_memory() -> Result<()> {
    let causal = heads("bf16", ["1, 8", "8192", "8192", "128"]) + "y = attention(q, k, v, causal=true)";
    let transposed = heads("f16", ["B, 8", "L", "S", "64"]) + "y = transpose(attention(q, k, v), [0, 2, 1, 3]) * 2";
    for text in [models::attention(1, 8192, 64), causal, transposed] {
        for target in ["cuda:sm_80", "cuda:sm_86", "cuda:sm_90", "cuda:sm_120"] {
            let graph = Program::parse(&text)?.graph()?;
            let target = target.parse()?;
            let program = tenweft_schedule::lower(&schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)?;
            assert_eq!([program.call.launches.len(), program.call.slots.len()], [1, 0], "{target}: {text}");
        }
    }
    Ok(())
}

#[test]
fn the_gradient_of_long_attention_stores_no_scores() -> Result<()> {
    for dtype in ["bf16", "f16", "f32"] {
        let text = with_gradients(heads(dtype, ["1, 2", "8192", "8192", "64"]) + "y = attention(q, k, v, causal=true)");
        let graph = Program::parse(&text)?.graph()?;
        let schedule = schedule::auto(graph.outputs(), &target())?;
        let program = tenweft_schedule::lower(&schedule, graph.inputs(), &target())?;
        let bytes: i64 = program.call.slots.iter().map(|slot| slot.evaluate(&[]).unwrap()).sum();
        assert!(bytes < 8192 * 8192, "{dtype}: {bytes} bytes");
    }
    Ok(())
}

#[test]
fn attention_with_any_mask_or_bias() {
    let scores = "s = matmul(q, k, transpose_b=true)\n";
    check(&[
        (heads("bf16", ["2", "70", "130", "24"]) + "y = attention(q, k, v)", 1),
        (heads("f16", ["1", "150", "150", "32"]) + "y = attention(q, k, v, causal=true)", 1),
        (heads("f32", ["B", "L", "S", "10"]) + "input m: bool[L, S]; y = attention(q, k, v, m)", 1),
        (heads("bf16", ["B", "L", "S", "16"]) + "input m: f32[B, 1, S]; y = attention(q, k, v, m, true)", 1),
        // This has a window, a bias by distance, and a cap on the scores.
        (
            heads("f32", ["1", "140", "140", "8"])
                + scores
                + "t[N, I, J] = (tanh(s[N, I, J]) * 3 - (I - J).cast(f32) * 0.1).when((J <= I) & (I - J < 20), -inf); y = softmax(t) @ v",
            1,
        ),
        // The keys are stored transposed, several heads share them, and the values have another width.
        ("input q: bf16[4, 20, 16], k: bf16[1, 16, 72], v: bf16[1, 72, 40]; y = softmax(q @ k) @ v".to_owned(), 1),
        (heads("f32", ["1", "9", "40", "6"]) + scores + "y = exp(s - logsumexp(s, 2, true)) @ v", 1),
        (
            heads("f32", ["1", "9", "40", "6"])
                + scores
                + "input keep: bool[9, 40]; y = where(keep, softmax(s) * 2, 0.0) @ v",
            1,
        ),
    ]);
}

#[test]
fn gradients_of_attention() {
    let grouped = "input q: bf16[4, 40, 16], k: bf16[2, 48, 16], v: bf16[2, 48, 16]; y = attention(q, k, v)";
    check(&[
        (with_gradients(heads("f32", ["1", "L", "S", "12"]) + "y = attention(q, k, v, causal=true)"), 4),
        (with_gradients(heads("f16", ["1", "40", "70", "16"]) + "y = softmax(matmul(q, k, transpose_b=true)) @ v"), 4),
        (with_gradients(grouped.to_owned()), 4),
    ]);
}

#[test]
fn one_query_is_split_along_the_keys() -> Result<()> {
    let programs = [
        heads("f32", ["2", "1", "700", "20"]) + "y = attention(q, k, v)",
        "input q: bf16[2, 3, 1, 16], k: bf16[2, 1, S, 16], v: bf16[2, 1, S, 16]; y = attention(q, k, v)".to_owned(),
    ];
    for text in &programs {
        let graph = Program::parse(text)?.graph()?;
        let schedule = schedule::auto(graph.outputs(), &target())?;
        assert!(schedule.trace().to_string().contains("rfactor_first"));
        assert_eq!(lower(&schedule, graph.inputs(), &target())?.launch_count(), 2);
    }
    check(&programs.map(|text| (text, 1)));
    Ok(())
}

#[test]
fn other_reductions_of_large_products_are_streams_too() {
    let nearest = "input x: f32[L, 3], c: f32[S, 3]; y = argmax(matmul(x, c, transpose_b=true), 1)";
    let layers = "input x: bf16[L, 16], a: bf16[16, S], b: bf16[S, 16]; y = relu(x @ a) @ b";
    for text in [nearest, layers] {
        assert_eq!(check_as_if_long(text), 1);
    }
}

/// Checks a program that is scheduled for long axes, and runs on short ones. Gives its number of streams.
fn check_as_if_long(text: &str) -> usize {
    let graph = Program::parse(text).unwrap().hint("L", 4096).hint("S", 4096).graph().unwrap();
    let problem = Problem { graph, ..problem(text) };
    for device in streaming_gpus() {
        assert_eq!(problem.fault(&problem.auto(&device), &device, tolerance(text)), None, "{text}");
    }
    stream_count(&schedule::auto(problem.graph.outputs(), &target()).unwrap())
}

#[test]
fn a_mask_may_use_any_axes_and_lie_anywhere() {
    // Each mask is listed with whether it moves along the width.
    let masks = [("J <= I", false), ("I < 20", false), ("J >= 40 * N", false), ("J <= 2 * E", true), ("E < 10", true)];
    let streams: usize = (masks.par_iter())
        .map(|&(mask, uses_width)| {
            let start = heads("f32", ["2", "L", "S", "40"]) + "s = matmul(q, k, transpose_b=true)\n";
            let mut terms = vec![
                format!("y[N, I, E] += (sin(s[N, I, J]) * v[N, J, E]).when({mask}, 0.0)"),
                format!("y[N, I, E] += sin(s[N, I, J]) * v[N, J, E].when({mask}, 0.0)"),
            ];
            if !uses_width {
                terms.push(format!("y[N, I] += sin(s[N, I, J]).when({mask}, 0.0)"));
            }
            terms.iter().map(|term| check_as_if_long(&(start.clone() + term))).sum::<usize>()
        })
        .sum();
    assert!(streams >= 9, "{streams}");
}

#[test]
fn weights_in_f16_keep_their_range() {
    let start = heads("f16", ["1", "L", "S", "16"]) + "s = matmul(q, k, transpose_b=true, out_dtype=f32) * 30\n";
    let renormalized =
        "p = softmax(s); e[N, I, J] = p[N, I, J].when(J <= I + 20, 0.0); y = cast(e / sum(e, -1, true), f16) @ v";
    let scaled = "y = matmul(cast(softmax(s / 300) * 1e5, f16), v, out_dtype=f32)";
    for ending in [renormalized, scaled] {
        assert!(check_as_if_long(&(start.clone() + ending)) >= 2);
    }
}

#[test]
fn a_sum_over_the_rows_too_is_a_stream() {
    let text = heads("f32", ["2", "L", "S", "8"])
        + "input t: f32[2, 1, 1]; y = softmax(matmul(q, k, transpose_b=true) * t) @ v; dt = grad(sum(sin(y)), [t]); output y, dt";
    assert!(check_as_if_long(&text) >= 2);
}

/// The rewrite has no target, and so only estimates whether a stream will fit. `sm_86` has the least shared memory.
#[test]
fn the_widest_streams_fit_every_architecture() -> Result<()> {
    let target = "cuda:sm_86".parse()?;
    let mut has_streams = Vec::new();
    for (dtype, width) in [("bf16", "256"), ("f32", "136"), ("f32", "189"), ("f32", "190")] {
        let text = with_gradients(heads(dtype, ["1", "4096", "4096", width]) + "y = attention(q, k, v)");
        let graph = Program::parse(&text)?.graph()?;
        let schedule = schedule::auto(graph.outputs(), &target)?;
        lower(&schedule, graph.inputs(), &target)?;
        has_streams.push(stream_count(&schedule) > 0);
    }
    assert_eq!(has_streams, [true, true, true, false]);
    Ok(())
}

#[test]
fn scores_that_are_needed_anyway_or_cost_much_are_stored() {
    let weights = "w = softmax(matmul(q, k, transpose_b=true)); y = w @ v; output y, w";
    let texts = [
        heads("f32", ["1", "40", "40", "8"]) + weights,
        models::attention(1, 40, 300),
        models::mlp(64, &[100, 64, 10]),
    ];
    for text in texts {
        assert_eq!(stream_count(&schedule::auto(problem(&text).graph.outputs(), &target()).unwrap()), 0, "{text}");
    }
}

#[test]
fn hidden_rows_infinities_and_empty_axes_give_what_they_would_without_a_stream() {
    // Row 0 is hidden, row 1 has an infinity, row 2 has a NaN, row 3 rises steeply, and row 4 starts hidden.
    let bias = |position: usize| match (position / 83, position % 83) {
        (0, _) | (4, ..70) => f64::NEG_INFINITY,
        (1, 40) => f64::INFINITY,
        (2, 70) => f64::NAN,
        (3, key) => key as f64 * 5.0,
        _ => -300.0,
    };
    let endings = ["y = attention(q, k, v, m)", "y = softmax(matmul(q, k, transpose_b=true) + m) @ v"];
    for device in streaming_gpus() {
        for (ending, keys) in endings.into_iter().flat_map(|ending| [(ending, 83), (ending, 0)]) {
            let text = heads("f32", ["1", "6", "S", "4"]) + "input m: f32[6, S]\n" + ending;
            let mut problem = Problem::new(&text, &[("S", keys)]);
            problem.arrays[3].1 = filled(&[6, keys], DType::F32, |position| Scalar::Float(bias(position)));
            assert_eq!(problem.fault(&problem.auto(&device), &device, 1e-4), None, "{keys} keys: {ending}");
        }
    }
}

#[test]
fn every_tile_that_the_tuner_may_take_is_right() {
    let problem = problem(&(heads("bf16", ["1", "140", "140", "24"]) + "y = attention(q, k, v, causal=true)"));
    for device in streaming_gpus() {
        let schedule = |choices: &Choices| auto_with(problem.graph.outputs(), device.target(), choices).unwrap();
        let (_, decisions) = schedule(&Choices::new());
        let (parameter, decision) = decisions.iter().find(|(parameter, _)| parameter.name == "stream").unwrap();
        assert_eq!(decision.options.contains(&"2x64x128".to_owned()), device.target().is_architecture_specific());
        // CI takes every third tile, and those of warpgroups.
        let is_due = |number: usize, option: &str| {
            number.is_multiple_of(3) || option.contains("x64x") || std::env::var_os("ALL_TARGETS").is_some()
        };
        decision.options.par_iter().enumerate().filter(|(number, option)| is_due(*number, option)).for_each(
            |(_, option)| {
                let (tuned, _) = schedule(&Choices::from([(parameter.clone(), option.clone())]));
                let replayed = Schedule::replay(problem.graph.outputs(), tuned.trace()).unwrap();
                assert_eq!(problem.fault(&replayed, &device, 2e-2), None, "{option}");
            },
        );
    }
}

#[test]
fn a_stream_without_its_primitive_runs_anywhere() -> Result<()> {
    let problem =
        problem(&with_gradients(heads("f32", ["1", "33", "40", "4"]) + "y = attention(q, k, v, causal=true)"));
    let schedule = Schedule::replay(problem.graph.outputs(), &"rewrite stream_products".parse()?)?;
    assert!(schedule.to_string().contains("_stream"));
    assert_eq!(problem.fault(&schedule, &tenweft_tests::cpu(), 1e-4), None);
    Ok(())
}

#[test]
fn what_a_stream_cannot_do_is_refused() -> Result<()> {
    let graph = problem(&models::attention(1, 64, 16)).graph;
    let trace = schedule::auto(graph.outputs(), &target())?.trace().to_string();
    let step = trace.lines().find(|line| line.starts_with("stream ")).unwrap();
    let stage = step.split(' ').nth(1).unwrap();
    let refusals = [
        (format!("stream {stage} 4 24 64"), "cuda:sm_80", "not 24"),
        (format!("stream {stage} 4 16 40"), "cuda:sm_80", "a multiple of 16"),
        (format!("stream {stage} 1 64 64"), "cuda:sm_90", "teams of 64 rows need"),
        (format!("{step}\nsplit {stage}.i 2"), "cuda:sm_80", "must be left as they are"),
        ("stream y 4 16 64".to_owned(), "cuda:sm_80", "`y` is not a stream"),
        (step.to_owned(), "cpu", "needs a CUDA GPU"),
    ];
    for (new_step, target, expected) in refusals {
        let schedule = Schedule::replay(graph.outputs(), &trace.replace(step, &new_step).parse()?);
        let error = schedule.and_then(|schedule| lower(&schedule, graph.inputs(), &target.parse()?)).unwrap_err();
        assert!(error.to_string().contains(expected), "{new_step}: {error}");
    }
    Ok(())
}
