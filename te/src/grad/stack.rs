//! Merges many sums that differ only in their operands into one sum.
//!
//! A weight that each step of an unrolled recurrence uses gets a small product from every step. With the operands of
//! all steps stacked along a new first axis, one large product does the same work:
//!
//! ```text
//! d_w[i, j] = (sum over b of h0[b, i] * g0[b, j]) + (sum over b of h1[b, i] * g1[b, j]) + ...
//! d_w[i, j] = sum over step and b of h[step, b, i] * g[step, b, j]
//! ```

use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use tenweft_abi::Result;

use super::formula::Formula;
use super::site::Site;
use crate::Tensor;
use crate::alias::AliasKey;
use crate::code::{Code, Kind};
use crate::compute::pieces;
use crate::index::{Index, Var};
use crate::op::Op;
use crate::stage::{Body, Form, Read};

/// With fewer terms, copying the operands costs more than the separate results do.
const MIN_TERMS: usize = 8;

/// The stacks that have been made. The gradients of a weight and of its bias need the same stack.
#[derive(Default)]
pub(super) struct Stacks {
    by_layers: FxHashMap<Vec<AliasKey>, Tensor>,
}

/// All that there is to a sum, apart from which tensors it reads. Sums with equal outlines can be merged.
#[derive(PartialEq, Eq, Hash)]
struct Outline {
    extents: Vec<Index>,
    body: Code<OutlinedRead>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct OutlinedRead {
    /// The position of the tensor among the sum's [`operands`].
    operand: usize,
    shape: Vec<Index>,
    indices: Vec<Index>,
    checks: Vec<Index>,
}

/// The distinct tensors that a term reads, in order. An alias counts as distinct from its original.
fn operands(term: &Tensor) -> IndexMap<AliasKey, &Tensor> {
    let reads = term.stage().written_body().into_iter().flat_map(Body::reads);
    reads.map(|read| (read.tensor.alias_key(), &read.tensor)).collect()
}

/// The outline of `term`, if it is a sum without indices from data and without stated derivatives.
fn outline(term: &Tensor) -> Option<Outline> {
    let stage = term.stage();
    let Form::Reduce { combiner, .. } = &stage.form else { return None };
    let body = stage.written_body()?;
    if !combiner.is_sum() || !stage.stored_inputs.is_empty() || body.has_slopes() {
        return None;
    }
    let operands = operands(term);
    let outline_read = |read: &Read| {
        Kind::Read(OutlinedRead {
            operand: operands.get_index_of(&read.tensor.alias_key()).unwrap_or_default(),
            shape: read.tensor.extents(),
            indices: read.indices.clone(),
            checks: read.checks.clone(),
        })
    };
    Some(Outline { extents: stage.extents(), body: body.map(|leaf| leaf.map_leaf(Index::clone, outline_read)) })
}

impl Stacks {
    /// Tensors with the same sum as `terms`, which are terms of the adjoint of `tensor`.
    pub fn merge(&mut self, tensor: &Tensor, terms: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if terms.len() < MIN_TERMS {
            return Ok(terms);
        }
        let mut groups: IndexMap<Option<Outline>, Vec<Tensor>> = IndexMap::new();
        for term in terms {
            groups.entry(outline(&term)).or_default().push(term);
        }
        let mut merged = Vec::new();
        for (outline, group) in groups {
            let first = group[0].stage();
            if outline.is_some()
                && group.len() >= MIN_TERMS
                && let Form::Reduce { extents, .. } = &first.form
                && let Some(body) = first.written_body()
            {
                merged.push(self.merged_sum(tensor, &group, extents, body)?);
            } else {
                merged.extend(group);
            }
        }
        Ok(merged)
    }

    /// The sum of `terms`, which have one outline. `extents` and `body` are those of the first term's reduction.
    fn merged_sum(&mut self, tensor: &Tensor, terms: &[Tensor], extents: &[Index], body: &Body) -> Result<Tensor> {
        let shape = terms[0].extents();
        let stacks = self.stack_operands(terms)?;
        // The number of the term becomes the first reduced axis, so the other reduced axes move up by one.
        let step = Var(shape.len() as u64);
        let moved_up = |index: &Index| index.substitute(|var| (var >= step).then(|| Var(var.0 + 1).into()));
        let read_stack = |read: &Read| {
            let mut read = read.map_indices(&moved_up);
            if let Some(stack) = stacks.get(&read.tensor.alias_key()) {
                read.tensor = stack.clone();
                read.indices.insert(0, step.into());
            }
            Kind::Read(read)
        };
        let body = body.map(|leaf| leaf.map_leaf(moved_up, read_stack));
        let extents = [&[terms.len().into()], extents].concat();
        Ok(Site::within_all(tensor, terms).reduce(Op::Add, &shape, &extents, &body))
    }

    /// The stack that replaces each operand of the first term, unless all terms share that operand.
    fn stack_operands(&mut self, terms: &[Tensor]) -> Result<FxHashMap<AliasKey, Tensor>> {
        let operands_by_term: Vec<_> = terms.iter().map(operands).collect();
        let mut stacks = FxHashMap::default();
        for (position, &key) in operands_by_term[0].keys().enumerate() {
            let layers: Vec<&Tensor> = operands_by_term.iter().map(|operands| operands[position]).collect();
            if layers.iter().any(|layer| layer.alias_key() != key) {
                stacks.insert(key, self.stack(&layers)?);
            }
        }
        Ok(stacks)
    }

    /// The layers, joined along a new first axis.
    fn stack(&mut self, layers: &[&Tensor]) -> Result<Tensor> {
        let key: Vec<AliasKey> = layers.iter().map(|layer| layer.alias_key()).collect();
        if let Some(stack) = self.by_layers.get(&key) {
            return Ok(stack.clone());
        }
        let parts: Vec<Tensor> = layers.iter().map(|layer| with_first_axis(layer)).collect();
        let stack = pieces("steps", &parts, 0)?;
        self.by_layers.insert(key, stack.clone());
        Ok(stack)
    }
}

/// The layer with a new first axis of size 1.
fn with_first_axis(layer: &Tensor) -> Tensor {
    let mut formula = Formula::default();
    let value = formula.read(layer, Index::axes(layer.rank() + 1).split_off(1), &[]);
    let value = formula.builder.cast(value, layer.dtype());
    let shape = [vec![1.into()], layer.extents()].concat();
    Site::of(layer).map(&shape, &formula.body(value))
}
