//! Operators, each a short compute definition. Users import the `tenweft` crate instead.
//!
//! An operator says nothing of loops or devices. To add one, write its definition and list it in [`table`].

mod contraction;
mod convolution;
mod creation;
mod einsum;
mod elementwise;
mod indexing;
mod layout;
mod lines;
mod network;
mod normalization;
mod reduction;
pub mod table;
mod window;

/// Everything that `tenweft::topi` exports.
pub mod operators {
    pub use tenweft_te::axes::{IntoAxes, IntoAxis};

    pub use crate::contraction::*;
    pub use crate::convolution::*;
    pub use crate::creation::*;
    pub use crate::einsum::*;
    pub use crate::elementwise::*;
    pub use crate::indexing::*;
    pub use crate::layout::*;
    pub use crate::network::*;
    pub use crate::normalization::*;
    pub use crate::reduction::*;
    pub use crate::window::{Padding, Pair};
}
