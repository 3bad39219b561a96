//! Makes one reduction of many that differ only in their operands, as the gradients of a weight that each step of a recurrence uses do.

use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use tenweft_abi::Result;

use super::formula::{Formula, Site};
use crate::Tensor;
use crate::alias::AliasKey;
use crate::code::{Code, Kind};
use crate::compute::pieces;
use crate::index::{Index, Var};
use crate::op::Op;
use crate::stage::{Body, Form, Read};

/// With fewer, copying the operands costs more than the separate results do.
const MIN_TERMS: usize = 8;

/// The stacks so far, by their layers. A weight and its bias need the same one.
#[derive(Default)]
pub(super) struct Stacks(FxHashMap<Vec<AliasKey>, Tensor>);

/// A sum's extents, and its body with each tensor replaced by its position among the operands and its shape.
type Outline = (Vec<Index>, Code<(usize, Vec<Index>, Vec<Index>, Vec<Index>)>);

/// The distinct tensors that a term reads, aliases apart from their originals.
fn operands(term: &Tensor) -> IndexMap<AliasKey, &Tensor> {
    let reads = term.stage().written_body().into_iter().flat_map(Body::reads);
    reads.map(|read| (read.tensor.alias_key(), &read.tensor)).collect()
}

fn outline(term: &Tensor) -> Option<Outline> {
    let stage = term.stage();
    let Form::Reduce { combiner, .. } = &stage.form else { return None };
    let body = stage.written_body()?;
    let operands = operands(term);
    let plain = |read: &Read| {
        let position = operands.get_index_of(&read.tensor.alias_key()).unwrap_or_default();
        Kind::Read((position, read.tensor.extents(), read.indices.clone(), read.checks.clone()))
    };
    let is_plain = combiner.is_sum() && stage.stored_inputs.is_empty() && !body.has_slopes();
    is_plain.then(|| (stage.extents(), body.map(|leaf| leaf.map_leaf(Index::clone, plain))))
}

impl Stacks {
    /// Tensors with the same sum as `terms`, which are of the adjoint of `tensor`.
    pub fn merge(&mut self, tensor: &Tensor, terms: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if terms.len() < MIN_TERMS {
            return Ok(terms);
        }
        let mut alike: IndexMap<Option<Outline>, Vec<Tensor>> = IndexMap::new();
        terms.into_iter().for_each(|term| alike.entry(outline(&term)).or_default().push(term));
        let mut merged = Vec::new();
        for (outline, terms) in alike {
            match (&terms[0].stage().form, terms[0].stage().written_body()) {
                (Form::Reduce { extents, .. }, Some(body)) if outline.is_some() && terms.len() >= MIN_TERMS => {
                    merged.push(self.sum(tensor, &terms, extents, body)?);
                }
                _ => merged.extend(terms),
            }
        }
        Ok(merged)
    }

    /// `extents` and `body` are those of the first term.
    fn sum(&mut self, tensor: &Tensor, terms: &[Tensor], extents: &[Index], body: &Body) -> Result<Tensor> {
        let (site, shape) = (Site::within_all(tensor, terms), terms[0].extents());
        let mut stacks = FxHashMap::default();
        let operands: Vec<_> = terms.iter().map(operands).collect();
        for (position, &key) in operands[0].keys().enumerate() {
            let layers: Vec<&Tensor> = operands.iter().map(|of_term| of_term[position]).collect();
            if layers.iter().any(|layer| layer.alias_key() != key) {
                stacks.insert(key, self.stack(&layers)?);
            }
        }
        // The terms' number becomes the first axis of the reduction.
        let term = Var(shape.len() as u64);
        let place = |index: &Index| index.substitute(|var| (var >= term).then(|| Var(var.0 + 1).into()));
        let stacked = |read: &Read| {
            let stack = stacks.get(&read.tensor.alias_key());
            let indices = stack.map(|_| term.into()).into_iter().chain(read.indices.iter().map(place)).collect();
            Kind::Read(Read {
                tensor: stack.unwrap_or(&read.tensor).clone(),
                indices,
                checks: read.checks.iter().map(place).collect(),
            })
        };
        let body = body.map(|leaf| leaf.map_leaf(place, stacked));
        Ok(site.reduce(Op::Add, &shape, &[&[terms.len().into()], extents].concat(), &body))
    }

    fn stack(&mut self, layers: &[&Tensor]) -> Result<Tensor> {
        let key: Vec<AliasKey> = layers.iter().map(|layer| layer.alias_key()).collect();
        if let Some(stack) = self.0.get(&key) {
            return Ok(stack.clone());
        }
        let raised = |layer: &Tensor| {
            let mut formula = Formula::default();
            let value = formula.read(layer, Index::axes(layer.rank() + 1).split_off(1), &[]);
            let value = formula.0.cast(value, layer.dtype());
            Site::of(layer).map(&[&[1.into()], &layer.extents()[..]].concat(), &formula.body(value))
        };
        let stack = pieces("steps", &layers.iter().copied().map(raised).collect::<Vec<_>>(), 0)?;
        Ok(self.0.entry(key).or_insert(stack).clone())
    }
}
