//! Stages: the nodes of a graph, as the compiler sees them.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use tenweft_abi::plan::{Collective, Failures};
use tenweft_abi::{DType, HostArray, Scalar};

use crate::code::{Code, Kind};
use crate::collective::Party;
use crate::index::{Index, Var};
use crate::op::Op;
use crate::size::Requirement;
use crate::{Size, Tensor};

/// Code over a stage's axes: first those of its shape, then those that it reduces.
pub type Body = Code<Read>;

/// A read of one element.
#[derive(Clone, Debug, Eq)]
#[allow(missing_docs)]
pub struct Read {
    pub tensor: Tensor,
    pub indices: Vec<Index>,
    /// The read is in bounds where each of these is at least 0. Elsewhere its value is not used.
    pub checks: Vec<Index>,
}

/// A read of an alias differs from one of its original, so that each gets its own gradient.
impl PartialEq for Read {
    fn eq(&self, other: &Self) -> bool {
        self.tensor.alias_key() == other.tensor.alias_key()
            && self.indices == other.indices
            && self.checks == other.checks
    }
}

impl Hash for Read {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.tensor, &self.indices, &self.checks).hash(state);
    }
}

/// An associative and commutative operation on tuples.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Combiner {
    /// Reads the elements of one tuple, then of the other, by position.
    pub code: Code<usize>,
    /// The result for no tuples.
    pub identity: Vec<Scalar>,
}

/// The part `start..end` of an axis, and its value.
#[allow(missing_docs)]
pub struct Piece {
    pub start: Index,
    pub end: Index,
    pub body: Body,
}

/// How a stage's elements are defined.
#[allow(missing_docs)]
pub enum Form {
    /// Given on each call.
    Input,
    /// Given once: by `bind`, or else here.
    Param(Option<Arc<HostArray>>),
    /// One value for each element.
    Map(Body),
    /// For each element, the combination of a tuple over further axes.
    Reduce { extents: Vec<Index>, body: Body, combiner: Combiner },
    /// Maps that lie side by side along an axis.
    Pieces { axis: usize, pieces: Vec<Piece> },
    /// Changes `base`, which nothing else reads, in place. At each point of `extents`, in order, the element at
    /// `target` (plus the stage's control) takes the value of `body`, which may read `base` as it then is.
    Update { base: Tensor, extents: Vec<Index>, dependences: Vec<Dependence>, target: Vec<Index>, body: Body },
    /// What a collective makes of each rank's `sources`. All ranks run these stages in the order in which they were made.
    Exchange { collective: Collective, party: Party, sources: Vec<Tensor> },
}

/// How the iterations of an update along one axis affect each other. Each is stricter than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dependence {
    /// They write different elements.
    None,
    /// They write different elements, at places that are read from data.
    Address,
    /// They may write the same element, in any order.
    Collision,
    /// Each reads what the one before wrote.
    Carried,
}

/// One or more tensors of the same shape that are defined together.
pub struct Stage {
    /// Greater than that of every stage that it reads.
    pub id: u64,
    /// The shape of its tensors.
    pub shape: Vec<Size>,
    /// One for each tensor.
    pub dtypes: Vec<DType>,
    /// The definition.
    pub form: Form,
    /// An `i64` from data: how many iterations of a reduction can matter, or the offset of an update's target.
    pub control: Option<Body>,
    /// The distinct tensors that it needs.
    pub inputs: Vec<Tensor>,
    /// Those of them that must be stored whole.
    pub stored_inputs: Vec<Tensor>,
    /// Set for an `i64` of rank 0 that says whether the call fails, and why.
    pub failure: Option<Failures>,
    /// The axes' names, if the user gave any.
    pub(crate) axis_names: Vec<String>,
    pub(crate) name: String,
    pub(crate) requirements: Vec<Requirement>,
    /// Its body with the stated derivatives and the aliases that only gradients need, if it has any.
    pub(crate) written: Option<Body>,
    /// Its integers are, or are made from, quotients that `/` floored.
    pub(crate) is_floored: bool,
    /// The same values, defined in a way that is better to differentiate.
    pub(crate) surrogate: Option<Tensor>,
}

