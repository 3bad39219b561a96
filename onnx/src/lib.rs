//! ONNX models: a front end that only reads files, and calls `te` and `topi`. Users import the `tenweft` crate instead.
//!
//! `file` decodes a model, and puts its nodes in order. `survey` then lists all that cannot be imported, in one error.
//! `import` runs the nodes, each by its row in the table of `operators`, which defines the node's outputs as tensors.

mod file;
mod import;
mod operators;
mod survey;

/// The messages of the format, with which tests write models.
#[doc(hidden)]
pub use file::proto;
pub use file::{Data, Model, StoredArray};
pub use import::{Example, Imported, Options};
