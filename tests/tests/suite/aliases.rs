//! An operator that has nothing to do still gives a tensor with a gradient of its own.

use tenweft::prelude::*;
use tenweft_tests::{cpu, difference, floats, run_program};

const IDLE: [&str; 9] = [
    "pad(a, [0], [0])",
    "cast(a, f32)",
    "flip(a, [])",
    "strided_slice(a, [], [])",
    "pad(cast(a, f32), [0], [0])",
    "reshape(a, [3])",
    "squeeze(a)",
    "concatenate([a], 0)",
    "einsum('i', a)",
];

#[track_caller]
fn assert_gives(text: &str, want: &[f64]) {
    let got = run_program(text, &[("a", floats(&[3], &[1.0, 2.0, 3.0]))], &cpu()).unwrap();
    assert_eq!(difference(&got[0], &floats(&[3], want), 0.0, 0.0), None, "{text}");
}

#[test]
fn the_gradient_by_the_result_counts_only_its_own_paths() {
    for idle in IDLE {
        assert_gives(&format!("b = {idle}; y = grad(a * b, [b])"), &[1.0, 2.0, 3.0]);
        assert_gives(&format!("b = {idle}; y = grad(a * b, [a])"), &[2.0, 4.0, 6.0]);
    }
}

#[test]
fn every_form_of_stage_keeps_the_two_apart() {
    let with = |rest: &str| format!("b = pad(a, [0], [0]); {rest}");
    assert_gives(&with("y = grad(a, [b])"), &[0.0]);
    assert_gives(&with("y = grad(b, [b])"), &[1.0]);
    assert_gives(&with("c = cast(b, f32); y = grad(a + 2 * b + 4 * c, [b])"), &[6.0]);
    assert_gives(&with("y = grad(concatenate([a, b], 0), [b])"), &[1.0]);
    assert_gives(&with("y = grad(cumsum(a, 0) + cumsum(b, 0), [b])"), &[3.0, 2.0, 1.0]);
    assert_gives(&with("s[] += a[I] * b[I]; y = grad(s, [b])"), &[1.0, 2.0, 3.0]);
    assert_gives(&with("g = grad(a * b * b, [b]); y = grad(g, [b])"), &[2.0, 4.0, 6.0]);
}

#[test]
fn a_scan_passes_its_gradient_through_an_alias() -> Result<()> {
    let a = te::placeholder("a", 3, DType::F32)?;
    let b = a.cast(DType::F32)?;
    let y = te::scan("y", &b, 0, |before, next| before + next)? + &a;
    let got = compile([&a], te::grad(y, [&b])?, &cpu())?.run([floats(&[3], &[1.0])])?;
    assert_eq!(difference(&got[0], &floats(&[3], &[3.0, 2.0, 1.0]), 0.0, 0.0), None);
    Ok(())
}

/// Stored traces name a graph's stages, so an alias must not add a stage.
#[test]
fn a_schedule_sees_no_new_stage() -> Result<()> {
    let graph = Program::parse("input a: f32[3]; b = cast(pad(exp(a), [0], [0]), f32); y = b + 1")?.graph()?;
    let stages = Schedule::new(graph.outputs())?.stages();
    assert_eq!(stages.iter().map(Tensor::name).collect::<Vec<_>>(), ["a", "b", "y"]);
    Ok(())
}