impl Body {
    fn is_plain(&self) -> bool {
        !self.has_slopes() && self.reads().all(|read| read.tensor.alias.is_none())
    }

    /// The code that computes the values, without stated derivatives or aliases.
    fn plain(&self) -> Self {
        let of_original = |read: &Read| Kind::Read(Read { tensor: read.tensor.original(), ..read.clone() });
        self.map(|leaf| leaf.map_leaf(Index::clone, of_original)).without_slopes()
    }
    /// The same code, with each read checked against its tensor's bounds and nothing else.
    pub fn checked_everywhere(&self) -> Self {
        let checked = |read: &Read| {
            Kind::Read(Read { checks: Index::inside(&read.indices, &read.tensor.extents()), ..read.clone() })
        };
        self.map(|leaf| leaf.map_leaf(Index::clone, checked))
    }
}

impl Dependence {
    /// Along the axis `var` of a scatter to `target`, plus an offset from data.
    pub(crate) fn of_scatter(target: &[Index], var: Var, moves_offset: bool) -> Self {
        let tells_apart =
            |index: &Index| index.vars() == [var] && index.stride(var).is_some_and(|it| it.terms().is_empty());
        match (target.iter().any(tells_apart), moves_offset) {
            (true, false) => Self::None,
            (true, true) => Self::Address,
            (false, _) => Self::Collision,
        }
    }
}

impl Combiner {
    /// Whether it adds two values and does nothing else.
    pub fn is_sum(&self) -> bool {
        self.op() == Some(Op::Add)
    }

    /// The operation, if it applies one to two values and does nothing else.
    pub(crate) fn op(&self) -> Option<Op> {
        let kinds: Vec<_> = self.code.nodes.iter().map(|node| &node.kind).collect();
        if let ([Kind::Read(_), Kind::Read(_), Kind::Apply(op, _)], 1) = (&kinds[..], self.identity.len()) {
            Some(*op)
        } else {
            None
        }
    }
}

impl Form {
    /// The code of its values.
    pub fn bodies(&self) -> Vec<&Body> {
        match self {
            Self::Input | Self::Param(_) | Self::Exchange { .. } => Vec::new(),
            Self::Map(body) | Self::Reduce { body, .. } | Self::Update { body, .. } => vec![body],
            Self::Pieces { pieces, .. } => pieces.iter().map(|piece| &piece.body).collect(),
        }
    }
}

impl Stage {
    pub(crate) fn new(name: &str, shape: &[Size], dtypes: Vec<DType>, form: Form) -> Self {
        Self::with_control(name, shape, dtypes, form, None, None)
    }

