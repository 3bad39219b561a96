//! The passes that round the other operand of a quantized weight to 8 bits, so that dots can multiply the two.
//!
//! Each group of 32 inputs `x` becomes `step * q`, with `q` from -127 to 127. With a block of weights `scale * level + shift`:
//!
//! ```text
//! sum(x * weight) = step * scale * sum(q * level) + shift * step * sum(q)
//! ```
//!
//! A group with an infinity or a NaN has such a step, and so makes all of its results NaN.

use tenweft_abi::DType;

use super::affine::Affine;
use super::format::{Format, PackedWeight};
use super::operand::{Operand, Pair, replaced};
use super::panels::{GROUP, Matrix, QUAD, within};
use super::quads::{Method, Quads};
use super::stages::Stages;
use super::{IntegerDots, replace_products};
use crate::Tensor;
use crate::code::{Builder, Value};
use crate::index::{Index, Int};
use crate::op::Op;
use crate::rewrite::code::code;
use crate::rewrite::{Dataflow, Replacements};
use crate::stage::Read;

/// The integer that the largest magnitude of a group becomes.
const MOST: Int = 127;

pub(in crate::rewrite) fn quantize(graph: &Dataflow, dots: IntegerDots) -> Replacements {
    replace_products(graph, |workshop, pair| {
        let matrix = Matrix::of(pair).filter(|_| pair.dtype() == DType::F32)?;
        let weight = Format::of(workshop, &matrix)?.store_in_quads(&mut workshop.stages, &matrix);
        multiply(&mut workshop.stages, pair, &matrix, &weight, dots)
    })
}

fn multiply(
    stages: &mut Stages,
    pair: &Pair<'_>,
    matrix: &Matrix<'_>,
    weight: &PackedWeight,
    dots: IntegerDots,
) -> Option<Tensor> {
    let levels = weight.quads.as_ref()?;
    let method = Method::for_bytes(dots, levels.most);
    let least_level = weight.format.facts[weight.format.levels.0].range.least + method.bias(levels.most);
    // A block's sum must fit in an `i32`.
    i16::try_from(least_level).ok()?;
    let input = RoundedInput::new(stages, matrix.input, levels.order.block);
    let quads = Quads::new(stages, matrix, levels, &input.integers, method);

    let group = Index::axis(pair.depth);
    let blocks = GROUP / levels.order.block;
    let mut builder = Builder::default();
    let mut total = None;
    for number in 0..blocks {
        let block = &group * blocks + number;
        let start = match least_level {
            0 => builder.number(DType::I32, 0),
            _ => input.add(&mut builder, &input.sums_times(stages, least_level), block.clone()),
        };
        let quarter = levels.order.quarter();
        let sum = quads.add_products(
            &mut builder,
            &(&group * (GROUP / QUAD)),
            number * quarter..(number + 1) * quarter,
            start,
        );
        let sum = builder.cast(sum, DType::F32);

        let first = within(&block * levels.order.block, matrix.weight.length(), GROUP);
        let values =
            weight.add_nodes(&mut builder, matrix, &replaced(&matrix.weight.indices, matrix.weight.depth, first));
        let Affine { scale, shift } = Affine::of(&weight.format, &mut builder, &values)?;
        let step = input.add(&mut builder, &input.steps, group.clone());
        let factor = scale.map_or(step, |scale| builder.binary(Op::Mul, scale, step));
        builder.add_product(&mut total, sum, factor);
        if let Some(shift) = shift {
            let input_sum = input.add(&mut builder, &input.real_sums(stages), block);
            builder.add_product(&mut total, shift, input_sum);
        }
    }
    Some(pair.with_term(matrix.group_count(), &builder.finish(vec![total?])))
}

/// An operand that is rounded to 8 bits. Its tensors have the operand's axes without the depth, and then one axis along the depth.
struct RoundedInput<'a> {
    operand: &'a Operand,
    /// The elements in a block of the weight.
    block: usize,
    /// For each group.
    steps: Tensor,
    /// The rounded operand, as `i32`.
    integers: Operand,
}

