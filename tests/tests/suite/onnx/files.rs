//! Files that are damaged, that use too much, or that have data beside them.

use std::fs;
use std::path::Path;

use tenweft::ndarray::array;
use tenweft::onnx::Model;
use tenweft::prelude::*;
use tenweft_onnx::proto;
use tenweft_tests::cpu;

use super::writing::{BOOL, FLOAT, Graph, empty_tensor};
use super::{assert_holds, assert_refused};

fn of_vector() -> Graph {
    Graph::default().input("x", FLOAT, "2")
}

#[test]
fn one_error_lists_all_that_is_not_supported() {
    let graph = of_vector().node("a = Det x").node("b = Det a").node("c = Relu b").with("slope", 1).node("y = Frob c");
    let words = ["Det, in `/a` and 1 other", "the attribute `slope` of Relu, in `/c`", "Frob, in `/y`"];
    assert_refused(graph.outputs("y").model(), &words);
}

#[test]
fn an_error_names_its_node() -> Result<()> {
    let model = of_vector().floats("w", &[3], &[1.0; 3]).node("y = Add x w").outputs("y").model()?;
    assert_refused(model.graph(), &["node `/y` (Add)", "f32[2]", "f32[3]"]);
    Ok(())
}

#[test]
fn a_damaged_file_is_refused() {
    let bytes = of_vector().floats("w", &[2], &[1.0; 2]).node("y = Add x w").outputs("y").bytes();
    assert_refused(Model::from_bytes([]), &["empty"]);
    for length in 1..bytes.len() {
        assert_refused(Model::from_bytes(&bytes[..length]), &["truncated"]);
    }
    assert_refused(Model::from_bytes("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"), &["Git LFS"]);
    assert_refused(of_vector().node("a = Add x y").node("y = Neg a").outputs("y").model(), &["cycle"]);
    assert_refused(of_vector().node("y = Add x w").outputs("y").model(), &["`w`", "nothing defines"]);
    assert_refused(of_vector().floats("w", &[1 << 40], &[1.0]).outputs("w").model(), &["1 element"]);
}

#[test]
fn nesting_has_a_limit() {
    let innermost = || Graph::default().node("y0 = Neg x").outputs("y0");
    let nested = (1..32).fold(innermost(), |inner, depth| {
        let branching = Graph::default().node(&format!("y{depth} = If c")).with_graph("then_branch", inner);
        branching.with_graph("else_branch", innermost()).outputs(&format!("y{depth}"))
    });
    assert_refused(nested.input("x", FLOAT, "2").input("c", BOOL, "").model(), &["nested more than 30 deep"]);

    let calls_itself = || of_vector().node("y = Again x").outputs("y");
    let bytes = calls_itself().bytes_with(vec![calls_itself().into_function("Again")]);
    assert_refused(Model::from_bytes(bytes), &["`Again` calls itself"]);
}

fn with_external_data(folder: &Path, location: &str) -> Result<Model> {
    let entry = |(key, value): (&str, &str)| proto::Entry { key: key.to_owned(), value: value.to_owned() };
    let external_data = [("location", location), ("offset", "4")].map(entry).into();
    let weight = proto::Tensor { external_data, is_external: true, ..empty_tensor("w", FLOAT, &[1000]) };
    let graph = of_vector().initializer(weight).node("total = ReduceSum w").node("y = Mul x total").outputs("y");
    fs::write(folder.join("model.onnx"), graph.bytes()).unwrap();
    Model::load(folder.join("model.onnx"))
}

#[test]
fn external_data_comes_only_from_the_folder_of_the_model() -> Result<()> {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("model");
    let data = [9.0_f32.to_le_bytes().to_vec(), 1.0_f32.to_le_bytes().repeat(1000)].concat();
    let outside = parent.path().join("outside");
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, &data).unwrap();
    fs::write(folder.join("whole"), &data).unwrap();
    fs::write(folder.join("short"), &data[..4000]).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();

    let module = with_external_data(&folder, "whole")?.graph()?.compile(&cpu())?;
    assert_holds(&module.run([cpu().upload(&array![1.0_f32, 2.0])?])?[0], &array![1000.0, 2000.0]);
    assert_refused(with_external_data(&folder, "short"), &["`short` is truncated"]);
    assert_refused(with_external_data(&folder, "absent"), &["`absent` cannot be opened"]);
    // Windows lets few users make a link.
    for location in ["../outside", outside.to_str().unwrap()].into_iter().chain(cfg!(unix).then_some("link")) {
        assert_refused(with_external_data(&folder, location), &["outside the model's folder"]);
    }
    Ok(())
}

#[test]
fn names_stay_text() -> Result<()> {
    let name = "*/\"\n#error\\";
    let graph = Graph::default().input(name, FLOAT, &format!("{}N", name.replace('\n', "")));
    let graph = graph.node(&format!("{name}y = Neg {name}")).outputs(&format!("{name}y"));
    let folder = tempfile::tempdir().unwrap();
    let library = graph.model()?.graph()?.compile(&cpu())?.export(folder.path().join("odd"))?;
    let module = Module::load(library, &cpu())?;
    assert_holds(&module.run([cpu().upload(&array![1.0_f32, -2.0])?])?[0], &array![-1.0, 2.0]);
    Ok(())
}
