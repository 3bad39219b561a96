//! ONNX models. `tests/checks/conformance` has the checks of every operator, which need the `onnx` package.

mod files;
mod meaning;
mod sizes;
mod writing;

use tenweft::ndarray::Dimension;
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, present};

/// The simulated GPUs are there only for tests whose names have `gpu`.
fn devices(test: &str) -> Vec<Device> {
    present(test, &[&["reference", "cpu"], &BACKENDS[4..]].concat())
}

#[track_caller]
fn assert_holds<D: Dimension>(array: &NdArray, expected: &tenweft::ndarray::Array<f32, D>) {
    assert_eq!(array.to_ndarray::<f32>().unwrap(), expected.view().into_dyn());
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.err().expect("it is refused").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}