    /// `assertion` is the stage that reports its bad indices.
    pub(crate) fn with_control(
        name: &str,
        shape: &[Size],
        dtypes: Vec<DType>,
        mut form: Form,
        control: Option<Body>,
        assertion: Option<&Tensor>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let written = match &mut form {
            Form::Map(body) | Form::Reduce { body, .. } | Form::Update { body, .. } if !body.is_plain() => {
                Some(std::mem::replace(body, body.plain()))
            }
            _ => None,
        };
        let control = control.map(|control| control.without_slopes());
        let whole = match &form {
            Form::Update { base, .. } => std::slice::from_ref(base),
            Form::Exchange { sources, .. } => sources,
            _ => &[],
        };
        let indexed = form.bodies().into_iter().flat_map(Code::lookups).chain(control.iter().flat_map(Code::reads));
        let stored_inputs: Vec<Tensor> =
            indexed.map(|read| &read.tensor).chain(whole).chain(assertion).cloned().collect();
        let reads = form.bodies().into_iter().flat_map(Code::reads).map(|read| &read.tensor);
        let inputs: IndexSet<Tensor, FxBuildHasher> = reads.chain(&stored_inputs).cloned().collect();
        let is_computed = !matches!(form, Form::Input | Form::Param(_));
        let short = |size: &Index| if is_computed && size.needs_name() { size.abbreviated() } else { size.clone() };
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            requirements: shape.iter().flat_map(|size| size.requirements.iter().cloned()).collect(),
            shape: shape.iter().map(|size| short(size.index()).into()).collect(),
            inputs: inputs.into_iter().collect(),
            dtypes,
            form,
            control,
            stored_inputs,
            failure: None,
            axis_names: Vec::new(),
            name: name.to_owned(),
            written,
            is_floored: false,
            surrogate: None,
        }
    }

    /// The user's name for an axis, or else a letter: from `i` for the shape, and from `k` at least for a reduction.
    pub fn axis_name(&self, axis: usize) -> String {
        let skipped = if axis < self.spatial_rank() { 0 } else { 2_usize.saturating_sub(self.shape.len()) };
        let letter = || "ijklmnpqrstuvw".chars().nth(axis + skipped).map_or_else(|| format!("x{axis}"), String::from);
        self.axis_names.get(axis).cloned().unwrap_or_else(letter)
    }

    /// The values of a constant.
    pub fn values(&self) -> Option<&Arc<HostArray>> {
        if let Form::Param(values) = &self.form { values.as_ref() } else { None }
    }

    /// Whether the caller supplies its values.
    pub fn is_given(&self) -> bool {
        matches!(self.form, Form::Input | Form::Param(_))
    }

    /// Whether a collective makes it.
    pub fn is_exchanged(&self) -> bool {
        matches!(self.form, Form::Exchange { .. })
    }

    /// Whether a kernel computes it.
    pub fn has_loops(&self) -> bool {
        !self.is_given() && !self.is_exchanged()
    }

    /// The body that its gradient is derived from. For pieces, it is that of the first.
    pub(crate) fn written_body(&self) -> Option<&Body> {
        self.written.as_ref().or(self.form.bodies().first().copied())
    }

    /// The stage that reports its bad indices.
    pub(crate) fn assertion(&self) -> Option<&Tensor> {
        self.stored_inputs.iter().find(|input| input.stage().failure.is_some())
    }

    /// The extent of each axis: first those of the shape, then those that it reduces. An update has axes of its own.
    pub fn extents(&self) -> Vec<Index> {
        let reduced = match &self.form {
            Form::Update { extents, .. } => return extents.clone(),
            Form::Reduce { extents, .. } => &extents[..],
            _ => &[],
        };
        self.shape.iter().map(Size::index).chain(reduced).cloned().collect()
    }

    /// The number of axes that it does not reduce.
    pub fn spatial_rank(&self) -> usize {
        if let Form::Update { extents, .. } = &self.form { extents.len() } else { self.shape.len() }
    }

    /// What an axis's iterations do to each other, apart from reducing.
    pub fn dependence(&self, axis: usize) -> Dependence {
        if let Form::Update { dependences, .. } = &self.form { dependences[axis] } else { Dependence::None }
    }

    /// The run-time sizes that the definition and its proofs depend on, with repeats.
    pub fn sizes(&self) -> Vec<Arc<str>> {
        self.indices().iter().flat_map(Index::sizes).collect()
    }

    /// Every index in the definition and its proofs.
    pub(crate) fn indices(&self) -> Vec<Index> {
        let mut indices = self.extents();
        match &self.form {
            Form::Update { target, .. } => indices.extend_from_slice(target),
            Form::Exchange { party, .. } => {
                indices.extend(party.purpose.0.iter().flat_map(|(_, sizes)| sizes).cloned())
            }
            Form::Pieces { pieces, .. } => indices.extend(pieces.iter().map(|piece| piece.end.clone())),
            _ => {}
        }
        for body in self.form.bodies().into_iter().chain(&self.control) {
            indices.extend(body.reads().flat_map(|read| read.indices.iter().chain(&read.checks)).cloned());
            indices.extend(body.index_values().cloned());
        }
        indices.extend(self.requirements.iter().map(|requirement| requirement.slack.clone()));
        indices
    }
}

/// A long chain would overflow the stack if each stage dropped the one before.
impl Drop for Stage {
    fn drop(&mut self) {
        (self.form, self.control, self.written, self.stored_inputs) = (Form::Input, None, None, Vec::new());
        let mut pending = std::mem::take(&mut self.inputs);
        pending.extend(self.surrogate.take());
        while let Some(tensor) = pending.pop() {
            if let Some(mut stage) = Arc::into_inner(tensor.stage) {
                pending.append(&mut stage.inputs);
                pending.extend(stage.surrogate.take());
            }
        }
    }
}
