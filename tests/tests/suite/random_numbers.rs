//! Tests the distributions of random numbers, and that they do not depend on where they are drawn.
//!
//! The conformance cases in `philox.jsonl` have the exact values. Each bound here is about five standard deviations.

use ndarray::{Array1, ArrayD, arr0};
use tenweft::prelude::*;
use tenweft_abi::{Limits, Target};
use tenweft_tests::{BACKENDS, cpu, difference, gpus, present};

const SHAPE: [usize; 2] = [1001, 999];

fn run(y: &Tensor, device: &Device) -> Result<NdArray> {
    Ok(compile(Vec::<Tensor>::new(), [y], device)?.run(Vec::<NdArray>::new())?.remove(0))
}

fn drawn(y: Result<Tensor>) -> Result<ArrayD<f64>> {
    run(&y?.cast(DType::F64)?, &cpu())?.to_ndarray()
}

fn mean(values: ArrayD<f64>) -> f64 {
    values.mean().unwrap()
}

#[test]
fn moments_are_those_of_the_distributions() -> Result<()> {
    for dtype in [DType::F16, DType::F32, DType::F64] {
        let uniform = drawn(topi::uniform(SHAPE, 1, dtype))?;
        assert!(uniform.iter().all(|value| (0.0..1.0).contains(value)));
        assert!((mean(uniform.clone()) - 0.5).abs() < 2e-3);
        assert!((mean(uniform.powi(2)) - 1.0 / 3.0).abs() < 2e-3);
        let normal = drawn(topi::normal(SHAPE, 1, dtype))?;
        assert!(mean(normal.clone()).abs() < 5e-3);
        assert!((mean(normal.powi(2)) - 1.0).abs() < 7e-3);
        assert!((mean(normal.powi(4)) - 3.0).abs() < 5e-2);
    }
    let kept = drawn(topi::dropout(topi::full(SHAPE, 1, DType::F32)?, 0.3, 1))?;
    assert!((mean(kept.mapv(|value| f64::from(value == 0.0))) - 0.3).abs() < 2.5e-3);
    assert!((mean(kept) - 1.0).abs() < 3.5e-3);
    Ok(())
}

#[test]
fn neighbours_seeds_and_streams_are_uncorrelated() -> Result<()> {
    let first = drawn(topi::normal(SHAPE, 1, DType::F32))?;
    let elements: Array1<f64> = first.iter().copied().collect();
    for distance in [1, SHAPE[1], 2 * SHAPE[1], 3 * SHAPE[1], 4 * SHAPE[1]] {
        let products = elements.iter().zip(elements.iter().skip(distance)).map(|(a, b)| a * b);
        assert!((products.sum::<f64>() / elements.len() as f64).abs() < 5e-3, "{distance} apart");
    }
    let others =
        [topi::full((), 2, DType::I64)?, topi::full((), 1_i64 << 32 | 1, DType::I64)?, topi::derive_seed(1, 0)?];
    for seed in others {
        assert!(mean(drawn(topi::normal(SHAPE, &seed, DType::F32))? * &first).abs() < 5e-3);
    }
    Ok(())
}

#[test]
fn bits_are_the_same_on_every_device_and_number_of_threads() -> Result<()> {
    let seed = topi::derive_seed(7, 3)?;
    let y = topi::dropout(topi::uniform((131, 203), &seed, DType::F32)?, 0.5, 9)?;
    let want = run(&y, &Device::open("reference")?)?;
    for device in present("random", &BACKENDS[..3]).into_iter().chain(gpus("random", &["cuda", "vulkan", "opencl"])) {
        assert_eq!(difference(&run(&y, &device)?, &want, 0.0, 0.0), None, "{device}");
    }
    for thread_count in [1, 3] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        assert_eq!(difference(&pool.install(|| run(&y, &cpu()))?, &want, 0.0, 0.0), None);
    }
    Ok(())
}

#[test]
fn one_module_draws_other_numbers_for_each_seed() -> Result<()> {
    let seed = te::placeholder("seed", (), DType::I64)?;
    let module = compile([&seed], [topi::random_bits(100, &seed)?], &cpu())?;
    for number in [0, 1, -1_i64] {
        let got = module.run([cpu().upload(&arr0(number))?])?;
        assert_eq!(difference(&got[0], &run(&topi::random_bits(100, number)?, &cpu())?, 0.0, 0.0), None);
    }
    Ok(())
}

#[test]
fn a_gpu_needs_no_64_bit_dtype() -> Result<()> {
    let metal: Target = "metal".parse()?;
    let target = Target::gpu(metal.backend(), metal.threads(), Limits { has_i64: false, ..*metal.limits() });
    let step = te::placeholder("step", (), DType::I32)?;
    let noise = topi::normal(5000, topi::derive_seed(1, &step)?, DType::F32)?;
    let outputs = [topi::dropout(noise, 0.1, &step)?, topi::uniform((3, 50, 70), u64::MAX, DType::F16)?];
    let source = lower(&schedule::auto(&outputs, &target)?, [&step], &target)?.source();
    assert!(!source.contains("i64") && !source.contains("u64"), "{source}");
    Ok(())
}
