//! Runs modules that tenweft has exported. It needs no compiler: neither tenweft's, nor `cc`, nor NVRTC.
//!
//! ```no_run
//! use tenweft_runtime::{Location, Module, ndarray::Array2};
//!
//! let cpu = Location::open("cpu")?;
//! let module = Module::load("build/libmatmul.so", cpu)?;
//! let (a, b) = (Array2::<f32>::ones((64, 784)), Array2::<f32>::ones((784, 512)));
//! let results = module.run([cpu.upload(&a)?, cpu.upload(&b)?])?;
//! println!("{}", results[0].to_ndarray::<f32>()?);
//! # Ok::<(), tenweft_runtime::Error>(())
//! ```
//!
//! The `tenweft` crate, which wraps this one, also has it compile and cache plans. Those items are hidden.

mod array;
#[allow(unsafe_code)]
mod bind;
#[doc(hidden)]
pub mod cache;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod collective;
mod compile;
#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;
#[allow(unsafe_code)]
mod drivers;
#[allow(unsafe_code)]
mod dynamic;
mod exported;
#[doc(hidden)]
pub mod files;
#[allow(unsafe_code)]
mod foreign;
#[allow(unsafe_code)]
mod gpu;
#[allow(unsafe_code)]
mod kernels;
#[allow(unsafe_code)]
mod lease;
#[allow(unsafe_code)]
mod location;
#[allow(unsafe_code)]
mod mapping;
#[allow(unsafe_code)]
mod module;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod package;
mod port;
mod profile;
#[allow(unsafe_code)]
mod scratch;
mod sharing;
mod toolchain;

pub use array::NdArray;
pub use location::Location;
pub use module::Module;
pub use ndarray;
pub use port::Port;
pub use profile::Profile;
pub use tenweft_abi::{DType, Element, Error, ErrorKind, Result};
#[doc(hidden)]
pub use {
    array::host_copy,
    compile::compile_all,
    cpu::{Compiler, is_in_c_library, thread_count},
    cuda::{Cuda, CudaVersion, Image, Nvrtc, add_nvrtc_folders, compiler_of},
    drivers::Hiprtc,
    gpu::Gpu,
    module::with_references,
    toolchain::Toolchain,
};
