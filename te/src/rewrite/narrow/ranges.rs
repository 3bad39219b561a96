//! Finds the least and the greatest value of each integer, from the formulas that make it.
//!
//! ```text
//! cast(bytes[i] >> shift & 15, i32) - 8        is from -8 to 7, and so fits in 4 bits
//! ```

use rustc_hash::FxHashMap;
use tenweft_abi::DType;

use crate::Tensor;
use crate::code::Kind;
use crate::index::{Facts, Index, Int};
use crate::op::Op;
use crate::rewrite::Dataflow;
use crate::stage::{Body, Form};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Range {
    pub least: Int,
    pub most: Int,
}

impl Range {
    /// All values of `bool` or of an integer dtype. For a float the range means nothing.
    pub fn of(dtype: DType) -> Self {
        let (least, most) = if dtype.is_integer() { dtype.integer_range() } else { (0, 1) };
        Self { least: least.into(), most: most.into() }
    }

    pub fn fits(self, dtype: DType) -> bool {
        self.union(Self::of(dtype)) == Self::of(dtype)
    }

    /// How far the greatest value lies above the least.
    pub fn span(self) -> Int {
        self.most - self.least
    }

    /// The bits that hold any value's distance from the least value.
    pub fn bits(self) -> usize {
        (Int::BITS - self.span().leading_zeros()) as usize
    }

    fn union(self, other: Self) -> Self {
        Self { least: self.least.min(other.least), most: self.most.max(other.most) }
    }

    /// The range of a function that only rises or only falls along each of its operands.
    fn at_corners(self, other: Self, function: impl Fn(Int, Int) -> Option<Int>) -> Option<Self> {
        let mut values = Vec::new();
        for first in [self.least, self.most] {
            values.extend([function(first, other.least)?, function(first, other.most)?]);
        }
        Some(Self { least: *values.iter().min()?, most: *values.iter().max()? })
    }
}

/// The range of the result of `op` if integers did not wrap, where one is known.
pub(super) fn unwrapped(op: Op, operands: &[Range]) -> Option<Range> {
    let is_shift = |count: Range| count.least >= 0 && count.most < 32;
    match (op, operands) {
        (Op::Cast, &[a]) => Some(a),
        (Op::Neg, &[a]) => Some(Range { least: -a.most, most: -a.least }),
        (Op::Select, &[Range { most: 0, .. }, _, other]) => Some(other),
        (Op::Select, &[Range { least: 1, .. }, taken, _]) => Some(taken),
        (Op::Select, &[_, a, b]) => Some(a.union(b)),
        (Op::Lt, &[a, b]) => a.at_corners(b, |a, b| Some((a < b).into())),
        (Op::Le, &[a, b]) => a.at_corners(b, |a, b| Some((a <= b).into())),
        (Op::Add, &[a, b]) => a.at_corners(b, Int::checked_add),
        (Op::Sub, &[a, b]) => a.at_corners(b, Int::checked_sub),
        (Op::Mul, &[a, b]) => a.at_corners(b, Int::checked_mul),
        (Op::Max, &[a, b]) => a.at_corners(b, |a, b| Some(a.max(b))),
        (Op::Min, &[a, b]) => a.at_corners(b, |a, b| Some(a.min(b))),
        (Op::Shl, &[a, b]) if is_shift(b) => a.at_corners(b, |a, b| Some(a << b)),
        (Op::Shr, &[a, b]) if is_shift(b) => a.at_corners(b, |a, b| Some(a >> b)),
        (Op::FloorDiv, &[a, b]) if b.least > 0 => a.at_corners(b, Int::checked_div_euclid),
        (Op::FloorMod, &[_, b]) if b.least > 0 => Some(Range { least: 0, most: b.most - 1 }),
        (Op::And, &[a, b]) => {
            let most = [a, b].into_iter().filter(|mask| mask.least >= 0).map(|mask| mask.most).min()?;
            Some(Range { least: 0, most })
        }
        (Op::Or | Op::Xor, &[a, b]) if a.least >= 0 && b.least >= 0 => {
            Some(Range { least: 0, most: (1 << Range { least: 0, ..a.union(b) }.bits()) - 1 })
        }
        _ => None,
    }
}

