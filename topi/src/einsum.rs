//! Einstein summation.

use std::collections::BTreeMap;

use tenweft_abi::{DType, Result, bail, count, ensure};
use tenweft_te::{Expr, IndexVar, Reducer, Size, Tensor, broadcast_shapes, compute_dyn, same_size};

/// A letter, or one of the axes of `...`, counted from its end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Broadcast(std::cmp::Reverse<usize>),
    Letter(char),
}

type Term = (Tensor, Vec<Label>);

/// The labels of a term of an equation, whose `...` has `spare(letters)` axes.
fn labels(term: &str, spare: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    if let Some(other) = before.chars().chain(after.chars()).find(|it| !it.is_alphabetic()) {
        bail!("`{other}` is not a letter");
    }
    let spare = if term.contains("...") { spare(before.chars().count() + after.chars().count()) } else { 0 };
    let broadcast = (0..spare).rev().map(|axis| Label::Broadcast(std::cmp::Reverse(axis)));
    Ok(before.chars().map(Label::Letter).chain(broadcast).chain(after.chars().map(Label::Letter)).collect())
}

/// The sum of products that an equation such as `"bik,bjk->bij"` describes, as NumPy's `einsum`.
///
/// Operands are contracted two at a time, from the left.
pub fn einsum(equation: &str, operands: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<Tensor> {
    let operands: Vec<Tensor> = operands.into_iter().map(|operand| operand.as_ref().clone()).collect();
    solve(&equation.replace(char::is_whitespace, ""), operands)
        .map_err(|error| error.context(format!("einsum {equation:?}")))
}

fn solve(equation: &str, operands: Vec<Tensor>) -> Result<Tensor> {
    let (left, right) = equation.split_once("->").map_or((equation, None), |(left, right)| (left, Some(right)));
    let written: Vec<&str> = left.split(',').collect();
    ensure!(
        written.len() == operands.len(),
        "it has {}, but is given {}",
        count(written.len(), "term"),
        count(operands.len(), "tensor")
    );
    let mut dtype = operands.iter().map(Tensor::dtype).fold(operands[0].dtype(), |a, b| a.promote(b));
    let (mut terms, mut uses) = (Vec::<Term>::new(), BTreeMap::<Label, usize>::new());
    for (term, operand) in written.into_iter().zip(operands) {
        let own = labels(term, |letters| operand.rank().saturating_sub(letters))?;
        ensure!(own.len() == operand.rank(), "`{term}` does not name each axis of {operand}");
        own.iter().for_each(|&label| *uses.entry(label).or_default() += 1);
        terms.push((operand, own));
    }
    let is_broadcast = |label: &&Label| matches!(label, Label::Broadcast(_));
    let output = match right {
        Some(term) => labels(term, |_| uses.keys().filter(is_broadcast).count())?,
        None => uses.keys().filter(|label| is_broadcast(label) || uses[label] == 1).copied().collect(),
    };
    for (position, label) in output.iter().enumerate() {
        ensure!(
            uses.contains_key(label) && !output[..position].contains(label),
            "each letter of the result must be in an operand, and appear once"
        );
    }
    // As in PyTorch, an axis that only one operand has is summed as by `sum`.
    let is_lone = |label: &Label| terms.iter().filter(|term| term.1.contains(label)).count() == 1;
    if !dtype.is_float() && uses.keys().any(|label| !output.contains(label) && is_lone(label)) {
        dtype = DType::I64;
    }
    while terms.len() > 2 {
        let pair: Vec<Term> = terms.drain(..2).collect();
        let is_needed = |label: &&Label| output.contains(label) || terms.iter().any(|term| term.1.contains(label));
        let kept: Vec<Label> = uses
            .keys()
            .filter(|label| pair.iter().any(|term| term.1.contains(label)))
            .filter(is_needed)
            .copied()
            .collect();
        terms.insert(0, (contract(&pair, &kept, |x| x.cast(dtype.arithmetic()))?, kept));
    }
    contract(&terms, &output, |x| x.cast(dtype.arithmetic()))?.cast(dtype)
}

/// Multiplies the terms, and sums over every label that is not in `kept`.
fn contract(terms: &[Term], kept: &[Label], widen: impl Fn(Expr) -> Expr) -> Result<Tensor> {
    let mut sizes: BTreeMap<Label, Size> = BTreeMap::new();
    for (tensor, labels) in terms {
        for (&label, size) in labels.iter().zip(tensor.shape()) {
            // Axes broadcast between operands, but not within one.
            let first = labels.iter().zip(tensor.shape()).find(|it| *it.0 == label).map_or(size, |it| it.1);
            let own = same_size(size, first, || format!("the axes of {tensor} that share a letter differ in size"))?;
            let known = sizes.entry(label).or_insert(1.into());
            let mismatch = || format!("an axis has size {size} in {tensor}, and {known} elsewhere");
            let both = broadcast_shapes(&[std::slice::from_ref(known), std::slice::from_ref(size)], mismatch)?;
            *known = both[0].checked_with(known).checked_with(&own);
        }
    }
    let summed: Vec<Label> = sizes.keys().filter(|label| !kept.contains(label)).copied().collect();
    let extents = |labels: &[Label]| labels.iter().map(|label| sizes[label].clone()).collect::<Vec<_>>();
    compute_dyn("einsum", extents(kept), |outer| {
        let product = |inner: &[IndexVar]| {
            let vars: BTreeMap<&Label, &IndexVar> = kept.iter().zip(outer).chain(summed.iter().zip(inner)).collect();
            let index =
                |(label, size): (&Label, &Size)| if size.index().is(1) { Expr::from(0) } else { vars[label].into() };
            let factors = terms.iter().map(|(tensor, labels)| {
                widen(tensor.at(labels.iter().zip(tensor.shape()).map(index).collect::<Vec<_>>()))
            });
            factors.reduce(|a, b| a * b).unwrap_or(1.into())
        };
        if summed.is_empty() { product(&[]) } else { Reducer::Sum.over_shape(extents(&summed), product) }
    })
}
