//! Whose memory an array is in.

use std::fmt;
use std::path::Path;

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::plan::Port;
use tenweft_abi::{DType, Element, Error, Result, Target};

use crate::{Gpu, NdArray, files};

/// Where arrays live and a module runs: the host, or one GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    #[doc(hidden)]
    Host,
    #[doc(hidden)]
    Gpu(&'static Gpu),
}

impl Location {
    /// `cpu`, `cuda`, or `cuda:1` for the second GPU. If it is absent, the error [`is_unavailable`](Error::is_unavailable).
    pub fn open(name: &str) -> Result<Self> {
        if !name.parse::<Target>()?.is_gpu() {
            return Ok(Self::Host);
        }
        Gpu::open(name.split_once(':').and_then(|(_, index)| index.parse().ok()).unwrap_or(0)).map(Self::Gpu)
    }

    /// A copy of an array of any layout.
    pub fn upload<S: Data<Elem: Element>, D: Dimension>(self, array: &ArrayBase<S, D>) -> Result<NdArray> {
        NdArray::from_ndarray(array)?.moved_to(self)
    }

    /// An array of zeros, such as [`Module::run_into`](crate::Module::run_into) fills.
    pub fn zeros(self, shape: &[usize], dtype: DType) -> Result<NdArray> {
        NdArray::zeros(shape, dtype, self)
    }

    /// The named arrays of a `.npz` or `.safetensors` file. That of a `.npy` file is named after the file.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Vec<(String, NdArray)>> {
        let place = |(name, array): files::Entry| Ok((name, NdArray::from_host(array?).moved_to(self)?));
        files::load(path.as_ref())?.into_iter().map(place).collect()
    }

    /// Checks that a module here can use `arrays` for its `ports`.
    #[doc(hidden)]
    pub fn check<'a>(self, role: &str, ports: &[Port], arrays: impl Iterator<Item = &'a NdArray>) -> Result<()> {
        ports.iter().zip(arrays).filter(|(_, array)| array.location() != self).try_for_each(
            |(Port { name, .. }, array)| {
                let message = format!("{role} `{name}` is on {}, and the module runs on {self}", array.location());
                Err(Error::invalid(message).help("copy it with `to_device`"))
            },
        )
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Gpu(gpu) => write!(f, "cuda:{}", gpu.index()),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl AsRef<Location> for Location {
    fn as_ref(&self) -> &Location {
        self
    }
}
