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
