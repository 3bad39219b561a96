//! Lifting: turns an expression into stages, one for the expression itself and one for each reduction inside it.
//!
//! ```text
//! y[i, j] = x[i, j] / sum(x[i, k] for k in n)
//!
//! y_sum[v0]  = Reduce over v1 of x[v0, v1]        has only the axes that the reduction uses
//! y[v0, v1]  = Map of x[v0, v1] / y_sum[v0]
//! ```
//!
//! A reduction that is the whole expression gets no second stage. On the way, lifting
//!
//! - replaces the variables of axes by their positions, and the tree of expressions by code ([`flatten()`]);
//! - proves each read in bounds ([`bounds`]) under the conditions around it ([`context`]), and proves that no index
//!   overflows ([`overflow`]);
//! - makes a stage that reports bad indices from data ([`assertion`]);
//! - cuts a very long body into several stages ([`long_body`]).
//!
//! Users' traces rely on the names of these stages, and on the order in which they are made.

mod assertion;
mod bounds;
mod context;
mod flatten;
mod long_body;
mod out_of_bounds;
pub(crate) mod overflow;

use std::slice;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::Failures;
use tenweft_abi::{DType, Result, bail};

use crate::code::{Code, Kind};
use crate::compute::{Axis, valid_shape};
use crate::expr::{ExprKind, ExprNode, Flooring, in_order};
use crate::index::{Index, Var};
use crate::reduction::Reduction;
use crate::size::Requirement;
use crate::stage::{Body, Dependence, Form, Read, Stage};
use crate::{Expr, Size, Tensor};
use bounds::Domain;
use context::{Context, Contexts};
use flatten::flatten;

/// The tensor over `axes` whose elements are `value`.
pub(crate) fn tensor(name: &str, axes: &[Axis], value: &Expr) -> Result<Tensor> {
    check_values(name, axes, slice::from_ref(value))?;
    let assertion = assertion::stage(name, axes, slice::from_ref(value))?;
    let (mut stage, output) = Scope::outermost(name, axes, assertion.as_ref()).stage_of_value(value)?;
    stage.is_floored = value.0.flooring == Flooring::Integer;
    Ok(Tensor::from(stage).sibling(output))
}

/// A stage of rank 0 that fails the call if `code` is the code of one of the `failures`.
fn failing_stage(name: &str, code: &Expr, failures: Failures) -> Result<Tensor> {
    let (mut stage, _) = Scope::outermost(name, &[], None).stage_of_value(code)?;
    stage.failure = Some(failures);
    Ok(stage.into())
}

/// A stage that, at each point of `axes`, writes `value` to the element that `target` reads.
pub(crate) fn update(
    name: &str,
    axes: &[Axis],
    target: &Expr,
    value: &Expr,
    dependences: Vec<Dependence>,
) -> Result<Tensor> {
    // The target's value is not needed. The target is lifted so that it is proven in bounds.
    let mut roots = vec![value.clone(), target.clone()];
    check_values(name, axes, &roots)?;
    let assertion = assertion::stage(name, axes, &roots)?;
    let ExprKind::Read { tensor: base, indices, .. } = &target.0.kind else { unreachable!("a target is a read") };
    let extents = valid_extents(axes, DType::U8)?;
    let mut dtypes = vec![base.dtype(); roots.len()];
    let offset = target.0.operands.first();
    if let Some(offset) = offset {
        roots.push(offset.clone());
        dtypes.push(DType::I64);
    }
    let (code, requirements) = Scope::outermost(name, axes, None).code(axes, axes, &roots, &dtypes)?;

    let form = Form::Update {
        base: base.clone(),
        extents: extents.iter().map(Size::index).cloned().collect(),
        dependences,
        target: indices.iter().map(|index| by_position(axes, index)).collect(),
        body: code.part(0..1),
    };
    let control = if offset.is_some() { Some(code.part(2..3)) } else { None };
    let stage = Stage::with_control(name, base.shape(), vec![base.dtype()], form, control, assertion.as_ref());
    Ok(with_axes_and_requirements(stage, axes, &extents, requirements).into())
}

/// The code of a combiner whose results are `results`.
pub(crate) fn combiner(results: &[Expr]) -> Result<Code<usize>> {
    let dtypes: Vec<DType> = results.iter().map(Expr::dtype).collect();
    let code = flatten(&in_order(results), results, &dtypes, |node| match node.kind {
        ExprKind::Argument(position) => Ok(Kind::Read(position)),
        _ => bail!("a combiner may use only its arguments and numbers"),
    })?;
    Ok(code.without_slopes())
}

