//! Products skip what a causal or a window mask hides, and give the results that they would give without skipping.

use ndarray::ArrayD;
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, Problem, assert_matches_evaluator, cpu, present};

const INPUTS: &str = "input q: f32[2, L, 5], k: f32[2, S, 5], v: f32[2, S, 19]
    i = expand_dims(arange(L), 1)
    j = arange(S)
    scores = matmul(q, k, transpose_b=true) * 0.5";

/// Each is a formula, and how many of its products skip work.
const ATTENTIONS: [(&str, usize); 7] = [
    ("attention(q, k, v, causal=true)", 2),
    ("softmax(where(j <= i, scores, -inf)) @ v", 2),
    ("softmax(where(j > i + 3, -inf, scores)) @ v", 2),
    ("tril(scores, -1) @ v", 2),
    // A row of these may be hidden whole, and is then NaN.
    ("softmax(where((j <= i) & (j > i - 20), scores, -inf)) @ v", 1),
    ("softmax(where(j < i - 5, scores, -inf)) @ v", 1),
    ("softmax(where(j <= i, scores, -1e4)) @ v", 1),
];

fn skipping_products(problem: &Problem) -> usize {
    let program = tenweft_schedule::lower(&problem.auto(&cpu()), problem.graph.inputs(), cpu().target()).unwrap();
    program.graph.stages.iter().filter(|tensor| !tensor.stage().relevant.is_empty()).count()
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn masked_attention_equals_the_evaluator() {
    for (formula, skipping) in ATTENTIONS {
        let text = format!("{INPUTS}\ny = {formula}\noutput y");
        assert_eq!(skipping_products(&Problem::new(&text, &[("L", 1), ("S", 1)])), skipping, "{formula}");
        for (queries, keys) in [(1, 1), (70, 70), (33, 90), (90, 33)] {
            assert_matches_evaluator(&text, &[("L", queries), ("S", keys)]);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_window_over_as_many_keys_as_queries_is_skipped_on_both_sides() {
    let text = format!("{INPUTS}\ny = softmax(where((j <= i) & (j > i - 20), scores, -inf)) @ v").replace('S', "L");
    assert_eq!(skipping_products(&Problem::new(&text, &[("L", 1)])), 2);
    assert_matches_evaluator(&text, &[("L", 131)]);
}

#[test]
fn scores_that_another_stage_reads_are_computed_whole() {
    let text =
        format!("{INPUTS}\ny = softmax(where(j <= i, scores, -inf)) @ v\ntotal = sum(scores, -1)\noutput y, total");
    assert_eq!(skipping_products(&Problem::new(&text, &[("L", 1), ("S", 1)])), 1);
    assert_matches_evaluator(&text, &[("L", 70), ("S", 70)]);
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn hidden_infinities_and_nans_reach_the_results_as_they_do_in_the_evaluator() {
    let window = "softmax(where((j <= i) & (j > i - 20), scores, -inf)) @ v";
    for formula in [ATTENTIONS[0].0, ATTENTIONS[3].0, window] {
        let text = format!("{INPUTS}\ny = {formula}\noutput y").replace('S', "L");
        for (input, position, value) in [
            (2, [0, 79, 3], f32::INFINITY),
            (2, [1, 0, 18], f32::NAN),
            (0, [1, 9, 0], f32::NAN),
            (1, [0, 40, 1], f32::INFINITY),
        ] {
            let mut problem = Problem::new(&text, &[("L", 80)]);
            let mut spoiled: ArrayD<f32> = problem.arrays[input].1.to_ndarray().unwrap();
            spoiled[&position[..]] = value;
            problem.arrays[input].1 = cpu().upload(&spoiled).unwrap();
            for device in present("vector widths", &BACKENDS[..3]) {
                assert_eq!(
                    problem.fault(&problem.auto(&device), &device, 1e-4),
                    None,
                    "{formula}, {position:?} on {device}"
                );
            }
        }
    }
}

#[test]
fn a_sum_of_integers_may_have_a_masked_factor() {
    let text = "input p: f32[160, 160], v: f32[160, 3]
        masked = tril(p * 100); whole = cast(v * 100, i64)
        y[I, E] += masked[I, J].cast(i64) * whole[J, E]";
    assert_matches_evaluator(text, &[]);
}

#[test]
fn a_window_of_a_run_time_width_is_left_as_written() {
    let text = "input p: f32[160, 160], v: f32[160, 3], width: size
        y = where(expand_dims(arange(160), 1) - arange(160) <= width, p, 0) @ v";
    let graph = Program::parse(text).unwrap().graph().unwrap();
    let trace = schedule::auto(graph.outputs(), cpu().target()).unwrap().trace().to_string();
    assert!(!trace.contains("skip_masked_work"), "{trace}");
}
