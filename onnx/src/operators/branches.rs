//! `If`. Only the branch that is taken is imported, if the condition is known. Otherwise both are computed.

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[values("If", "then_branch else_branch", branch)];

fn run_branch(node: &Node<'_>, holds: bool) -> Result<Vec<Value>> {
    node.run_subgraph(node.attribute(if holds { "then_branch" } else { "else_branch" })?, Vec::new())
}

fn branch(node: &Node<'_>) -> Result<Vec<Value>> {
    // Exporters branch on sizes to drop an axis of size 1, so the other branch seldom suits the rest of the model.
    let truth = node.shapes().truth(&node.input(0)?, node.name)?;
    if let Some(holds) = truth {
        return run_branch(node, holds);
    }
    let condition = node.scalar(0)?;
    let pairs = run_branch(node, true)?.into_iter().zip(run_branch(node, false)?);
    pairs
        .map(|(taken, other)| choose(node, &condition, &taken.tensor()?, &other.tensor()?).map(Value::Tensor))
        .collect()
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
        let element = |branch: &Tensor| {
            let differing = index.iter().zip(branch.shape()).zip(&shape).filter(|((_, own), chosen)| own != chosen);
            let is_inside = differing.fold(Expr::from(true), |is_inside, ((i, own), _)| is_inside & i.less(own));
            if branch.shape().contains(&0.into()) {
                zero(branch.dtype())
            } else {
                branch.at(index).when(is_inside, zero(branch.dtype()))
            }
        };
        element(taken).when(condition, element(other))
    })
}