/// The tensor of `value`, if the stage that computes `earlier` as `earlier_tensor` computes `value` too.
pub(crate) fn sibling(value: &Expr, earlier: &Expr, earlier_tensor: &Tensor) -> Option<Tensor> {
    let (reduction, output) = as_stored_reduction(value)?;
    let (earlier_reduction, _) = as_stored_reduction(earlier)?;
    std::ptr::eq(reduction, earlier_reduction).then(|| earlier_tensor.sibling(output))
}

/// The reduction and the position in its tuple, if `value` is a reduction's result that can be stored without rounding.
fn as_stored_reduction(value: &Expr) -> Option<(&Reduction, usize)> {
    match &value.0.kind {
        ExprKind::Reduce(reduction, output) if value.dtype() == value.dtype().arithmetic() => {
            Some((reduction, *output))
        }
        _ => None,
    }
}

/// Reports the faults and warnings that `values` carry, and any variable that is not one of `axes`.
fn check_values(name: &str, axes: &[Axis], values: &[Expr]) -> Result<()> {
    for value in values {
        value.check()?;
        value.warn_of_flooring(name);
        if value.0.free.iter().any(|&var| Axis::find(axes, var).is_none()) {
            bail!("`{name}` uses an index variable of another `compute` or reduction");
        }
    }
    Ok(())
}

/// The index as a stage over `axes` has it: the variable of the `n`th axis becomes `Var(n)`.
fn by_position(axes: &[Axis], index: &Index) -> Index {
    index.substitute(|var: Var| axes.iter().position(|axis| axis.var.0 == var).map(Index::axis))
}

fn valid_extents(axes: &[Axis], dtype: DType) -> Result<Vec<Size>> {
    let extents: Vec<Size> = axes.iter().map(|axis| axis.extent.clone()).collect();
    valid_shape(&extents, dtype)
}

/// Gives a new stage the names of its axes, the requirements of its proofs, and those of the extents outside its shape.
fn with_axes_and_requirements(
    mut stage: Stage,
    axes: &[Axis],
    extents_outside_shape: &[Size],
    requirements: Vec<Requirement>,
) -> Stage {
    for extent in extents_outside_shape {
        stage.requirements.extend_from_slice(&extent.requirements);
    }
    stage.requirements.extend(requirements);
    let names: Option<Vec<String>> = axes.iter().map(|axis| axis.name.clone()).collect();
    stage.axis_names = names.unwrap_or_default();
    stage
}

/// What surrounds the stage that is being made.
struct Scope<'a> {
    /// The name of the tensor that the user is defining.
    name: &'a str,
    /// The axes of that tensor, and of the reductions around this stage's expression.
    enclosing: &'a [Axis],
    /// What is known wherever this stage's value is used.
    context: Context,
    /// The stage that reports bad indices. Only the outermost stage refers to it.
    assertion: Option<&'a Tensor>,
}

impl<'a> Scope<'a> {
    fn outermost(name: &'a str, axes: &'a [Axis], assertion: Option<&'a Tensor>) -> Self {
        Self { name, enclosing: axes, context: Context::anywhere(), assertion }
    }

    /// The stage of `value` over all enclosing axes, and the position of `value` among that stage's tensors.
    fn stage_of_value(&self, value: &Expr) -> Result<(Stage, usize)> {
        match as_stored_reduction(value) {
            Some((reduction, output)) => Ok((self.reduce_stage(self.name, self.enclosing, reduction)?, output)),
            None => Ok((self.map_stage(value)?, 0)),
        }
    }

    fn map_stage(&self, value: &Expr) -> Result<Stage> {
        let axes = self.enclosing;
        let dtypes = vec![value.dtype()];
        let shape = valid_extents(axes, value.dtype())?;
        let (body, requirements) = self.code(axes, axes, slice::from_ref(value), &dtypes)?;
        let form = Form::Map(self.cut_if_long(self.name, axes, body, &requirements));
        let stage = Stage::with_control(self.name, &shape, dtypes, form, None, self.assertion);
        Ok(with_axes_and_requirements(stage, axes, &[], requirements))
    }

    /// The stage that holds the results of `reduction` at each point of `spatial`.
    fn reduce_stage(&self, name: &str, spatial: &[Axis], reduction: &Reduction) -> Result<Stage> {
        let axes = [spatial, &reduction.axes].concat();
        let enclosing = [self.enclosing, &reduction.axes].concat();
        let dtypes: Vec<DType> = reduction.values.iter().map(|value| value.dtype().arithmetic()).collect();
        let widest = dtypes.iter().copied().max_by_key(|dtype| dtype.bytes()).unwrap_or(DType::U8);
        let shape = valid_extents(spatial, widest)?;
        let extents = valid_extents(&reduction.axes, DType::U8)?;

        // A length from data is lifted as one more result, which then becomes the stage's control.
        let roots: Vec<Expr> = reduction.values.iter().chain(&reduction.length).cloned().collect();
        let root_dtypes = [&dtypes[..], &[DType::I64]].concat();
        let (code, requirements) = self.code(&axes, &enclosing, &roots, &root_dtypes)?;
        let (body, control) = match reduction.length {
            Some(_) => (code.part(0..dtypes.len()), Some(code.part(dtypes.len()..roots.len()))),
            None => (self.cut_if_long(name, &axes, code, &requirements), None),
        };

        let form = Form::Reduce {
            extents: extents.iter().map(Size::index).cloned().collect(),
            body,
            combiner: reduction.combiner.clone(),
        };
        let stage = Stage::with_control(name, &shape, dtypes, form, control, self.assertion);
        Ok(with_axes_and_requirements(stage, &axes, &extents, requirements))
    }

