//! Takes a sum of products apart into two operands, each a formula over axes of its own.
//!
//! ```text
//! y[f, x] += cast(image[c, x + i]) * cast(w[f, c, i])        cast(image[v0, v1]) at (c, x + i), with its depth along v0
//!                                                            cast(w[v0, v1, v2]) at (f, c, i), with its depth along v1
//! ```

use rustc_hash::FxHashSet;
use tenweft_abi::DType;

use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::contraction_order::{ASSUMED_SIZE, expected_volume};
use crate::index::{Index, Var};
use crate::op::Op;
use crate::product::Product;
use crate::stage::{Body, Combiner, Form, Read, Stage};

/// A smaller product takes a few microseconds, which is less than further stages would.
const MIN_POINTS: f64 = 16_384.0;
/// A shorter depth would fill its words with padding.
const MIN_DEPTH: f64 = 8.0;

/// A sum of the products of two operands.
pub(super) struct Pair<'a> {
    pub tensor: &'a Tensor,
    /// The reduced axis along which numbers are gathered into words.
    pub depth: usize,
    pub operands: [Operand; 2],
}

#[derive(Clone)]
pub(super) struct Operand {
    /// What the stages that are made from the operand are named after.
    pub name: String,
    /// The value, over the operand's own axes.
    pub formula: Body,
    /// The extents of those axes.
    pub extents: Vec<Index>,
    /// Each of those axes, in terms of the product's axes.
    pub indices: Vec<Index>,
    /// The one of those axes that is the product's depth.
    pub depth: usize,
    /// Whether the value is made from params and constants alone.
    pub is_weight: bool,
}

/// `items`, with `item` at `position`.
pub(super) fn replaced(items: &[Index], position: usize, item: Index) -> Vec<Index> {
    let mut items = items.to_vec();
    items[position] = item;
    items
}

impl<'a> Pair<'a> {
    /// `None` unless the tensor is a large, plain sum of products that each call computes.
    pub fn of(tensor: &'a Tensor, weights: &FxHashSet<&Tensor>) -> Option<Self> {
        let stage = tensor.stage();
        let product = Product::of(stage)?;
        let is_plain = product.is_dense() && stage.stored_inputs.is_empty() && stage.relevant.is_empty();
        if !is_plain || weights.contains(tensor) || expected_volume(product.extents()) < MIN_POINTS {
            return None;
        }
        product.factors()?;
        let body = stage.form.bodies()[0];
        let factors = body.nodes[body.results[0].0].operands();

        let mut depths = product.reduced_axes();
        depths.retain(|&axis| expected_volume(&product.extents()[axis..=axis]) >= MIN_DEPTH);
        depths.sort_by_key(|&axis| product.extents()[axis].expected(ASSUMED_SIZE));
        depths.into_iter().rev().find_map(|depth| {
            let operand = |factor: Value| Operand::of(&body.of_value(factor), product.extents(), depth, weights);
            Some(Self { tensor, depth, operands: [operand(factors[0])?, operand(factors[1])?] })
        })
    }

    pub fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    /// The extents of the axes that the product reduces.
    pub fn reduced_extents(&self) -> Vec<Index> {
        self.tensor.stage().extents().split_off(self.tensor.rank())
    }

    /// How many terms use each element of `operand`, on average.
    pub fn uses_of(&self, operand: &Operand) -> f64 {
        expected_volume(&self.tensor.stage().extents()) / expected_volume(&operand.extents)
    }

    /// The product with another term, and with `steps` along its depth, which becomes its innermost axis.
    pub fn with_term(&self, steps: Index, term: &Body) -> Tensor {
        let mut extents = self.tensor.stage().extents();
        let mut new_axes = Index::axes(extents.len());
        extents.remove(self.depth);
        extents.push(steps);
        new_axes[self.depth..].rotate_right(1);

        let mut builder = Builder::default();
        let value = builder.formula_at(term, &new_axes);
        let extents = extents.split_off(self.tensor.rank());
        self.replacement(Form::Reduce {
            extents,
            body: builder.finish(vec![value]),
            combiner: Combiner::of(Op::Add, self.dtype()),
        })
    }

