//! Operators that map each element, with broadcasting.

use tenweft_te::ir::Known;

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one("Abs", "", |node| topi::abs(node.input(0)?)),
    one("Acos", "", |node| topi::acos(node.input(0)?)),
    one("Acosh", "", |node| topi::acosh(node.input(0)?)),
    one("Asin", "", |node| topi::asin(node.input(0)?)),
    one("Asinh", "", |node| topi::asinh(node.input(0)?)),
    one("Atan", "", |node| topi::atan(node.input(0)?)),
    one("Atanh", "", |node| topi::atanh(node.input(0)?)),
    one("Ceil", "", |node| topi::ceil(node.input(0)?)),
    one("Cos", "", |node| topi::cos(node.input(0)?)),
    one("Cosh", "", |node| topi::cosh(node.input(0)?)),
    one("Erf", "", |node| keeping_dtype(node, topi::erf)),
    one("Exp", "", |node| topi::exp(node.input(0)?)),
    one("Expm1", "", |node| topi::expm1(node.input(0)?)),
    one("Floor", "", |node| topi::floor(node.input(0)?)),
    one("Log", "", |node| topi::log(node.input(0)?)),
    one("Log1p", "", |node| topi::log1p(node.input(0)?)),
    one("Neg", "", |node| topi::negative(node.input(0)?)),
    one("Reciprocal", "", |node| topi::reciprocal(node.input(0)?)),
    one("Round", "", |node| topi::round(node.input(0)?)),
    one("Sign", "", |node| topi::sign(node.input(0)?)),
    one("Sin", "", |node| topi::sin(node.input(0)?)),
    one("Sinh", "", |node| topi::sinh(node.input(0)?)),
    one("Sqrt", "", |node| topi::sqrt(node.input(0)?)),
    one("Tan", "", |node| topi::tan(node.input(0)?)),
    one("IsNaN", "", |node| topi::isnan(node.input(0)?)),
    one("IsInf", "detect_negative detect_positive", is_infinite),
    // Arithmetic.
    one("Add", "", |node| fold(node, topi::add)),
    one("Sum", "", |node| fold(node, topi::add)),
    one("Sub", "", |node| fold(node, topi::subtract)),
    one("Mul", "", |node| fold(node, topi::multiply)),
    one("Div", "", |node| fold(node, divide)),
    one("Mod", "fmod", |node| fold(node, if node.flag("fmod")? { topi::fmod } else { floored_remainder })),
    one("Pow", "", power),
    one("Max", "", |node| fold(node, topi::maximum)),
    one("Min", "", |node| fold(node, topi::minimum)),
    one("Mean", "", |node| topi::divide(fold(node, topi::add)?, node.inputs.len())),
    one("Clip", "min max", clip),
    // Comparisons and logic.
    one("Equal", "", |node| fold(node, topi::equal)),
    one("Greater", "", |node| fold(node, topi::greater)),
    one("GreaterOrEqual", "", |node| fold(node, topi::greater_equal)),
    one("Less", "", |node| fold(node, topi::less)),
    one("LessOrEqual", "", |node| fold(node, topi::less_equal)),
    one("And", "", |node| fold(node, topi::logical_and)),
    one("Or", "", |node| fold(node, topi::logical_or)),
    one("Xor", "", |node| fold(node, topi::logical_xor)),
    one("Not", "", |node| topi::logical_not(node.input(0)?)),
    one("BitwiseAnd", "", |node| fold(node, topi::bitwise_and)),
    one("BitwiseOr", "", |node| fold(node, topi::bitwise_or)),
    one("BitwiseXor", "", |node| fold(node, topi::bitwise_xor)),
    one("BitwiseNot", "", |node| topi::bitwise_not(node.input(0)?)),
    one("BitShift", "direction", |node| {
        let goes_left = node.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
        fold(node, if goes_left { topi::left_shift } else { topi::right_shift })
    }),
    one("Where", "", |node| {
        let operands = node.aligned(&[node.input(0)?, node.input(1)?, node.input(2)?])?;
        topi::select(&operands[0], &operands[1], &operands[2])
    }),
    // Activations.
    one("Relu", "", |node| topi::relu(node.input(0)?)),
    one("Sigmoid", "", |node| topi::sigmoid(node.input(0)?)),
    one("Tanh", "", |node| topi::tanh(node.input(0)?)),
    one("Softplus", "", |node| topi::softplus(node.input(0)?)),
    one("Softsign", "", |node| topi::softsign(node.input(0)?)),
    one("Mish", "", |node| topi::mish(node.input(0)?)),
    one("HardSwish", "", |node| topi::hardswish(node.input(0)?)),
    one("LeakyRelu", "alpha", |node| topi::leaky_relu(node.input(0)?, node.attribute_or("alpha", 0.01)?)),
    one("Elu", "alpha", |node| topi::elu(node.input(0)?, node.attribute_or("alpha", 1.0)?)),
    one("Celu", "alpha", |node| topi::celu(node.input(0)?, node.attribute_or("alpha", 1.0)?)),
    one("ThresholdedRelu", "alpha", |node| topi::threshold(node.input(0)?, node.attribute_or("alpha", 1.0)?, 0)),
    one("Selu", "alpha gamma", |node| {
        let unscaled = topi::elu(node.input(0)?, node.attribute_or("alpha", 1.673_263_192_176_818_8)?)?;
        topi::multiply(unscaled, node.attribute_or("gamma", 1.050_701_022_148_132_3)?)
    }),
    one("HardSigmoid", "alpha beta", |node| {
        hard_sigmoid(&node.input(0)?, node.attribute_or("alpha", 0.2)?, node.attribute_or("beta", 0.5)?)
    }),
    one("PRelu", "", |node| fold(node, |x, slope| zip([&x, &slope], |[x, slope]| (x * slope).when(x.less(0), x)))),
    one("Shrink", "bias lambd", shrink),
    one("Gelu", "approximate", |node| gelu(node, &node.input(0)?)),
    one("GeGLU", "approximate", |node| gated(node, |gate| gelu(node, gate))),
    one("Swish", "alpha", |node| swish(&node.input(0)?, node.attribute_or("alpha", 1.0)?)),
    one("SwiGLU", "alpha", |node| gated(node, |gate| swish(gate, node.attribute_or("alpha", 1.0)?))),
    // Casts. The attributes besides `to` matter only to floats of 8 bits.
    one("Cast", "to saturate round_mode", |node| cast(node, node.dtype_or("to", DType::F32)?)),
    one("CastLike", "saturate round_mode", |node| cast(node, node.input(1)?.dtype())),
    one("BitCast", "to", |node| topi::bitcast(node.input(0)?, node.dtype_or("to", DType::F32)?)),
];