    /// Moves the parts of a very long body to stages of their own, unless an array over all of `axes` is too large.
    fn cut_if_long(&self, name: &str, axes: &[Axis], body: Body, requirements: &[Requirement]) -> Body {
        let Ok(shape) = valid_extents(axes, DType::F64) else { return body };
        long_body::cut(body, axes.len(), |part| {
            let dtypes = vec![part.dtype()];
            let stage =
                Stage::with_control(&format!("{name}_part"), &shape, dtypes, Form::Map(part), None, self.assertion);
            with_axes_and_requirements(stage, axes, &[], requirements.to_vec()).into()
        })
    }

    /// The code that computes `roots` as `dtypes` over `axes`, and what its proofs need from run-time sizes.
    fn code(
        &self,
        axes: &[Axis],
        enclosing: &[Axis],
        roots: &[Expr],
        dtypes: &[DType],
    ) -> Result<(Body, Vec<Requirement>)> {
        let order = in_order(roots);
        let mut leaves = Leaves {
            name: self.name,
            axes,
            enclosing,
            contexts: Contexts::new(&order, roots, &self.context),
            domain: Domain::new(axes, enclosing),
            lifted: FxHashMap::default(),
        };
        let body = flatten(&order, roots, dtypes, |node| leaves.lift(node))?;
        Ok((body, leaves.domain.requirements))
    }
}

/// Turns the leaves of one stage's expression into the leaves of its code.
struct Leaves<'a> {
    /// The name of the tensor that the user is defining.
    name: &'a str,
    /// The stage's axes.
    axes: &'a [Axis],
    /// The stage's axes, and the axes of the stages that it is lifted out of.
    enclosing: &'a [Axis],
    contexts: Contexts,
    domain: Domain<'a>,
    /// The first tensor of the stage that was made for each reduction so far.
    lifted: FxHashMap<*const Reduction, Tensor>,
}

impl Leaves<'_> {
    fn lift(&mut self, node: &ExprNode) -> Result<Kind<Read>> {
        let is_compared = matches!(node.kind, ExprKind::Holds(_));
        for index in node.kind.indices() {
            if let Some(requirement) = overflow::check(index, is_compared, self.axes)? {
                self.domain.requirements.push(requirement);
            }
        }
        Ok(match &node.kind {
            ExprKind::Index(index) => Kind::Index(by_position(self.axes, index)),
            ExprKind::Holds(condition) => Kind::Holds(by_position(self.axes, condition)),
            ExprKind::Read { tensor, indices, is_from_data, origin } => {
                let proof = self.domain.prove_read(tensor, indices, is_from_data, self.contexts.of_node(node));
                let checks = proof.map_err(|error| origin.blame(error))?;
                let read = Read { tensor: tensor.clone(), indices: indices.clone(), checks };
                Kind::Read(read.map_indices(&|index| by_position(self.axes, index)))
            }
            ExprKind::Reduce(reduction, output) => Kind::Read(self.read_reduction(reduction, *output, &node.free)?),
            _ => bail!("`{}` uses a combiner's argument outside the combiner", self.name),
        })
    }

    /// A read of one result of `reduction`, from a stage over just the `free` variables that the reduction uses.
    fn read_reduction(&mut self, reduction: &Arc<Reduction>, output: usize, free: &[Var]) -> Result<Read> {
        let spatial: Vec<Axis> = self.axes.iter().filter(|axis| free.contains(&axis.var.0)).cloned().collect();
        let key = Arc::as_ptr(reduction);
        if !self.lifted.contains_key(&key) {
            let context = self.contexts.of_reduction(reduction).clone();
            let scope = Scope { name: self.name, enclosing: self.enclosing, context, assertion: None };
            let stage = scope.reduce_stage(&format!("{}_{}", self.name, reduction.name), &spatial, reduction)?;
            self.lifted.insert(key, stage.into());
        }
        let indices = spatial.iter().map(|axis| by_position(self.axes, &axis.var.0.into())).collect();
        Ok(Read::unchecked(self.lifted[&key].sibling(output), indices))
    }
}
