//! A program's code and temporary arrays must stay in proportion to the program.
//! Sizes are counted, and nothing is timed.

use tenweft::prelude::*;
use tenweft::{Graph, Lowered};
use tenweft_tests::{Problem, assert_matches_evaluator, cpu, usual_devices};

fn lowered_for(text: &str, target: &str) -> Lowered {
    let graph = Program::parse(text).unwrap().graph().unwrap();
    let target = target.parse().unwrap();
    lower(&schedule::auto(graph.outputs(), &target).unwrap(), graph.inputs(), &target).unwrap()
}

fn source_bytes(text: &str) -> usize {
    lowered_for(text, "cpu:avx2").source().len()
}

/// The bytes that a call with these sizes needs for temporary arrays, and for one thread's scratch.
fn temporary_bytes(text: &str, sizes: &[(&str, i64)], device: &Device) -> Result<i64> {
    let graph: Graph = Program::parse(text)?.graph()?;
    let module = compile(graph.inputs(), graph.outputs(), device)?;
    let plan = module.runtime().unwrap().plan();
    let value = |name: &String| sizes.iter().find(|size| size.0 == name).unwrap().1;
    let sizes: Vec<i64> = plan.signature.sizes.iter().map(value).collect();
    let scratch = plan.kernels.iter().map(|kernel| &kernel.scratch);
    let slots = plan.call.slots.iter().chain(&plan.bind.slots);
    Ok(slots.chain(scratch).map(|bytes| bytes.evaluate(&sizes).unwrap()).sum())
}

fn recurrence(steps: usize, width: usize) -> String {
    let mut text = format!("input x: f32[{steps}, B, {width}], h0: f32[B, 8]; param w: f32[8, {}]\n", width + 8);
    for step in 0..steps {
        text += &format!("x{step}[N, D] = x[{step}, N, D]\n");
        text += &format!("h{} = tanh(dense(concatenate([x{step}, h{step}], 1), w))\n", step + 1);
    }
    let states: Vec<String> = (1..=steps).map(|step| format!("h{step}")).collect();
    text + &format!("y = stack([{}], 0)", states.join(", "))
}

#[test]
fn the_steps_of_a_recurrence_share_kernels_at_any_batch_size() {
    for (target, width) in [("cpu:avx2", 5), ("cuda:sm_80", 5), ("cuda:sm_80", 8)] {
        let [few, many] = [8, 60].map(|steps| lowered_for(&recurrence(steps, width), target).kernel_count());
        assert_eq!(few, many, "{target}");
    }
}

#[test]
fn a_reduction_of_many_parts_of_run_time_sizes_has_little_source() {
    let parts: Vec<String> = (2..22).map(|divisor| format!("x[:N // {divisor}]")).collect();
    for reduction in ["sum", "max", "softmax"] {
        let text = format!("input x: f32[N]; y = {reduction}(concatenate([{}], 0))", parts.join(", "));
        let bytes = source_bytes(&text);
        assert!(bytes < 60_000, "{reduction}: {bytes}");
    }
}

#[test]
fn on_cpus_and_gpus_offsets_follow_the_batch_size() {
    for device in &usual_devices("offsets")[1..] {
        for batch in [0, 3] {
            let problem = Problem::new(&recurrence(6, 5), &[("B", batch)]);
            assert_eq!(problem.fault(&problem.auto(device), device, 1e-5), None, "on {device}");
        }
    }
}

/// Each expression takes a part of `P`, whose length is a run-time size. `S` is `strided_slice`.
const SLICINGS: [&str; 6] = [
    "S(P, [1], [N]) - S(P, [0], [-1])",
    "S(P, [2], [N]) - 2 * S(P, [1], [-1]) + S(P, [0], [-2])",
    "S(P, [1], [N], [2]) + S(P, [0], [-1], [2])",
    "S(P, [-2], [-N - 1], [-1]) - S(P, [1], [N])",
    "tanh(S(P, [N // 7], [N - N // 5]))",
    "concatenate([S(P, [1], [N]), S(P, [0], [1])], 0) * 0.5",
];

fn chain(slicing: &str, links: usize) -> String {
    let link = |number: usize| slicing.replace('P', &format!("p{number}")).replace("S(", "strided_slice(");
    (0..links).fold("input p0: f32[N]".to_owned(), |text, number| format!("{text}\np{} = {}", number + 1, link(number)))
}

