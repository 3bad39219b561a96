//! The ways in which a stage can define its elements.

use std::sync::Arc;

use tenweft_abi::plan::Collective;
use tenweft_abi::{DType, HostArray, Scalar};

use super::{Body, Read};
use crate::code::{Builder, Code, Kind};
use crate::collective::Party;
use crate::index::{Index, Var};
use crate::op::Op;
use crate::recurrence::{Recurrence, Stack};
use crate::{Reducer, Tensor};

/// How a stage's elements are defined.
pub enum Form {
    /// The elements are given on each call.
    Input,
    /// The elements are given once: by `bind`, or here for a constant.
    Param(Option<Arc<HostArray>>),
    /// Each element is the value of the body.
    Map(Body),
    /// Each element is the combination of the body's values over further axes.
    Reduce {
        /// The extents of the reduced axes.
        extents: Vec<Index>,
        /// The code of one term, with a result for each of the stage's tensors.
        body: Body,
        /// How two terms become one.
        combiner: Combiner,
    },
    /// Several maps lie side by side, as in a concatenation.
    Pieces {
        /// The axis that the pieces share out.
        axis: usize,
        /// The pieces, in order.
        pieces: Vec<Piece>,
    },
    /// A tensor is changed in place, as in a scatter or a scan. At each point of `extents`, in order, the element at
    /// `target` takes the value of `body`.
    Update {
        /// The tensor that is changed. No other stage reads it.
        base: Tensor,
        /// The extents of the update's axes, which need not be those of its shape.
        extents: Vec<Index>,
        /// For each axis, how its iterations affect each other.
        dependences: Vec<Dependence>,
        /// The indices of the element that is written. The stage's control, if any, is added as an offset.
        target: Vec<Index>,
        /// The new value of the element. The body may read `base`, and sees the changes made so far.
        body: Body,
    },
    /// A collective makes the elements. All ranks run these stages in the order in which the stages were made.
    Exchange {
        /// What the ranks do.
        collective: Collective,
        /// Which ranks take part, and for what purpose.
        party: Party,
        /// What this rank contributes.
        sources: Vec<Tensor>,
    },
    /// A recurrence gives each of its steps the elements: those of a state, or of one row of a sequence.
    StepInput,
    /// The steps of a recurrence run. The stage has no elements of its own.
    Recurrence(Box<Recurrence>),
    /// The elements are those of a state after the last step.
    Last {
        /// The recurrence's stage.
        owner: Tensor,
        /// The position among the recurrence's states.
        state: usize,
    },
    /// Each step of a recurrence gives one row.
    Stack(Stack),
}

impl Form {
    /// The code of the form's values: one body, or a body for each piece, or none if no kernel computes the values.
    pub fn bodies(&self) -> Vec<&Body> {
        match self {
            Self::Map(body) | Self::Reduce { body, .. } | Self::Update { body, .. } => vec![body],
            Self::Pieces { pieces, .. } => pieces.iter().map(|piece| &piece.body).collect(),
            _ => Vec::new(),
        }
    }

    /// The reads of all of the form's [bodies](Self::bodies).
    pub fn reads(&self) -> impl Iterator<Item = &Read> {
        self.bodies().into_iter().flat_map(Body::reads)
    }

    /// How a scatter combines each value with its element. It is `None` for a scatter that overwrites.
    pub fn scatter_reducer(&self) -> Option<Reducer> {
        let Self::Update { base, body, .. } = self else { return None };
        if !body.reads().any(|read| read.tensor == *base) {
            return None;
        }
        Some(match body.nodes[body.results[0].0].kind {
            Kind::Apply(Op::Mul | Op::And, _) => Reducer::Prod,
            Kind::Apply(Op::Max, _) => Reducer::Max,
            Kind::Apply(Op::Min, _) => Reducer::Min,
            _ => Reducer::Sum,
        })
    }

    /// The recurrence's stage, if the form is a result of a recurrence.
    pub fn owner(&self) -> Option<&Tensor> {
        if let Self::Last { owner, .. } | Self::Stack(Stack { owner, .. }) = self { Some(owner) } else { None }
    }
}

/// The form of a copy of `tensor`.
pub(crate) fn copying(tensor: &Tensor) -> Form {
    let mut builder = Builder::default();
    let element = builder.push_read(Read::unchecked(tensor.clone(), Index::axes(tensor.rank())));
    Form::Map(builder.finish(vec![element]))
}

/// The part `start..end` of an axis, and the value of its elements.
pub struct Piece {
    /// The first index of the part.
    pub start: Index,
    /// The index after the part's last.
    pub end: Index,
    /// The value, in terms of the axes of the whole stage.
    pub body: Body,
}

/// An associative and commutative operation on tuples.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Combiner {
    /// The code of the combined tuple. A read is a position among the elements of the first tuple and then the second.
    pub code: Code<usize>,
    /// The result of combining no tuples.
    pub identity: Vec<Scalar>,
}

impl Combiner {
    /// The combiner of a sum or a product, for which `op` is `Add` or `Mul`.
    pub(crate) fn of(op: Op, dtype: DType) -> Self {
        let mut builder = Builder::default();
        let arguments = [0, 1].map(|position| builder.push(dtype, Kind::Read(position)));
        let result = builder.apply(op, dtype, &arguments);
        let identity = Scalar::Int(if op == Op::Mul { 1 } else { 0 }).cast(dtype);
        Self { code: builder.finish(vec![result]), identity: vec![identity] }
    }

    /// The combiner that adds tuples of so many `f32`, element by element.
    pub(crate) fn of_sums(count: usize) -> Self {
        let mut builder = Builder::default();
        let mut sums = Vec::new();
        for position in 0..count {
            let arguments = [position, count + position].map(|argument| builder.push(DType::F32, Kind::Read(argument)));
            sums.push(builder.apply(Op::Add, DType::F32, &arguments));
        }
        Self { code: builder.finish(sums), identity: vec![Scalar::Float(0.0); count] }
    }

    /// Whether the combiner adds two values and does nothing else.
    pub fn is_sum(&self) -> bool {
        self.op() == Some(Op::Add)
    }

    /// The operation, if the combiner applies one operation to two values and does nothing else.
    pub(crate) fn op(&self) -> Option<Op> {
        let [first, second, last] = &self.code.nodes[..] else { return None };
        match (&first.kind, &second.kind, &last.kind) {
            (Kind::Read(_), Kind::Read(_), Kind::Apply(op, _)) if self.identity.len() == 1 => Some(*op),
            _ => None,
        }
    }
}

/// How the iterations of an update along one axis affect each other. Each variant is stricter than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Dependence {
    /// The iterations write different elements.
    None,
    /// The iterations write different elements, at places that are read from data.
    Address,
    /// The iterations may write the same element, in any order.
    Collision,
    /// Each iteration reads what the iteration before it wrote.
    Carried,
}

impl Dependence {
    /// The dependence along the axis `var` of a scatter to `target` plus an offset from data.
    pub(crate) fn of_scatter(target: &[Index], var: Var, offset_uses_var: bool) -> Self {
        let tells_iterations_apart = |index: &Index| index.vars() == [var] && index.has_constant_stride(var);
        if !target.iter().any(tells_iterations_apart) {
            Self::Collision
        } else if offset_uses_var {
            Self::Address
        } else {
            Self::None
        }
    }
}
