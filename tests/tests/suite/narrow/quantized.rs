//! Products with weights that are formulas of small integers and scales.

use rayon::prelude::*;
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{Problem, assert_matches_evaluator, cpu, filled, floats, gpus, run_program};

use super::{checked_source, devices, with_extreme_integers};

/// Each defines `w`, of 37 columns and a depth of 256. Masking the bytes of GGUF's blocks would hide levels, so their scales are
/// instead kept finite by [`with_finite_scales`].
const FORMATS: [&str; 12] = [
    r#"param b: u8[37, 272]; w = dequantize_blocks(b, "q8_0")"#,
    r#"param b: u8[37, 144]; w = dequantize_blocks(b, "q4_0")"#,
    r#"param b: u8[37, 176]; w = dequantize_blocks(b, "q5_0")"#,
    r#"param b: u8[37, 144]; w = dequantize_blocks(b, "q4_k")"#,
    r#"param b: u8[37, 210]; w = dequantize_blocks(b, "q6_k")"#,
    "param q: i8[37, 256], s: f32[37, 1]; w = dequantize(q, s)",
    "param q: u8[37, 256], s: f32[37, 4], z: u8[37, 4]; w = dequantize(q, s, z)",
    "param q: u8[37, 64], s: f16[37]; w[N, K] = (cast(q[N, K // 4] >> cast(K % 4 * 2, u8) & 3, f32) - 1) * s[N] where K in 256",
    "param q: u8[128, 37], s: f32[32, 37], m: f32[32, 37]
     w[N, K] = m[K // 8, N] - cast(q[K // 2, N] >> cast(K % 2 * 4, u8) & 7, f32) / (2 + s[K // 8, N]) where K in 256",
    "param q: u8[37, 52]; powers = 3 ** cast(arange(5), i32); w[N, K] = cast(q[N, K // 5] // powers[K % 5] % 3 - 1, f32) where K in 256",
    "param full: f32[37, 256]; q, s = quantize(full, bits=4, block=64); w = dequantize(q, s)",
    "param q: u8[37, 32], s: f32[]; w[N, K] = cast(cast(q[N, K // 8] >> cast(K % 8, u8) & 1, i32) * 2 - 1, f32) * s[] where K in 256",
];

/// Clears the top bits of each exponent of an `f16` in GGUF's blocks, whose other bytes stay arbitrary.
fn with_finite_scales(mut problem: Problem, text: &str) -> Problem {
    let Some(name) = text.split('"').nth(1) else { return problem };
    let format: topi::BlockFormat = name.parse().unwrap();
    let high_bytes: &[usize] = if name == "q6_k" { &[209] } else { &[1, 3][..1 + usize::from(name == "q4_k")] };
    let (_, array) = problem.arrays.iter_mut().find(|(name, _)| name == "b").unwrap();
    let bytes = array.host().unwrap();
    *array = filled(bytes.shape(), DType::U8, |position| {
        let mask = if high_bytes.contains(&(position % format.bytes())) { 0x8f } else { 0xff };
        Scalar::Int(bytes.get(position).to_i64() & mask)
    });
    problem
}

/// The product of `format` with so many `rows`, whose elements `input` gives.
fn problem(format: &str, rows: usize, depth: usize, input: impl Fn(usize, usize) -> f64) -> Problem {
    let text = format!("input x: f32[{rows}, {depth}]; {format}; y = dense(x, w)");
    let mut problem = with_finite_scales(with_extreme_integers(&text, &[]), &text);
    problem.arrays[0].1 =
        filled(&[rows, depth], DType::F32, |position| Scalar::Float(input(position / depth, position % depth)));
    problem
}

/// Numbers that 8 bits hold exactly: each group of 32 has a power of two as its step, and an element of 127 steps.
fn whole_steps(row: usize, k: usize) -> f64 {
    let steps = if k % 32 == row % 7 || row % 3 == 1 { -127.0 } else { ((k * 89 + row * 31) % 255) as f64 - 127.0 };
    steps / f64::from(1 << (7 + (k / 32 + row) % 3))
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn every_weight_keeps_its_bits_with_few_rows_and_with_many() {
    let others = [
        "param q: u8[37, 128], s: f32[37, 4], t: f32[16]; w[N, K] = t[q[N, K // 2] >> cast(K % 2 * 4, u8) & 15] * s[N, K // 64] where K in 256",
        "param q: u8[37, 256], t: bf16[5]; w = take(t * 3, q % 5)",
        "param q: u8[37, 256], s: f32[37, 1]; w = cast(cast(cast(cast(q & 15, i32) - 8, f32), u8), f32) * s",
        "param q: i8[37, 256], s: bf16[37, 1]; w = cast(q, bf16) * s",
        "param q: u8[37, 256], s: f32[37, 8]; w = cast(dequantize(q & 15, s), bf16)",
        "param q: i8[37, 256], s: f32[256]; w = cast(q, f32) * abs(cast(q, f32)) * s",
    ];
    FORMATS.par_iter().chain(&others).for_each(|format| {
        // Each row picks one weight, so no sum rounds.
        let picking_all = problem(format, 256, 256, |row, k| f64::from(row == k));
        assert!(checked_source(&picking_all, &cpu(), 0.0).contains("_levels"), "{format}");
        let picking_two = problem(format, 2, 256, |row, k| f64::from(k == 77 + 141 * row));
        assert!(checked_source(&picking_two, &cpu(), 0.0).contains("_levels"), "{format}");
        checked_source(&problem(format, 2, 256, whole_steps), &cpu(), 1e-3);
    });
}

#[test]
fn a_gpu_reads_the_same_panels() {
    let table =
        "param q: u8[37, 128], t: f32[16]; w[N, K] = t[q[N, K // 2] >> cast(K % 2 * 4, u8) & 15] where K in 256";
    for device in gpus("quantized weights", &["cuda"]).iter().filter(|device| device.target().has_matrix_instructions())
    {
        FORMATS[..7].par_iter().chain(&[table]).enumerate().for_each(|(number, format)| {
            let problem = problem(format, [2, 2, 9][number % 3], 256, whole_steps);
            let schedule = problem.auto(device);
            assert!(schedule.trace().to_string().contains("pack_quantized_weights"), "{format}");
            assert_eq!(problem.fault(&schedule, device, 1e-3), None, "{format}");
        });
    }
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn eight_bits_lose_nothing_of_inputs_that_fit_them() {
    let devices = devices(&["avx2", "avx512-vnni", "neon-dot"]);
    FORMATS.par_iter().enumerate().for_each(|(number, format)| {
        let problem = problem(format, [2, 11][number % 2], 256, whole_steps);
        for device in &devices {
            let source = checked_source(&problem, &device.clone().with_precision(Precision::Int8), 1e-3);
            assert!(source.contains("dot_"), "{device}: {format}");
        }
    });
}

#[test]
fn a_level_outside_its_table_still_fails() {
    let text = "param q, t; y = dense(x, take(t, q & 15))";
    let levels = filled(&[64, 256], DType::U8, |position| Scalar::Int(if position == 777 { 12 } else { 3 }));
    let arrays = [("x", floats(&[1, 256], &[1.0])), ("q", levels), ("t", floats(&[12], &[1.0]))];
    let error = run_program(text, &arrays, &cpu()).unwrap_err().to_string();
    assert!(error.contains("12"), "{error}");
}

#[test]
fn a_depth_may_end_within_a_group() {
    let format = "param q: i8[150, 112], s: f32[150, 7]; w = dequantize(q >> 4, s)";
    for rows in [1, 9] {
        let problem = problem(format, rows, 112, whole_steps);
        assert!(checked_source(&problem, &cpu(), 1e-4).contains("_levels"));
        for device in devices(&["avx2"]) {
            assert!(checked_source(&problem, &device.with_precision(Precision::Int8), 1e-4).contains("dot_"));
        }
    }
}

#[test]
fn rounding_to_eight_bits_is_close_and_hides_no_infinity() -> Result<()> {
    let device = Device::open("cpu:avx2-plain")?.with_precision(Precision::Int8);
    let text = "param q, s; y = dense(x, dequantize(q, s))";
    let row = |first: f64, rest: f64| [vec![first], vec![rest; 63]].concat();
    let rows = [row(1.0, 0.3), row(0.0, 0.0), row(f64::INFINITY, 1.0), row(f64::NAN, 1.0), row(1e-44, -1e-44)];
    let ones = filled(&[64, 64], DType::I8, |_| Scalar::Int(1));
    let arrays = [("x", floats(&[5, 64], &rows.concat())), ("q", ones), ("s", floats(&[64, 1], &[1.0]))];
    let sums = run_program(text, &arrays, &device)?[0].to_ndarray::<f32>()?;
    // In the first group, 0.3 is 38 steps of 1/127. The second group holds it exactly.
    assert!((sums[[0, 0]] - (1.0 + 31.0 * 38.0 / 127.0 + 32.0 * 0.3)).abs() < 1e-4);
    assert!(sums[[1, 0]] == 0.0 && sums[[2, 0]].is_nan() && sums[[3, 0]].is_nan() && sums[[4, 0]].abs() < 1e-40);
    Ok(())
}

#[test]
fn batches_run_time_rows_and_gradients_are_right() {
    let experts = "input x: f32[3, B, 64]; param q: i8[3, 64, 40], s: f32[3, 2, 40]; y = x @ dequantize(q, s)";
    let gradient =
        "input x: f32[B, 64]; param q: i8[48, 64], s: f32[48, 1]; dx, ds = grad(dense(x, dequantize(q, s)), [x, s])";
    for text in [experts, gradient] {
        assert_matches_evaluator(text, &[("B", 5)]);
    }
}

#[test]
fn quantizing_finds_a_scale_for_each_channel_or_block() -> Result<()> {
    let x = [("x", floats(&[2, 4], &[1.0, -0.5, 14.0, -7.0, 0.0, 0.0, 0.25, -0.7]))];
    let by_block =
        run_program("q, s = quantize(x, bits=4, block=2); y = dequantize(q, s); output q, s, y", &x, &cpu())?;
    assert_eq!(by_block[0].to_ndarray::<i8>()?.into_raw_vec_and_offset().0, [7, -3, 7, -4, 0, 0, 2, -7]);
    assert_eq!(by_block[1].to_ndarray::<f32>()?.into_raw_vec_and_offset().0, [1.0 / 7.0, 2.0, 0.0, 0.7 / 7.0]);
    assert_eq!(by_block[2].to_ndarray::<f32>()?[[0, 3]], -8.0);
    let by_column = run_program("q, s = quantize(x, axis=0)", &x, &cpu())?;
    assert_eq!(by_column[1].shape(), [1, 4]);
    assert_eq!(by_column[0].to_ndarray::<i8>()?.into_raw_vec_and_offset().0, [127, -127, 127, -127, 0, 0, 2, -13]);

    for (text, words) in [
        ("q, s = quantize(x, block=3)", "whole blocks of 3"),
        ("q, s = quantize(x, bits=9)", "from 2 to 8"),
        ("y = dequantize(cast(x, i8), x[0])", "must have rank 0, or the rank of"),
        ("y = dequantize(cast(x, i8), x[:, :3])", "sizes that divide"),
        ("y = dequantize_blocks(cast(x, u8), \"q4_0\")", "18 bytes"),
        ("y = dequantize_blocks(cast(x, u8), \"q2_k\")", "not a block format"),
    ] {
        let error = run_program(text, &x, &cpu()).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    Ok(())
}
