//! Tests reading and writing array files.

use std::fs;
use std::path::{Path, PathBuf};

use ndarray::array;
use tenweft::prelude::*;
use tenweft_tests::{cpu, difference, random_array};

#[test]
fn every_dtype_and_rank_survives_every_format() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for extension in ["npy", "npz", "safetensors"] {
        let path = folder.path().join(format!("größe.{extension}"));
        for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::BF16 || extension == "safetensors") {
            for shape in [&[][..], &[0, 2], &[3], &[2, 3, 4]] {
                let array = random_array(shape, dtype, 0);
                cpu().save(&path, [("größe", &array)])?;
                let [(name, loaded)] = &cpu().load(&path)?[..] else { panic!("expected one array") };
                assert_eq!((name.as_str(), difference(loaded, &array, 0.0, 0.0)), ("größe", None));
            }
        }
    }
    Ok(())
}

const WRITTEN_BY_OTHERS: [&str; 9] = [
    "python-2.npy",
    "fortran.npy",
    "big-endian.npy",
    "version-2.npy",
    "version-3.npy",
    "plain.npz",
    "compressed.npz",
    "metadata.safetensors",
    "unaligned.safetensors",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/fixtures/arrays").join(name)
}

#[test]
fn files_as_numpy_and_safetensors_write_them_load() -> Result<()> {
    let want = ndarray::Array::from_iter((0..24_u8).map(f32::from)).into_shape_with_order(vec![2, 3, 4]).unwrap();
    for file in WRITTEN_BY_OTHERS {
        let arrays = cpu().load(fixture(file))?;
        assert!(arrays.iter().any(|(_, array)| array.dtype() == DType::F32), "{file}");
        for (name, array) in arrays {
            match &*name {
                "scalar" => assert_eq!((array.shape(), array.item::<i64>()?), (&[][..], 7)),
                "empty" => assert_eq!(format!("{array:?}"), "f16[0, 3]"),
                "byte" => assert_eq!(array.item::<u8>()?, 1),
                _ => assert_eq!(array.to_ndarray::<f32>()?, want, "{file}"),
            }
        }
    }
    Ok(())
}

#[test]
fn a_cut_misnamed_or_foreign_file_names_itself() {
    let folder = tempfile::tempdir().unwrap();
    let assert_refused = |name: &str, bytes: &[u8], causes: &[&str]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        let message = cpu().load(folder.path().join(name)).unwrap_err().to_string();
        assert!(message.contains(name) && causes.iter().any(|cause| message.contains(cause)), "{message}");
    };
    for file in WRITTEN_BY_OTHERS {
        let bytes = fs::read(fixture(file)).unwrap();
        for length in 0..bytes.len() {
            assert_refused(file, &bytes[..length], &["not a whole", "truncated", "is empty"]);
        }
        for extension in ["npy", "npz", "safetensors"].into_iter().filter(|extension| !file.ends_with(extension)) {
            let cause = if file.ends_with("safetensors") { "not a whole" } else { "another extension" };
            assert_refused(&format!("misnamed.{extension}"), &bytes, &[cause]);
        }
    }
    assert_refused("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", &["LFS pointer"]);
    for (file, cause) in [("pickled.npy", "pickled"), ("complex.npy", "c8"), ("torch.pt", "extension must be")] {
        assert_refused(file, &fs::read(fixture(file)).unwrap(), &[cause]);
    }
}

#[test]
fn names_that_would_not_load_are_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    let x = random_array(&[2], DType::F32, 0);
    for (file, second, cause) in [
        ("a.npz", "x", "two arrays"),
        ("a.safetensors", "x", "two arrays"),
        ("a.safetensors", "__metadata__", "reserves"),
    ] {
        let message = cpu().save(folder.path().join(file), [("x", &x), (second, &x)]).unwrap_err().to_string();
        assert!(message.contains(cause) && !folder.path().join(file).exists(), "{message}");
    }
}

fn load_npy(header: &str, data: &[u8]) -> Result<NdArray> {
    let folder = tempfile::tempdir().unwrap();
    let bytes =
        [b"\x93NUMPY\x01\x00", &(header.len() as u16 + 1).to_le_bytes()[..], header.as_bytes(), b"\n", data].concat();
    fs::write(folder.path().join("x.npy"), bytes).unwrap();
    Ok(cpu().load(folder.path().join("x.npy"))?.remove(0).1)
}

#[test]
fn fortran_order_and_big_endian_load() -> Result<()> {
    let array =
        load_npy("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0])?;
    assert_eq!(array.to_ndarray::<i16>()?, array![[1, 2, 3], [4, 5, 256]].into_dyn());
    Ok(())
}

#[test]
fn a_bad_file_names_itself_and_the_cause() {
    for (dtype, shape, cause) in [
        ("<f4", "(3,)", "truncated"),
        ("<f4", "(1000000, 1000000)", "truncated"),
        ("|O", "(1,)", "pickled"),
        ("<c8", "(1,)", "c8"),
        ("<f4", "(4294967296, 4294967296)", "memory"),
    ] {
        let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}, }}");
        let message = load_npy(&header, &[0; 8]).unwrap_err().to_string();
        assert!(message.contains("x.npy") && message.contains(cause), "{message}");
    }
}
