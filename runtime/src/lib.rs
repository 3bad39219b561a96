//! Compiles, caches, loads and runs plans, and holds their arrays. Users import the `tenweft` crate instead.
//!
//! It knows nothing of the compiler. All of tenweft's `unsafe` is in [`library`], [`module`], [`launch`] and [`team`].

mod array;
mod cache;
mod compiler;
pub mod files;
#[allow(unsafe_code)]
mod launch;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod module;
#[allow(unsafe_code)]
mod team;

pub use array::NdArray;
pub use compiler::Compiler;
pub use module::Module;
pub use team::thread_count;
