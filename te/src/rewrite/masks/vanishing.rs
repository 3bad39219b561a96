//! Follows masks forward, to the sums of products whose hidden terms are 0.
//!
//! Such a term is NaN, and not 0, if one of its factors is not finite. The sum must then be NaN although the term is skipped.
//! The masked factor is the same in all hidden terms of a result, so the sum keeps one such term. For the other factor, a
//! small stage finds how far its infinities and NaNs reach.

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Result, Scalar};

use super::conditions::mask_of_select;
use crate::code::Kind;
use crate::expr::ExprKind;
use crate::index::{Facts, Index, Var};
use crate::op::Op;
use crate::product::{Factor, Product};
use crate::stage::{Body, Form, Read, Stage};
use crate::{Expr, IndexVar, Reducer, Size, Tensor, compute_dyn};

/// What a value is where its mask hides it. It may always be NaN instead.
#[derive(Clone, Copy, PartialEq)]
enum Hidden {
    MinusInfinity,
    Zero,
}

/// A value that is known wherever one of the conditions of `mask` fails.
#[derive(Clone)]
struct Masked {
    mask: Vec<Index>,
    hidden: Hidden,
    /// The indices along which it may change whether a hidden value is NaN.
    varies_with: Vec<Index>,
}

/// The maps so far whose values are masked.
#[derive(Default)]
pub(super) struct HiddenValues(FxHashMap<u64, Masked>);

/// A sum over one axis, of a masked factor times another.
pub(super) struct VanishingSum {
    mask: Vec<Index>,
    axis: Var,
    other_factor: Read,
}

impl HiddenValues {
    /// Notes what is known of a stage, whose inputs have been noted.
    pub fn note(&mut self, stage: &Stage, body: &Body) {
        if !matches!(stage.form, Form::Map(_)) || !stage.dtypes[0].is_float() {
            return;
        }
        let mut of_nodes: Vec<Option<Masked>> = Vec::new();
        for position in 0..body.nodes.len() {
            of_nodes.push(self.of_node(stage, body, position, &of_nodes));
        }
        if let Some(masked) = of_nodes.swap_remove(body.results[0].0) {
            self.0.insert(stage.id, masked);
        }
    }

    fn of_read(&self, read: &Read) -> Option<Masked> {
        let masked = self.0.get(&read.tensor.stage().id).filter(|_| read.checks.is_empty())?;
        let placed = |indices: &[Index]| indices.iter().map(|index| index.at(&read.indices)).collect();
        Some(Masked { mask: placed(&masked.mask), hidden: masked.hidden, varies_with: placed(&masked.varies_with) })
    }

    fn of_node(&self, stage: &Stage, body: &Body, position: usize, earlier: &[Option<Masked>]) -> Option<Masked> {
        let node = &body.nodes[position];
        let (op, operands) = match &node.kind {
            Kind::Read(read) => return self.of_read(read),
            Kind::Apply(op, operands) if node.dtype.is_float() => (*op, operands),
            _ => return None,
        };
        let constant = |number: usize| match body.nodes[operands[number].0].kind {
            Kind::Constant(Scalar::Float(value)) => Some(value),
            _ => None,
        };
        if op == Op::Select {
            let hidden = match constant(2)? {
                0.0 => Hidden::Zero,
                f64::NEG_INFINITY => Hidden::MinusInfinity,
                _ => return None,
            };
            return Some(Masked { mask: mask_of_select(body, operands[0], stage)?, hidden, varies_with: Vec::new() });
        }

        let number = operands.iter().position(|operand| earlier[operand.0].is_some())?;
        let mut masked = earlier[operands[number].0].clone()?;
        let is_scaled_up = || number < 2 && constant(1 - number).is_some_and(|factor| factor > 0.0);
        masked.hidden = match (op, masked.hidden) {
            (Op::Cast, hidden) => hidden,
            (Op::Exp, Hidden::MinusInfinity) | (Op::Mul | Op::Neg, Hidden::Zero) => Hidden::Zero,
            (Op::Div, Hidden::Zero) if number == 0 => Hidden::Zero,
            (Op::Add, Hidden::MinusInfinity) => Hidden::MinusInfinity,
            (Op::Sub, Hidden::MinusInfinity) if number == 0 => Hidden::MinusInfinity,
            (Op::Mul | Op::Fma, Hidden::MinusInfinity) if is_scaled_up() => Hidden::MinusInfinity,
            (Op::Div, Hidden::MinusInfinity) if number == 0 && is_scaled_up() => Hidden::MinusInfinity,
            _ => return None,
        };
        for other in operands.iter().filter(|&&operand| operand != operands[number]) {
            let code = Body { nodes: body.nodes[..=other.0].to_vec(), results: vec![*other] }.part(0..1);
            masked.varies_with.extend(code.indices().cloned());
        }
        masked.varies_with.sort();
        masked.varies_with.dedup();
        Some(masked)
    }