impl<'a> RoundedInput<'a> {
    fn new(stages: &mut Stages, operand: &'a Operand, block: usize) -> Self {
        let name = &operand.name;
        let rank = operand.extents.len();
        let others = Index::axes(rank - 1);
        let shape = shape_of(operand, GROUP);

        let magnitude = code(|builder| {
            let element = operand.add_element(
                builder,
                &others,
                Index::axis(rank - 1) * GROUP + Index::axis(rank),
                &operand.padded_length(GROUP),
            );
            builder.apply(Op::Abs, DType::F32, &[element])
        });
        let peaks = stages.reduction(&format!("{name}_peak"), shape.clone(), vec![GROUP.into()], Op::Max, magnitude);
        let step = code(|builder| builder.element(&peaks, Index::axes(rank))).with_number(Op::Div, MOST);
        let steps = stages.layout(&format!("{name}_step"), shape, step);

        let own_axes = Index::axes(rank);
        let rounded = operand.formula.followed_by(|builder, element| {
            let group = own_axes[operand.depth].floor_div(GROUP);
            let step = builder.element(&steps, [operand.without_depth(&own_axes), vec![group]].concat());
            let quotient = builder.binary(Op::Div, element, step);
            let whole = builder.apply(Op::Round, DType::F32, &[quotient]);
            // The cast makes 0 of the NaN that a group of zeros gives. A subnormal step may give any quotient.
            let integer = builder.cast(whole, DType::I32);
            let at_most = builder.with_number(Op::Min, integer, MOST);
            builder.with_number(Op::Max, at_most, -MOST)
        });
        let integers = stages.map(&format!("{name}_rounded"), operand.extents.clone(), rounded);
        Self {
            operand,
            block,
            steps,
            integers: operand.with_formula(code(|builder| builder.element(&integers, own_axes))),
        }
    }

    /// Adds the term's element of one of these tensors.
    fn add(&self, builder: &mut Builder<Read>, tensor: &Tensor, along_depth: Index) -> Value {
        builder.element(tensor, [self.operand.without_depth(&self.operand.indices), vec![along_depth]].concat())
    }

    /// The sum of each block's integers, times `factor`.
    fn sums_times(&self, stages: &mut Stages, factor: Int) -> Tensor {
        let sums = self.sums(stages);
        let body = code(|builder| builder.element(&sums, Index::axes(sums.rank()))).with_number(Op::Mul, factor);
        stages.layout(&format!("{}_start", self.operand.name), sums.extents(), body)
    }

    /// The sum of what each block's integers stand for.
    fn real_sums(&self, stages: &mut Stages) -> Tensor {
        let sums = self.sums(stages);
        let axes = Index::axes(sums.rank());
        let last = sums.rank() - 1;
        let body = code(|builder| {
            let sum = builder.element(&sums, axes.clone());
            let sum = builder.cast(sum, DType::F32);
            let step = builder.element(&self.steps, replaced(&axes, last, axes[last].floor_div(GROUP / self.block)));
            builder.binary(Op::Mul, sum, step)
        });
        stages.layout(&format!("{}_total", self.operand.name), sums.extents(), body)
    }

    fn sums(&self, stages: &mut Stages) -> Tensor {
        let rank = self.operand.extents.len();
        let position = Index::axis(rank - 1) * self.block + Index::axis(rank);
        let term = code(|builder| {
            self.integers.add_element(builder, &Index::axes(rank - 1), position, &self.integers.padded_length(GROUP))
        });
        stages.reduction(
            &format!("{}_sum", self.operand.name),
            shape_of(self.operand, self.block),
            vec![self.block.into()],
            Op::Add,
            term,
        )
    }
}

/// The shape of a tensor with one element for each `run` elements of the operand's padded depth.
fn shape_of(operand: &Operand, run: usize) -> Vec<Index> {
    [operand.without_depth(&operand.extents), vec![operand.padded_length(GROUP).floor_div(run)]].concat()
}
