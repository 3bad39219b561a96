//! Tests the command on an ONNX model, which `python/tests/test_onnx.py` describes.

use std::fs;

use ndarray::array;
use tenweft::prelude::*;

use crate::sandbox::{Sandbox, assert_fails, cpu, library, printed};

pub fn with_model() -> Result<Sandbox> {
    let sandbox = Sandbox::new("");
    fs::write(sandbox.path("m.onnx"), include_bytes!("../../../python/tests/sums.onnx")).unwrap();
    let inputs = [("x_1", cpu().upload(&array![[1.0_f32, 2.0], [0.0, 0.0]])?), ("axes", cpu().upload(&array![1_i64])?)];
    cpu().save(sandbox.path("in.npz"), inputs)?;
    Ok(sandbox)
}

#[test]
fn a_model_runs_with_its_own_weights_or_with_others() -> Result<()> {
    let sandbox = with_model()?;
    cpu().save(sandbox.path("w.npy"), [("w", cpu().upload(&array![2.0_f32, 3.0])?)])?;
    for (arguments, first) in [("in.npz", 21.0_f32), ("in.npz w.npy", 8.0)] {
        printed(&mut sandbox.command(&format!("run m.onnx -o out.npz -i {arguments}")));
        let saved = cpu().load(sandbox.path("out.npz"))?;
        let (_, y) = saved.iter().find(|(name, _)| name == "y").unwrap();
        assert_eq!(y.to_ndarray::<f32>()?, array![first, 0.0].into_dyn());
    }
    assert_fails(&mut sandbox.command("run m.onnx -i in.npz --size N=3"), 1, &["`x.1`", "f32[3, 2]"]);
    Ok(())
}

#[test]
fn show_tells_what_a_model_takes_and_an_export_has_its_weights() -> Result<()> {
    let sandbox = with_model()?;
    let screen = printed(&mut sandbox.command("show m.onnx -i in.npz"));
    assert!(screen.starts_with("// input  x.1: f32[N, 2]\n// input  axes: i64[1]\n// output y: f32[N]\n"), "{screen}");
    printed(&mut sandbox.command("export m.onnx -i in.npz -o sums"));
    let inputs = [cpu().upload(&array![[1.0_f32, 1.0]])?, cpu().upload(&array![1_i64])?];
    let results = Module::load(sandbox.path(&library("sums")), &cpu())?.run(inputs)?;
    assert_eq!(results[0].to_ndarray::<f32>()?, array![11.0].into_dyn());
    Ok(())
}