/// The range of each element-wise tensor of integers in a graph.
pub(super) struct Ranges(FxHashMap<Tensor, Range>);

impl Ranges {
    pub fn of(graph: &Dataflow) -> Self {
        let mut ranges = Self(FxHashMap::default());
        for tensor in graph.stages.iter().filter(|tensor| tensor.dtype().is_integer()) {
            let form = &tensor.stage().form;
            if matches!(form, Form::Map(_) | Form::Pieces { .. }) {
                let of_pieces = form.bodies().into_iter().map(|body| ranges.of_result(body, &tensor.extents()));
                if let Some(range) = of_pieces.reduce(Range::union) {
                    ranges.0.insert(tensor.clone(), range);
                }
            }
        }
        ranges
    }

    /// The range of the result of `formula`, whose axes have these `extents`.
    pub fn of_result(&self, formula: &Body, extents: &[Index]) -> Range {
        self.of_nodes(formula, extents)[formula.results[0].0]
    }

    /// The range of each node of `formula`.
    pub fn of_nodes(&self, formula: &Body, extents: &[Index]) -> Vec<Range> {
        let facts = Facts::of_axes(extents);
        let bounds = |index: &Index| {
            Some(Range { least: facts.constant_lower_bound(index)?, most: facts.constant_upper_bound(index)? })
        };
        let mut ranges: Vec<Range> = Vec::new();
        for node in &formula.nodes {
            let known = match &node.kind {
                _ if node.dtype.is_float() => None,
                Kind::Constant(value) => Some(Range { least: value.to_i128(), most: value.to_i128() }),
                Kind::Index(index) => bounds(index).filter(|range| range.least <= range.most),
                Kind::Read(read) if read.checks.is_empty() => self.0.get(&read.tensor).copied(),
                Kind::Read(read) => self.0.get(&read.tensor).map(|range| range.union(Range { least: 0, most: 0 })),
                Kind::Apply(op, operands)
                    if operands.iter().all(|operand| !formula.nodes[operand.0].dtype.is_float()) =>
                {
                    unwrapped(*op, &Vec::from_iter(operands.iter().map(|operand| ranges[operand.0])))
                }
                _ => None,
            };
            ranges.push(known.filter(|range| range.fits(node.dtype)).unwrap_or(Range::of(node.dtype)));
        }
        ranges
    }
}

#[cfg(test)]
mod tests {
    use tenweft_abi::Scalar;

    use super::*;

    #[test]
    fn every_result_lies_in_its_range() {
        let ends = [-9, -2, 0, 1, 3, 8];
        let ranges: Vec<Range> = ends
            .iter()
            .flat_map(|&least| ends.map(|most| Range { least, most }))
            .filter(|range| range.span() >= 0)
            .collect();
        let ops = [
            Op::Add,
            Op::Sub,
            Op::Mul,
            Op::Lt,
            Op::Le,
            Op::Max,
            Op::Min,
            Op::Shl,
            Op::Shr,
            Op::FloorDiv,
            Op::FloorMod,
            Op::And,
            Op::Or,
            Op::Xor,
        ];
        let mut checked = 0;
        for op in ops {
            for (first, second) in ranges.iter().flat_map(|&first| ranges.iter().map(move |&second| (first, second))) {
                let Some(range) = unwrapped(op, &[first, second]) else { continue };
                for (a, b) in (first.least..=first.most).flat_map(|a| (second.least..=second.most).map(move |b| (a, b)))
                {
                    let result = op.apply(DType::I64, &[Scalar::Int(a as i64), Scalar::Int(b as i64)]).to_i128();
                    assert!((range.least..=range.most).contains(&result), "{op:?}({a}, {b}) is outside {range:?}");
                    checked += 1;
                }
            }
        }
        assert!(checked > 50_000);
    }
}
