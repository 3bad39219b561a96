//! Products of `bf16`, and products of `f32` that a precision lets round to it.

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu, floats, run_program};

use super::{checked_source, devices};

/// A sum in another order may round to the neighbouring `bf16`.
const ONE_STEP: f64 = 1.0 / 128.0;

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn products_convolutions_and_attention_use_dots() {
    let programs = [
        "input x: bf16[37, 135]; param w: bf16[83, 135]; y = dense(x, w, out_dtype=f32)",
        "input x: bf16[1, 300]; param w: bf16[70, 300]; y = dense(x, w)",
        "input a: bf16[K, M], b: bf16[K, N]; y = matmul(a, b, transpose_a=true)",
        "input a: bf16[33, 2500], b: bf16[2500, 17]; y = a @ b",
        "input x: bf16[2, 18, 9, 11]; param w: bf16[20, 18, 3, 3]; y = relu(conv2d(x, w, padding=1))",
        "input q: bf16[2, 45, 32], k: bf16[2, 45, 32], v: bf16[2, 45, 24]; y = attention(q, k, v, causal=true)",
    ];
    let devices = devices(&["avx512-bf16", "amx"]);
    programs.par_iter().for_each(|text| {
        let problem = Problem::new(text, &[("M", 35), ("K", 67), ("N", 70)]);
        for device in &devices {
            let source = checked_source(&problem, device, ONE_STEP);
            let has_tiles = device.to_string().contains("amx") && !text.contains("[1, 300]");
            assert!(source.contains(if has_tiles { "by_tiles_bf16" } else { "dot_bf16" }), "{device}: {text}");
        }
        checked_source(&problem, &cpu(), ONE_STEP);
    });
}

#[test]
fn gradients_use_dots_where_the_precision_lets_them_round() {
    for text in [
        "input x: bf16[40, 50], w: bf16[30, 50], g: bf16[40, 30]; dx, dw = grad(dense(x, w) * g, [x, w])",
        "input x: bf16[16, 16, 6, 6], w: bf16[16, 16, 3, 3], g: bf16[16, 16, 4, 4]; dx, dw = grad(conv2d(x, w) * g, [x, w])",
    ] {
        let problem = Problem::new(text, &[]);
        for device in devices(&["amx"]) {
            assert!(
                checked_source(&problem, &device.with_precision(Precision::Bf16), ONE_STEP).contains("by_tiles_bf16")
            );
        }
    }
}

#[test]
fn only_a_precision_rounds_the_operands_of_f32() -> Result<()> {
    let text = "param w; y = dense(x, w)";
    let just_above_one = 1.0 + 1.0 / 1024.0;
    let arrays = [("x", floats(&[16, 64], &[just_above_one])), ("w", floats(&[32, 64], &[just_above_one]))];
    let first_sum =
        |device: &Device| -> Result<f32> { Ok(run_program(text, &arrays, device)?[0].to_ndarray::<f32>()?[[0, 0]]) };
    for device in devices(&["avx512-bf16", "amx"]) {
        assert!((first_sum(&device)? - 64.125).abs() < 1e-3);
        assert!((first_sum(&device.clone().with_precision(Precision::Int8))? - 64.125).abs() < 1e-3);
        assert_eq!(first_sum(&device.with_precision(Precision::Bf16))?, 64.0);
    }
    let without_dots = Device::open("cpu:portable")?.with_precision(Precision::Bf16);
    assert!((first_sum(&without_dots)? - 64.125).abs() < 1e-3);
    Ok(())
}

#[test]
fn dots_take_subnormals_as_zero_and_keep_infinities_apart() -> Result<()> {
    let text = "y = matmul(cast(a, bf16), cast(b, bf16), out_dtype=f32)";
    let b = || floats(&[33, 32], &[2.0_f64.powi(100)]);
    let subnormals = [("a", floats(&[32, 33], &[2.0_f64.powi(-130)])), ("b", b())];
    // The depth is odd, so each row's last word has padding, next to which the next row starts with an infinity.
    let mut rows = vec![1.0; 66];
    rows[33] = f64::INFINITY;
    let infinities = [("a", floats(&[32, 33], &rows)), ("b", b())];
    for device in devices(&["avx512-bf16", "amx"]) {
        assert!(run_program(text, &subnormals, &device)?[0].to_ndarray::<f32>()?.iter().all(|&sum| sum == 0.0));
        let sums = run_program(text, &infinities, &device)?[0].to_ndarray::<f32>()?;
        assert_eq!([sums[[0, 0]], sums[[1, 0]]], [33.0 * 2.0_f32.powi(100), f32::INFINITY]);
    }
    let exact = run_program(text, &subnormals, &Device::open("cpu:portable")?)?[0].to_ndarray::<f32>()?;
    assert_eq!(exact[[0, 0]], 33.0 * 2.0_f32.powi(-30));
    Ok(())
}
