//! What to compute: tensors defined by expressions over their indices. Users import the `tenweft` crate instead.
//!
//! [`compute`] turns an [`Expr`] into a stage, and proves its reads in bounds on the way.
//! The rest of the compiler sees only stages, through [`ir`].

mod alias;
mod arguments;
mod assertion;
pub mod axes;
mod bounds;
mod code;
pub mod collective;
mod compute;
mod elementwise;
mod evaluate;
mod expr;
mod factor;
mod grad;
mod graph;
mod guards;
mod index;
mod lift;
mod long_body;
mod op;
mod overflow;
mod product;
mod reduction;
mod shard;
mod size;
mod stage;
mod tensor;
mod update;
mod written_out;

pub use arguments::{IntoIndices, IntoShape};
pub use compute::{compute, compute_dyn, compute_tuple, constant, param, pieces, placeholder};
pub use elementwise::{Operand, broadcast_index, broadcast_shapes, elementwise};
pub use evaluate::{Exchanger, evaluate};
pub use expr::{Expr, IndexVar};
pub use grad::grad;
pub use reduction::{Reducer, max, min, prod, reduce, sum, sum_between};
pub use shard::Sharding;
pub use size::{Size, same_size, var};
pub use tensor::Tensor;
pub use update::{scan, scatter, scatter_add};

/// The compiler's view of a graph.
pub mod ir {
    pub use crate::code::{Builder, Code, Kind, Node, Value};
    pub use crate::compute::{Axis, define};
    pub use crate::factor::factor_reduction;
    pub use crate::grad::grad_if_any;
    pub use crate::graph::Graph;
    pub use crate::index::{Atom, Facts, Index, Int, Term, Var};
    pub use crate::op::Op;
    pub use crate::product::{Factor, Product, ProductAxes, Reuse};
    pub use crate::stage::{Body, Combiner, Dependence, Form, Piece, Read, Stage};
    pub use crate::update::define_scatter;
}
