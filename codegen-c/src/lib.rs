//! The one printer for the C family, and its CPU dialect. Users import the `tenweft` crate instead.

mod block;
mod cpu;
mod dialect;
mod kernel;
mod names;
mod support;
mod types;

pub use cpu::{plan, source};
pub use dialect::{Dialect, Interface, Parameter};
pub use support::Templates;
