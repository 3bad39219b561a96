//! Turns an expression into stages: one for itself, and one for each reduction inside it.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::plan::Failures;
use tenweft_abi::{DType, Result, bail};

use crate::bounds::{Domain, Guards};
use crate::code::{Builder, Code, Kind, Value};
use crate::compute::{Axis, valid_shape};
use crate::expr::{ExprKind, ExprNode, Flooring};
use crate::index::{Index, Var};
use crate::op::Op;
use crate::reduction::Reduction;
use crate::size::Requirement;
use crate::stage::{Body, Dependence, Form, Read, Stage};
use crate::{Expr, Size, Tensor, assertion, long_body, overflow};

type NodeKey = *const ExprNode;

pub(crate) fn tensor(name: &str, axes: &[Axis], value: &Expr) -> Result<Tensor> {
    let assertion = checked(name, axes, std::slice::from_ref(value))?;
    let (mut stage, output) = Scope::outermost(name, axes, assertion.as_ref()).of_value(value)?;
    stage.is_floored = value.0.flooring == Flooring::Integer;
    Ok(Tensor::from(stage).siblings().swap_remove(output))
}

/// A stage of rank 0 that fails the call if `code` is that of one of the `failures`.
pub(crate) fn assertion(name: &str, code: &Expr, failures: Failures) -> Result<Tensor> {
    let (mut stage, _) = Scope::outermost(name, &[], None).of_value(code)?;
    stage.failure = Some(failures);
    Ok(stage.into())
}

/// A stage that, at each point of `axes`, gives `value` to the element that `target` reads.
pub(crate) fn update(
    name: &str,
    axes: &[Axis],
    target: &Expr,
    value: &Expr,
    dependences: Vec<Dependence>,
) -> Result<Tensor> {
    let roots = [value.clone(), target.clone()];
    let assertion = checked(name, axes, &roots)?;
    let ExprKind::Read { tensor: base, indices, .. } = &target.0.kind else { unreachable!("a target is a read") };
    let extents = valid_extents(axes, DType::U8)?;
    // The target is lifted so that it is proven in bounds.
    let roots = [&roots[..], &target.0.operands].concat();
    let dtypes = [base.dtype(), base.dtype(), DType::I64];
    let (code, requirements) = Scope::outermost(name, axes, None).code(axes, axes, &roots, &dtypes[..roots.len()])?;
    let form = Form::Update {
        base: base.clone(),
        extents: extents.iter().map(Size::index).cloned().collect(),
        dependences,
        target: indices.iter().map(|index| index.substitute(|var| position(axes, var))).collect(),
        body: code.part(0..1),
    };
    let control = (roots.len() > 2).then(|| code.part(2..3));
    let stage = Stage::with_control(name, base.shape(), vec![base.dtype()], form, control, assertion.as_ref());
    Ok(finished(stage, axes, &extents, requirements).into())
}

/// Reports the faults in `values`, and gives the stage that reports their bad indices, if they can have any.
fn checked(name: &str, axes: &[Axis], values: &[Expr]) -> Result<Option<Tensor>> {
    for value in values {
        value.check()?;
        value.warn_of_flooring(name);
        if value.0.free.iter().any(|&var| position(axes, var).is_none()) {
            bail!("`{name}` uses an index variable of another `compute` or reduction");
        }
    }
    assertion::stage(name, axes, values)
}

fn position(axes: &[Axis], var: Var) -> Option<Index> {
    axes.iter().position(|axis| axis.var.0 == var).map(|at| Var(at as u64).into())
}

fn valid_extents(axes: &[Axis], dtype: DType) -> Result<Vec<Size>> {
    valid_shape(&axes.iter().map(|axis| axis.extent.clone()).collect::<Vec<_>>(), dtype)
}

/// `extents` are those that are not in the stage's shape.
fn finished(mut stage: Stage, axes: &[Axis], extents: &[Size], requirements: Vec<Requirement>) -> Stage {
    stage
        .requirements
        .extend(extents.iter().flat_map(|extent| extent.requirements.iter().cloned()).chain(requirements));
    stage.axis_names = axes.iter().map(|axis| axis.name.clone()).collect::<Option<_>>().unwrap_or_default();
    stage
}

/// The tensor of `value`, if the stage that was made for `earlier` computes it too.
pub(crate) fn sibling(value: &Expr, earlier: &Expr, made: &Tensor) -> Option<Tensor> {
    let ((reduction, output), (other, _)) = (as_stored_reduction(value)?, as_stored_reduction(earlier)?);
    std::ptr::eq(reduction, other).then(|| made.siblings().swap_remove(output))
}

/// An element of a reduction's tuple that needs no rounding before it is stored.
fn as_stored_reduction(value: &Expr) -> Option<(&Reduction, usize)> {
    let ExprKind::Reduce(reduction, output) = &value.0.kind else { return None };
    (value.dtype() == value.dtype().arithmetic()).then_some((reduction, *output))
}

