//! Compiles, caches, loads and runs plans, and holds their arrays. Users import the `tenweft` crate instead.
//!
//! It knows nothing of the compiler. All of tenweft's `unsafe` is in [`module`], [`cpu`] and [`cuda`].

mod array;
pub mod cache;
#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;
pub mod files;
#[allow(unsafe_code)]
mod module;
mod profile;

pub use array::{Location, NdArray};
pub use cpu::{Compiler, thread_count};
pub use cuda::{Gpu, Image, Nvrtc};
pub use module::{Module, Toolchain};
pub use profile::Profile;
