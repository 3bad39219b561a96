//! GGUF files, in which language models are stored with their metadata.
//!
//! ```no_run
//! use tenweft::prelude::*;
//!
//! let file = tenweft::gguf::File::open("model.gguf")?;
//! let x = te::placeholder("x", file.size("llama.embedding_length")?, DType::F32)?;
//! let y = topi::dense(&x, file.tensor("blk.0.ffn_up.weight")?, None)?;
//! let module = compile([&x], [&y], &Device::open("cpu")?)?.bind(file.arrays())?;
//! # Ok::<(), Error>(())
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use tenweft_abi::{Error, Result};
use tenweft_runtime::NdArray;
pub use tenweft_runtime::files::GgufValue as Value;
use tenweft_runtime::files::{Gguf, open_gguf};
use tenweft_te::{Tensor, param};
use tenweft_topi::operators::{BlockFormat, dequantize_blocks};

/// An open file. One of 16 MiB or more is mapped, and takes memory only as it is read.
pub struct File {
    path: PathBuf,
    header: Gguf,
    /// A tensor of a type that is not supported has its error here.
    weights: BTreeMap<String, Result<Weight>>,
}

struct Weight {
    array: NdArray,
    tensor: Tensor,
}

impl File {
    /// Reads a file's header, and checks that all of its tensors are there.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let header = open_gguf(path)?;
        let mut weights = BTreeMap::new();
        for (name, stored) in header.entries() {
            let weight = stored.and_then(|stored| Weight::new(&name, stored.load()?, header.block_format(&name)));
            let weight = weight.map_err(|error| error.context(format!("{}: `{name}`", path.display())));
            weights.insert(name, weight);
        }
        Ok(Self { path: path.to_owned(), header, weights })
    }

    /// The keys of the metadata, in alphabetical order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.header.keys()
    }

    /// The metadata under `key`, if there is any.
    pub fn value(&self, key: &str) -> Option<Value> {
        self.header.value(key)
    }

    /// The metadata under `key`, which must be an integer from 0 up.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.value_as(key, "an integer from 0 up", |value| {
            if let Value::Integer(size) = value { size.try_into().ok() } else { None }
        })
    }

    /// The metadata under `key`, which must be a float.
    pub fn float(&self, key: &str) -> Result<f64> {
        self.value_as(key, "a float", |value| if let Value::Float(float) = value { Some(float) } else { None })
    }

    /// The metadata under `key`, which must be a string.
    pub fn text(&self, key: &str) -> Result<String> {
        self.value_as(key, "a string", |value| if let Value::Text(text) = value { Some(text) } else { None })
    }

    /// The metadata under `key`, which must be a list.
    pub fn list(&self, key: &str) -> Result<Vec<Value>> {
        self.value_as(key, "a list", |value| if let Value::List(items) = value { Some(items) } else { None })
    }

    fn value_as<T>(&self, key: &str, kind: &str, convert: impl FnOnce(Value) -> Option<T>) -> Result<T> {
        let path = self.path.display();
        let value = self
            .value(key)
            .ok_or_else(|| Error::invalid(format!("{path} has no metadata `{key}`")).suggest(key, self.keys()))?;
        convert(value).ok_or_else(|| Error::invalid(format!("{path}: the metadata `{key}` is not {kind}")))
    }

    /// The names of the tensors, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.weights.keys().map(String::as_str)
    }

    /// The tensor called `name`, with its contiguous dimension last. Each call gives the same tensor.
    ///
    /// It is a param of that name. A quantized tensor is instead an `f32` formula of such a param, which holds its bytes.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let missing =
            || Error::invalid(format!("{} has no tensor `{name}`", self.path.display())).suggest(name, self.names());
        let weight = self.weights.get(name).ok_or_else(missing)?;
        weight.as_ref().map(|weight| weight.tensor.clone()).map_err(Error::clone)
    }

    /// The format of the tensor called `name`, if it is quantized.
    pub fn block_format(&self, name: &str) -> Option<BlockFormat> {
        self.header.block_format(name)
    }

    /// The arrays of the params, for [`Module::bind`](crate::Module::bind). Modules that are bound to them share their packed forms.
    pub fn arrays(&self) -> impl Iterator<Item = (&str, &NdArray)> {
        self.weights.iter().filter_map(|(name, weight)| Some((name.as_str(), &weight.as_ref().ok()?.array)))
    }
}

impl Weight {
    fn new(name: &str, array: NdArray, format: Option<BlockFormat>) -> Result<Self> {
        let stored = param(name, array.shape(), array.dtype())?;
        let tensor = match format {
            Some(format) => dequantize_blocks(stored, format)?,
            None => stored,
        };
        Ok(Self { array, tensor })
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gguf::File({})", self.path.display())
    }
}
