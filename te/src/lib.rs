//! What to compute: tensors that are defined by expressions over their indices. Users import the `tenweft` crate
//! instead.
//!
//! A definition goes through three forms:
//!
//! 1. The closure of [`compute()`] builds an [`Expr`], which is typed as it is built (`expr/`).
//! 2. Lifting turns the expression into stages, and proves its reads in bounds on the way (`lift/`, with the algebra
//!    and the prover in `index/`). A stage (`stage/`) holds straight-line code (`code/`), and a [`Tensor`] is a handle
//!    to one of its outputs.
//! 3. A [`Graph`](ir::Graph) lists the stages that some outputs need. The rest of the compiler sees only graphs,
//!    through [`ir`].
//!
//! [`grad()`], [`Sharding`] and the [`collective`]s make new stages from old stages, and a [`rewrite`] makes a cheaper
//! graph. [`evaluate()`] says what a graph means.

mod alias;
mod arguments;
pub mod axes;
mod checks;
mod code;
pub mod collective;
mod compute;
pub mod contraction_order;
mod elementwise;
mod evaluate;
mod expr;
mod grad;
mod graph;
mod guards;
mod index;
mod known;
mod lift;
mod measure;
mod naming;
mod op;
mod product;
mod recurrence;
mod reduction;
mod resize;
pub mod rewrite;
mod shard;
mod size;
mod stage;
mod state;
mod stream;
mod substitute;
mod tensor;
mod update;

pub use arguments::{IntoIndices, IntoShape};
pub use compute::{compute, compute_dyn, compute_tuple, constant, param, pieces, placeholder};
pub use elementwise::{Operand, broadcast_index, broadcast_shapes, elementwise};
pub use evaluate::{Exchanger, evaluate};
pub use expr::{Expr, IndexVar};
pub use grad::grad;
pub use recurrence::{LoopOptions, LoopResults, Step, recur, recur_with};
pub use reduction::{Reducer, max, min, prod, reduce, sum, sum_between};
pub use shard::Sharding;
pub use size::{Size, same_size, var, var_with_hint};
pub use state::{assign, size_placeholder};
pub use tensor::Tensor;
pub use update::{scan, scatter, scatter_add, scatter_max, scatter_min, scatter_prod};

/// The compiler's view of a graph.
pub mod ir {
    pub use crate::checks::Checks;
    pub use crate::code::{Builder, Code, Kind, Node, Value};
    pub use crate::compute::{Axis, define};
    pub use crate::grad::grad_if_any;
    pub use crate::graph::Graph;
    pub use crate::index::{Atom, Facts, Index, Int, NamedSize, Term, Var};
    pub use crate::known::{Elements, Knowledge, Known};
    pub use crate::measure::{MeasuredSize, measure};
    pub use crate::naming::with_stage_name;
    pub use crate::op::Op;
    pub use crate::product::{Factor, Product, ProductAxes, Reuse};
    pub use crate::recurrence::{Recurrence, RecurrenceId, Sequence, Stack, State, has_aligned_rows, row_bytes};
    pub use crate::rewrite::extremes::better_pair;
    pub use crate::stage::{
        Body, Combiner, Dependence, Description, FACTORED_RANK_LIMIT, Form, Piece, Read, Stage, factor_reduction,
    };
    pub use crate::stream::online::exponential_by;
    pub use crate::stream::{Digits, InnerProduct, Stream, StreamFactor, StreamOperand, StreamResult};
    pub use crate::substitute::substitute;
    pub use crate::tensor::owned;
    pub use crate::update::{define_scatter, update};
}
