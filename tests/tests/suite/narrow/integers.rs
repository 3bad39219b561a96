//! Products of integers are exact, whichever dots compute them.

use rayon::prelude::*;
use tenweft::prelude::*;

use super::{checked_source, devices, with_extreme_integers};

const SETS: [&str; 4] = ["avx2", "avx-vnni", "amx", "neon-dot"];

fn assert_exact_with_dots(programs: &[String], sets: &[&str], sizes: &[(&str, usize)]) {
    let devices = devices(sets);
    programs.par_iter().for_each(|text| {
        let problem = with_extreme_integers(text, sizes);
        for device in &devices {
            assert!(checked_source(&problem, device, 0.0).contains("dot_"), "{device} has no dots for {text}");
        }
    });
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn bytes_of_either_sign_are_multiplied_with_tails_on_all_axes() {
    let mut programs = Vec::new();
    for (role, a, b) in [("param", "u8", "i8"), ("param", "i8", "i8"), ("input", "i8", "u8"), ("input", "u8", "u8")] {
        programs.push(format!("input a: {a}[37, 135]; {role} b: {b}[135, 83]; y = matmul(a, b, out_dtype=i32)"));
    }
    programs.push("input a: i8[1, 300]; param b: i8[70, 300]; y = dense(a, b, out_dtype=i32)".into());
    programs.push("input a: u8[2, K, M], b: i8[2, N, K]; y = matmul(a, b, true, true, out_dtype=i32)".into());
    assert_exact_with_dots(&programs, &SETS, &[("M", 19), ("K", 70), ("N", 21)]);
}

#[test]
fn zero_points_leave_the_sum() {
    let centered = "input a: u8[B, 100], p: u8[B, 1]; param b: i8[100, 40], q: i8[40]
        y = (cast(a, i32) - cast(p, i32)) @ (cast(b, i32) - cast(q, i32))";
    let in_term = "input a: i8[20, 64], b: u8[64, 33], p: i32[]; y[I, J] += (p[] + cast(a[I, K], i32)) * (cast(b[K, J], i32) - 3)";
    assert_exact_with_dots(&[centered.into(), in_term.into()], &SETS, &[("B", 11)]);
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn weights_of_few_bits_do_not_saturate() {
    let levels = ["b & 1", "(b & 3) - 1", "b >> 4", "b >> 3", "(b & 63) - 32", "b & 127", "clip(b, -64, 64)"];
    let program =
        |levels: &str| format!("input a: u8[9, 200]; param b: i8[35, 200]; y = dense(a, {levels}, out_dtype=i32)");
    assert_exact_with_dots(&levels.map(program), &["avx2", "avx-vnni", "neon-dot"], &[]);
}

#[test]
fn convolutions_and_halves_are_multiplied_in_words() {
    let convolution =
        "input x: u8[2, 34, 9, 11]; param w: i8[20, 34, 3, 3]; y = conv2d(x, w, padding=1, out_dtype=i32)";
    assert_exact_with_dots(&[convolution.into()], &SETS, &[]);
    let halves = "input a: i16[20, 51], b: i16[51, 33]; y = matmul(a, b, out_dtype=i32)";
    assert_exact_with_dots(&[halves.into()], &["avx2", "amx"], &[]);
}

#[test]
fn wide_integers_are_left_as_they_are() {
    let problem =
        with_extreme_integers("input a: u16[20, 51], b: i16[51, 33]; y = (cast(a, i32) * 3) @ cast(b, i32)", &[]);
    for device in devices(&["avx2", "amx"]) {
        assert!(!checked_source(&problem, &device, 0.0).contains("dot_"));
    }
}

#[test]
fn a_trace_with_dots_replays_on_any_cpu_and_on_no_gpu() -> Result<()> {
    let problem =
        with_extreme_integers("input a: u8[24, 64]; param b: i8[64, 32]; y = matmul(a, b, out_dtype=i32)", &[]);
    let portable = Device::open("cpu:portable")?;
    for set in SETS {
        let trace = problem.auto(&Device::open(&format!("cpu:{set}-plain"))?).trace().to_string();
        assert!(trace.contains("rewrite multiply_"), "{trace}");
        let replayed = Schedule::replay(problem.graph.outputs(), &trace.parse()?)?;
        assert_eq!(problem.fault(&replayed, &portable, 0.0), None);
        let error = lower(&replayed, problem.graph.inputs(), &"cuda".parse()?).unwrap_err().to_string();
        assert!(error.contains("rewritten for a CPU") || error.contains("tensorize"), "{error}");
    }
    Ok(())
}
