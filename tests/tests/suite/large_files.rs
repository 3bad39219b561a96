//! Tests array files that are mapped, sharded, or too large to copy without need.

use std::fs;
use std::path::Path;

use ndarray::Array1;
use tenweft::prelude::*;
use tenweft_tests::{cpu, difference, floats, in_own_process, status_bytes};

/// A file with this many `f32` is large enough to be mapped.
const LARGE: usize = 4 << 20;

fn large(value: f32) -> Result<NdArray> {
    cpu().upload(&Array1::from_elem(LARGE, value))
}

#[test]
fn loading_touches_nothing_and_saving_copies_nothing() -> Result<()> {
    in_own_process("large_files::loading_touches_nothing_and_saving_copies_nothing", &[], || {
        let array = large(2.0)?;
        let before = status_bytes("VmHWM");
        for name in ["many.safetensors", "many.npz"] {
            cpu().save(name, ["a", "b", "c", "d"].map(|name| (name, &array)))?;
        }
        cpu().save("one.npy", [("one", &array)])?;
        let loaded = [cpu().load("many.safetensors")?, cpu().load("one.npy")?];
        assert!(status_bytes("VmHWM") - before < LARGE);
        for (name, mapped) in loaded.iter().flatten() {
            assert_eq!(mapped.to_ndarray::<f32>()?, array.to_ndarray::<f32>()?, "{name}");
        }
        Ok(())
    })
}

#[test]
fn arrays_keep_their_values_whatever_happens_to_their_file() -> Result<()> {
    let graph = Program::parse(&format!("input i: i64[1]; param x: f32[{LARGE}]; y = take(x, i, 0)"))?.graph()?;
    let module = compile(graph.inputs(), graph.outputs(), &cpu())?;
    let changes: [fn(&Path); 4] = [
        |path| cpu().save(path, [("x", large(2.0).unwrap())]).unwrap(),
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, "short").unwrap(),
        |path| fs::write(path, vec![0; 5 * LARGE]).unwrap(),
    ];
    let folder = tempfile::tempdir().unwrap();
    for (change, name) in changes.iter().flat_map(|change| [(change, "x.safetensors"), (change, "x.npy")]) {
        let path = folder.path().join(name);
        cpu().save(&path, [("x", large(1.0)?)])?;
        let (_, x) = cpu().load(&path)?.remove(0);
        let bound = module.bind([("x", &x)])?;
        change(&path);
        assert_eq!(bound.run([cpu().zeros(1, DType::I64)?])?[0].item::<f32>()?, 1.0);
        // Each copy gives the pages back, which must not lose their contents.
        for _ in 0..2 {
            assert!(x.to_ndarray::<f32>()?.iter().all(|&value| value == 1.0));
        }
    }
    Ok(())
}

/// Linux gives no lease on a file that is open for writing.
#[test]
fn the_arrays_of_a_file_that_is_being_written_are_copied() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.safetensors");
    cpu().save(&path, [("x", large(1.0)?)])?;
    let writer = fs::File::options().write(true).open(&path).unwrap();
    let (_, x) = cpu().load(&path)?.remove(0);
    writer.set_len(0).unwrap();
    assert!(x.to_ndarray::<f32>()?.iter().all(|&value| value == 1.0));
    Ok(())
}

#[test]
fn a_mapped_array_can_be_filled_without_changing_its_file() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    cpu().save(&path, [("x", large(1.0)?)])?;
    let mut outputs = [cpu().load(&path)?.remove(0).1];
    let x = te::placeholder("x", LARGE, DType::F32)?;
    compile([&x], [&x * 3.0], &cpu())?.run_into([&cpu().load(&path)?[0].1], &mut outputs)?;
    assert_eq!(outputs[0].to_ndarray::<f32>()?, large(3.0)?.to_ndarray::<f32>()?);
    assert_eq!(cpu().load(&path)?[0].1.to_ndarray::<f32>()?, large(1.0)?.to_ndarray::<f32>()?);
    Ok(())
}

#[test]
fn shards_load_through_their_index() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let index = folder.path().join("model.safetensors.index.json");
    let one = |value: f64| floats(&[1], &[value]);
    cpu().save(folder.path().join("1.safetensors"), [("a", one(1.0)), ("b", one(9.0))])?;
    cpu().save(folder.path().join("2.safetensors"), [("b", one(2.0))])?;
    let write_index = |b_file: &str| {
        let map = format!(r#"{{"a": "1.safetensors", "b": "{b_file}"}}"#);
        fs::write(&index, format!("\u{feff}{{\"metadata\": {{}},\r\n\"weight_map\": {map}}}")).unwrap();
    };
    write_index("2.safetensors");
    let [(_, a), (_, b)] = &cpu().load(&index)?[..] else { panic!("expected two arrays") };
    assert_eq!([difference(a, &one(1.0), 0.0, 0.0), difference(b, &one(2.0), 0.0, 0.0)], [None, None]);
    for (file, words) in [
        ("3.safetensors", "3.safetensors: No such file"),
        ("../2.safetensors", "outside"),
        ("i.json", "not a .safetensors"),
    ] {
        write_index(file);
        let message = cpu().load(&index).unwrap_err().to_string();
        assert!(message.contains(words) && message.contains("`b`"), "{message}");
    }
    Ok(())
}

/// The table's zeros take no memory until they are read, but the library and its object file are written whole.
#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn a_library_may_hold_more_than_2_gib() -> Result<()> {
    const ROWS: usize = (1 << 19) + 1000;
    let table = te::constant(&cpu().zeros((ROWS, 1024), DType::F32)?)?;
    let ends = te::constant(&floats(&[2], &[3.0, 4.0]))?;
    let x = te::placeholder("x", 2, DType::F32)?;
    let y = te::compute("y", 2, |[i]| x.at(i) * ends.at(i) + table.at((ROWS - 1, i)))?;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    compile([&x], [&y], &cpu())?.export(folder.path().join("large"))?;
    let main = r#"#include "large.h"
        int main(void) {
            float x[] = {1, 2}, y[2];
            int64_t shape[] = {2};
            DLTensor in = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape}, out = {y, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape};
            return large(&in, &out) != 0 || y[0] != 3 || y[1] != 8;
        }"#;
    fs::write(folder.path().join("main.c"), main).unwrap();
    let script = "cc main.c -L. -llarge -Wl,-rpath,. && ./a.out";
    assert!(std::process::Command::new("sh").args(["-c", script]).current_dir(&folder).status().unwrap().success());
    Ok(())
}
