//! Tests the default rules: what they fuse, and that they are right at sizes that need tiles, tails and threads.

use std::path::Path;

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_tests::{Problem, assert_matches_evaluator, conformance, cpu, models};

/// Counts the distinct kernels, and the launches in a call.
fn kernels_and_launches(text: &str) -> (usize, usize) {
    let graph = Program::parse(text).unwrap().graph().unwrap();
    let target = cpu().target().clone().with_threads(2);
    let lowered = lower(&schedule::auto(graph.outputs(), &target).unwrap(), graph.inputs(), &target).unwrap();
    (lowered.kernel_count(), lowered.launch_count())
}

#[test]
fn an_lstm_step_is_one_kernel_for_all_steps() {
    // The other kernel packs the weights, in `bind`.
    assert_eq!(kernels_and_launches(&models::lstm(64, 28, 28, 128)), (2, 28));
    assert_eq!(kernels_and_launches(&models::lstm(3, 5, 4, 7)), (2, 5));
}

#[test]
fn attention_lltm_and_softmax_are_one_launch() {
    let softmax = |axis| format!("input x: f32[B, 1000]; y = softmax(x, {axis})");
    for text in
        [models::attention(8, 512, 64), models::attention(2, 9, 4), models::lltm("B", 784, 128), softmax(0), softmax(1)]
    {
        assert_eq!(kernels_and_launches(&text).1, 1, "{text}");
    }
}

#[test]
fn attention_with_masks_and_grouped_heads_stays_fused() {
    let inputs = "input q: f32[2, 8, 512, 64], k: f32[2, 2, 512, 64], sees: bool[512, 512], bias: f32[2, 1, 1, 512]";
    // Before it skips hidden keys, causal attention looks for infinities among the values.
    for (options, launches) in [("causal=true", 2), ("sees", 1), ("bias", 1)] {
        let text = format!("{inputs}; y = attention(q, k, k, {options})");
        assert_eq!(kernels_and_launches(&text).1, launches, "{text}");
    }
}

#[test]
fn long_attention_stores_no_score_matrix() {
    let graph = Program::parse(&models::attention(1, 8192, 64)).unwrap().graph().unwrap();
    for name in ["cpu:avx512", "cpu:avx2", "cpu:neon"] {
        let target = name.parse::<Target>().unwrap().with_threads(2);
        let schedule = schedule::auto(graph.outputs(), &target).unwrap();
        let program = tenweft_schedule::lower(&schedule, graph.inputs(), &target).unwrap();
        let plan = tenweft_codegen_c::CPU.plan(&program, &target, 1);
        let held = plan.call.slots.iter().chain(plan.kernels.iter().map(|kernel| &kernel.scratch));
        let bytes: i64 = held.map(|slot_bytes| slot_bytes.evaluate(&[]).unwrap()).sum();
        assert!(bytes < 8192 * 8192 * 4 / 32, "{name}: {bytes}");
    }
}

