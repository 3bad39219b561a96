//! Writes a reduction with a user's combiner as a tree of element-wise stages, which can be differentiated.
//!
//! The reduced axes are flattened into one last axis, and each level of the tree halves that axis:
//!
//! ```text
//! level0[i, k] = term(i, k)                                        for k < 5
//! level1[i, k] = combine(level0[i, 2 * k], level0[i, 2 * k + 1])   for k < 3; the last element has no partner
//! ...
//! result[i]    = level3[i, 0]
//! ```

use std::slice;

use tenweft_abi::Result;

use super::formula::Formula;
use super::site::Site;
use crate::code::Value;
use crate::index::{Index, Int};
use crate::op::Op;
use crate::stage::{Body, Combiner};
use crate::{Size, Tensor};

/// The depth of a tree whose number of terms depends on run-time sizes. Each call checks that this depth is enough.
const RUN_TIME_DEPTH: u32 = 32;

/// Tensors that equal those of the reduction `tensor`, wherever it has any terms. The other arguments are its form's.
pub(super) fn as_tree(tensor: &Tensor, extents: &[Index], body: &Body, combiner: &Combiner) -> Result<Vec<Tensor>> {
    let term_count: Index = extents.iter().product();
    let depth = match term_count.as_constant() {
        Some(count) => (count.max(1) as u64).next_power_of_two().ilog2(),
        None => RUN_TIME_DEPTH,
    };
    let capacity: Int = 1 << depth;
    let mut site = Site::of(tensor);
    site.require(&Size::from(-&term_count + capacity), || format!("{tensor} has too many terms to differentiate"))?;

    let tree = Tree { site, shape: tensor.extents() };
    let mut level = tree.leaves(extents, body, term_count);
    for _ in 0..depth {
        level = tree.halve(&level, combiner);
    }
    Ok(tree.root(&level))
}

struct Tree {
    site: Site,
    /// The shape of the reduction's result.
    shape: Vec<Index>,
}

/// One level of the tree.
struct Level {
    /// A tensor for each element of the combiner's tuple, with the reduction's shape and a last axis of `length`.
    tensors: Vec<Tensor>,
    length: Index,
}

impl Tree {
    /// The level that holds each term of the reduction.
    fn leaves(&self, extents: &[Index], body: &Body, term_count: Index) -> Level {
        let rank = self.shape.len();
        let point = [Index::axes(rank), Index::unravel(&Index::axis(rank), extents)].concat();
        let mut formula = Formula::default();
        let term = formula.splice(body, |index| index.at(&point), &[]);
        self.level(&formula, &term, term_count)
    }

    /// The level that combines each pair of neighbours in `below`.
    fn halve(&self, below: &Level, combiner: &Combiner) -> Level {
        let first_position = Index::axis(self.shape.len()) * 2;
        let has_second = &below.length - &first_position - 2;
        let mut formula = Formula::default();
        let first = self.read(&mut formula, below, &first_position, &[]);
        let second = self.read(&mut formula, below, &(&first_position + 1), slice::from_ref(&has_second));
        let combined = formula.builder.call(&combiner.code, &[&first[..], &second].concat());
        let has_second = formula.holds(&has_second);
        let mut tuple = Vec::new();
        for (of_both, of_first) in combined.into_iter().zip(first) {
            tuple.push(formula.apply(Op::Select, [has_second, of_both, of_first]));
        }
        self.level(&formula, &tuple, below.length.ceil_div(2))
    }

    /// The only tuple of the level `top`, or zeros if the reduction has no terms.
    fn root(&self, top: &Level) -> Vec<Tensor> {
        let has_terms = [&top.length - 1];
        let mut formula = Formula::default();
        let mut results = Vec::new();
        for tensor in &top.tensors {
            let value = formula.read(tensor, self.index_at(&0.into()), &has_terms);
            let value = formula.or_zero(&has_terms, value);
            results.push(self.site.map(&self.shape, &formula.body(value)));
        }
        results
    }

    /// The index into a level that has `position` along its last axis.
    fn index_at(&self, position: &Index) -> Vec<Index> {
        [Index::axes(self.shape.len()), vec![position.clone()]].concat()
    }

    /// Reads the tuple at `position` of `level`.
    fn read(&self, formula: &mut Formula, level: &Level, position: &Index, checks: &[Index]) -> Vec<Value> {
        level.tensors.iter().map(|tensor| formula.read(tensor, self.index_at(position), checks)).collect()
    }

    /// Makes the stages of a level whose elements are `tuple`.
    fn level(&self, formula: &Formula, tuple: &[Value], length: Index) -> Level {
        let shape = [&self.shape[..], slice::from_ref(&length)].concat();
        let tensors = tuple.iter().map(|&value| self.site.map(&shape, &formula.body(value))).collect();
        Level { tensors, length }
    }
}
