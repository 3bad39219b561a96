//! Spells an operation as one expression: with a support routine where the dialect has one, and else with C's operator.

use tenweft_abi::{DType, Scalar};
use tenweft_te::ir::Op;

use crate::support::Support;
use crate::types::{Type, constant};

/// An expression that binds as tightly as a call does.
#[derive(Clone)]
pub(super) struct Expression {
    pub text: String,
    pub ty: Type,
}

impl Expression {
    /// The text of the value with so many lanes. A scalar is repeated in each lane.
    pub fn spread(&self, lanes: Option<usize>) -> String {
        if self.ty.lanes == lanes {
            self.text.clone()
        } else {
            format!("splat_{}({})", Type { lanes, ..self.ty }, self.text)
        }
    }
}

/// The operation as an expression of type `result`, if the dialect has a form for that many lanes.
pub(super) fn spell(support: Support<'_>, op: Op, result: Type, operands: &[Expression]) -> Option<String> {
    let syntax = support.dialect.syntax;
    let texts: Vec<String> = operands.iter().map(|operand| operand.spread(result.lanes)).collect();
    let source = result.with_dtype(operands[0].ty.dtype);

    if op == Op::Select && result.is_vector() && result.dtype.bytes() != 4 {
        let mask = Expression { text: texts[0].clone(), ty: source };
        return Some(format!(
            "choose_{result}({}, {}, {})",
            resize(support, &mask, result.dtype.signed()),
            texts[1],
            texts[2]
        ));
    }
    // A routine comes before C's operator, so that a dialect can replace an operator.
    let suffix = if op.is_comparison() { source } else { result };
    if let Some(text) = call(support, &op.name(), suffix, &texts.join(", ")) {
        return Some(text);
    }
    if op == Op::Cast {
        return cast(support, &operands[0], result);
    }
    if op == Op::Bitcast {
        return bitcast(support, source, result, &texts[0]);
    }
    let symbol = operator(op)?;
    let text = match &texts[..] {
        [a, b] if op.is_comparison() => return Some(compare(support, symbol, source, a, b)),
        [a, b] => format!("{a} {symbol} {b}"),
        [a] => format!("{symbol}{a}"),
        _ => return None,
    };
    // C widens narrow scalars before it computes, so the result has to be wrapped again.
    let was_widened = !result.is_vector() && result.dtype.bytes() < 4;
    Some(if was_widened { syntax.convert(result, &text) } else { format!("({text})") })
}

/// Compares two values of type `operands`. The result is a mask of 32 bits in each lane.
pub(super) fn compare(support: Support<'_>, symbol: &str, operands: Type, a: &str, b: &str) -> String {
    let comparison = format!("{a} {symbol} {b}");
    match operands.lanes {
        None => support.dialect.syntax.mask(&comparison),
        Some(_) if operands.dtype.bytes() == 4 => format!("({comparison})"),
        Some(_) => {
            let mask = Expression { text: format!("({comparison})"), ty: operands.with_dtype(operands.dtype.signed()) };
            resize(support, &mask, DType::I32)
        }
    }
}

/// Converts integers to another integer `dtype`.
///
/// gcc changes the width of a vector's lanes by any other factor than 2 lane by lane, so such a change goes in steps.
pub(super) fn resize(support: Support<'_>, integers: &Expression, dtype: DType) -> String {
    let (source, result) = (integers.ty, integers.ty.with_dtype(dtype));
    let (from, to) = (source.dtype.bytes(), dtype.bytes());
    if !source.is_vector() || from == to {
        return support.dialect.syntax.convert(result, &integers.text);
    }
    if from < to && support.has("extend", result) {
        let letter = |bytes: usize| ["b", "w", "d", "q"][bytes.ilog2() as usize];
        let fill = if source.dtype.is_unsigned() { "zx" } else { "sx" };
        return format!("extend_{result}({}, padded_{source}, {fill}{}{})", integers.text, letter(from), letter(to));
    }
    if from.max(to) > 2 * from.min(to) {
        let between = if from.min(to) == 1 { DType::I16 } else { DType::I32 };
        let halfway = Expression { text: resize(support, integers, between), ty: source.with_dtype(between) };
        return resize(support, &halfway, dtype);
    }
    if from > to && support.has("low_halves", result) {
        return format!("low_halves_{result}((u8x16)padded_{source}({}))", integers.text);
    }
    result.convert(&integers.text)
}

