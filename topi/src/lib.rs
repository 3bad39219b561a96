//! Operators, each a short compute definition. Users import the `tenweft` crate instead.
//!
//! An operator checks its arguments, works out the shape of its result, and states the formula of one element. It says
//! nothing of loops or devices, and its gradient follows from the formula. To add an operator, write its definition in
//! the file of its kind, and list it in [`table`].
//!
//! Users' traces name an operator's stages and their axes, so once an operator is released, those names and the order
//! in which the stages are made must stay.

mod adaptive_pooling;
mod attention;
mod bitcast;
mod block_formats;
mod contraction;
mod convolution;
mod creation;
mod einsum;
mod elementwise;
mod gating;
mod grid_sample;
mod indexing;
mod interpolation;
mod joining;
mod layout;
mod lines;
mod loss;
mod network;
mod normalization;
mod padding;
mod philox;
mod pooling;
mod product_dtype;
mod quantization;
mod random;
mod real_functions;
mod rearranging;
mod reduction;
mod resize;
mod running;
mod scattering;
pub mod shapes;
mod slicing;
mod sorting;
mod statistics;
mod subscripts;
pub mod table;
mod transposed_convolution;
mod window;

/// Everything that `tenweft::topi` exports.
pub mod operators {
    pub use tenweft_te::axes::{IntoAxes, IntoAxis};

    pub use crate::adaptive_pooling::*;
    pub use crate::attention::*;
    pub use crate::bitcast::*;
    pub use crate::block_formats::*;
    pub use crate::contraction::*;
    pub use crate::convolution::*;
    pub use crate::creation::*;
    pub use crate::einsum::*;
    pub use crate::elementwise::*;
    pub use crate::gating::*;
    pub use crate::grid_sample::*;
    pub use crate::indexing::*;
    pub use crate::interpolation::Interpolation;
    pub use crate::joining::*;
    pub use crate::layout::*;
    pub use crate::loss::*;
    pub use crate::network::*;
    pub use crate::normalization::*;
    pub use crate::padding::*;
    pub use crate::pooling::*;
    pub use crate::quantization::*;
    pub use crate::random::*;
    pub use crate::rearranging::*;
    pub use crate::reduction::*;
    pub use crate::resize::*;
    pub use crate::running::*;
    pub use crate::scattering::*;
    pub use crate::slicing::*;
    pub use crate::sorting::*;
    pub use crate::statistics::*;
    pub use crate::subscripts::*;
    pub use crate::transposed_convolution::*;
    pub use crate::window::{Padding, Pair, PerAxis};
}
