//! Reads a reduction as a product: which reads are its operands, and what each axis is to them.
//!
//! ```text
//! y[n, f, x] += image[n, c, x + p] * weight[f, c, p]
//!
//! operands: image, weight     rows: f     columns: n, x     depth: c     windows: p
//! ```
//!
//! The analysis looks only at which axes each read uses. So the distances between two sets of points are a product
//! too, and so is a product of maxima and sums. A plain sum of rows is the degenerate case: it has one operand, only
//! batch axes, and no [`Reuse`].
//!
//! Everything that treats products specially asks a [`Product`]. The rules for CPUs ask how often operands are reused,
//! those for GPUs ask for the [`ProductAxes`], matrix instructions need the [`Factor`]s, and gradients ask whether the
//! term is light. Limits of a target, such as the size of a tile, belong to the caller.

mod factors;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use factors::Factor;
use tenweft_abi::{DType, Dot};

use crate::Tensor;
use crate::code::Kind;
use crate::index::{Atom, Index, Var};
use crate::op::Op;
use crate::stage::{Body, Combiner, Form, Read, Stage};

/// The cost of a multiplication, and of a cast of each factor.
const MAX_LIGHT_TERM_COST: usize = 3;

/// A reduction, seen as a product.
pub struct Product<'a> {
    stage: &'a Stage,
    combiner: &'a Combiner,
    body: &'a Body,
    extents: Vec<Index>,
    operands: Vec<&'a Read>,
}

/// The role of each axis of a [`Product`]. Every axis is in exactly one list, and each list is in the stage's order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ProductAxes {
    /// The axes of the result that are neither rows nor columns.
    pub batch: Vec<usize>,
    /// The axes of the result that only the left operands move with, and all of them do.
    pub rows: Vec<usize>,
    /// The same for the right operands. The right operands are those that move with the innermost axis of the result
    /// that some operands move with and others do not.
    pub columns: Vec<usize>,
    /// The reduced axes that are not windows.
    pub depth: Vec<usize>,
    /// The reduced axes that share an operand's index with an axis of the result, as `p` does in `image[x + p]`.
    pub windows: Vec<usize>,
}

/// For how many neighbouring results an operand's element is used again. Later variants mean more reuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reuse {
    /// Each result reads another element.
    None,
    /// Each aligned run of this many results reads the same element, as the filters of one group read one image.
    Runs(usize),
    /// All results along the axis read the same element.
    WholeAxis,
}

impl<'a> Product<'a> {
    /// The stage as it is defined, or `None` if it is not a reduction.
    pub fn of(stage: &'a Stage) -> Option<Self> {
        let Form::Reduce { body, .. } = &stage.form else { return None };
        Self::with_body(stage, body)
    }

    /// The stage with another form of its body, such as the one that has other stages inlined.
    pub fn with_body(stage: &'a Stage, body: &'a Body) -> Option<Self> {
        let Form::Reduce { combiner, .. } = &stage.form else { return None };
        let extents = stage.extents();
        let reduced = stage.shape.len()..extents.len();
        let operands = body.reads().filter(|read| reduced.clone().any(|axis| read.moves_with(axis))).collect();
        Some(Self { stage, combiner, body, extents, operands })
    }

    /// The same product, with only those operands that move with one of `axes`.
    pub fn along(mut self, axes: &[usize]) -> Self {
        self.operands.retain(|operand| axes.iter().any(|&axis| operand.moves_with(axis)));
        self
    }

    /// The reads that move with the reduction. Any other read is the same for all terms of a result.
    pub fn operands(&self) -> &[&'a Read] {
        &self.operands
    }

    /// The extent of each axis: first those of the result, and then those that are reduced.
    pub fn extents(&self) -> &[Index] {
        &self.extents
    }

    /// The axes of the result that have more than one iteration.
    pub fn result_axes(&self) -> Vec<usize> {
        (0..self.rank()).filter(|&axis| !self.extents[axis].is(1)).collect()
    }

    /// The reduced axes that have more than one iteration.
    pub fn reduced_axes(&self) -> Vec<usize> {
        (self.rank()..self.extents.len()).filter(|&axis| !self.extents[axis].is(1)).collect()
    }

    fn rank(&self) -> usize {
        self.stage.shape.len()
    }

    /// Whether every result has the same number of terms. In a sparse product the data decides that number.
    pub fn is_dense(&self) -> bool {
        self.stage.control.is_none()
    }

    /// Whether the term reads an element at an index that comes from data.
    pub fn has_lookups(&self) -> bool {
        self.body.lookups().next().is_some()
    }

    /// Every read of `tensor` in the term, whether it is an operand or not.
    pub fn reads_of(&self, tensor: &'a Tensor) -> impl Iterator<Item = &'a Read> + use<'a> {
        self.body.reads().filter(move |read| read.tensor == *tensor)
    }

    /// Whether the term reads nothing else of the operand's tensor, so that a copy can have a layout that suits this read alone.
    pub fn is_only_read_of_its_tensor(&self, operand: &Read) -> bool {
        self.body.reads().all(|read| read.tensor != operand.tensor || read == operand)
            && self.body.lookups().all(|lookup| lookup.tensor != operand.tensor)
    }

    /// The dtype of the first result.
    pub fn dtype(&self) -> DType {
        self.stage.dtypes[0]
    }

