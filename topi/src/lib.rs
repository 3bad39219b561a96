//! Operators, each a short compute definition. Users import the `tenweft` crate instead.
//!
//! An operator says nothing of loops or devices. To add one, write its definition and list it in [`table`].

mod axes;
mod contraction;
mod elementwise;
mod layout;
mod network;
mod reduction;
pub mod table;

/// Everything that `tenweft::topi` exports.
pub mod operators {
    pub use crate::axes::{IntoAxes, IntoAxis};
    pub use crate::contraction::*;
    pub use crate::elementwise::*;
    pub use crate::layout::*;
    pub use crate::network::*;
    pub use crate::reduction::*;
}
