//! Stages: the nodes of a graph, as the compiler sees them.
//!
//! A stage defines every element of its tensors in one [`Form`]. The product
//! `c[i, j] = sum over k of a[i, k] * b[k, j]` is the stage
//!
//! ```text
//! shape: [m, n]
//! form:  Reduce { extents: [depth], body: a[v0, v2] * b[v2, v1], combiner: add }
//! ```
//!
//! where `Var(n)`, printed `vn`, is the stage's `n`th axis. A stage never changes once a tensor shares it, and its
//! reads are already proven in bounds.

mod description;
mod factor;
mod form;
mod read;
mod remake;
mod written_out;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use tenweft_abi::plan::Failures;
use tenweft_abi::{DType, HostArray};

pub use description::Description;
pub use factor::{FACTORED_RANK_LIMIT, factor_reduction};
pub(crate) use form::copying;
pub use form::{Combiner, Dependence, Form, Piece};
pub use read::{Body, Read};

use crate::index::Index;
use crate::measure::MeasuredSize;
use crate::naming::stage_name;
use crate::recurrence::RecurrenceId;
use crate::size::Requirement;
use crate::{Size, Tensor};

/// The names of axes that the user did not name. Users' traces rely on them.
const AXIS_LETTERS: &str = "ijklmnpqrstuvw";
/// The position of `k` in [`AXIS_LETTERS`].
const FIRST_REDUCED_LETTER: usize = 2;

/// One or more tensors of the same shape that are defined together.
pub struct Stage {
    /// A unique number, which is greater than the id of every stage that this stage reads.
    pub id: u64,
    /// The shape of the stage's tensors.
    pub shape: Vec<Size>,
    /// The dtype of each of the stage's tensors.
    pub dtypes: Vec<DType>,
    /// The definition of the elements.
    pub form: Form,
    /// An `i64` that is computed from data. For a reduction, it is how many iterations can matter. For an update, it is
    /// an offset in elements that is added to the target.
    pub control: Option<Body>,
    /// Conditions on a reduction's axes, outside which a kernel may leave an iteration out. Where one that uses a reduced
    /// axis fails, the term does not change the result. Where another fails, no reader needs the element.
    pub relevant: Vec<Index>,
    /// The distinct tensors that the stage needs.
    pub inputs: Vec<Tensor>,
    /// The inputs that must be stored whole, and so cannot be inlined or computed in parts.
    pub stored_inputs: Vec<Tensor>,
    /// Set for an *assertion*: an `i64` of rank 0 whose value says whether the call fails, and with which message.
    pub failure: Option<Failures>,
    /// Set for a [measurement](crate::ir::measure): an `i64` of rank 0 whose value is a run-time size.
    pub measures: Option<MeasuredSize>,
    /// The measurements of the sizes that the stage mentions. They are not among its inputs.
    pub(crate) measurements: Vec<Tensor>,
    /// The innermost recurrence that computes the stage in each of its steps.
    pub within: Option<RecurrenceId>,
    /// Whether the stage is a copy that only a recurrence reads, and whose array lowering lays out in its own way.
    pub is_private: bool,
    /// Whether a rewrite made the stage for a product to read as it lies. The rules never inline it, and `bind` may store it
    /// even if it is larger than the params that it is made from.
    pub is_layout: bool,
    /// Whether a rewrite made the stage, which is a product, for its one reader to [stream](crate::ir::Stream).
    pub is_transient: bool,
    /// Whether the stage is an input that gives the run-time size of its name.
    pub is_size: bool,
    /// Set for an assignment: the input whose array the stage's tensor may take.
    pub(crate) assigns: Option<Tensor>,
    /// The id of the stage that the user made, of which this stage may be a copy.
    pub origin: u64,
    /// The names of the axes, or none at all unless the user named every axis.
    pub(crate) axis_names: Vec<String>,
    pub(crate) name: String,
    /// The conditions on run-time sizes that the stage's shape and proofs rely on.
    pub(crate) requirements: Vec<Requirement>,
    /// The body as it was written, if it has stated derivatives or reads aliases. Only gradients need those, so the
    /// body in `form` has them taken out.
    pub(crate) written: Option<Body>,
    /// Whether the stage's integers are, or are made from, quotients that `/` floored.
    pub(crate) is_floored: bool,
    /// Whether the stage is a step inside a product of many factors. No user can name its values, so a rewrite may
    /// multiply the factors in another order.
    pub(crate) is_partial_product: bool,
    /// Whether the stage is a copy that only adds [checks](crate::ir::Checks). To `grad` it stands for what it copies.
    pub(crate) is_guard: bool,
    /// The same values, defined in a way that is better to differentiate.
    pub(crate) surrogate: Option<Tensor>,
}