pub(crate) fn combiner(results: &[Expr]) -> Result<Code<usize>> {
    let dtypes: Vec<DType> = results.iter().map(Expr::dtype).collect();
    flatten(&in_order(results), results, &dtypes, |node| match node.kind {
        ExprKind::Argument(position) => Ok(Kind::Read(position)),
        _ => bail!("a combiner may use only its arguments and numbers"),
    })
    .map(|code| code.without_slopes())
}

/// What surrounds the stage that is being made.
struct Scope<'a> {
    /// The tensor that the user is defining.
    name: &'a str,
    enclosing: &'a [Axis],
    guards: Guards,
    assertion: Option<&'a Tensor>,
}

impl<'a> Scope<'a> {
    fn outermost(name: &'a str, axes: &'a [Axis], assertion: Option<&'a Tensor>) -> Self {
        Self { name, enclosing: axes, guards: Guards::none(), assertion }
    }

    /// The stage of `value` over all enclosing axes, and which of its tensors that is.
    fn of_value(&self, value: &Expr) -> Result<(Stage, usize)> {
        Ok(match as_stored_reduction(value) {
            Some((reduction, output)) => {
                (self.stage(self.name, self.enclosing, &reduction.values, Some(reduction))?, output)
            }
            None => (self.stage(self.name, self.enclosing, std::slice::from_ref(value), None)?, 0),
        })
    }

    fn stage(&self, name: &str, spatial: &[Axis], values: &[Expr], reduction: Option<&Reduction>) -> Result<Stage> {
        let reduced = reduction.map_or(&[][..], |reduction| &reduction.axes);
        let (axes, enclosing) = ([spatial, reduced].concat(), [self.enclosing, reduced].concat());
        let stored = |value: &Expr| if reduction.is_some() { value.dtype().arithmetic() } else { value.dtype() };
        let dtypes: Vec<DType> = values.iter().map(stored).collect();
        let widest = dtypes.iter().copied().max_by_key(|dtype| dtype.bytes()).unwrap_or(DType::U8);
        let (shape, extents) = (valid_extents(spatial, widest)?, valid_extents(reduced, DType::U8)?);

        let length = reduction.and_then(|reduction| reduction.length.as_ref());
        let roots: Vec<Expr> = values.iter().chain(length).cloned().collect();
        let (mut body, requirements) = self.code(&axes, &enclosing, &roots, &[&dtypes[..], &[DType::I64]].concat())?;
        let control = length.map(|_| body.part(values.len()..roots.len()));
        if control.is_some() {
            body = body.part(0..values.len());
        }
        if let (None, Ok(domain)) = (&control, valid_extents(&axes, DType::F64)) {
            body = long_body::cut(body, axes.len(), |part| {
                let (name, dtype) = (format!("{name}_part"), part.nodes[part.results[0].0].dtype);
                let stage = Stage::with_control(&name, &domain, vec![dtype], Form::Map(part), None, self.assertion);
                finished(stage, &axes, &[], requirements.clone()).into()
            });
        }
        let form = match reduction {
            Some(Reduction { combiner, .. }) => Form::Reduce {
                extents: extents.iter().map(Size::index).cloned().collect(),
                body,
                combiner: combiner.clone(),
            },
            None => Form::Map(body),
        };
        Ok(finished(
            Stage::with_control(name, &shape, dtypes, form, control, self.assertion),
            &axes,
            &extents,
            requirements,
        ))
    }

    /// The code of `roots` over `axes`, and what its proofs need from run-time sizes.
    fn code(
        &self,
        axes: &[Axis],
        enclosing: &[Axis],
        roots: &[Expr],
        dtypes: &[DType],
    ) -> Result<(Body, Vec<Requirement>)> {
        let order = in_order(roots);
        let (read_guards, reduction_guards) = guards_of(&order, roots, &self.guards);
        let mut domain = Domain::new(axes, enclosing);
        let position = |var: Var| position(axes, var);
        let local = |indices: &[Index]| indices.iter().map(|index| index.substitute(position)).collect();
        let mut lifted: FxHashMap<*const Reduction, Tensor> = FxHashMap::default();
        let body = flatten(&order, roots, dtypes, |node| {
            for index in node.kind.indices() {
                domain.requirements.extend(overflow::check(index, matches!(node.kind, ExprKind::Holds(_)), axes)?);
            }
            Ok(match &node.kind {
                ExprKind::Index(index) => Kind::Index(index.substitute(position)),
                ExprKind::Holds(condition) => Kind::Holds(condition.substitute(position)),
                ExprKind::Read { tensor, indices, is_from_data, origin } => {
                    let guards = &read_guards[&(node as NodeKey)];
                    let checks =
                        domain.prove(tensor, indices, is_from_data, guards).map_err(|error| origin.blame(error))?;
                    Kind::Read(Read { tensor: tensor.clone(), indices: local(indices), checks: local(&checks) })
                }
                ExprKind::Reduce(inner, output) => {
                    let free: Vec<Axis> = axes.iter().filter(|axis| node.free.contains(&axis.var.0)).cloned().collect();
                    let key = Arc::as_ptr(inner);
                    if let Entry::Vacant(entry) = lifted.entry(key) {
                        let scope = Scope {
                            name: self.name,
                            enclosing,
                            guards: reduction_guards[&key].clone(),
                            assertion: None,
                        };
                        let name = format!("{}_{}", self.name, inner.name);
                        entry.insert(scope.stage(&name, &free, &inner.values, Some(inner))?.into());
                    }
                    let indices = free.iter().filter_map(|axis| position(axis.var.0)).collect();
                    Kind::Read(Read {
                        tensor: lifted[&key].siblings().swap_remove(*output),
                        indices,
                        checks: Vec::new(),
                    })
                }
                _ => bail!("`{}` uses a combiner's argument outside the combiner", self.name),
            })
        })?;
        Ok((body, domain.requirements))
    }
}