#[test]
fn a_chain_of_diamonds_does_not_blow_up() {
    let steps: String = (0..200).map(|n| format!("x{} = exp(x{n} - flip(x{n}, 0))\n", n + 1)).collect();
    let (kernels, launches) = kernels_and_launches(&format!("input x0: f32[4096]\n{steps}"));
    assert!(kernels <= 4 && launches <= 200, "{kernels} kernels, {launches} launches");
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn products_match_the_evaluator() {
    for statement in [
        "y = relu(a @ b + 1)",
        "y[M, N] += abs(a[M, K] - b[K, N])",
        "y[M, N] <= a[M, K] + b[K, N]",
        "y = softmax(a @ b) @ transpose(b)",
        "y = matmul(a, a, transpose_b=true)",
        "p, q = split(a @ concatenate([b, -b], 1), 2, axis=1); y = p * q",
    ] {
        assert_matches_evaluator(&format!("input a: f32[53, 70]; param b: f32[70, 131]; {statement}"), &[]);
        assert_matches_evaluator(
            &format!("input a: f32[M, K], b: f32[K, N]; {statement}"),
            &[("M", 53), ("K", 70), ("N", 131)],
        );
    }
    assert_matches_evaluator("input a: f32[7, 2500], b: f32[2500, 17]; y = a @ b", &[]);
    assert_matches_evaluator("input a: f64[2, 70000], b: f64[70000, 3]; y = a @ b", &[]);
    assert_matches_evaluator("input a: f32[1, 300]; param w: f32[500, 300]; y = dense(a, w)", &[]);
    assert_matches_evaluator(&models::attention(3, 70, 20), &[]);
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn reductions_and_layouts_match_the_evaluator() {
    let statements = "a = softmax(x, 0); b = log_softmax(x); c = argmax(x, 1); d = mean(x, [0, 2]); e = max(x)
        f = reshape(transpose(x, [1, 0, 2]), [-1, 3]); g = concatenate([x, x * 2], 2) + 1; output a, b, c, d, e, f, g";
    assert_matches_evaluator(&format!("input x: f32[3, 130, 301]; {statements}"), &[]);
    assert_matches_evaluator(&format!("input x: f32[3, M, N]; {statements}"), &[("M", 130), ("N", 301)]);
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_padded_convolution_matches_the_evaluator() {
    let text = "input x: f32[3, H, W], w: f32[7, 3, 3, 3]
        y[F, I, J] += x[C, I + P - 1, J + Q - 1].when([I + P >= 1, I + P <= H, J + Q >= 1, J + Q <= W], 0) * w[F, C, P, Q]
        where I in H, J in W";
    assert_matches_evaluator(text, &[("H", 9), ("W", 70)]);
    assert_matches_evaluator(&text.replace('H', "9").replace('W', "70"), &[]);
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn large_products_of_transposed_and_joined_operands_match_the_evaluator() {
    assert_matches_evaluator("input a: f32[140, 256], b: f32[140, 260]; y = matmul(a, b, transpose_a=true)", &[]);
    for seam in [28, 30, 31] {
        let inputs = format!("input a: f32[20, {seam}], b: f32[20, 1103], w: f32[{}, 50]", seam + 1103);
        assert_matches_evaluator(&format!("{inputs}; y = concatenate([a, b], 1) @ w"), &[]);
    }
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn convolutions_match_the_evaluator() {
    for (image, filters, options) in [
        ("1, 40, 14, 14", "72, 40, 3, 3", "padding=1"),
        ("2, 3, 37, 41", "20, 3, 7, 7", "stride=2, padding=3"),
        ("1, 70, 9, 23", "33, 70, 1, 1", "stride=2"),
        ("2, 12, 11, 35", "12, 1, 3, 3", "padding=1, groups=12"),
        ("1, 16, 12, 12", "32, 8, 3, 2", "dilation=2, groups=2"),
    ] {
        let statement = format!("y = max_pool2d(relu(conv2d(x, w, {options})), 3, stride=2, padding=1)");
        assert_matches_evaluator(&format!("input x: f32[{image}]; param w: f32[{filters}]; {statement}"), &[]);
    }
}

#[test]
fn strided_reads_match_the_evaluator() {
    let statements = "a = transpose(x) + 1; b = flip(x, 1); c = strided_slice(x, [1], [83], [2], axes=[1])
        d = strided_slice(x, [0, 82], [37, 0], [3, -2]); output a, b, c, d";
    for dtype in ["f32", "i64", "i16"] {
        assert_matches_evaluator(&format!("input x: {dtype}[37, 83]; {statements}"), &[]);
    }
    assert_matches_evaluator(&format!("input x: f32[M, N]; {statements}"), &[("M", 37), ("N", 83)]);
}

#[test]
fn a_stencil_is_one_kernel_with_the_stage_before_it() {
    let text = "input x: f32[202, 1002]
        row[H, W] = sqrt(abs(x[H, W] + x[H, W + 1] + x[H, W + 2])) / 3.0 where W in 1000
        y[H, W] = row[H, W] + row[H + 1, W] + row[H + 2, W] where H in 200";
    assert_eq!(kernels_and_launches(text), (1, 1));
    assert_matches_evaluator(text, &[]);
}

#[test]
fn a_long_reduction_is_shared_out() {
    let text = "input x: f32[300001]; y = sum(x)";
    assert_eq!(kernels_and_launches(text), (2, 2));
    assert_matches_evaluator(text, &[]);
    assert_matches_evaluator("input x: f32[9000, 37]; a = argmax(x, 0); b = mean(x, 0); output a, b", &[]);
}

/// `auto` runs every case in the conformance tests. This test runs the rules that `auto` is made of.
fn lesser_rules(outputs: &[Tensor], target: &Target) -> [Result<Schedule>; 3] {
    [schedule::injective(outputs, target), schedule::reduce(outputs, target), schedule::gemm(outputs, target)]
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn every_rule_accepts_every_graph() {
    let graphs = conformance::graphs(&Path::new(env!("CARGO_MANIFEST_DIR")).join("checks/conformance/cases")).unwrap();
    assert!(graphs.len() > 300);
    graphs.par_iter().for_each(|(name, graph)| {
        for target in ["cpu:avx2", "cuda:sm_80"].map(|target| target.parse::<Target>().unwrap()) {
            for schedule in lesser_rules(graph.outputs(), &target) {
                let lowered = schedule.and_then(|schedule| lower(&schedule, graph.inputs(), &target));
                assert!(lowered.is_ok(), "{name} for {target}: {}", lowered.unwrap_err());
            }
        }
    });
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn every_rule_is_right() {
    let programs = [
        &models::attention(2, 33, 17),
        &models::lltm("B", 9, 20),
        "input x: f32[B, 3, 9, 8], w: f32[5, 3, 3, 3]; y = grad(max_pool2d(conv2d(x, w, stride=2, padding=1), 2), [x])",
        "input x: f32[B, 70], g: f32[70]; y = cumsum(layer_norm(x, g, g), 1) + take(x, argmax(x, 0), 1)",
    ];
    for text in programs {
        let problem = Problem::new(text, &[("B", 5)]);
        for schedule in lesser_rules(problem.graph.outputs(), cpu().target()) {
            assert_eq!(problem.fault(&schedule.unwrap(), &cpu(), 1e-5), None, "{text}");
        }
    }
}

#[test]
fn the_tolerance_of_these_tests_follows_the_size_of_the_output() {
    let problem = Problem::new("input x: f32[2, 30000]; y = softmax(x)", &[]);
    let wrong = Problem::new("input x: f32[2, 30000]; y = softmax(x) * 1.04", &[]);
    let results = wrong.module(&wrong.auto(&cpu()), &cpu()).run(wrong.inputs()).unwrap();
    assert!(problem.fault_in(&results, 1e-4).is_some());
}

#[test]
fn the_bits_do_not_depend_on_the_thread_count() {
    let text = "input x: f32[600, 300], w: f32[300, 70], f: f32[20, 6, 3, 3]
        a = softmax(x @ w); b = sum(x, 0); c = sum(x); d = conv2d(reshape(x, [1, 6, 200, 150]), f)
        e = sum(x - mean(x, 0, keepdims=true), 0); output a, b, c, d, e";
    let device = cpu();
    let problem = Problem::new(text, &[]);
    let run = |threads| {
        let schedule = schedule::auto(problem.graph.outputs(), &device.target().clone().with_threads(threads)).unwrap();
        let results = problem.module(&schedule, &device).run(problem.inputs()).unwrap();
        results.iter().map(|array| array.host().unwrap().bytes().to_vec()).collect::<Vec<_>>()
    };
    assert!(run(1) == run(7) && run(1) == run(64));
}

#[test]
fn a_reduction_of_nothing_is_its_identity() {
    assert_matches_evaluator(
        "input x: f32[0], i: i32[2, 0]; a = sum(x); b = mean(x); c[] >= x[I]; d = prod(i); output a, b, c, d",
        &[],
    );
}

#[test]
fn masked_vectors_may_start_outside_their_buffers() {
    let guarded = "y[I, J] >= c[I + K - 1, J].when(I + K >= 1, 0) where I in 16, K in 2";
    assert_matches_evaluator(
        &format!("input x: f32[16, 64], z: f32[16, 67]; c = concatenate([x, z, x], 1); {guarded}"),
        &[],
    );
    assert_matches_evaluator(
        "input x: f32[16, 1]; param w: f32[16, 2]; t = argmin(x, 1, true)
        r = repeat(min(flip(concatenate([t, w, t], 1), 0), 0), 3, 0)
        y[I] >= r[I + K - 1].when([I + K >= 1, I + K <= 12], 0) where I in 12, K in 3",
        &[],
    );
}

#[test]
fn only_a_costly_second_pass_over_a_large_array_fetches_ahead() -> Result<()> {
    for (text, fetches) in [
        ("input x: f32[1100, 1000]; y = softmax(x)", true),
        ("input x: f32[16, 1000]; y = softmax(x)", false),
        ("input x: f32[1100, 1000]; y = x - mean(x * x, 1, keepdims=true)", false),
    ] {
        let problem = Problem::new(text, &[]);
        let schedule = problem.auto(&cpu());
        assert_eq!(
            lower(&schedule, problem.graph.inputs(), cpu().target())?.source().contains("fetch("),
            fetches,
            "{text}"
        );
        assert_eq!(problem.fault(&schedule, &cpu(), 1e-4), None);
    }
    Ok(())
}

#[test]
fn axes_multiply_in_an_index() {
    assert_matches_evaluator("input x: f32[35], w: f32[35]; y[K] += x[J] * w[K * J % 35] where K in 35", &[]);
}

#[test]
fn a_position_is_found_after_its_extreme_and_a_scan_carries_its_last_value() -> Result<()> {
    let graph = Program::parse("input x: f32[50, 1000]; y = argmax(x, 1); z = cumsum(x, 1); output y, z")?.graph()?;
    let schedule = schedule::auto(graph.outputs(), cpu().target())?;
    assert!(schedule.trace().to_string().contains("rewrite find_extremes_first"));
    assert!(tenweft_schedule::print_after("carry", &schedule, graph.inputs(), cpu().target())?.contains("previous"));
    Ok(())
}

#[test]
fn a_pointwise_convolution_of_many_images_packs_them() -> Result<()> {
    let graph = Program::parse("input x: f32[6, 256, 38, 38], w: f32[74, 256, 1, 1]; y = conv2d(x, w)")?.graph()?;
    let trace = schedule::auto(graph.outputs(), &"cpu:avx2".parse()?)?.trace().to_string();
    assert!(trace.contains("cache_read y x"), "{trace}");
    Ok(())
}