impl Stage {
    pub(crate) fn new(name: &str, shape: &[Size], dtypes: Vec<DType>, form: Form) -> Self {
        Self::with_control(name, shape, dtypes, form, None, None)
    }

    /// Like [`Self::new`], for a stage that may use indices from data. `assertion` reports those that are bad.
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
        let stored_inputs = stored_inputs(&form, control.as_ref(), assertion);
        let read_tensors = form.reads().map(|read| &read.tensor);
        let inputs: IndexSet<Tensor, FxBuildHasher> = read_tensors.chain(&stored_inputs).cloned().collect();

        let is_computed = !matches!(form, Form::Input | Form::Param(_));
        let shortened = |size: &Index| if is_computed && size.needs_name() { size.abbreviated() } else { size.clone() };
        let within = match (&form, form.owner()) {
            (Form::Recurrence(recurrence), _) => innermost(recurrence.operands()),
            (_, Some(owner)) => owner.stage().within,
            _ => innermost(inputs.iter()),
        };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let mut stage = Self {
            id,
            within,
            is_private: false,
            is_layout: false,
            is_transient: false,
            is_size: false,
            assigns: None,
            origin: id,
            requirements: shape.iter().flat_map(|size| size.requirements.iter().cloned()).collect(),
            shape: shape.iter().map(|size| shortened(size.index()).into()).collect(),
            inputs: inputs.into_iter().collect(),
            dtypes,
            form,
            control,
            relevant: Vec::new(),
            stored_inputs,
            failure: None,
            measures: None,
            measurements: Vec::new(),
            axis_names: Vec::new(),
            name: if is_computed { stage_name(name) } else { name.to_owned() },
            written,
            is_floored: false,
            is_partial_product: false,
            is_guard: false,
            surrogate: None,
        };
        let mut mentioned = Vec::new();
        stage.for_each_index(&mut |index| mentioned.extend(index.measurements()));
        stage.find_measurements(&mentioned);
        stage
    }

    /// The user's name for an axis, or else a letter. Letters start at `i`, and those of reduced axes at `k` or later.
    pub fn axis_name(&self, axis: usize) -> String {
        if let Some(name) = self.axis_names.get(axis) {
            return name.clone();
        }
        let is_reduced = axis >= self.spatial_rank();
        let skipped = if is_reduced { FIRST_REDUCED_LETTER.saturating_sub(self.shape.len()) } else { 0 };
        match AXIS_LETTERS.chars().nth(axis + skipped) {
            Some(letter) => letter.into(),
            None => format!("x{axis}"),
        }
    }

    /// The values of the stage, if it is a constant.
    pub fn values(&self) -> Option<&Arc<HostArray>> {
        if let Form::Param(values) = &self.form { values.as_ref() } else { None }
    }

    /// Whether the stage is an input, a param or a constant.
    pub fn is_given(&self) -> bool {
        matches!(self.form, Form::Input | Form::Param(_))
    }

    /// Whether a collective makes the stage's values.
    pub fn is_exchanged(&self) -> bool {
        matches!(self.form, Form::Exchange { .. })
    }

    /// Whether the stage is an assertion or a measurement.
    pub fn is_read_by_host(&self) -> bool {
        self.failure.is_some() || self.measures.is_some()
    }

    /// Whether a kernel computes the stage's values.
    pub fn has_loops(&self) -> bool {
        matches!(self.form, Form::Map(_) | Form::Reduce { .. } | Form::Pieces { .. } | Form::Update { .. })
    }

    /// The tensors that the stage or its gradient needs, with repeats. A stated derivative may read more than the values do.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Tensor> {
        let read_as_written = self.written.iter().flat_map(Body::reads).map(|read| &read.tensor);
        self.inputs.iter().chain(&self.surrogate).chain(read_as_written)
    }

    /// The body that the stage's gradient is derived from. For pieces, it is the body of the first piece.
    pub(crate) fn written_body(&self) -> Option<&Body> {
        self.written.as_ref().or(self.form.bodies().first().copied())
    }

    /// The assertion that reports this stage's bad indices.
    pub(crate) fn assertion(&self) -> Option<&Tensor> {
        // An assertion from outside that a step relies on is among the captures, and is not the recurrence's own.
        if matches!(self.form, Form::Recurrence(_)) {
            return None;
        }
        self.stored_inputs.iter().find(|input| input.stage().failure.is_some())
    }

    /// The extent of each axis: first the axes of the shape, then the reduced axes. An update has axes of its own.
    pub fn extents(&self) -> Vec<Index> {
        let reduced = match &self.form {
            Form::Update { extents, .. } => return extents.clone(),
            Form::Reduce { extents, .. } => &extents[..],
            _ => &[],
        };
        self.shape.iter().map(Size::index).chain(reduced).cloned().collect()
    }

    /// The number of axes that the stage does not reduce.
    pub fn spatial_rank(&self) -> usize {
        if let Form::Update { extents, .. } = &self.form { extents.len() } else { self.shape.len() }
    }

    /// How the iterations along `axis` affect each other, apart from reducing.
    pub fn dependence(&self, axis: usize) -> Dependence {
        if let Form::Update { dependences, .. } = &self.form { dependences[axis] } else { Dependence::None }
    }

    /// The names of the run-time sizes that the definition and its proofs depend on, with repeats.
    pub fn sizes(&self) -> Vec<Arc<str>> {
        self.indices().iter().flat_map(Index::sizes).collect()
    }

    /// Every index in the definition and its proofs.
    pub(crate) fn indices(&self) -> Vec<Index> {
        let mut indices = Vec::new();
        self.for_each_index(&mut |index| indices.push(index.clone()));
        indices
    }

    fn for_each_index(&self, visit: &mut dyn FnMut(&Index)) {
        self.extents().iter().for_each(&mut *visit);
        match &self.form {
            Form::Update { target, .. } => self.shape.iter().map(Size::index).chain(target).for_each(&mut *visit),
            Form::Recurrence(recurrence) => visit(&recurrence.length),
            Form::Exchange { party, .. } => party.purpose.0.iter().flat_map(|(_, sizes)| sizes).for_each(&mut *visit),
            Form::Pieces { pieces, .. } => pieces.iter().map(|piece| &piece.end).for_each(&mut *visit),
            _ => {}
        }
        for body in self.form.bodies().into_iter().chain(&self.control) {
            body.indices().for_each(&mut *visit);
        }
        for requirement in &self.requirements {
            visit(&requirement.slack);
        }
    }
}

