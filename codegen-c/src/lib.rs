//! The one printer for the C family, and its CPU dialect. Users import the `tenweft` crate instead.

mod block;
mod cpu;
mod dialect;
mod index;
mod kernel;
mod lanes;
mod mask;
mod names;
mod rare;
mod read_ahead;
mod registers;
mod support;
mod transposes;
mod types;

pub use cpu::CPU;
pub use dialect::{Address, Dialect, Gpu, Interface, Parameter};
pub use support::Templates;