    /// How the terms are combined.
    pub fn combiner(&self) -> &'a Combiner {
        self.combiner
    }

    /// The role of each axis. Only axes that have more than one iteration and satisfy `is_eligible` become rows or columns.
    pub fn axes(&self, is_eligible: &dyn Fn(usize) -> bool) -> ProductAxes {
        let mut eligible = self.result_axes();
        eligible.retain(|&axis| is_eligible(axis));
        let right = eligible
            .iter()
            .map(|&axis| self.operands_that_move(axis))
            .rfind(|moves| moves.contains(&true) && moves.contains(&false));

        let mut axes = ProductAxes::default();
        for axis in 0..self.rank() {
            let moves = self.operands_that_move(axis);
            match &right {
                Some(right) if eligible.contains(&axis) && moves == *right => axes.columns.push(axis),
                Some(right) if eligible.contains(&axis) && are_opposite(&moves, right) => axes.rows.push(axis),
                _ => axes.batch.push(axis),
            }
        }
        for axis in self.rank()..self.extents.len() {
            if self.operands.iter().any(|operand| self.has_window_along(operand, axis)) {
                axes.windows.push(axis);
            } else {
                axes.depth.push(axis);
            }
        }
        axes
    }

    /// For each operand, whether it moves with `axis`.
    fn operands_that_move(&self, axis: usize) -> Vec<bool> {
        self.operands.iter().map(|operand| operand.moves_with(axis)).collect()
    }

    /// Whether `operand` is read through a window, as a convolution's image is.
    pub fn has_window(&self, operand: &Read) -> bool {
        (self.rank()..self.extents.len()).any(|axis| self.has_window_along(operand, axis))
    }

    fn has_window_along(&self, operand: &Read, reduced: usize) -> bool {
        let moves = |index: &Index, axis: usize| !self.extents[axis].is(1) && index.uses(Var(axis as u64));
        operand.indices.iter().any(|index| moves(index, reduced) && (0..self.rank()).any(|axis| moves(index, axis)))
    }

    /// The most reuse that any operand has along any axis of the result.
    pub fn best_reuse(&self) -> Reuse {
        let mut best = Reuse::None;
        for axis in self.result_axes() {
            for operand in &self.operands {
                best = best.max(operand.reuse_along(axis));
            }
        }
        best
    }

    /// The axes of the result along which one operand moves while an operand is reused.
    ///
    /// They include the rows and the columns, and also an axis of groups, along which an operand is reused only in runs.
    pub fn axes_with_reuse(&self) -> Vec<usize> {
        let mut axes = self.result_axes();
        axes.retain(|&axis| {
            self.operands.iter().any(|operand| operand.moves_with(axis))
                && self.operands.iter().any(|operand| operand.reuse_along(axis) != Reuse::None)
        });
        axes
    }

    /// The code of one term, without the padding guards, which a kernel may leave out.
    pub fn term(&self) -> Cow<'a, Body> {
        match self.stage.without_padding_guards(self.body) {
            Some(unguarded) => Cow::Owned(unguarded),
            None => Cow::Borrowed(self.body),
        }
    }

    /// Whether a term costs no more than the product of two cast elements, so that any further instruction would slow it much.
    pub fn has_light_term(&self) -> bool {
        self.term().cost() <= MAX_LIGHT_TERM_COST
    }

    /// Whether the reduction is a sum, and its [`term`](Self::term) ends in a multiplication.
    pub fn sums_products(&self) -> bool {
        self.combiner.is_sum() && ends_in_multiplication(&self.term())
    }

    /// The two factors, if the reduction is a sum, and each term is their product with nothing around it, not even a guard.
    pub fn factors(&self) -> Option<[Factor<'a, Read>; 2]> {
        if !self.combiner.is_sum() || !ends_in_multiplication(self.body) {
            return None;
        }
        Factor::pair(self.body, self.body.results[0])
    }

    /// The dot, if the reduction is a sum, and its term is one dot of two stored words.
    pub fn dot(&self) -> Option<Dot> {
        let Kind::Apply(Op::Dot(dot), _) = self.body.nodes[self.body.results[0].0].kind else { return None };
        (self.combiner.is_sum() && self.body.cost() == Op::Dot(dot).cost()).then_some(dot)
    }

    /// The dtypes in which the two [`factors`](Self::factors) are stored, if one cast decodes each.
    pub fn cast_dtypes(&self) -> Option<[DType; 2]> {
        let [first, second] = self.factors()?;
        Some([first.as_cast()?.1, second.as_cast()?.1])
    }
}

fn ends_in_multiplication(body: &Body) -> bool {
    matches!(body.nodes[body.results[0].0].kind, Kind::Apply(Op::Mul, _))
}

fn are_opposite(first: &[bool], second: &[bool]) -> bool {
    first.iter().zip(second).all(|(first, second)| first != second)
}

impl Read {
    /// Whether one of the indices uses the stage's axis number `axis`.
    pub fn moves_with(&self, axis: usize) -> bool {
        self.indices.iter().any(|index| index.uses(Var(axis as u64)))
    }

    /// For how many iterations of `axis` the read stays in place.
    pub fn reuse_along(&self, axis: usize) -> Reuse {
        let mut reuse = Reuse::WholeAxis;
        for atom in self.indices.iter().flat_map(Index::terms).flat_map(|term| &term.atoms) {
            match reuse_of_atom(atom, Var(axis as u64)) {
                Reuse::WholeAxis => {}
                runs if reuse == Reuse::WholeAxis || reuse == runs => reuse = runs,
                _ => return Reuse::None,
            }
        }
        reuse
    }
}

fn reuse_of_atom(atom: &Atom, axis: Var) -> Reuse {
    match atom {
        Atom::Div(dividend, divisor) if dividend.as_var() == Some(axis) => match divisor.as_constant() {
            Some(length) if length > 1 => Reuse::Runs(length as usize),
            _ => Reuse::None,
        },
        Atom::Var(var) if *var != axis => Reuse::WholeAxis,
        Atom::Var(_) => Reuse::None,
        _ if Index::from(atom.clone()).uses(axis) => Reuse::None,
        _ => Reuse::WholeAxis,
    }
}
