//! Runs modules that tenweft has exported. It needs no compiler: neither tenweft's, nor `cc`, nor NVRTC.
//!
//! ```no_run
//! use tenweft_runtime::{Location, Module, ndarray::Array2};
//!
//! let cpu = Location::open("cpu")?;
//! let module = Module::load("build/libmatmul.so", cpu)?;
//! let a = Array2::<f32>::ones((64, 784));
//! let b = Array2::<f32>::ones((784, 512));
//! let results = module.run([cpu.upload(&a)?, cpu.upload(&b)?])?;
//! println!("{}", results[0].to_ndarray::<f32>()?);
//! # Ok::<(), tenweft_runtime::Error>(())
//! ```
//!
//! The `tenweft` crate, which wraps this one, also has it compile and cache plans. Those items are hidden.

// The modules are listed from the bottom up: each imports only from its group, and from the groups before
// that. `import_tests.rs` tests that no imports form a circle. To follow a call, start at `module/mod.rs`, and then read
// `walker.rs`. To add a backend, start at `backends/mod.rs`.

// The operating system: libraries, mapped files and threads.
#[allow(unsafe_code)]
mod os;
#[allow(unsafe_code)]
mod threads;

// Compiling, the kernel cache, exported packages, and the ranks of a job.
#[doc(hidden)]
pub mod cache;
mod compile;
mod link;
#[doc(hidden)]
pub mod package;
mod plans;
mod progress;
#[allow(unsafe_code)]
mod ranks;

// What a backend implements, and the backends.
#[allow(unsafe_code)]
mod backends;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod driver;

// What is the same on every backend.
#[allow(unsafe_code)]
mod array;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod collective;
#[doc(hidden)]
pub mod files;
#[allow(unsafe_code)]
mod module;
mod toolchain;
#[allow(unsafe_code)]
mod walker;

#[cfg(test)]
mod import_tests;

pub use array::NdArray;
pub use backends::cpu::set_flush_subnormals;
pub use device::Location;
pub use module::{Module, Port, Profile};
pub use ndarray;
pub use tenweft_abi::{DType, Element, Error, ErrorKind, Result};
#[doc(hidden)]
pub use {
    array::host_copy,
    backends::cpu::{CCompiler, Linkage, OpenMp, is_in_c_library},
    backends::cuda::{Cuda, CudaVersion, Image, Nvrtc, add_nvrtc_folders, compiler_of},
    backends::rocm::Hiprtc,
    compile::{Binary, Compiler, compile_all},
    device::{DlpackDevice, Gpu},
    module::with_references,
    os::{Platform, processor_model},
    plans::CachedPlan,
    progress::{Progress, observe_compilers},
    threads::thread_count,
    toolchain::Toolchain,
};
