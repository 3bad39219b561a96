//! A product of any depth is as accurate as the language says.

use tenweft::prelude::*;
use tenweft_tests::{cpu, difference, floats, gpus, run_program};

/// Equal terms are the hard case, since their rounding errors do not cancel.
fn assert_is_accurate(depth: usize, declarations: &str, device: &Device) -> Result<()> {
    let uniform = |shape: &[usize], value: f32| cpu().upload(&ndarray::ArrayD::from_elem(shape, value));
    let arrays = [("a", uniform(&[2, depth], 0.1)?), ("b", uniform(&[depth, 2], 1.0)?)];
    let got = run_program(&format!("{declarations} y = a @ b"), &arrays, device)?;
    let want = floats(&[2, 2], &[f64::from(0.1_f32) * depth as f64]);
    assert_eq!(difference(&got[0], &want, 1e-5, 0.0), None, "{declarations} with a depth of {depth} on {device}");
    Ok(())
}

const RUN_TIME: &str = "input a: f32[M, K], b: f32[K, N];";

#[test]
fn on_the_cpu() -> Result<()> {
    for declarations in [RUN_TIME, "input a: f32[2, K], b: f32[K, 2];", ""] {
        assert_is_accurate(10_000_000, declarations, &cpu())?;
    }
    Ok(())
}

/// The simulator is too slow for more, and this depth already fills the lower two levels of the tree.
#[test]
fn on_a_gpu() -> Result<()> {
    for device in gpus("long sums", &["cuda"]) {
        assert_is_accurate(70_000, RUN_TIME, &device)?;
    }
    Ok(())
}
