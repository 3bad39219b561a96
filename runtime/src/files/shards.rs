//! A model in several `.safetensors` files, and the index that says which file holds each array.

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path};

use serde::Deserialize;
use tenweft_abi::{Error, Result, Source, ensure};

use super::format::Format;
use super::stored::{Entry, Stored};

/// What is needed of `model.safetensors.index.json`.
#[derive(Deserialize)]
struct Index {
    /// The file of each array.
    weight_map: BTreeMap<String, String>,
}

pub(super) fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// A shard that is absent or damaged matters only if one of its arrays is used.
pub(super) fn open(path: &Path) -> Result<Vec<Entry>> {
    let index: Index = serde_json::from_str(Source::read(path)?.text())
        .map_err(|error| Error::invalid(format!("{}: not an index of .safetensors files: {error}", path.display())))?;
    let mut shards = HashMap::new();
    let mut entries = Vec::new();
    for (name, file) in &index.weight_map {
        let shard = shards.entry(file).or_insert_with(|| open_shard(path, file));
        let stored = match shard {
            Ok(arrays) => {
                arrays.remove(name).unwrap_or_else(|| Err(Error::invalid(format!("{file} does not hold it"))))
            }
            Err(error) => Err(error.clone()),
        };
        entries.push((name.clone(), stored.map_err(|error| error.context(format!("{}: `{name}`", path.display())))));
    }
    Ok(entries)
}

fn open_shard(index: &Path, file: &str) -> Result<HashMap<String, Result<Stored>>> {
    let is_inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(is_inside, "the shard {file} is outside the index's folder");
    ensure!(
        Format::of(Path::new(file)).ok() == Some(Format::Safetensors),
        "the shard {file} is not a .safetensors file"
    );
    Ok(Format::Safetensors.open(&index.with_file_name(file))?.into_iter().collect())
}