/// Combines the inputs from left to right.
fn fold(node: &Node<'_>, combine: fn(Tensor, Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let mut result = node.input(0)?;
    for next in node.inputs_from(1)? {
        let pair = node.aligned(&[result, next])?;
        result = combine(pair[0].clone(), pair[1].clone())?;
    }
    Ok(result)
}

fn keeping_dtype(node: &Node<'_>, function: fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    function(node.input(0)?)?.cast(node.input(0)?.dtype())
}

fn divide(a: Tensor, b: Tensor) -> Result<Tensor> {
    if a.dtype().is_float() { topi::divide(a, b) } else { zip([&a, &b], |[a, b]| truncated_quotient(a, b)) }
}

/// A remainder of 0 has the sign of the divisor too.
fn floored_remainder(a: Tensor, b: Tensor) -> Result<Tensor> {
    zip([&a, &b], |[a, b]| {
        let remainder = a % b;
        let signed_zero = Expr::from(-0.0).when(b.less(0), 0.0);
        if a.dtype().is_float() { signed_zero.cast(a.dtype()).when(remainder.equal(0), &remainder) } else { remainder }
    })
}

/// The result has the dtype of the base. A known exponent is written into the formula, which makes a square one product.
fn power(node: &Node<'_>) -> Result<Tensor> {
    let operands = node.aligned(&[node.input(0)?, node.input(1)?])?;
    let (base, exponent) = (&operands[0], &operands[1]);
    let is_mixed = !base.dtype().is_float() && exponent.dtype().is_float();
    let dtype = if is_mixed { DType::F64 } else { base.dtype().arithmetic() };
    let known = node.shapes().certain_elements(exponent);
    zip([base, exponent], |[base, exponent]| {
        let exponent = match known.as_deref() {
            Some([Some(Known::Number(number))]) => Expr::literal(*number),
            _ => exponent.clone(),
        };
        base.cast(dtype).pow(exponent.cast(dtype)).cast(base.dtype())
    })
}

fn clip(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let bound = |name: &str, position: usize, reducer: Reducer| -> Result<Expr> {
        let from_attribute = node.optional_attribute::<f64>(name)?.map(|bound| Expr::from(bound).cast(x.dtype()));
        Ok(node.optional_scalar(position)?.or(from_attribute).unwrap_or_else(|| reducer.identity(x.dtype())))
    };
    topi::clip(&x, bound("min", 1, Reducer::Max)?, bound("max", 2, Reducer::Min)?)
}

fn is_infinite(node: &Node<'_>) -> Result<Tensor> {
    let detects_negative = node.attribute_or("detect_negative", true)?;
    let detects_positive = node.attribute_or("detect_positive", true)?;
    map(&node.input(0)?, |x| {
        (x.equal(f64::NEG_INFINITY) & detects_negative) | (x.equal(f64::INFINITY) & detects_positive)
    })
}

fn shrink(node: &Node<'_>) -> Result<Tensor> {
    let bias = node.attribute_or("bias", 0.0)?;
    let limit = node.attribute_or("lambd", 0.5)?;
    map(&node.input(0)?, |x| (x + bias).when(x.less(-limit), (x - bias).when(x.greater(limit), 0)).cast(x.dtype()))
}

pub(super) fn hard_sigmoid(x: &Tensor, slope: f64, offset: f64) -> Result<Tensor> {
    map(x, |x| (x * slope + offset).min(1).max(0))
}

pub(super) fn swish(x: &Tensor, sharpness: f64) -> Result<Tensor> {
    let wide = widened(x)?;
    topi::multiply(&wide, topi::sigmoid(topi::multiply(&wide, sharpness)?)?)?.cast(x.dtype())
}

fn gelu(node: &Node<'_>, x: &Tensor) -> Result<Tensor> {
    if node.choice("approximate", &[("none", false), ("tanh", true)])? { topi::gelu_tanh(x) } else { topi::gelu(x) }
}

fn gated(node: &Node<'_>, activation: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let gate = node.input(0)?;
    topi::multiply(activation(&widened(&gate)?)?, node.input(1)?)?.cast(gate.dtype())
}

fn cast(node: &Node<'_>, dtype: DType) -> Result<Tensor> {
    node.widened_input(0)?.map_or_else(|| node.input(0), Ok)?.cast(dtype)
}
