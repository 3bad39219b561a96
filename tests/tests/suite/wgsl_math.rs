//! Tests the arithmetic and the functions that WGSL's dialect brings itself.

use ndarray::Array1;
use tenweft::prelude::*;
use tenweft_tests::{difference, present};

/// The outputs on `device`, each beside the evaluator's.
fn both(text: &str, arrays: &[(&str, NdArray)], device: &Device) -> Vec<(String, NdArray, NdArray)> {
    let graph = Program::parse(text).unwrap().graph_with(arrays.iter().map(|(name, array)| (name, array))).unwrap();
    let [got, want] = [device, &Device::open("reference").unwrap()].map(|device| {
        let named = |input: &Tensor| {
            arrays.iter().find(|(name, _)| *name == input.name()).unwrap().1.to_device(device).unwrap()
        };
        compile(graph.inputs(), graph.outputs(), device).unwrap().run(graph.inputs().iter().map(named)).unwrap()
    });
    graph.output_names().iter().zip(got).zip(want).map(|((name, got), want)| (name.clone(), got, want)).collect()
}

/// Gives all pairs of some edge values, and seeded values from a wide and from a narrow range of magnitudes.
fn operands() -> [Array1<f32>; 2] {
    let edges =
        [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 0.1, 1e-37, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let noise = |seed| tenweft_tests::random(4000, seed, 1.0);
    let spread = |seed| noise(seed) * noise(seed + 1).mapv(|exponent| (exponent * 80.0).exp());
    let pairs = edges.iter().flat_map(|&a| edges.map(|b| [a, b]));
    [0, 1].map(|side| {
        let seed = 10 * side as u64;
        pairs.clone().map(|pair| pair[side]).chain(spread(seed)).chain(noise(seed + 2) * 20.0).collect()
    })
}

#[test]
fn emulated_f64_has_every_bit() {
    // Three parts of 24 bits each show all of a value, and the powers reach overflow and subnormals.
    let values = [
        "p / q",
        "p * q / 3 + q / 7",
        "sqrt(abs(p) / 3) - q",
        "maximum(p / 3, q / 3) - minimum(p / 7, q / 7)",
        "(p / 3 * 1e-300) * 1e300",
        "(p / 3 * 1e290) / 1e290",
        "cast(cast(a, i64), f64) / cast(cast(b, i32), f64)",
        "cast(cast(a, u64), f64) / cast(cast(b, u32), f64)",
        "cast(cast(p / 3, i64), f64) + cast(cast(q / 3, f16), f64)",
    ];
    for device in present("emulated f64", &["vulkan:portable"]) {
        let [a, b] = operands().map(|values| device.upload(&values).unwrap());
        let arrays = [("a", a), ("b", b)];
        for value in values {
            // A product that is read twice is not fused with a sum.
            let text = format!(
                "p = cast(a, f64); q = cast(b, f64); v = {value}; high = cast(v, f32); r = v - cast(high, f64)
                middle = cast(r * 16777216, f32); low = cast((r - cast(middle, f64) / 16777216) * 1e14, f32); output high, middle, low"
            );
            for (name, got, want) in both(&text, &arrays, &device) {
                assert_eq!(difference(&got, &want, 0.0, 0.0), None, "{name} of {value}");
            }
        }
    }
}

#[test]
fn functions_of_f32_and_f64_are_accurate() {
    let unary = "exp expm1 log log1p sqrt tanh erf sin cos tan asin acos atan";
    for device in present("WGSL's functions", &["vulkan"]) {
        for (dtype, epsilon, least) in [("f32", f32::EPSILON.into(), 1e-31), ("f64", f64::EPSILON, 1e-290)] {
            let [a, b] = operands().map(|values| device.upload(&values).unwrap());
            let arrays = [("a", a), ("b", b)];
            let calls = unary.split(' ').map(|name| (format!("{name}(p)"), 8.0));
            let others = [
                // In `f64` a sum has a fraction even where it is large.
                ("floor(p + q)", 0.0),
                ("ceil(p + q)", 0.0),
                ("round(p + q)", 0.0),
                ("trunc(p + q)", 0.0),
                ("p % q", 1.0),
                ("p // q", 1.0),
                ("p ** q", 200.0),
                ("abs(p) ** q", 200.0),
                ("sin(p * p * p * p * p * p * p)", 8.0),
            ];
            for (value, ulps) in calls.chain(others.map(|(value, ulps)| (value.to_owned(), ulps))) {
                let text = format!("p = cast(a, {dtype}); q = cast(b, {dtype}); y = {value}; output y");
                let (_, got, want) = both(&text, &arrays, &device).remove(0);
                assert_eq!(difference(&got, &want, ulps * epsilon, least / epsilon), None, "{value} of {dtype}");
            }
        }
    }
}
