//! Sizes that a model leaves open, that an input decides, or that come from data.

use std::process::Command;

use tenweft::ndarray::{Array2, arr0, array};
use tenweft::onnx::Options;
use tenweft::prelude::*;
use tenweft_runtime::CCompiler;
use tenweft_tests::cpu;

use super::writing::{FLOAT, Graph, INT64};
use super::{assert_holds, assert_refused, devices};

/// Doubles the number of rows, in the way that exporters compute a shape.
fn halving_rows() -> Graph {
    let graph = Graph::default().input("x", FLOAT, "rows 4").integers("first", &[1], &[0]).integers("two", &[1], &[2]);
    let graph = graph.node("shape = Shape x").node("rows = Gather shape first").node("more = Mul rows two");
    graph.node("new = Concat more two").with("axis", 0).node("y = Reshape x new").outputs("y")
}

#[test]
fn shape_arithmetic_gives_run_time_sizes() -> Result<()> {
    let graph = halving_rows().model()?.graph()?;
    assert_eq!(graph.outputs()[0].shape(), [te::var("rows") * 2, 2.into()]);
    let module = graph.compile(&cpu())?;
    for rows in [1, 5] {
        assert_eq!(module.run([cpu().zeros([rows, 4], DType::F32)?])?[0].shape(), [2 * rows, 2]);
    }
    Ok(())
}

#[test]
fn a_dimension_can_be_fixed_by_name() -> Result<()> {
    let model = halving_rows().model()?;
    assert_eq!(model.graph_with(&Options::new().size("rows", 3))?.outputs()[0].shape(), [6.into(), 2.into()]);
    assert_refused(model.graph_with(&Options::new().size("row", 3)), &["`row`", "rows"]);
    Ok(())
}

#[test]
fn an_input_that_decides_an_axis_is_checked_at_each_call() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "2 2").input("axes", INT64, "1").node("y = ReduceSum x axes");
    let model = graph.outputs("y").model()?;
    assert_refused(model.graph(), &["`/y`", "supply an array"]);
    let x = cpu().upload(&array![[1.0_f32, 2.0], [3.0, 4.0]])?;
    let axes = cpu().upload(&array![1_i64])?;
    let module = model.graph_with(&Options::new().example("axes", &axes)?)?.compile(&cpu())?;
    assert_holds(&module.run([&x, &axes])?[0], &array![[3.0], [7.0]]);
    assert_refused(module.run([x, cpu().upload(&array![0_i64])?]), &["`axes`", "built for its value [1]"]);
    Ok(())
}

/// The elements that are not 0, each times its position among those.
fn weighted_nonzeros() -> Graph {
    let graph = Graph::default().input("x", FLOAT, "N").floats("zero", &[], &[0.0]).floats("one", &[], &[1.0]);
    let graph = graph.node("places = NonZero x").node("kept = Gather x places").node("count = Size kept");
    graph.node("end = CastLike count one").node("steps = Range zero end one").node("y = Mul kept steps").outputs("y")
}

fn assert_weighs_nonzeros(module: &Module, device: &Device) -> Result<()> {
    let run = |x: [f32; 4]| Ok::<_, Error>(module.run([device.upload(&tenweft::ndarray::arr1(&x))?])?.remove(0));
    assert_holds(&run([0.0, 5.0, 0.0, 7.0])?, &array![[0.0, 7.0]]);
    assert_holds(&run([1.0, 2.0, 3.0, 4.0])?, &array![[0.0, 2.0, 6.0, 12.0]]);
    assert_holds(&run([0.0; 4])?, &Array2::zeros((1, 0)));
    Ok(())
}

#[test]
fn sizes_come_from_data_on_cpus_and_gpus() -> Result<()> {
    for device in devices("sizes from data") {
        assert_weighs_nonzeros(&weighted_nonzeros().model()?.graph()?.compile(&device)?, &device)?;
    }
    Ok(())
}

