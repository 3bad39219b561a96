//! Matrix products.

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one("MatMul", "", |node| matmul(node, node.input(0)?, node.input(1)?, None)),
    one("Gemm", "alpha beta transA transB", gemm),
    one("Einsum", "equation", |node| topi::einsum(node.attribute("equation")?, node.inputs_from(0)?)),
    one("GroupedMatMul", "transB", grouped_matmul),
];

pub(super) fn matmul(node: &Node<'_>, a: Tensor, b: Tensor, out_dtype: Option<DType>) -> Result<Tensor> {
    let operands = node.aligned_before(&[a, b], 2)?;
    topi::matmul_with(&operands[0], &operands[1], topi::MatmulOptions::new().out_dtype(out_dtype))
}

fn gemm(node: &Node<'_>) -> Result<Tensor> {
    let a = node.input(0)?;
    let dtype = a.dtype();
    let options = topi::MatmulOptions::new()
        .transpose_a(node.flag("transA")? && a.rank() > 1)
        .transpose_b(node.flag("transB")?)
        .out_dtype(dtype.arithmetic());
    let scaled = |x: Tensor, factor: f64| if factor == 1.0 { Ok(x) } else { topi::multiply(x, factor) };
    let product = scaled(topi::matmul_with(a, node.input(1)?, options)?, node.attribute_or("alpha", 1.0)?)?;
    let beta = node.attribute_or("beta", 1.0)?;
    let Some(addend) = node.optional_input(2)?.filter(|_| beta != 0.0) else { return product.cast(dtype) };
    let terms = node.aligned(&[product, scaled(widened(&addend)?, beta)?])?;
    topi::add(&terms[0], &terms[1])?.cast(dtype)
}

fn grouped_matmul(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let weights = if node.flag("transB")? { topi::transpose(node.input(1)?, [0, 2, 1])? } else { node.input(1)? };
    let groups = node.input(2)?;
    let bias = node.optional_input(3)?;
    let [_, depth, width] = weights.dims()?;
    let [tokens, choices] = groups.dims()?;
    let depth = same_size(&depth, &x.dims::<2>()?[1], || format!("{x} and {weights} differ in their depth"))?;
    compute("grouped_matmul", (tokens, choices, width), |[m, choice, n]| {
        let group = groups.at((m, choice));
        let product = te::sum(depth, |[k]| x.at((m, k)) * weights.at((&group, k, n)));
        bias.map_or(product.clone(), |bias| product + bias.at((group, n)))
    })
}