fn cast(support: Support<'_>, operand: &Expression, result: Type) -> Option<String> {
    let syntax = support.dialect.syntax;
    let source = result.with_dtype(operand.ty.dtype);
    let value = operand.spread(result.lanes);
    match (source.dtype, result.dtype) {
        (DType::F16 | DType::BF16, _) => call(support, "widen", source, &value),
        (DType::F64, DType::F16 | DType::BF16) => {
            // Rounding to odd on the way through `f32` keeps the two roundings from adding up.
            let text = call(support, "round_to_odd", operand.ty, &operand.text)?;
            let odd = Expression { text, ty: operand.ty.with_dtype(DType::F32) };
            call(support, "narrow", result, &odd.spread(result.lanes))
        }
        (_, DType::F16 | DType::BF16) => call(support, "narrow", result, &value),
        (DType::F32 | DType::F64, DType::U64) => call(support, "saturate_unsigned", source, &value),
        (DType::F32 | DType::F64, DType::I64) if result.is_vector() => call(support, "saturate_wide", source, &value),
        (DType::F32 | DType::F64, to)
            if result.is_vector() && !to.is_float() && (to.bytes() < 4 || to == DType::I32) =>
        {
            let (least, greatest) = to.integer_range();
            let text = call(support, "saturate", source, &format!("{value}, {least}, {greatest}"))?;
            Some(resize(support, &Expression { text, ty: result.with_dtype(DType::I32) }, to))
        }
        (from, to) if from.is_float() && !to.is_float() => {
            if result.is_vector() {
                return None;
            }
            let (least, greatest) = to.integer_range();
            let least = constant(Scalar::Int(least), DType::I64);
            let greatest = constant(greatest.into(), DType::I64);
            let saturated = call(support, "saturate", source, &format!("{value}, {least}, {greatest}"))?;
            Some(syntax.convert(result, &saturated))
        }
        (from, to) if to.is_float() && from.bytes() < 4 => {
            // gcc converts narrow integers to floats lane by lane, so they go through `i32`.
            let ty = operand.ty.with_dtype(DType::I32);
            spell(support, Op::Cast, result, &[Expression { text: resize(support, operand, DType::I32), ty }])
        }
        (from, to) if result.is_vector() && !from.is_float() && !to.is_float() => {
            Some(resize(support, &Expression { text: value, ty: source }, to))
        }
        (from, _) => {
            call(support, &format!("from_{from}"), result, &value).or_else(|| Some(syntax.convert(result, &value)))
        }
    }
}

fn bitcast(support: Support<'_>, source: Type, result: Type, value: &str) -> Option<String> {
    match (source.dtype, result.dtype) {
        (DType::F32 | DType::F64, _) => call(support, "bits", source, value),
        (_, DType::F32 | DType::F64) => call(support, "of_bits", result, value),
        // An `f16` or a `bf16` is held as its bits already.
        _ => Some(value.to_owned()),
    }
}

/// A call of the routine `name` for the type `suffix`, if the dialect has that routine.
fn call(support: Support<'_>, name: &str, suffix: Type, arguments: &str) -> Option<String> {
    support.has(name, suffix).then(|| format!("{name}_{suffix}({arguments})"))
}

pub(super) fn operator(op: Op) -> Option<&'static str> {
    Some(match op {
        Op::Add => "+",
        Op::Sub | Op::Neg => "-",
        Op::Mul => "*",
        Op::Div => "/",
        Op::And => "&",
        Op::Or => "|",
        Op::Xor => "^",
        Op::Not => "~",
        Op::Eq => "==",
        Op::Ne => "!=",
        Op::Lt => "<",
        Op::Le => "<=",
        _ => return None,
    })
}
