//! Whose memory an array is in.

use std::any::Any;
use std::path::Path;
use std::{fmt, ptr};

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::plan::Port;
use tenweft_abi::{DType, Element, Error, Result, Target};

use crate::{Cuda, Gpu, NdArray, files, gpu};

/// Where arrays live and a module runs: the host, or one GPU.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Location {
    #[doc(hidden)]
    Host,
    #[doc(hidden)]
    Gpu(&'static dyn Gpu),
}

impl Location {
    /// `cpu`, a GPU such as `cuda`, or `cuda:1` for the second. If it is absent, the error [`is_unavailable`](Error::is_unavailable).
    pub fn open(name: &str) -> Result<Self> {
        let target: Target = name.parse()?;
        if !target.is_gpu() {
            return Ok(Self::Host);
        }
        gpu::open(target.backend(), Target::device_number(name).unwrap_or(0)).map(Self::Gpu)
    }

    /// The GPU, if it is CUDA's.
    #[doc(hidden)]
    pub fn cuda(self) -> Option<&'static Cuda> {
        if let Self::Gpu(gpu) = self { (gpu as &dyn Any).downcast_ref() } else { None }
    }

    /// A copy of an array of any layout.
    pub fn upload<S: Data<Elem: Element>, D: Dimension>(self, array: &ArrayBase<S, D>) -> Result<NdArray> {
        NdArray::from_ndarray(array)?.moved_to(self)
    }

    /// An array of zeros, such as [`Module::run_into`](crate::Module::run_into) fills.
    pub fn zeros(self, shape: &[usize], dtype: DType) -> Result<NdArray> {
        NdArray::zeros(shape, dtype, self)
    }

    /// The named arrays of a `.npz` or `.safetensors` file, or of the shards that a `.safetensors.index.json` lists. That
    /// of a `.npy` file is named after the file.
    ///
    /// On the host, the arrays of a `.npy` or `.safetensors` file of 16 MiB or more are mapped, and take memory only as
    /// they are read. They keep their values if the file is then changed or deleted.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Vec<(String, NdArray)>> {
        let place = |(name, stored): files::Entry| Ok((name, stored?.load()?.moved_to(self)?));
        files::open(path.as_ref())?.into_iter().map(place).collect()
    }

    /// # Safety
    /// So many bytes must be here at `address`.
    pub(crate) unsafe fn read(self, address: usize, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                _ if destination.is_empty() => {}
                Self::Host => {
                    destination.as_mut_ptr().copy_from(ptr::with_exposed_provenance(address), destination.len())
                }
                Self::Gpu(gpu) => gpu.read(address, destination)?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::read`], and nothing else may use them.
    pub(crate) unsafe fn write(self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                _ if source.is_empty() => {}
                Self::Host => source.as_ptr().copy_to(ptr::with_exposed_provenance_mut(address), source.len()),
                Self::Gpu(gpu) => gpu.write(address, source)?,
            }
        }
        Ok(())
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

impl PartialEq for Location {
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Self::Gpu(own), Self::Gpu(other)) => ptr::addr_eq(own, other),
            (own, other) => matches!((own, other), (Self::Host, Self::Host)),
        }
    }
}

impl Eq for Location {}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Gpu(gpu) => f.write_str(&gpu.label()),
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
