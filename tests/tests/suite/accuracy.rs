//! Tests the accuracy of vector functions, casts and long sums.

use ndarray::Array1;
use tenweft::half::{bf16, f16};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, cpu, difference, gpus, present, setting};

fn apply(statement: &str, x: &NdArray, device: &Device) -> NdArray {
    let graph = Program::parse(statement).unwrap().graph_with([("x", x)]).unwrap();
    compile(graph.inputs(), graph.outputs(), device).unwrap().run([x.to_device(device).unwrap()]).unwrap().remove(0)
}

/// Gives evenly spread bit patterns, which cover every magnitude, both signs, and NaNs. `SWEEP` in the environment
/// sets how many there are.
fn every_magnitude() -> Array1<f32> {
    let count: u32 = setting("SWEEP", 1_000_000);
    (0..u32::MAX)
        .step_by((u32::MAX / count - 1) as usize | 1)
        .map(f32::from_bits)
        .chain([f32::INFINITY, f32::NEG_INFINITY, 88.72, 88.73, -87.3])
        .collect()
}

#[test]
fn vector_functions_are_within_4_ulp() {
    let functions = [
        ("exp", f64::exp as fn(f64) -> f64),
        ("expm1", f64::exp_m1),
        ("tanh", f64::tanh),
        ("log", f64::ln),
        ("log1p", f64::ln_1p),
        ("erf", libm::erf),
        ("sin", f64::sin),
        ("cos", f64::cos),
        ("atan", f64::atan),
        ("sigmoid", |x| 1.0 / (1.0 + (-x).exp())),
        ("exp2", f64::exp2),
        ("log2", f64::log2),
        ("log10", f64::log10),
        ("sinh", f64::sinh),
        ("cosh", f64::cosh),
        ("asinh", libm::asinh),
        ("acosh", |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        ("atanh", libm::atanh),
        ("atan2(x, -3)", |x| x.atan2(-3.0)),
        ("atan2(3, x)", |x| 3.0_f64.atan2(x)),
    ];
    let inputs = every_magnitude();
    for device in present("vector widths", &BACKENDS[..3]).into_iter().chain(gpus("accuracy", &["vulkan"])) {
        for (name, exact) in functions {
            let call = if name.contains('(') { name.to_owned() } else { format!("{name}(x)") };
            let got =
                apply(&format!("y = {call}"), &device.upload(&inputs).unwrap(), &device).to_ndarray::<f32>().unwrap();
            let error = |(&x, &got): (&f32, &f32)| {
                let want = exact(x.into());
                let rounded = (want as f32).abs();
                let is_flushed = got == 0.0 && rounded < f32::MIN_POSITIVE;
                if is_flushed || got == want as f32 && want.abs() > f32::MAX.into() || got.is_nan() && want.is_nan() {
                    return (0.0, x);
                }
                ((f64::from(got) - want).abs() / f64::from(rounded.next_up() - rounded), x)
            };
            // The error of a wrong infinity is NaN, which sorts last.
            let (worst, x) = inputs.iter().zip(&got).map(error).max_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).unwrap();
            println!("{name} on {device}: {worst:.2} ulp");
            assert!(worst <= 4.0, "{name}({x:e}) is off by {worst} ulp on {device}");
        }
    }
}

#[test]
fn powers_of_two_are_exact() {
    for device in present("vector widths", &BACKENDS[..3]).into_iter().chain(gpus("powers", &["vulkan"])) {
        // A GPU may flush subnormals.
        let least = if device.target().is_gpu() { -126 } else { -149 };
        let exponents: Array1<f32> = (least..128_i16).map(f32::from).collect();
        let powers = exponents.mapv(|exponent| f64::from(exponent).exp2() as f32);
        for (function, x, want) in [("exp2", &exponents, &powers), ("log2", &powers, &exponents)] {
            let got = apply(&format!("y = {function}(x)"), &device.upload(x).unwrap(), &device);
            assert_eq!(difference(&got, &cpu().upload(want).unwrap(), 0.0, 0.0), None, "{function} on {device}");
        }
    }
}

#[test]
fn half_casts_are_exact() {
    let all_bits = || 0..=u16::MAX;
    for device in present("vector widths", &BACKENDS[..3]).into_iter().chain(gpus("casts", &["vulkan", "opencl"])) {
        let wide = device.upload(&every_magnitude()).unwrap();
        let halves = device.upload(&all_bits().map(f16::from_bits).collect::<Array1<_>>()).unwrap();
        let brains = device.upload(&all_bits().map(bf16::from_bits).collect::<Array1<_>>()).unwrap();
        for (x, dtype) in [(&wide, "f16"), (&wide, "bf16"), (&halves, "f32"), (&brains, "f32")] {
            let statement = format!("y = cast(x, {dtype})");
            let want = apply(&statement, x, &Device::open("reference").unwrap());
            assert_eq!(
                difference(&apply(&statement, x, &device), &want, 0.0, 0.0),
                None,
                "{x:?} to {dtype} on {device}"
            );
        }
    }
}

#[test]
fn a_sum_of_10_to_the_8_terms_is_right_to_1e_minus_5() {
    let x = cpu().upload(&ndarray::arr0(0.1_f32)).unwrap();
    for shape in ["[100000000]", "[10000, 10000]", "[100, 1000, 1000]"] {
        let total: f32 = apply(&format!("y = sum(broadcast_to(x, {shape}))"), &x, &cpu()).item().unwrap();
        approx::assert_relative_eq!(total, 1e7, max_relative = 1e-5);
    }
}

#[test]
fn a_half_equals_the_literal_that_it_was_rounded_from() {
    let x = cpu().upload(&ndarray::arr0(f16::from_f32(0.1))).unwrap();
    assert!(apply("y = (x == 0.1) & ~(x < 0.1)", &x, &cpu()).item::<bool>().unwrap());
}
