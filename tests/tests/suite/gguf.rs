//! Tests `.gguf` files. `tests/checks/fixtures/gguf_fixtures.py` wrote the fixture, and the package `gguf` decoded its tensors.

use std::fs;

use tenweft::gguf::{File, Value};
use tenweft::prelude::*;
use tenweft_tests::{cpu, difference, usual_devices};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/fixtures/blocks.gguf");

#[test]
fn every_type_decodes_to_the_same_bits_as_in_python() -> Result<()> {
    let file = File::open(PATH)?;
    let names = ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q6_K"];
    let decoded: Vec<Tensor> = names.iter().map(|name| file.tensor(name)?.cast(DType::F32)).collect::<Result<_>>()?;
    for device in usual_devices("gguf") {
        let results = compile([] as [Tensor; 0], &decoded, &device)?.bind(file.arrays())?.run([] as [NdArray; 0])?;
        for (name, result) in names.iter().zip(&results) {
            let (_, want) = file.arrays().find(|(stored, _)| *stored == format!("{name}.decoded")).unwrap();
            assert_eq!(difference(result, want, 0.0, 0.0), None, "{name} on {device}");
        }
    }
    Ok(())
}

#[test]
fn metadata_has_its_kinds() -> Result<()> {
    let file = File::open(PATH)?;
    assert_eq!(
        (file.size("small")?, file.float("float")?, file.text("general.architecture")?),
        (200, 0.5, "test".into())
    );
    assert_eq!(
        [file.value("negative"), file.value("yes"), file.value("no")],
        [Some(Value::Integer(-5)), Some(Value::Bool(true)), None]
    );
    assert_eq!(file.list("words")?, ["a", "ß"].map(|word| Value::Text(word.into())));
    assert!(file.size("negative").unwrap_err().to_string().contains("`negative` is not an integer from 0 up"));
    assert!(file.size("smal").unwrap_err().to_string().contains("`small`"));
    Ok(())
}

#[test]
fn another_type_is_refused_by_name_where_it_is_used() -> Result<()> {
    let file = File::open(PATH)?;
    for error in [file.tensor("Q4_1").unwrap_err(), cpu().load(PATH).unwrap_err()] {
        assert!(error.to_string().contains("blocks.gguf: `Q4_1`: the tensor has the type Q4_1"), "{error}");
    }
    assert!(cpu().save("never.gguf", file.arrays()).unwrap_err().to_string().contains("only read"));
    Ok(())
}

#[test]
fn damage_gives_an_error_that_names_the_file() {
    let whole = fs::read(PATH).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged.gguf");
    let error_of = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        File::open(&path).err().map(|error| error.to_string())
    };
    for length in (0..whole.len()).step_by(97) {
        assert!(error_of(&whole[..length]).unwrap().contains("damaged.gguf"));
    }
    let changed = |place: usize, new: &[u8]| [&whole[..place], new, &whole[place + new.len()..]].concat();
    for (place, new, words) in
        [(0, b"ggjt", "not a GGUF file"), (4, &[1, 0, 0, 0], "version 1"), (4, &[0, 0, 0, 3], "big-endian")]
    {
        assert!(error_of(&changed(place, new)).unwrap().contains(words));
    }
    // A changed name or value leaves a good file, so these only must not panic, hang or take all memory.
    let refused = (8..1000).filter(|&place| error_of(&changed(place, &[0xff])).is_some()).count();
    assert!(refused > 400, "{refused}");
}