#[test]
fn a_chain_of_slices_grows_with_its_length() {
    for slicing in SLICINGS {
        let bytes = source_bytes(&chain(slicing, 40));
        assert!(bytes < 40 * 25_000, "{bytes} bytes for {slicing}");
    }
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_chain_of_slices_is_right_at_every_length() -> Result<()> {
    for slicing in SLICINGS {
        let text = format!("{}\ng = grad(p6 * p6, [p0]); output p6, g", chain(slicing, 6));
        let open = Problem::new(&text, &[("N", 0)]);
        let module = open.module(&open.auto(&cpu()), &cpu());
        for length in [0, 1, 5, 7, 150] {
            let fixed = Problem::new(&text.replace('N', &length.to_string()), &[]);
            assert_eq!(fixed.fault_in(&module.run(fixed.inputs())?, 1e-5), None, "{slicing} of {length}");
        }
    }
    Ok(())
}

fn concatenation(parts: usize) -> String {
    let inputs: String = (0..parts).map(|part| format!("input a{part}: f32[B, W{part}]\n")).collect();
    let names: Vec<String> = (0..parts).map(|part| format!("a{part}")).collect();
    format!("{inputs}y = concatenate([{}], 1)", names.join(", "))
}

#[test]
fn a_concatenation_of_run_time_widths_grows_with_their_number() {
    assert!(source_bytes(&concatenation(200)) < 5 * source_bytes(&concatenation(50)));
}

#[test]
fn on_cpus_and_gpus_derived_sizes_are_computed_by_each_call_and_export() -> Result<()> {
    let text = format!("{}\ng = grad(y * y, [a18]); output y, g", concatenation(20));
    let names: Vec<String> = (0..20).map(|part| format!("W{part}")).collect();
    let widths = names.iter().enumerate().map(|(part, name)| (name.as_str(), part % 4));
    let sizes: Vec<_> = widths.chain([("B", 3)]).collect();
    let problem = Problem::new(&text, &sizes);
    for device in &usual_devices("derived sizes")[2..] {
        let folder = tempfile::tempdir().unwrap();
        let path = problem.module(&problem.auto(device), device).export(folder.path().join("wide"))?;
        let results = Module::load(path, device)?.run(problem.inputs_on(device))?;
        assert_eq!(results[0].shape(), [3, 30]);
        assert_eq!(problem.fault_in(&results, 0.0), None);
    }
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_blocks_buffer_is_no_longer_than_a_run_time_axis() -> Result<()> {
    let operand_bytes = 4 << 24;
    for text in [
        "input a: f32[M, K], b: f32[N, K]; y = matmul(a, relu(b), transpose_b=true)",
        "input a: f32[M, K], b: f32[K, N]; y = a @ tanh(b)",
        "input a: f32[M, K]; param b: f32[N, K]; y = dense(a, b)",
    ] {
        let bytes = temporary_bytes(text, &[("M", 1), ("N", 1), ("K", 1 << 24)], &cpu())?;
        assert!(bytes < 2 * operand_bytes, "{bytes} bytes for {text}");
        assert_matches_evaluator(text, &[("M", 2), ("N", 3), ("K", 1100)]);
        assert_matches_evaluator(text, &[("M", 7), ("N", 70), ("K", 9)]);
    }
    Ok(())
}

/// The C compiler takes 16 s over 300 kB of such code, and under 1 s over 60 kB.
#[test]
fn a_pools_gradient_is_little_code() {
    for options in ["3, 2, 1", "3, 2", "4, 3, 1, true"] {
        let text = format!("input x: f32[N, 64, H, W]; y = grad(max_pool2d(x, {options}), [x])");
        for target in ["cpu:avx2", "cpu:avx512"] {
            let bytes = lowered_for(&text, target).source().len();
            assert!(bytes < 80_000, "{bytes} bytes for {options} on {target}");
        }
    }
}

const OF_PAIRS: [&str; 5] =
    ["sum(e)", "mean(e, 0)", "sum(e) / max(e)", "grad(sum(e), [p])", "sum(exp(p @ transpose(p)))"];

fn pairs(shape: &str, result: &str) -> String {
    format!("input p: f32[{shape}]; d = expand_dims(p, 1) - expand_dims(p, 0); e = exp(-sum(d * d, 2)); y = {result}")
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn on_cpus_and_gpus_the_pairs_of_many_points_are_never_stored() -> Result<()> {
    for device in &usual_devices("pairs")[2..] {
        let mut programs: Vec<String> = OF_PAIRS.map(|result| pairs("20000, 3", result)).into();
        programs.extend(OF_PAIRS.map(|result| pairs("N, 3", result)));
        if !device.target().is_gpu() {
            programs.extend(["20000, 64", "N, D"].map(|shape| pairs(shape, "sum(e)")));
        }
        for text in programs {
            let bytes = temporary_bytes(&text, &[("N", 20_000), ("D", 64)], device)?;
            assert!(bytes < 64 << 20, "{bytes} bytes on {device} for {text}");
        }
        for result in OF_PAIRS {
            let problem = Problem::new(&pairs("N, 3", result), &[("N", 45)]);
            assert_eq!(problem.fault(&problem.auto(device), device, 1e-5), None, "{result} on {device}");
        }
    }
    Ok(())
}
