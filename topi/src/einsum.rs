//! Einstein summation.
//!
//! Each axis of each operand has a label. The result multiplies the operands' elements, and sums over every label that
//! the result does not have. More than two operands are contracted two at a time, from the left:
//!
//! ```text
//! "ij,jk,kl->il"        t[i, k] = sum over j of a[i, j] * b[j, k]
//!                       y[i, l] = sum over k of t[i, k] * c[k, l]
//! ```
//!
//! Stored traces name those stages, so the order stays. But `t` is marked as a partial product, which lets the rewrite
//! `reorder_products` choose a cheaper order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::slice;

use tenweft_abi::{DType, Result, bail, count, ensure};
use tenweft_te::contraction_order::{Network, Node};
use tenweft_te::ir::owned;
use tenweft_te::{Expr, IndexVar, Reducer, Size, Tensor, broadcast_shapes, compute_dyn, same_size};

use crate::shapes::is_one;

/// The name of an axis. Labels sort as the axes of a result do when the equation has no `->`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the axes that `...` stands for, counted from the last of them.
    Ellipsis(Reverse<usize>),
    Letter(char),
}

/// An operand, and the label of each of its axes.
#[derive(Clone)]
struct Factor {
    tensor: Tensor,
    labels: Vec<Label>,
}

/// The sum of products of `operands` that an equation such as `"bik,bjk->bij"` describes, as NumPy's `einsum`.
///
/// Operands are contracted two at a time. The default rules choose the order by its cost.
pub fn einsum(equation: &str, operands: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<Tensor> {
    let operands = owned(operands);
    contract_all(&equation.replace(char::is_whitespace, ""), operands)
        .map_err(|error| error.context(format!("einsum {equation:?}")))
}

fn contract_all(equation: &str, operands: Vec<Tensor>) -> Result<Tensor> {
    let (left_side, right_side) = match equation.split_once("->") {
        Some((left_side, right_side)) => (left_side, Some(right_side)),
        None => (equation, None),
    };
    let factors = parse_factors(left_side, operands)?;
    let output = parse_output(right_side, &factors)?;
    let dtype = result_dtype(&factors, &output)?;
    let product = match contract_from_the_left(factors.clone(), &output, dtype.arithmetic()) {
        Ok(product) => product,
        // A partial product may have had more axes, or more elements, than any tensor can have.
        Err(_) if factors.len() > 2 => contract_by_cost(factors, &output, dtype.arithmetic())?,
        Err(error) => return Err(error),
    };
    product.cast(dtype)
}

fn contract_from_the_left(mut factors: Vec<Factor>, output: &[Label], dtype: DType) -> Result<Tensor> {
    while factors.len() > 2 {
        let pair: Vec<Factor> = factors.drain(..2).collect();
        let is_needed_later = |label: &Label| output.contains(label) || count_with_label(&factors, label) > 0;
        let labels: Vec<Label> = label_counts(&pair).into_keys().filter(is_needed_later).collect();
        let tensor = contract(&pair, &labels, dtype)?.into_partial_product();
        factors.insert(0, Factor { tensor, labels });
    }
    contract(&factors, output, dtype)
}

fn contract_by_cost(mut factors: Vec<Factor>, output: &[Label], dtype: DType) -> Result<Tensor> {
    let (all_labels, sizes): (Vec<Label>, Vec<Size>) = label_sizes(&factors)?.into_iter().unzip();
    let numbered = |labels: &[Label]| labels.iter().filter_map(|label| all_labels.binary_search(label).ok()).collect();
    let network = Network {
        extents: sizes.iter().map(|size| size.index().clone()).collect(),
        factors: factors.iter().map(|factor| Node { labels: numbered(&factor.labels), is_fixed: false }).collect(),
        output: numbered(output),
    };
    let steps = network.order();
    for (position, step) in steps.iter().enumerate() {
        let operands: Vec<Factor> = step.operands.iter().map(|&operand| factors[operand].clone()).collect();
        let labels = if position + 1 == steps.len() {
            output.to_vec()
        } else {
            step.result.labels.iter().map(|&number| all_labels[number]).collect()
        };
        factors.push(Factor { tensor: contract(&operands, &labels, dtype)?, labels });
    }
    Ok(factors.swap_remove(factors.len() - 1).tensor)
}

/// Pairs each operand with its term of the equation's left side.
fn parse_factors(left_side: &str, operands: Vec<Tensor>) -> Result<Vec<Factor>> {
    let terms: Vec<&str> = left_side.split(',').collect();
    ensure!(
        terms.len() == operands.len(),
        "it has {}, but is given {}",
        count(terms.len(), "term"),
        count(operands.len(), "tensor")
    );
    let mut factors = Vec::new();
    for (term, tensor) in terms.into_iter().zip(operands) {
        let letter_count = term.chars().filter(|character| character.is_alphabetic()).count();
        let labels = parse_labels(term, tensor.rank().saturating_sub(letter_count))?;
        ensure!(labels.len() == tensor.rank(), "`{term}` does not name each axis of {tensor}");
        factors.push(Factor { tensor, labels });
    }
    Ok(factors)
}

/// The labels of the result. Without a right side, they are the axes of `...` and then the letters that occur only
/// once.
fn parse_output(right_side: Option<&str>, factors: &[Factor]) -> Result<Vec<Label>> {
    let counts = label_counts(factors);
    let is_ellipsis = |label: &Label| matches!(label, Label::Ellipsis(_));
    let output: Vec<Label> = match right_side {
        Some(term) => parse_labels(term, counts.keys().copied().filter(is_ellipsis).count())?,
        None => counts.keys().copied().filter(|label| is_ellipsis(label) || counts[label] == 1).collect(),
    };
    for (position, label) in output.iter().enumerate() {
        ensure!(
            counts.contains_key(label) && !output[..position].contains(label),
            "each letter of the result must be in an operand, and appear once"
        );
    }
    Ok(output)
}

/// The labels of one term of an equation. If the term has `...`, that stands for `ellipsis_rank` axes.
fn parse_labels(term: &str, ellipsis_rank: usize) -> Result<Vec<Label>> {
    let Some((before, after)) = term.split_once("...") else { return parse_letters(term) };
    let ellipsis = (0..ellipsis_rank).rev().map(|axis| Label::Ellipsis(Reverse(axis))).collect();
    Ok([parse_letters(before)?, ellipsis, parse_letters(after)?].concat())
}

fn parse_letters(letters: &str) -> Result<Vec<Label>> {
    if let Some(other) = letters.chars().find(|character| !character.is_alphabetic()) {
        bail!("`{other}` is not a letter");
    }
    Ok(letters.chars().map(Label::Letter).collect())
}

/// How many axes of `factors` have each label.
fn label_counts(factors: &[Factor]) -> BTreeMap<Label, usize> {
    let mut counts = BTreeMap::new();
    for &label in factors.iter().flat_map(|factor| &factor.labels) {
        *counts.entry(label).or_default() += 1;
    }
    counts
}

/// How many of `factors` have an axis with `label`.
fn count_with_label(factors: &[Factor], label: &Label) -> usize {
    factors.iter().filter(|factor| factor.labels.contains(label)).count()
}

fn result_dtype(factors: &[Factor], output: &[Label]) -> Result<DType> {
    let promoted = factors.iter().map(|factor| factor.tensor.dtype()).try_fold(DType::Bool, DType::try_promote)?;
    // As in PyTorch, an axis that only one operand has is summed as by `sum`, which widens integers.
    let is_summed_alone = |label: &Label| !output.contains(label) && count_with_label(factors, label) == 1;
    let is_widened = !promoted.is_float() && label_counts(factors).keys().any(is_summed_alone);
    Ok(if is_widened { promoted.widest_integer() } else { promoted })
}

/// Multiplies the factors as `dtype`, and sums over every label that is not in `kept`.
fn contract(factors: &[Factor], kept: &[Label], dtype: DType) -> Result<Tensor> {
    let sizes = label_sizes(factors)?;
    let summed: Vec<Label> = sizes.keys().copied().filter(|label| !kept.contains(label)).collect();
    let extents = |labels: &[Label]| -> Vec<Size> { labels.iter().map(|label| sizes[label].clone()).collect() };
    compute_dyn("einsum", extents(kept), |kept_vars| {
        let product = |summed_vars: &[IndexVar]| {
            let vars = kept.iter().zip(kept_vars).chain(summed.iter().zip(summed_vars)).collect();
            let elements = factors.iter().map(|factor| factor.at(&vars).cast(dtype));
            elements.reduce(|a, b| a * b).unwrap_or(1.into())
        };
        if summed.is_empty() { product(&[]) } else { Reducer::Sum.over_shape(extents(&summed), product) }
    })
}

/// The size of each label. Axes with the same label broadcast between operands, but not within one operand.
fn label_sizes(factors: &[Factor]) -> Result<BTreeMap<Label, Size>> {
    let mut sizes: BTreeMap<Label, Size> = BTreeMap::new();
    for Factor { tensor, labels } in factors {
        for (axis, (&label, size)) in labels.iter().zip(tensor.shape()).enumerate() {
            let first_axis = labels.iter().position(|&other| other == label).unwrap_or(axis);
            let differs_within = || format!("the axes of {tensor} that share a letter differ in size");
            let checked_within = same_size(size, &tensor.shape()[first_axis], differs_within)?;

            let known = sizes.entry(label).or_insert(1.into());
            let differs_between = || format!("an axis has size {size} in {tensor}, and {known} elsewhere");
            let broadcast = broadcast_shapes(&[slice::from_ref(known), slice::from_ref(size)], differs_between)?;
            *known = broadcast[0].checked_with(known).checked_with(&checked_within);
        }
    }
    Ok(sizes)
}

impl Factor {
    /// The element where each label has the variable that `vars` gives. An axis of size 1 broadcasts.
    fn at(&self, vars: &BTreeMap<&Label, &IndexVar>) -> Expr {
        let mut index: Vec<Expr> = Vec::new();
        for (label, size) in self.labels.iter().zip(self.tensor.shape()) {
            index.push(if is_one(size) { 0.into() } else { vars[label].into() });
        }
        self.tensor.at(index)
    }
}