#[test]
fn an_exported_library_measures_sizes_too() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let library = weighted_nonzeros().model()?.graph()?.compile(&cpu())?.export(folder.path().join("weigh"))?;
    assert_weighs_nonzeros(&Module::load(library, &cpu())?, &cpu())?;

    let program = r#"
        #include "weigh.h"
        int main(void) {
            float data[] = {0, 5, 0, 7}, results[2];
            int64_t length = 4, shape[2];
            DLTensor x = {.data = data, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLFloat, 32, 1}, .shape = &length};
            DLTensor y = {.data = results, .ndim = 2, .shape = shape};
            if (weigh_shapes(&x, &y) || shape[1] != 2 || weigh(&x, &y) || results[1] != 7) return 1;
            data[0] = 1;
            return weigh(&x, &y) != TENWEFT_INVALID;
        }"#;
    std::fs::write(folder.path().join("main.c"), program).unwrap();
    let compiler = CCompiler::find()?;
    let mut link = Command::new(compiler.program());
    link.args(["main.c", &compiler.platform()?.static_library("weigh"), "-o", "main.exe"]);
    link.args(cfg!(target_os = "linux").then_some(["-lm", "-ldl", "-pthread"]).into_iter().flatten());
    assert!(link.current_dir(&folder).status().unwrap().success());
    assert!(Command::new(folder.path().join("main.exe")).status().unwrap().success());
    Ok(())
}

#[test]
fn a_negative_size_from_data_is_an_error() -> Result<()> {
    let graph = Graph::default().input("shape", INT64, "1").input("x", FLOAT, "").node("y = Expand x shape");
    let module = graph.outputs("y").model()?.graph()?.compile(&cpu())?;
    let run = |length: i64| module.run([cpu().upload(&array![length])?, cpu().upload(&arr0(2.0_f32))?]);
    assert_holds(&run(3)?[0], &array![2.0, 2.0, 2.0]);
    assert_refused(run(-3), &["/y"]);
    Ok(())
}

#[test]
fn a_shape_from_data_may_have_a_zero_or_a_minus_one() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "N 6").input("shape", INT64, "3").node("y = Reshape x shape");
    let module = graph.outputs("y").model()?.graph()?.compile(&cpu())?;
    for (target, expected) in [([0_i64, -1, 2], [4, 3, 2]), ([2, 0, 2], [2, 6, 2]), ([-1, 1, 3], [8, 1, 3])] {
        let inputs = [cpu().zeros([4, 6], DType::F32)?, cpu().upload(&tenweft::ndarray::arr1(&target))?];
        assert_eq!(module.run(inputs)?[0].shape(), expected);
    }
    Ok(())
}

#[test]
fn a_size_that_f32_rounds_is_rounded_as_its_value_is() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "N").floats("new", &[], &[16000.0]).floats("old", &[], &[44100.0]);
    let graph =
        graph.node("shape = Shape x").node("n = CastLike shape new").node("a = Mul n new").node("b = Div a old");
    let graph = graph.node("length = CastLike b shape").node("y = ConstantOfShape length").outputs("y");
    let module = graph.model()?.graph()?.compile(&cpu())?;
    // In exact arithmetic the length would be 48,800.
    assert_eq!(module.run([cpu().zeros(134_505, DType::F32)?])?[0].shape(), [48_799]);
    Ok(())
}

#[test]
fn a_branch_may_ask_whether_anything_was_found() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "2").integers("zero", &[], &[0]).node("places = NonZero x");
    let graph = graph.node("count = Size places").node("has_any = Greater count zero").node("y = If has_any");
    let graph = graph.with_graph("then_branch", Graph::default().node("a = Neg x").outputs("a"));
    let graph = graph.with_graph("else_branch", Graph::default().node("b = Exp x").outputs("b"));
    let module = graph.outputs("y").model()?.graph()?.compile(&cpu())?;
    assert_holds(&module.run([cpu().upload(&array![0.0_f32, 3.0])?])?[0], &array![0.0, -3.0]);
    assert_holds(&module.run([cpu().upload(&array![0.0_f32, 0.0])?])?[0], &array![1.0, 1.0]);
    Ok(())
}

#[test]
fn a_weight_that_decides_a_shape_keeps_its_value() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "1").floats("scales", &[1], &[2.0]).floats("gain", &[1], &[3.0]);
    let graph = graph.node("wide = Resize x  scales").node("a = Mul wide scales").node("y = Mul a gain").outputs("y");
    let graph = graph.model()?.graph()?;
    let x = cpu().upload(&array![1.0_f32])?;
    // An inner value carries the model's checks, and is still what the outputs are made from.
    let gradients = te::grad(&graph.outputs()[0], [graph.value("wide")?])?;
    let module = compile(graph.inputs(), [&graph.outputs()[0], &gradients[0]], &cpu())?;
    assert_holds(&module.bind(graph.weights())?.run([&x])?[1], &array![6.0, 6.0]);
    assert_refused(
        module.bind([("scales", &x), ("gain", &x)]).and_then(|bound| bound.run([&x])),
        &["`scales` decides"],
    );
    Ok(())
}