/// The innermost recurrence that any of `tensors` is within.
pub(crate) fn innermost<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Option<RecurrenceId> {
    tensors.map(|tensor| tensor.stage().within).max().flatten()
}

/// What a stage needs stored whole: what data indexes, what its control reads, what it updates, sends or ties into a
/// recurrence, and its assertion.
fn stored_inputs(form: &Form, control: Option<&Body>, assertion: Option<&Tensor>) -> Vec<Tensor> {
    let mut stored = Vec::new();
    for body in form.bodies() {
        stored.extend(body.lookups().map(|read| read.tensor.clone()));
    }
    if let Some(control) = control {
        stored.extend(control.reads().map(|read| read.tensor.clone()));
    }
    match form {
        Form::Update { base, .. } => stored.push(base.clone()),
        Form::Exchange { sources, .. } => stored.extend_from_slice(sources),
        Form::Recurrence(recurrence) => stored.extend(recurrence.operands().chain(recurrence.ports()).cloned()),
        Form::Last { owner, .. } => stored.push(owner.clone()),
        Form::Stack(stack) => stored.extend([stack.owner.clone(), stack.value.clone()]),
        _ => {}
    }
    if let Some(assertion) = assertion {
        stored.push(assertion.clone());
    }
    stored
}

/// A long chain of stages would overflow the stack if each stage dropped the stage before it.
impl Drop for Stage {
    fn drop(&mut self) {
        // `inputs` keeps alive every stage that these fields refer to, so clearing them does not recurse.
        self.form = Form::Input;
        self.control = None;
        self.written = None;
        self.assigns = None;
        self.stored_inputs.clear();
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
