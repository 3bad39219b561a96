//! Tests single operators on every backend, against `ndarray`.

use approx::assert_abs_diff_eq;
use ndarray::{Axis, Slice};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, present, random};

#[test]
fn verify_split() -> Result<()> {
    let data = random((2, 12, 35), 0, 1.0);
    let a = te::placeholder("A", data.shape(), DType::F32)?;
    let cases = [
        (topi::split(&a, 3, 1)?, 1, vec![0, 4, 8, 12]),
        (topi::split(&a, [2, 4], 1)?, 1, vec![0, 2, 4, 12]),
        (topi::split(&a, [5, -7], -1)?, 2, vec![0, 5, 28, 35]),
    ];
    for device in present("verify_split", &BACKENDS) {
        for (parts, axis, edges) in &cases {
            let results =
                build(&schedule::injective(parts, device.target())?, [&a], &device)?.run([device.upload(&data)?])?;
            assert_eq!(results.len(), edges.len() - 1);
            for (got, edge) in results.iter().zip(edges.windows(2)) {
                assert_eq!(
                    got.to_ndarray::<f32>()?,
                    data.slice_axis(Axis(*axis), Slice::from(edge[0]..edge[1])).into_dyn()
                );
            }
        }
    }
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn verify_matmul() -> Result<()> {
    for device in present("verify_matmul", &BACKENDS) {
        for (m, k, n) in [(1, 1, 1), (3, 7, 35), (67, 130, 81)] {
            for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false), (true, true)] {
                let left = random((m, k), 1, 1.0);
                let right = random((k, n), 2, 1.0);
                let stored = [
                    if transpose_a { left.t() } else { left.view() },
                    if transpose_b { right.t() } else { right.view() },
                ];
                let a = te::placeholder("A", stored[0].shape(), DType::F32)?;
                let b = te::placeholder("B", stored[1].shape(), DType::F32)?;
                let c = topi::matmul_with(
                    &a,
                    &b,
                    topi::MatmulOptions::new().transpose_a(transpose_a).transpose_b(transpose_b),
                )?;
                let module = build(&schedule::gemm([c], device.target())?, [a, b], &device)?;
                let got = module.run([device.upload(&stored[0])?, device.upload(&stored[1])?])?;
                assert_abs_diff_eq!(got[0].to_ndarray::<f32>()?, left.dot(&right).into_dyn(), epsilon = 1e-4);
            }
        }
    }
    Ok(())
}

/// Hundreds of threads write each element at once.
#[test]
fn scatters_lose_no_value_that_collides() -> Result<()> {
    let bin_count = 5;
    let values = ndarray::Array1::from_shape_fn(3000, |n| (n as i32 * 7919) % 4001 - 2000);
    let x = te::placeholder("x", values.shape(), DType::I32)?;
    let ones = topi::full(bin_count, 1, DType::I32)?;
    let float_ones = ones.cast(DType::F32)?;
    let greatest = te::scatter_max("greatest", &ones, x.shape(), |[n]| (n % bin_count, x.at(n)))?;
    let least = te::scatter_min("least", &float_ones, x.shape(), |[n]| (n % bin_count, x.at(n)))?;
    // A product of odd numbers never wraps to 0, so it shows every factor.
    let product = te::scatter_prod("product", &ones, x.shape(), |[n]| (n % bin_count, x.at(n) | 1))?;
    let outputs = [greatest, least.cast(DType::I32)?, product];
    let steps: [fn(i32, i32) -> i32; 3] = [i32::max, i32::min, |product, value| product.wrapping_mul(value | 1)];
    for device in present("colliding scatters", &BACKENDS) {
        let results = compile([&x], &outputs, &device)?.run([device.upload(&values)?])?;
        for (got, step) in results.iter().zip(steps) {
            let of_bin = |bin| values.iter().copied().skip(bin).step_by(bin_count).fold(1, step);
            assert_eq!(
                got.to_ndarray::<i32>()?,
                ndarray::Array1::from_shape_fn(bin_count, of_bin).into_dyn(),
                "{device}"
            );
        }
    }
    Ok(())
}
