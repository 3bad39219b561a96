//! Control flow, and a model's tensors as parts of a user's graph.

use tenweft::ndarray::{arr0, array};
use tenweft::onnx::{Model, Options};
use tenweft::prelude::*;
use tenweft_tests::cpu;

use super::writing::{BOOL, FLOAT, Graph, INT64};
use super::{assert_holds, assert_refused, devices};

#[test]
fn a_branch_follows_data_on_cpus_and_gpus() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "N").input("c", BOOL, "").node("y = If c");
    let graph = graph.with_graph("then_branch", Graph::default().node("a = Neg x").outputs("a"));
    let graph = graph.with_graph("else_branch", Graph::default().node("b = Add x x").outputs("b"));
    let graph = graph.outputs("y").model()?.graph()?;
    for device in devices("a branch") {
        let module = graph.compile(&device)?;
        let run = |choice: bool| module.run([device.upload(&array![1.0_f32, 2.0])?, device.upload(&arr0(choice))?]);
        assert_holds(&run(true)?[0], &array![-1.0, -2.0]);
        assert_holds(&run(false)?[0], &array![2.0, 4.0]);
    }
    Ok(())
}

#[test]
fn a_loop_stops_at_its_condition_or_its_count() -> Result<()> {
    let body = Graph::default().input("step", INT64, "").input("on", BOOL, "").input("old", FLOAT, "");
    let body = body.node("new = Add old old").node("again = Less new limit").outputs("again new old");
    let graph = Graph::default().input("most", INT64, "").input("limit", FLOAT, "").floats("one", &[], &[1.0]);
    let graph = graph.node("go = Less one limit").node("last all = Loop most go one").with_graph("body", body);
    let module = graph.outputs("last all").model()?.graph()?.compile(&cpu())?;
    let run = |most: i64, limit: f32| module.run([cpu().upload(&arr0(most))?, cpu().upload(&arr0(limit))?]);
    assert_holds(&run(9, 7.0)?[0], &arr0(8.0));
    assert_holds(&run(9, 7.0)?[1], &array![1.0, 2.0, 4.0]);
    assert_holds(&run(2, 7.0)?[1], &array![1.0, 2.0]);
    assert_holds(&run(9, 0.0)?[0], &arr0(1.0));
    Ok(())
}

#[test]
fn a_function_is_written_out_where_it_is_called() -> Result<()> {
    let square = Graph::default().input("a", FLOAT, "").node("b = Mul a a").outputs("b").into_function("Square");
    let graph = Graph::default().input("x", FLOAT, "2").node("b = Square x").node("y = Square b").outputs("y");
    let module = Model::from_bytes(graph.bytes_with(vec![square]))?.graph()?.compile(&cpu())?;
    assert_holds(&module.run([cpu().upload(&array![2.0_f32, 3.0])?])?[0], &array![16.0, 81.0]);
    Ok(())
}

#[test]
fn a_log_probability_near_zero_keeps_its_digits() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "2 2").node("y = LogSoftmax x").outputs("y");
    let module = graph.model()?.graph()?.compile(&cpu())?;
    let y = module.run([cpu().upload(&array![[0.0_f32, -20.0], [3.0, 3.0]])?])?[0].to_ndarray::<f32>()?;
    approx::assert_relative_eq!(y[[0, 0]], -(-20.0_f32).exp(), epsilon = 0.0, max_relative = 1e-5);
    approx::assert_relative_eq!(y[[1, 0]], -(2.0_f32.ln()));
    Ok(())
}

#[test]
fn inner_values_and_weights_are_ordinary_tensors() -> Result<()> {
    let graph = Graph::default().input("x", FLOAT, "N 2").floats("w", &[2, 1], &[1.0, -1.0]);
    let graph = graph.node("scores = MatMul x w").node("y = Relu scores").outputs("y").model()?.graph()?;
    let scores = graph.value("scores")?;
    let shifted = te::compute("shifted", &scores.shape()[0], |[n]| scores.at((n, 0)) + 10)?;
    let gradients = te::grad(&topi::sum(&graph.outputs()[0], .., false)?, graph.params())?;
    let module = compile(graph.inputs(), [&shifted, &gradients[0]], &cpu())?.bind(graph.weights())?;
    let results = module.run([cpu().upload(&array![[5.0_f32, 2.0], [1.0, 3.0]])?])?;
    assert_holds(&results[0], &array![13.0, 8.0]);
    assert_holds(&results[1], &array![[5.0], [2.0]]);
    Ok(())
}

#[test]
fn a_loop_whose_state_grows_is_written_out() -> Result<()> {
    let body = Graph::default().input("step", INT64, "").input("on", BOOL, "").input("old", FLOAT, "M");
    let body = body.node("new = Concat old x").with("axis", 0).outputs("on new");
    let graph = Graph::default().input("x", FLOAT, "N").node("steps = Size x").node("y = Loop steps  x");
    let model = graph.with_graph("body", body).outputs("y").model()?;
    assert_refused(model.graph(), &["`/y` (Loop)", "known number of steps"]);
    let x = cpu().upload(&array![1.0_f32, 2.0])?;
    let module = model.graph_with(&Options::new().example("x", &x)?)?.compile(&cpu())?;
    assert_holds(&module.run([x])?[0], &array![1.0, 2.0, 1.0, 2.0, 1.0, 2.0]);
    Ok(())
}