/// Each node once, after its operands. Does not enter reductions.
pub(crate) fn in_order(roots: &[Expr]) -> Vec<&ExprNode> {
    let (mut order, mut seen) = (Vec::new(), FxHashSet::<NodeKey>::default());
    let mut stack: Vec<(&ExprNode, bool)> = roots.iter().rev().map(|root| (&*root.0, false)).collect();
    while let Some((node, entered)) = stack.pop() {
        if entered {
            order.push(node);
        } else if seen.insert(node) {
            stack.push((node, true));
            stack.extend(node.operands.iter().rev().map(|operand| (&*operand.0, false)));
        }
    }
    order
}

/// The guards under which each node, and each reduction, is used.
fn guards_of(
    order: &[&ExprNode],
    roots: &[Expr],
    outer: &Guards,
) -> (FxHashMap<NodeKey, Guards>, FxHashMap<*const Reduction, Guards>) {
    fn add<K: Eq + Hash>(all: &mut FxHashMap<K, Guards>, key: K, guards: Guards) {
        all.entry(key).and_modify(|known| *known = known.or(&guards)).or_insert(guards);
    }
    let mut nodes: FxHashMap<NodeKey, Guards> =
        roots.iter().map(|root| (Arc::as_ptr(&root.0), outer.clone())).collect();
    let mut reductions = FxHashMap::default();
    for &node in order.iter().rev() {
        let own = nodes[&(node as NodeKey)].clone();
        if let ExprKind::Reduce(reduction, _) = &node.kind {
            add(&mut reductions, Arc::as_ptr(reduction), own.clone());
        }
        for (position, operand) in node.operands.iter().enumerate() {
            let is_side = position > 0 && matches!(node.kind, ExprKind::Apply(Op::Select));
            let guards = if is_side { own.and(&Guards::of(&node.operands[0], position == 1)) } else { own.clone() };
            add(&mut nodes, Arc::as_ptr(&operand.0), guards);
        }
    }
    (nodes, reductions)
}

/// Code that computes `roots` as `dtypes`. `leaf` translates the nodes that are neither numbers nor operations.
fn flatten<R: Clone + Eq + Hash>(
    order: &[&ExprNode],
    roots: &[Expr],
    dtypes: &[DType],
    mut leaf: impl FnMut(&ExprNode) -> Result<Kind<R>>,
) -> Result<Code<R>> {
    let mut builder = Builder::default();
    let mut values: FxHashMap<NodeKey, Value> = FxHashMap::default();
    for &node in order {
        let operands: Vec<Value> = node.operands.iter().map(|operand| values[&Arc::as_ptr(&operand.0)]).collect();
        let arithmetic = node.dtype.arithmetic();
        let value = match &node.kind {
            ExprKind::Literal(value) | ExprKind::Constant(value) => builder.push(arithmetic, Kind::Constant(*value)),
            ExprKind::Apply(Op::Cast) => builder.cast(operands[0], node.dtype),
            ExprKind::Apply(op) => builder.apply(*op, arithmetic, &operands),
            ExprKind::Promote | ExprKind::Checked(_) => operands[0],
            ExprKind::Read { .. } => {
                let start = builder.push(node.dtype, leaf(node)?);
                operands.iter().fold(start, |start, &offset| builder.lookup(start, offset))
            }
            _ => builder.push(arithmetic, leaf(node)?),
        };
        values.insert(node, builder.cast(value, arithmetic));
    }
    let results =
        roots.iter().zip(dtypes).map(|(root, &dtype)| builder.cast(values[&Arc::as_ptr(&root.0)], dtype)).collect();
    Ok(builder.finish(results).with_fused_products())
}
