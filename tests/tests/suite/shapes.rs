//! The rules for shapes that users bring: images between convolutions, hints, periods, short rows and scans.

use std::collections::BTreeSet;

use tenweft::prelude::*;
use tenweft_tests::{Problem, assert_matches_evaluator, cpu, difference, random_array, usual_devices};

const WEIGHTS: &str = "param a: f32[16, 3, 3, 3], b: f32[16, 1, 3, 3], c: f32[20, 16, 1, 1], d: f32[16, 18, 3, 3]";

fn puts_channels_last(problem: &Problem) -> bool {
    problem.auto(&cpu()).trace().to_string().contains("rewrite put_channels_last")
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn on_cpus_and_gpus_images_keep_their_channels_last_between_convolutions() {
    let statements = "
        first = max_pool2d(relu(conv2d(x, a, padding=1)), 2)
        second = first + conv2d(first, b, padding=1, groups=16)
        joined = concatenate([second, conv2d(second, c)], 1)
        y = conv2d(joined, d, stride=2, padding=1, groups=2)
        means = mean(joined, [2, 3])
        output y, means, second";
    for input in ["input x: f32[2, 3, 10, 14]", "input x: f32[B, 3, 10, W]"] {
        let problem = Problem::new(&format!("{input}\n{WEIGHTS}\n{statements}"), &[("B", 1), ("W", 15)]);
        assert!(puts_channels_last(&problem));
        for device in usual_devices("channels last") {
            assert_eq!(problem.fault(&problem.auto(&device), &device, 1e-4), None, "on {device}");
        }
    }
}

#[test]
fn one_convolution_keeps_its_layout() {
    let text = "input x: f32[2, 3, 10, 14]; param a: f32[16, 3, 3, 3]; y = relu(conv2d(x, a))";
    assert!(!puts_channels_last(&Problem::new(text, &[])));
}

/// The inputs and the output of a layer whose rows are `rows`.
fn layer(rows: Size) -> Result<([Tensor; 2], Tensor)> {
    let x = te::placeholder("x", (rows, 96), DType::F32)?;
    let w = te::placeholder("w", (96, 64), DType::F32)?;
    let y = topi::softmax(topi::matmul(&x, &w)?, 1)?;
    Ok(([x, w], y))
}

#[test]
fn a_hint_changes_the_schedule_and_not_the_sizes_that_are_served() -> Result<()> {
    let mut traces = Vec::new();
    for rows in [te::var("rows"), te::var_with_hint("rows", 1), te::var_with_hint("rows", 7)] {
        let (inputs, y) = layer(rows)?;
        let trace = schedule::auto([&y], cpu().target())?.trace().to_string();
        assert!(!traces.contains(&trace), "{trace}");
        traces.push(trace);

        let module = compile(&inputs, [&y], &cpu())?;
        let oracle = compile(&inputs, [&y], &Device::open("reference")?)?;
        for count in [0, 1, 7, 50] {
            let arrays = [random_array(&[count, 96], DType::F32, 1), random_array(&[96, 64], DType::F32, 2)];
            assert_eq!(difference(&module.run(&arrays)?[0], &oracle.run(&arrays)?[0], 1e-4, 1e-6), None);
        }
    }
    Ok(())
}

#[test]
fn a_softmax_of_a_run_time_length_takes_each_exponential_once() -> Result<()> {
    let problem = Problem::new("input x: f32[N, M]; y = softmax(x)", &[("N", 3), ("M", 5)]);
    let lowered = lower(&problem.auto(&cpu()), problem.graph.inputs(), cpu().target())?.to_string();
    let buffers: BTreeSet<&str> = lowered.split([' ', '[', ':', '(']).filter(|word| word.starts_with("exp.")).collect();
    assert_eq!(buffers.len(), 1, "{buffers:?}");
    Ok(())
}

#[test]
fn periods_short_rows_and_scans_match_the_evaluator() {
    for text in [
        "input x: f32[5, 13]; y = tile(x, [2, 7]) + 1",
        "input x: f32[3, 4000]; y = repeat(x, 12, 1)",
        "input x: f32[N, 6]; y[I, J] = x[I, J % 6] * x[I, J // 8] where J in 45",
        "input x: f32[N, 9, 7, 7]; y = sum(x, [0, 2, 3])",
        "input x: f32[4, 3, 5, 5]; y = argmax(reshape(x, [4, 75]), 1) + max(x, [1, 2, 3])",
        "input x: f32[N, 50]; y = cumsum(x, 1)",
        "input x: i32[2, 7, 30]; y, places = cummax(x, 2)",
    ] {
        assert_matches_evaluator(text, &[("N", 6)]);
    }
}

#[test]
fn a_check_of_many_indices_finds_the_bad_one() -> Result<()> {
    let graph = Program::parse("input x: f32[512, 8], i: i64[512, 999]; y = gather(x, 1, i)")?.graph()?;
    let module = compile(graph.inputs(), graph.outputs(), &cpu())?;
    let x = random_array(&[512, 8], DType::F32, 1);
    let mut indices = ndarray::Array2::from_elem((512, 999), -8_i64);
    module.run([&x, &cpu().upload(&indices)?])?;
    indices[[300, 998]] = 1234;
    assert!(module.run([&x, &cpu().upload(&indices)?]).unwrap_err().to_string().contains("1234"));
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_large_product_of_a_tensor_with_itself_packs_it() {
    for statement in ["y[I, J] += a[K, I] * a[K, J]", "y = transpose(a) @ a", "y = a @ transpose(a)"] {
        let problem = Problem::new(&format!("input a: f32[330, 200]; {statement}"), &[]);
        let schedule = problem.auto(&cpu());
        assert!(schedule.trace().to_string().contains("cache_read"), "{statement}");
        assert_eq!(problem.fault(&schedule, &cpu(), 1e-4), None, "{statement}");
    }
}

#[test]
fn the_gradient_of_a_long_stride_sums_only_the_taps_that_reach_an_element() -> Result<()> {
    let text =
        "input x: f32[1, 1, 176], w: f32[3, 1, 32], z: f32[1, 3, 10]; y = grad(conv1d(x, w, stride=16) * z, [x])";
    assert_matches_evaluator(text, &[]);
    let mut pending = Program::parse(text)?.graph()?.outputs().to_vec();
    let mut most_points = 0;
    while let Some(tensor) = pending.pop() {
        most_points = most_points.max(tensor.stage().extents().iter().map(|extent| extent.constant()).product());
        pending.extend_from_slice(&tensor.stage().inputs);
    }
    assert_eq!(most_points, 176 * 3 * 2);
    Ok(())
}

#[test]
fn rows_shorter_than_a_vector_share_vectors() {
    let statements = "
        broadcast = maximum(x, b) + c
        rolled = roll(x, 1, 2)
        flipped = flip(x, 2) * c
        halved = x[:, ::2]
        repeated = repeat(flatten(x), 3, 1)
        output broadcast, rolled, flipped, halved, repeated";
    for (dtype, width) in [("f32", 2), ("f32", 3), ("f32", 7), ("f64", 3), ("f16", 5), ("u8", 2)] {
        let inputs = format!("input x: {dtype}[N, 3, {width}], b: {dtype}[N, 1, {width}], c: {dtype}[N, 3, 1]");
        assert_matches_evaluator(&format!("{inputs}{statements}"), &[("N", 37)]);
    }
}

#[test]
fn narrow_vectors_are_loaded_and_stored_in_part() {
    let text = "input x: f16[3, N], b: u8[3, N]; y = pad(x, [0, 3], [0, 2]); z = pad(b, [0, 5], [0, 1]); output y, z";
    for length in 0..=19 {
        assert_matches_evaluator(text, &[("N", length)]);
    }
}

#[test]
fn a_vector_of_a_run_time_length_is_summed_in_parts() {
    let text = "input x: f32[N]; y = sum(x); z = max(x); i = argmax(x); output y, z, i";
    assert!(Problem::new(text, &[("N", 1)]).auto(&cpu()).trace().to_string().contains("rfactor"));
    for length in [1, 65_536, 70_001] {
        assert_matches_evaluator(text, &[("N", length)]);
    }
}

/// The positions of the kernels that a call runs.
fn launches(module: &Module, arrays: &[NdArray]) -> Result<BTreeSet<usize>> {
    let runtime = module.runtime().unwrap();
    let sizes = runtime.sizes(&Vec::from_iter(arrays))?;
    let plan = runtime.plan();
    let kernels = plan.call.launches.iter().map(|launch| launch.kernel);
    Ok(kernels.filter(|&kernel| plan.kernels[kernel].tasks.count(&sizes).unwrap() > 0).collect())
}

#[test]
fn each_call_takes_one_version_and_all_versions_are_right() -> Result<()> {
    let text = "input x: f32[A, B, C], w: f32[C]; y = cumsum(softmax(x * w, 1), 0); z = sum(concatenate([x, x], 2), 1); output y, z";
    for program in [Program::parse(text)?, Program::parse(text)?.hint("C", 3).hint("B", 64)] {
        let graph = program.graph()?;
        let module = compile(graph.inputs(), graph.outputs(), &cpu())?;
        let oracle = compile(graph.inputs(), graph.outputs(), &Device::open("reference")?)?;
        let mut versions = BTreeSet::new();
        for shape in
            [[5, 40, 1], [5, 40, 3], [5, 40, 8], [2, 40, 50], [2, 1, 50], [2, 600, 9], [1, 1, 1], [2, 9, 0], [2, 0, 9]]
        {
            let arrays = [random_array(&shape, DType::F32, 1), random_array(&shape[2..], DType::F32, 2)];
            for (got, want) in module.run(&arrays)?.iter().zip(oracle.run(&arrays)?) {
                assert_eq!(difference(got, &want, 1e-4, 1e-5), None, "for {shape:?}");
            }
            if !shape.contains(&0) {
                versions.insert(launches(&module, &arrays)?);
            }
        }
        assert!(versions.len() >= 2, "{versions:?}");
        assert_eq!(versions.iter().flatten().count(), BTreeSet::from_iter(versions.iter().flatten()).len());
    }
    Ok(())
}

#[test]
fn a_hint_for_a_size_that_the_program_lacks_is_refused() -> Result<()> {
    let error = Program::parse("input x: f32[batch]; y = -x")?.hint("bach", 1).graph().unwrap_err().to_string();
    assert!(error.contains("`bach`") && error.contains("`batch`"), "{error}");
    Ok(())
}
