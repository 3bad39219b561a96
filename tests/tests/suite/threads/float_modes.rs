//! Tests results under x86-64's other floating-point modes.

use std::arch::asm;

use ndarray::Array1;
use tenweft::half::f16;
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, cpu, difference, present};

/// These are values of the register MXCSR.
const USUAL: u32 = 0x1f80;
const FLUSHING: u32 = USUAL | 0x8040;
const ROUNDING_DOWN: u32 = USUAL | 0x2000;
const ROUNDING_UP: u32 = USUAL | 0x4000;

fn run_in_mode(mode: u32, module: &Module, input: &NdArray) -> Result<NdArray> {
    // SAFETY: the mode is valid, and while it is not the usual one only kernels compute with floats.
    let set = |mode: u32| unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode) };
    set(mode);
    let outputs = module.run([input]);
    set(USUAL);
    Ok(outputs?.remove(0))
}

fn module_of(statement: &str, input: &NdArray, device: &Device) -> Result<Module> {
    let graph = Program::parse(statement)?.graph_with([("x", input)])?;
    compile(graph.inputs(), graph.outputs(), device)
}

#[test]
fn every_thread_of_a_call_flushes_if_the_caller_does() -> Result<()> {
    let x = cpu().upload(&Array1::from_elem(1 << 22, f32::MIN_POSITIVE))?;
    let module = module_of("y = x * 0.5", &x, &cpu())?;
    for _ in 0..5 {
        for (mode, expected) in [(USUAL, f32::MIN_POSITIVE / 2.0), (FLUSHING, 0.0)] {
            assert!(run_in_mode(mode, &module, &x)?.to_ndarray::<f32>()?.iter().all(|&value| value == expected));
        }
    }
    Ok(())
}

#[test]
fn the_switch_flushes_in_kernels_and_nowhere_else() -> Result<()> {
    let subnormal = f32::MIN_POSITIVE / 2.0;
    for length in [1, 1 << 22] {
        let x = cpu().upload(&Array1::from_elem(length, subnormal))?;
        let module = module_of("y = x * 4", &x, &cpu())?;
        for (flushes, expected) in [(true, 0.0), (false, subnormal * 4.0)] {
            tenweft::set_flush_subnormals(flushes);
            assert!(module.run([&x])?[0].to_ndarray::<f32>()?.iter().all(|&value| value == expected));
            assert_ne!(std::hint::black_box(subnormal) * 4.0, 0.0);
        }
    }
    Ok(())
}

#[test]
fn f16_casts_are_the_same_in_every_mode() -> Result<()> {
    let halves: Array1<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    // The inputs are each value, and the points a quarter, a half and three quarters of a subnormal's step beyond it.
    let near = |half: &f16| [0.0, 0.25, 0.5, 0.75].map(|part| half.to_f32() + part / (1 << 24) as f32);
    let singles: Array1<f32> = halves.iter().flat_map(near).collect();
    let casts = [("y = cast(x, f32)", cpu().upload(&halves)?), ("y = cast(x, f16)", cpu().upload(&singles)?)];
    for (statement, x) in &casts {
        let want = module_of(statement, x, &Device::open("reference")?)?.run([x])?.remove(0);
        for device in present("vector widths", &BACKENDS[..3]) {
            let module = module_of(statement, x, &device)?;
            for mode in [USUAL, FLUSHING, ROUNDING_DOWN, ROUNDING_UP] {
                let got = run_in_mode(mode, &module, x)?;
                assert_eq!(difference(&got, &want, 0.0, 0.0), None, "{statement} on {device} in mode {mode:#x}");
            }
        }
    }
    Ok(())
}
