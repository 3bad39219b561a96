//! Operators on quantized integers, each of which stands for `(integer - zero point) * scale`.

use super::prelude::*;
use super::products::matmul;
use super::windows::{CONVOLUTION, convolve};

pub(super) const TABLE: &[Operator] = &[
    one("QuantizeLinear", "axis block_size output_dtype precision saturate", quantize_linear),
    one("DequantizeLinear", "axis block_size output_dtype", dequantize_linear),
    many("DynamicQuantizeLinear", "", quantize_dynamically),
    one("MatMulInteger", "", |node| integer_matmul(node, [0, 2], [1, 3])),
    one("QLinearMatMul", "", |node| {
        let sums = integer_matmul(node, [0, 2], [3, 5])?;
        let row_scales = for_rows(node.input(1)?, &node.input(0)?)?;
        requantize(node, &sums, &topi::multiply(widened(&row_scales)?, node.input(4)?)?)
    }),
    one("ConvInteger", CONVOLUTION, |node| integer_convolution(node, [0, 2], [1, 3], None)),
    one("QLinearConv", CONVOLUTION, |node| {
        let sums = integer_convolution(node, [0, 2], [3, 5], node.optional_input(8)?)?;
        requantize(node, &sums, &topi::multiply(along_axis(&node.input(4)?, 1, sums.rank())?, node.scalar(1)?)?)
    }),
];

/// A scale or a zero point for each element of `x`, from one for the tensor, for each slice, or for each block.
fn spread(node: &Node<'_>, parameter: &Tensor, x: &Tensor) -> Result<Tensor> {
    if element_count(parameter.shape()) == 1.into() {
        return topi::reshape(parameter, ());
    }
    let axis = position("quantize", x, node.axis(1)?)?;
    match node.attribute_or("block_size", 0_usize)? {
        0 => along_axis(parameter, axis, x.rank()),
        block => compute_dyn("spread", x.shape(), |index| {
            parameter.at(with_element::<Expr, _>(index, axis, index[axis] / block))
        }),
    }
}

/// A float as the nearest integer of the zero point's dtype, which the cast saturates to.
fn quantized(steps: Expr, zero_point: &Expr) -> Expr {
    (steps.round() + zero_point.cast(DType::F32)).cast(zero_point.dtype())
}

fn quantize_linear(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let scale = spread(node, &node.input(1)?, &x)?;
    let zero_point = match node.optional_input(2)? {
        Some(zero_point) => spread(node, &zero_point, &x)?,
        None => topi::full((), 0, node.dtype_or("output_dtype", DType::U8)?)?,
    };
    let precision = node.dtype_or("precision", scale.dtype().floating())?;
    zip([&x, &scale, &zero_point], |[x, scale, zero_point]| {
        quantized((x.cast(precision) / scale.cast(precision)).cast(precision), zero_point)
    })
}

fn dequantize_linear(node: &Node<'_>) -> Result<Tensor> {
    let x = node.widened_input(0)?.map_or_else(|| node.input(0), Ok)?;
    let scale = spread(node, &node.input(1)?, &x)?;
    let zero_point = node.widened_input(2)?.map(|zero_point| spread(node, &zero_point, &x)).transpose()?;
    let dtype = node.dtype_or("output_dtype", scale.dtype())?;
    let integers = centered(&x, zero_point)?;
    zip([&integers, &scale], |[integer, scale]| (integer.cast(DType::F32) * scale).cast(dtype))
}

fn quantize_dynamically(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let all_axes: Vec<usize> = (0..x.rank()).collect();
    let low = topi::minimum(reduce(&x, Reducer::Min, &all_axes, false)?, 0)?;
    let high = topi::maximum(reduce(&x, Reducer::Max, &all_axes, false)?, 0)?;
    let scale = zip([&low, &high], |[low, high]| ((high - low) / 255.0).when(high.not_equal(low), 1))?;
    let zero_point = zip([&low, &scale], |[low, scale]| (-low / scale).round().cast(DType::U8))?;
    let y = zip([&x, &scale, &zero_point], |[x, scale, zero_point]| quantized(x / scale, zero_point))?;
    Ok(vec![y, scale, zero_point])
}

/// `x` less its zero point, in a dtype that holds every difference.
fn centered(x: &Tensor, zero_point: Option<Tensor>) -> Result<Tensor> {
    let Some(zero_point) = zero_point else { return Ok(x.clone()) };
    zip([x, &zero_point], |[x, zero_point]| x.cast(DType::I32) - zero_point.cast(DType::I32))
}

/// A vector with an element for each row of `matrix`, as a column. Any other parameter broadcasts as it is.
fn for_rows(parameter: Tensor, matrix: &Tensor) -> Result<Tensor> {
    if parameter.rank() == 1 && matrix.rank() > 1 { topi::expand_dims(parameter, 1) } else { Ok(parameter) }
}

/// Each operand is given by the positions of its integers and its zero point among the node's inputs.
fn integer_matmul(node: &Node<'_>, left: [usize; 2], right: [usize; 2]) -> Result<Tensor> {
    let a = node.input(left[0])?;
    let a = centered(&a, node.optional_input(left[1])?.map(|zero_point| for_rows(zero_point, &a)).transpose()?)?;
    let b = centered(&node.input(right[0])?, node.optional_input(right[1])?)?;
    matmul(node, a, b, Some(DType::I32))
}

/// Like [`integer_matmul`].
fn integer_convolution(
    node: &Node<'_>,
    image: [usize; 2],
    filters: [usize; 2],
    bias: Option<Tensor>,
) -> Result<Tensor> {
    let x = centered(&node.input(image[0])?, node.optional_input(image[1])?)?;
    let weight = node.input(filters[0])?;
    require_rank(&weight, 3)?;
    let zero_points = node.optional_input(filters[1])?.map(|zero_points| along_axis(&zero_points, 0, weight.rank()));
    convolve(node, &x, &centered(&weight, zero_points.transpose()?)?, bias, Some(DType::I32))
}

/// Integer `sums`, each worth its `scale`, in the scale and zero point that are the node's seventh and eighth inputs.
fn requantize(node: &Node<'_>, sums: &Tensor, scale: &Tensor) -> Result<Tensor> {
    let output_scale = node.scalar(6)?;
    let zero_point = node.scalar(7)?;
    zip([sums, scale], |[sum, scale]| quantized(sum.cast(DType::F32) * (scale / output_scale), &zero_point))
}
