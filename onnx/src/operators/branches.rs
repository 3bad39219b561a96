//! `If`. Only the branch that is taken is imported, if the condition is known. Otherwise both are computed.

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[values("If", "then_branch else_branch", branch)];

fn run_branch(node: &Node<'_>, holds: bool) -> Result<Vec<Value>> {
    node.run_subgraph(node.attribute(if holds { "then_branch" } else { "else_branch" })?, Vec::new())
}

fn branch(node: &Node<'_>) -> Result<Vec<Value>> {
    let Some(on_sizes) = node.shapes().condition(&node.input(0)?)? else { return run_both(node) };
    // No other build would help a branch on a measured size, so that is chosen by each call if it can be.
    if !on_sizes.measurements().is_empty()
        && let Ok(chosen) = run_both(node)
    {
        return Ok(chosen);
    }
    // Exporters branch on sizes to drop an axis of size 1, so the other branch seldom suits the rest of the model.
    let holds = node.shapes().assume(&on_sizes, node.name)?;
    run_branch(node, holds)
}

fn run_both(node: &Node<'_>) -> Result<Vec<Value>> {
    let condition = node.scalar(0)?;
    let mut chosen = Vec::new();
    for (taken, other) in run_branch(node, true)?.into_iter().zip(run_branch(node, false)?) {
        chosen.push(Value::Tensor(choose(node, &condition, &taken.tensor()?, &other.tensor()?)?));
    }
    Ok(chosen)
}

/// `taken` if `condition` holds, and else `other`. A size in which the two differ is measured.
fn choose(node: &Node<'_>, condition: &Expr, taken: &Tensor, other: &Tensor) -> Result<Tensor> {
    if (taken.rank(), taken.dtype()) != (other.rank(), other.dtype()) {
        let error = Error::invalid(format!("its branches give {taken} and {other}, which differ in rank or dtype"));
        return Err(error.help("if an input decides the branch, supply an array for that input"));
    }
    let mut shape = Vec::new();
    for (a, b) in taken.shape().iter().zip(other.shape()) {
        shape.push(if a == b { a.clone() } else { node.size_from(Expr::from(a).when(condition, b))? });
    }
    compute_dyn("choice", &shape, |index| {
        element_or_zero(taken, &shape, index).when(condition, element_or_zero(other, &shape, index))
    })
}

/// The element of `branch` at an `index` into `shape`, which is larger where the other branch is chosen.
fn element_or_zero(branch: &Tensor, shape: &[Size], index: &[IndexVar]) -> Expr {
    if branch.shape().contains(&0.into()) {
        return zero(branch.dtype());
    }
    let mut is_inside = Expr::from(true);
    for (axis, size) in branch.shape().iter().enumerate() {
        if *size != shape[axis] {
            is_inside = is_inside & index[axis].less(size);
        }
    }
    branch.at(index).when(is_inside, zero(branch.dtype()))
}
