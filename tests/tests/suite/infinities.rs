//! Infinities and NaNs reach only the results that depend on them.

use tenweft::prelude::*;
use tenweft_tests::{Problem, cpu, difference, floats, random_array, run_program, usual_devices};

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

#[track_caller]
fn assert_gives(text: &str, arrays: &[(&str, NdArray)], want: &[f64]) {
    for device in usual_devices("infinities") {
        let got = run_program(text, arrays, &device).unwrap().remove(0);
        assert_eq!(difference(&got, &floats(got.shape(), want), 1e-6, 0.0), None, "{text} on {device}");
    }
}

#[test]
fn on_cpus_and_gpus_a_target_of_zero_adds_nothing() {
    let arrays = [("x", floats(&[2, 3], &[1.0, -INF, 1.0])), ("t", floats(&[2, 3], &[1.0, 0.0, 0.0, 0.5, 0.5, 0.0]))];
    assert_gives("y = softmax_cross_entropy(x, t)", &arrays, &[2_f64.ln(), INF]);
    assert_gives("y = grad(softmax_cross_entropy(x, t), [x])", &arrays, &[-0.5, 0.0, 0.5, 0.0, -0.5, 0.5]);
    let finite = [("x", floats(&[2], &[0.0])), ("t", floats(&[2], &[1.0, 0.0]))];
    assert_gives("y = grad(softmax_cross_entropy(x, t), [t])", &finite, &[2_f64.ln()]);
    let padding = [("x", floats(&[2], &[-INF])), ("t", floats(&[2], &[0.0]))];
    assert_gives("y = softmax_cross_entropy(x, t)", &padding, &[0.0]);
    assert_gives("y = grad(softmax_cross_entropy(x, t), [x])", &padding, &[0.0]);
}

#[test]
fn on_cpus_and_gpus_a_windows_gradient_meets_only_its_own_terms() {
    let arrays = |w: &[f64], u: &[f64]| {
        [("x", floats(&[1, 1, 1, 5], &[1.0])), ("w", floats(&[1, 1, 1, 3], w)), ("u", floats(&[u.len()], u))]
    };
    let strided = "y = grad(conv2d(x, w, stride=2) * u, [x])";
    assert_gives(strided, &arrays(&[1.0], &[NAN, 1.0]), &[NAN, NAN, NAN, 1.0, 1.0]);
    assert_gives(strided, &arrays(&[INF, 1.0, 1.0], &[1.0, 1.0]), &[INF, 1.0, INF, 1.0, 1.0]);
    let plain = "y = grad(conv2d(x, w) * u, [x])";
    assert_gives(plain, &arrays(&[1.0, 1.0, -INF], &[1.0, 1.0, 1.0]), &[1.0, 2.0, -INF, -INF, -INF]);
}

/// The gradient by `x`, written as the scatter that it is, has no padding to go wrong.
#[test]
fn on_cpus_and_gpus_tiled_convolutions_keep_infinities_in_place() -> Result<()> {
    for (stride, dilation, size) in [(1, 1, "9"), (2, 1, "9"), (3, 2, "9"), (2, 1, "H")] {
        let places = (9 - 2 * dilation - 1) / stride + 1;
        let inputs = format!("input x: f32[2, 20, {size}, 9], w: f32[6, 20, 3, 3], u: f32[2, 6, {places}, {places}]");
        let derived = format!("{inputs}; y = grad(conv2d(x, w, stride={stride}, dilation={dilation}) * u, [x])");
        let scattered = format!(
            "{inputs}; y = x * 0
            y[N, C, I * {stride} + P * {dilation}, J * {stride} + Q * {dilation}] +=. u[N, F, I, J] * w[F, C, P, Q]"
        );
        let mut arrays = Problem::new(&derived, &[("H", 9)]).arrays;
        for (array, position, value) in [(1, 40, INF), (2, 3, NAN)] {
            let mut values = arrays[array].1.host()?.try_clone()?;
            values.set(position, tenweft_abi::Scalar::Float(value));
            arrays[array].1 = NdArray::from_host(values);
        }
        let arrays: Vec<_> = arrays.iter().map(|(name, array)| (&**name, array.to_device(cpu()).unwrap())).collect();
        let want = run_program(&scattered, &arrays, &Device::open("reference")?)?.remove(0);
        for device in usual_devices("tiled convolutions") {
            let got = run_program(&derived, &arrays, &device)?.remove(0);
            assert_eq!(difference(&got, &want, 1e-5, 1.0), None, "{derived} on {device}");
        }
    }
    Ok(())
}

/// With so many filters, a tile is added to the sum of those before it.
#[test]
fn a_deep_convolution_adds_each_tile_once() -> Result<()> {
    let text = "y = grad(conv2d(x, w, padding=1) * u, [x])";
    let with_one = |shape: &[usize], position: usize, value: f64| {
        let mut values = vec![1.0; shape.iter().product()];
        values[position] = value;
        floats(shape, &values)
    };
    for (in_w, in_u) in [(INF, 1.0), (1.0, NAN)] {
        let arrays = [
            ("x", floats(&[1, 4, 4, 64], &[1.0])),
            ("w", with_one(&[256, 4, 3, 3], 0, in_w)),
            ("u", with_one(&[1, 256, 4, 64], 69, in_u)),
        ];
        let want = run_program(text, &arrays, &Device::open("reference")?)?;
        assert_eq!(difference(&run_program(text, &arrays, &cpu())?[0], &want[0], 0.0, 0.0), None);
    }
    Ok(())
}

#[test]
fn on_cpus_and_gpus_padding_takes_no_share_of_a_tie() {
    let image = [("x", floats(&[1, 1, 2, 2], &[-INF]))];
    assert_gives("y = grad(max_pool2d(x, 2, stride=2, padding=1), [x])", &image, &[1.0]);
    assert_gives("y = grad(max_pool2d(x, 3, stride=3, ceil_mode=true), [x])", &image, &[0.25]);
    let least = "m[I] <= x[I + K - 1].when(I + K >= 1, inf) where I in 2, K in 2; y = grad(m, [x])";
    assert_gives(least, &[("x", floats(&[2], &[INF]))], &[1.5, 0.5]);
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_pools_gradient_is_right_in_every_phase() -> Result<()> {
    let x = [("x", random_array(&[2, 3, 11, 37], DType::F32, 0))];
    for pool in ["max_pool2d(x, 3, 2, 1)", "max_pool2d(x, 4, 3, ceil_mode=true)", "avg_pool2d(x, 3, 2)"] {
        for declaration in ["", "input x: f32[N, 3, H, W];"] {
            let text = format!("{declaration} p = {pool}; y = grad(p * p, [x])");
            let want = run_program(&text, &x, &Device::open("reference")?)?;
            assert_eq!(difference(&run_program(&text, &x, &cpu())?[0], &want[0], 1e-5, 1.0), None, "{text}");
        }
    }
    Ok(())
}