    /// The stage as such a sum, if it is one.
    pub fn vanishing_sum(&self, stage: &Stage, body: &Body) -> Option<VanishingSum> {
        let product = Product::with_body(stage, body)?;
        let extents = product.extents();
        if extents.len() != stage.shape.len() + 1 || stage.is_read_by_host() || !stage.dtypes[0].is_float() {
            return None;
        }
        let axis = Var(stage.shape.len() as u64);
        let [first, second] = product.factors()?.map(|factor| match factor {
            Factor::Stored(read) | Factor::Cast { read, .. } => Some(read),
            Factor::Formula { .. } => None,
        });
        let (masked, other_factor) = match self.of_read(first?) {
            Some(masked) => (masked, second?),
            None => (self.of_read(second?)?, first?),
        };

        let is_band = |condition: &Index| {
            let others = condition.vars().into_iter().filter(|&var| var != axis);
            let moves_other_factor = others.into_iter().any(|var| other_factor.moves_with(var.0 as usize));
            condition.stride(axis).is_some_and(|stride| stride.is(1) || stride.is(-1)) && !moves_other_factor
        };
        let sum = VanishingSum { mask: masked.mask, axis, other_factor: other_factor.clone() };
        let is_skippable = masked.hidden == Hidden::Zero
            && is_plainly_inside(other_factor, extents)
            && sum.mask.iter().all(is_band)
            && !masked.varies_with.iter().any(|index| index.uses(axis))
            && sum.always_keeps_a_term(extents);
        is_skippable.then_some(sum)
    }
}

impl VanishingSum {
    /// The conditions on the terms that are kept: the visible ones, and one hidden term on each side of those.
    fn kept(&self) -> Vec<Index> {
        self.mask.iter().map(|condition| condition + 1).collect()
    }

    fn falls(&self, condition: &Index) -> bool {
        condition.stride(self.axis).is_some_and(|stride| stride.is(-1))
    }

    fn always_keeps_a_term(&self, extents: &[Index]) -> bool {
        let mut conditions = self.kept();
        conditions.extend(Index::inside(&[self.axis.into()], &extents[self.axis.0 as usize..]));
        let (falling, rising): (Vec<Index>, Vec<Index>) =
            conditions.into_iter().partition(|condition| self.falls(condition));
        let facts = Facts::of_axes(extents);
        falling.iter().all(|last| rising.iter().all(|first| facts.proves(&(last + first))))
    }

    /// The tensor with the values of the sum, which is `stage`.
    pub fn without_hidden_terms(&self, mut stage: Stage) -> Result<Tensor> {
        let length = Size::from(&stage.extents()[self.axis.0 as usize]);
        let name = stage.name.clone();
        stage.name = format!("{name}_visible");
        stage.relevant = self.kept();
        let visible = Tensor::from(stage);
        let mut reaches = Vec::new();
        for condition in &self.mask {
            reaches.push(self.reach(&format!("{name}_reach"), &visible, &length, self.falls(condition))?);
        }
        compute_dyn(&name, visible.shape(), |index| {
            let mut value = visible.at(index);
            for (condition, reach) in self.mask.iter().zip(&reaches) {
                let visible_end: Index = if self.falls(condition) { 0.into() } else { length.index() - 1 };
                let visible_terms = placed(&(condition.with(self.axis, visible_end) + 1), index).max(0);
                let reach = reach.at(crate::broadcast_index(reach.shape(), index));
                value = value.when(reach.less_equal(visible_terms), f64::NAN);
            }
            value
        })
    }

    /// The number of terms up to the last one whose other factor is not finite, counted from the start or from the end.
    fn reach(&self, name: &str, sum: &Tensor, length: &Size, is_from_start: bool) -> Result<Tensor> {
        let size_along =
            |(axis, size): (usize, &Size)| if self.other_factor.moves_with(axis) { size.clone() } else { 1.into() };
        let shape: Vec<Size> = sum.shape().iter().enumerate().map(size_along).collect();
        compute_dyn(name, shape, |index| {
            Reducer::Max.over_shape(length, |term| {
                let point = [index, term].concat();
                let indices: Vec<Expr> = self.other_factor.indices.iter().map(|index| placed(index, &point)).collect();
                let factor = self.other_factor.tensor.at(indices).cast(sum.dtype());
                let count = if is_from_start { term[0] + 1 } else { Expr::from(length) - term[0] };
                Expr::from(0).cast(DType::I64).when(factor.abs().less(f64::INFINITY), count)
            })
        })
    }
}

/// An index over a stage's axes, at the `point` of a new definition.
fn placed(index: &Index, point: &[IndexVar]) -> Expr {
    let axes: Vec<Index> = point.iter().map(|var| var.0.into()).collect();
    Expr::leaf(DType::I64, ExprKind::Index(index.at(&axes)))
}

/// Whether a new stage over just the axes that `read` moves with can prove it in bounds.
fn is_plainly_inside(read: &Read, extents: &[Index]) -> bool {
    let extent_along = |axis: usize| if read.moves_with(axis) { extents[axis].clone() } else { 1.into() };
    let facts = Facts::of_axes(&Vec::from_iter((0..extents.len()).map(extent_along)));
    read.checks.is_empty()
        && Index::inside(&read.indices, &read.tensor.extents()).iter().all(|limit| facts.proves(limit))
}
