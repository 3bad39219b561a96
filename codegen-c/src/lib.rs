//! The one printer for the C family, and its CPU and OpenCL dialects. Users import the `tenweft` crate instead.
//!
//! A [`Dialect`] says how a language differs: its [`Syntax`], the opening of a kernel, and its [`Templates`] of support routines.
//! The folder `kernel/` prints a kernel of the loop IR in any dialect. It chooses how each statement is spelled, and leaves
//! every change to the statements themselves to lowering.

mod cpu;
mod dialect;
mod interface;
mod kernel;
mod opencl;
mod support;
mod syntax;
mod types;

pub use cpu::CPU;
pub use dialect::{Dialect, Gpu, MathNames, Opening};
pub use interface::{Interface, Parameter};
pub use opencl::OPENCL;
pub use support::{C_TEMPLATES, GPU_TEMPLATES, Templates};
pub use syntax::{C, Element, Syntax};
pub use types::{Type, constant};
