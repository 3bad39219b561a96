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
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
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
        ("tan", f64::tan),
        ("asin", f64::asin),
        ("acos", f64::acos),
        ("power(x, 3)", |x| x.powi(3)),
        ("power(x, 4)", |x| x.powi(4)),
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
            // A GPU has its own library's forms of these.
            if device.target().is_gpu() && ["tan", "asin", "acos"].contains(&name) {
                continue;
            }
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
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn functions_of_f64_are_within_4_ulp() {
    let functions = [
        ("exp", f64::exp as fn(f64) -> f64),
        ("expm1", f64::exp_m1),
        ("tanh", f64::tanh),
        ("log", f64::ln),
        ("log1p", f64::ln_1p),
        ("erf", libm::erf),
        ("sin", f64::sin),
        ("cos", f64::cos),
        ("tan", f64::tan),
        ("atan", f64::atan),
        ("asin", f64::asin),
        ("acos", f64::acos),
    ];
    let any_magnitude = (0..100_000_u64).map(|n| f64::from_bits(n.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    let moderate = (-50_000..50_000).flat_map(|n| [0.0151, 4.1e-5].map(|step| f64::from(n) * step));
    let edges = [0.0, -0.0, 1.0, -1.0, 5e-324, 709.782, 709.783, -745.1, -745.2, f64::INFINITY, f64::NEG_INFINITY];
    let near_quarter_turns = (1..2000).map(|n| f64::from(n * 331) * std::f64::consts::FRAC_PI_2);
    let inputs: Array1<f64> = any_magnitude.chain(moderate).chain(near_quarter_turns).chain(edges).collect();
    for device in present("vector widths", &BACKENDS[..3]) {
        for (name, exact) in functions {
            let got = apply(&format!("y = {name}(x)"), &device.upload(&inputs).unwrap(), &device);
            for (&x, got) in inputs.iter().zip(got.to_ndarray::<f64>().unwrap()) {
                let want = exact(x);
                let is_close = got.to_bits().abs_diff(want.to_bits()) <= if want.is_normal() { 4 } else { 1 };
                assert!(is_close || (got.is_nan() && want.is_nan()), "{name}({x:e}) is {got:e} on {device}");
            }
        }
    }
}

#[test]
fn a_power_is_within_1_ulp_and_exact_where_it_can_be() {
    let edges = [0.0, 1.0, 2.0, 3.0, 5.0, 10.0, 0.5, 0.25, 1.5, 127.0, 128.0, 149.0, 1e-45, 16_777_215.0, f32::MAX];
    let near_one = (1..20).map(|n| 1.0 + (n as f32 - 10.0) * 1.3e-7);
    let spread = (-120..120).map(|n| 1.37_f32.powi(n)).chain((1..60).map(|n| n as f32 * 0.713));
    let sizes = edges.into_iter().chain([f32::INFINITY, f32::NAN]).chain(near_one).chain(spread);
    let values: Array1<f32> = sizes.flat_map(|size| [size, -size]).collect();
    for device in present("vector widths", &BACKENDS[..3]) {
        let got = apply("y[I, J] = x[I] ** x[J]", &device.upload(&values).unwrap(), &device);
        for (index, &got) in got.to_ndarray::<f32>().unwrap().indexed_iter() {
            let (base, exponent) = (values[index[0]], values[index[1]]);
            let exact = f64::from(base).powf(exponent.into());
            let want = exact as f32;
            let is_close = got.to_bits().abs_diff(want.to_bits()) <= u32::from(f64::from(want) != exact);
            assert!(is_close || (got.is_nan() && want.is_nan()), "{base:e} ** {exponent:e} is {got:e} on {device}");
        }
    }
}

#[test]
fn vector_casts_between_all_dtypes_equal_the_evaluator() {
    let dtypes = ["bool", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64"];
    // Each number is near a limit of some dtype, or near a tie of some rounding.
    let sizes = (-150..130).flat_map(|power| {
        [1.0, 1.0 - 1e-9, 1.0 + 2f64.powi(-8) + 1e-12, 1.0 + 2f64.powi(-11) + 1e-12]
            .map(|factor| factor * 2f64.powi(power))
    });
    let numbers: Array1<f64> =
        sizes.chain([0.0, 3.5, f64::INFINITY, f64::NAN]).flat_map(|size| [size, -size]).skip(1).collect();
    let reference = Device::open("reference").unwrap();
    for source in dtypes {
        let others: Vec<&str> = dtypes.into_iter().filter(|&dtype| dtype != source).collect();
        let mut statements: String = others.iter().map(|dtype| format!("y_{dtype} = cast(x, {dtype})\n")).collect();
        statements += &format!("output y_{}", others.join(", y_"));
        let x = apply(&format!("y = cast(x, {source})"), &cpu().upload(&numbers).unwrap(), &reference);
        let graph = Program::parse(&statements).unwrap().graph_with([("x", &x)]).unwrap();
        assert_eq!(graph.outputs().len(), others.len());
        let wanted = compile(graph.inputs(), graph.outputs(), &reference).unwrap().run([&x]).unwrap();
        for device in present("vector widths", &BACKENDS[..3]) {
            // Without fusion, each cast has the lanes of its own two dtypes.
            let schedule = Schedule::new(graph.outputs()).and_then(|mut schedule| {
                for output in graph.outputs() {
                    schedule.vectorize(schedule.all_loops(output)?[0])?;
                }
                Ok(schedule)
            });
            let results = build(&schedule.unwrap(), graph.inputs(), &device).unwrap().run([&x]).unwrap();
            for (got, want) in results.iter().zip(&wanted) {
                assert_eq!(difference(got, want, 0.0, 0.0), None, "{source} to {} on {device}", want.dtype());
            }
        }
    }
}

#[test]
fn vector_quotients_and_remainders_of_integers_are_exact() {
    let sizes = [0, 1, 2, 3, 7, 127, 128, 255, 32_767, 65_535, 46_341, i32::MAX - 1, i32::MAX];
    let values: Array1<i32> = sizes.into_iter().flat_map(|size| [size, -size]).chain([i32::MIN]).collect();
    let x = cpu().upload(&values).unwrap();
    for dtype in ["i8", "u8", "i16", "u16", "i32"] {
        let statement =
            format!("a = cast(x, {dtype})\nq[I, J] = a[I] // a[J]\nr[I, J] = a[I] % a[J]\ny = stack([q, r])");
        let want = apply(&statement, &x, &Device::open("reference").unwrap());
        for device in present("vector widths", &BACKENDS[..3]) {
            assert_eq!(difference(&apply(&statement, &x, &device), &want, 0.0, 0.0), None, "{dtype} on {device}");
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

#[test]
fn a_wide_integer_is_rounded_to_bf16_only_once() {
    for (dtype, powers) in [("i32", 8..31), ("u32", 8..32), ("i64", 8..63)] {
        let signs = if dtype == "u32" { &[1_i64][..] } else { &[1, -1] };
        // `tie` is halfway between the power of two, whose last bit is even, and the next `bf16`.
        let around_tie = |power: u32| {
            let (below, step) = (1_i64 << power, 2_i64 << (power - 8));
            let tie = below + step / 2;
            [(tie - 1, below), (tie, below), (tie + 1, below + step)]
        };
        let with_signs = |(given, rounded): (i64, i64)| signs.iter().map(move |sign| (sign * given, sign * rounded));
        let (given, want): (Vec<i64>, Vec<i64>) = powers.flat_map(around_tie).flat_map(with_signs).unzip();
        let x = cpu().upload(&Array1::from(given)).unwrap();
        for device in [cpu(), Device::open("reference").unwrap()] {
            let got = apply(&format!("y = cast(cast(cast(x, {dtype}), bf16), i64)"), &x, &device);
            assert_eq!(Vec::from_iter(got.to_ndarray::<i64>().unwrap()), want, "{dtype} on {device}");
        }
    }
}
