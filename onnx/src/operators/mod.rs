//! The operators, in a table for each kind.
//!
//! A row has an operator's name, the names of its attributes, and its definition in `topi` or `te`. A model that uses
//! another attribute is refused, since that attribute might change the result. Where the opsets differ, a definition looks
//! at what the node has, or else at the opset.

mod attention;
mod branches;
mod creation;
mod elementwise;
mod indexing;
mod layout;
mod loops;
mod losses;
mod microsoft;
mod normalization;
mod products;
mod quantized;
mod recurrent;
mod reductions;
mod resize;
mod sampling;
mod scattering;
mod selection;
mod sequences;
mod signal;
mod slicing;
mod steps;
mod windows;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use tenweft_abi::Result;
use tenweft_te::Tensor;

use crate::import::{Node, Value};

/// What the files of the operators use.
mod prelude {
    pub(super) use tenweft_abi::{DType, Error, Result, bail, ensure};
    pub(super) use tenweft_te::axes::{position, position_among, positions};
    pub(super) use tenweft_te::{self as te, Expr, IndexVar, Reducer, Size, Tensor, compute, compute_dyn, same_size};
    pub(super) use tenweft_topi::operators as topi;

    pub(super) use super::steps::*;
    pub(super) use super::{Operator, many, one, values};
    pub(super) use crate::import::{Node, Value};
    pub(super) use tenweft_topi::shapes::{as_exprs, element_count};
}

const TABLES: &[&[Operator]] = &[
    attention::TABLE,
    branches::TABLE,
    creation::TABLE,
    elementwise::TABLE,
    indexing::TABLE,
    layout::TABLE,
    loops::TABLE,
    losses::TABLE,
    microsoft::TABLE,
    normalization::TABLE,
    products::TABLE,
    quantized::TABLE,
    recurrent::TABLE,
    reductions::TABLE,
    resize::TABLE,
    sampling::TABLE,
    scattering::TABLE,
    selection::TABLE,
    sequences::TABLE,
    signal::TABLE,
    slicing::TABLE,
    windows::TABLE,
];

pub(crate) struct Operator {
    name: &'static str,
    /// The names of the attributes, with spaces between them.
    attributes: &'static str,
    definition: Definition,
}

enum Definition {
    One(fn(&Node<'_>) -> Result<Tensor>),
    Many(fn(&Node<'_>) -> Result<Vec<Tensor>>),
    Values(fn(&Node<'_>) -> Result<Vec<Value>>),
}

/// An operator that gives one tensor.
const fn one(name: &'static str, attributes: &'static str, define: fn(&Node<'_>) -> Result<Tensor>) -> Operator {
    Operator { name, attributes, definition: Definition::One(define) }
}

/// An operator that gives several tensors.
const fn many(name: &'static str, attributes: &'static str, define: fn(&Node<'_>) -> Result<Vec<Tensor>>) -> Operator {
    Operator { name, attributes, definition: Definition::Many(define) }
}

/// An operator whose outputs need not be tensors.
const fn values(name: &'static str, attributes: &'static str, define: fn(&Node<'_>) -> Result<Vec<Value>>) -> Operator {
    Operator { name, attributes, definition: Definition::Values(define) }
}

pub(crate) fn find(name: &str) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<FxHashMap<&str, &Operator>> =
        LazyLock::new(|| TABLES.iter().copied().flatten().map(|operator| (operator.name, operator)).collect());
    BY_NAME.get(name).copied()
}

impl Operator {
    pub fn knows(&self, attribute: &str) -> bool {
        self.attributes.split_whitespace().any(|known| known == attribute)
    }

    /// The node's outputs.
    pub fn define(&self, node: &Node<'_>) -> Result<Vec<Value>> {
        match self.definition {
            Definition::One(define) => Ok(vec![Value::Tensor(define(node)?)]),
            Definition::Many(define) => Ok(define(node)?.into_iter().map(Value::Tensor).collect()),
            Definition::Values(define) => define(node),
        }
    }
}
