//! Sorting and selection agree with the standard library's stable sort, by each of their methods.

use std::cmp::Ordering;

use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{cpu, filled, gpus, random_array};

fn compare(a: Scalar, b: Scalar) -> Ordering {
    // An `f64` cannot tell large integers apart.
    if !matches!(a, Scalar::Float(_)) {
        return a.to_i128().cmp(&b.to_i128());
    }
    let is_nan = |value: Scalar| value.to_f64().is_nan();
    a.to_f64().partial_cmp(&b.to_f64()).unwrap_or(is_nan(a).cmp(&is_nan(b)))
}

fn expected_positions(x: &NdArray, count: usize, descending: bool) -> Vec<i64> {
    let &[row_count, length] = x.shape() else { panic!("not a matrix") };
    let values = x.host().unwrap();
    let mut positions = Vec::new();
    for row in 0..row_count {
        let mut order: Vec<usize> = (0..length).collect();
        order.sort_by(|&i, &j| {
            let rising = compare(values.get(row * length + i), values.get(row * length + j));
            if descending { rising.reverse() } else { rising }
        });
        positions.extend(order[..count].iter().map(|&position| position as i64));
    }
    positions
}

/// Rows of distinct values, of a few values, and of the greatest key alone, which the padding has too.
fn hard_rows(length: usize, dtype: DType) -> NdArray {
    let noise = random_array(&[length], dtype, length as u64).host().unwrap();
    let few = [f64::NAN, 0.0, -0.0, 1e-40, f64::INFINITY, -1.0, f64::NEG_INFINITY];
    filled(&[3, length], dtype, |position| match position / length {
        0 => noise.get(position),
        1 => Scalar::Float(few[position * position % 31 % few.len()]),
        _ => Scalar::Float(if dtype.is_float() { f64::NAN } else { f64::INFINITY }),
    })
}

/// Builds for the `declared` length, and runs with each of `lengths`. Without a `count` the whole row is sorted.
fn check(device: &Device, dtype: DType, declared: Size, count: Option<usize>, lengths: &[usize]) -> Result<()> {
    let x = te::placeholder("x", (3, &declared), dtype)?;
    let mut outputs = Vec::new();
    for descending in [false, true] {
        outputs.push(match count {
            Some(count) => topi::topk(&x, count, 1, descending)?.1,
            None => topi::argsort(&x, 1, descending)?,
        });
    }
    let module = compile([&x], outputs, device)?;
    for &length in lengths {
        let rows = hard_rows(length, dtype);
        for (got, descending) in module.run([rows.to_device(device)?])?.iter().zip([false, true]) {
            let got = Vec::from_iter(got.to_ndarray::<i64>()?);
            let want = expected_positions(&rows, count.unwrap_or(length), descending);
            assert!(got == want, "the first {count:?} of {length} {dtype} on {device}, descending: {descending}");
        }
    }
    Ok(())
}

#[test]
fn one_build_sorts_rows_of_any_length() -> Result<()> {
    check(&cpu(), DType::F32, te::var("n"), None, &[0, 1, 2, 256, 257, 1024, 1025, 70_001])
}

#[test]
fn one_build_selects_from_rows_of_any_length() -> Result<()> {
    check(&cpu(), DType::F32, te::var("n"), Some(20), &[20, 256, 257, 640, 641, 70_001])
}

#[test]
fn selection_from_fixed_lengths() -> Result<()> {
    for (length, count) in [(64, 8), (300, 0), (300, 1), (1201, 300), (50_000, 50)] {
        check(&cpu(), DType::F32, length.into(), Some(count), &[length])?;
    }
    Ok(())
}

#[test]
fn every_dtype_sorts() -> Result<()> {
    let evaluator = Device::open("reference")?;
    for &dtype in DType::ALL {
        for length in [9, 300] {
            check(&evaluator, dtype, length.into(), None, &[length])?;
        }
    }
    Ok(())
}

#[test]
fn several_chunks_on_a_gpu() -> Result<()> {
    for device in gpus("sorting", &["cuda"]) {
        check(&device, DType::F16, te::var("n"), None, &[5, 2100])?;
        check(&device, DType::F32, 2100.into(), Some(7), &[2100])?;
    }
    Ok(())
}
