//! The one printer for the C family, and its CPU and OpenCL dialects. Users import the `tenweft` crate instead.

mod block;
mod cpu;
mod dialect;
mod index;
mod interface;
mod kernel;
mod lanes;
mod mask;
mod matrix;
mod names;
mod opencl;
mod operation;
mod rare;
mod read_ahead;
mod registers;
mod support;
mod syntax;
mod transposes;
mod types;

pub use cpu::CPU;
pub use dialect::{Dialect, Gpu};
pub use interface::{Interface, Parameter};
pub use opencl::OPENCL;
pub use support::{C_TEMPLATES, GPU_TEMPLATES, Templates};
pub use syntax::{C, Element, Syntax};
pub use types::{Type, constant};