    /// The product with another term.
    pub fn with_same_axes(&self, term: Body) -> Tensor {
        self.tensor.stage().remade(|_| term.clone(), Tensor::clone).into()
    }

    /// A stage with the product's name, shape and checks.
    pub fn replacement(&self, form: Form) -> Tensor {
        let old = self.tensor.stage();
        let mut stage = Stage::new(&old.name, &old.shape, old.dtypes.clone(), form);
        stage.within = stage.within.max(old.within);
        stage.requirements.clone_from(&old.requirements);
        stage.into()
    }
}

impl Operand {
    /// `factor` is over the product's axes, which have these `extents`. `None` if the factor does not move along the `depth`.
    fn of(factor: &Body, extents: &[Index], depth: usize, weights: &FxHashSet<&Tensor>) -> Option<Self> {
        let depth_var = Var(depth as u64);
        let first = factor.reads().find(|read| read.moves_with(depth))?;
        let walks_one_dimension = first.indices.iter().filter(|index| index.uses(depth_var)).eq([&Index::axis(depth)]);
        let is_one_element =
            factor.reads().count() == 1 && factor.index_values().next().is_none() && first.checks.is_empty();

        // The tensor's own axes keep a window's overlap, and heads that serve several others, from being written out.
        let (formula, indices, mut own_extents) = if is_one_element && walks_one_dimension {
            let whole = Read::unchecked(first.tensor.clone(), Index::axes(first.tensor.rank()));
            (factor.map_reads(&mut |_| whole.clone()), first.indices.clone(), first.tensor.extents())
        } else {
            let used: Vec<usize> = (0..extents.len()).filter(|&axis| factor.uses_axis(axis)).collect();
            let own_axes: Vec<Index> =
                (0..extents.len()).map(|axis| Index::axis(used.partition_point(|&other| other < axis))).collect();
            let place = |index: &Index| index.at(&own_axes);
            let formula = factor.map(|leaf| leaf.map_leaf(place, |read| Kind::Read(read.map_indices(&place))));
            (
                formula,
                used.iter().map(|&axis| Index::axis(axis)).collect(),
                used.iter().map(|&axis| extents[axis].clone()).collect(),
            )
        };
        let own_depth = indices.iter().position(|index| index.uses(depth_var))?;
        own_extents[own_depth] = extents[depth].clone();
        Some(Self {
            name: first.tensor.name().to_owned(),
            formula,
            extents: own_extents,
            indices,
            depth: own_depth,
            is_weight: factor.reads().all(|read| weights.contains(&read.tensor)),
        })
    }

    pub fn with_formula(&self, formula: Body) -> Self {
        Self { formula, ..self.clone() }
    }

    /// The extent of the depth.
    pub fn length(&self) -> &Index {
        &self.extents[self.depth]
    }

    /// The length, rounded up to whole runs of so many elements.
    pub fn padded_length(&self, run: usize) -> Index {
        self.length().ceil_div(run) * run
    }

    pub fn moves_with(&self, axis: usize) -> bool {
        self.indices.iter().any(|index| index.uses(Var(axis as u64)))
    }

    /// One entry for each own axis, without that of the depth.
    pub fn without_depth(&self, items: &[Index]) -> Vec<Index> {
        [&items[..self.depth], &items[self.depth + 1..]].concat()
    }

    /// Adds the element at `position` along the depth, where the other own axes are `others`.
    ///
    /// The position is less than `end`, and past the end of the depth the element is 0.
    pub fn add_element(&self, builder: &mut Builder<Read>, others: &[Index], position: Index, end: &Index) -> Value {
        let guard = if end == self.length() { None } else { Some(self.length() - 1 - &position) };
        let mut indices = others.to_vec();
        indices.insert(self.depth, position);
        builder.formula_or_zero(&self.formula, &indices, guard)
    }
}
