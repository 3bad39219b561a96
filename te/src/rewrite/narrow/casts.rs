//! Keeps the values of a decoding formula in lanes of 32 bits. A cast to a narrow dtype and back would shuffle them twice.
//!
//! ```text
//! cast(cast(cast(level, i8), bf16), f32)   =>   cast(level, f32)                   if every level fits both dtypes
//! cast(cast(x, bf16), f32)                 =>   the bits of x, rounded in place
//! ```

use tenweft_abi::DType;

use super::ranges::{Range, Ranges};
use crate::code::{Builder, Kind, Value};
use crate::index::{Index, Int};
use crate::op::Op;
use crate::stage::{Body, Read};

/// The bits of an `f32` that a `bf16` keeps.
const HIGH_HALF: Int = 0xffff_0000;

/// The same values, bit for bit, apart from the payload of a NaN. The axes of `body` have these `extents`.
pub(super) fn without_narrow_casts(body: &Body, ranges: &Ranges, extents: &[Index]) -> Body {
    let ranges = ranges.of_nodes(body, extents);
    let source_of_cast = |value: Value| match &body.nodes[value.0].kind {
        Kind::Apply(Op::Cast, source) => Some(source[0]),
        _ => None,
    };
    // For each node, the first integer that has the same value.
    let mut integers: Vec<Option<Value>> = Vec::new();
    let mut builder = Builder::default();
    let mut values: Vec<Value> = Vec::new();
    for (position, node) in body.nodes.iter().enumerate() {
        let source = source_of_cast(Value(position));
        let integer = source.and_then(|source| integers[source.0]);
        let kept = integer.filter(|integer| holds_exactly(node.dtype, ranges[integer.0]));
        integers.push(kept.or(node.dtype.is_integer().then_some(Value(position))));

        let rounded = source.filter(|source| body.nodes[source.0].dtype == DType::BF16).and_then(source_of_cast);
        values.push(match (integer, rounded) {
            // A cast from a float to an integer saturates, and one between integers wraps.
            (Some(integer), _) if node.dtype.is_float() || kept.is_some() => {
                builder.cast(values[integer.0], node.dtype)
            }
            (None, Some(wide)) if body.nodes[wide.0].dtype == DType::F32 && node.dtype == DType::F32 => {
                let is_short = |factor: &Value| {
                    integers[factor.0].is_some()
                        || source_of_cast(*factor).is_some_and(|source| body.nodes[source.0].dtype == DType::BF16)
                };
                let has_short_nans =
                    matches!(&body.nodes[wide.0].kind, Kind::Apply(Op::Mul, factors) if factors.iter().all(is_short));
                round_in_place(&mut builder, values[wide.0], has_short_nans)
            }
            _ => builder.copy_unchanged(node, &values),
        });
    }
    builder.finish_copy(body, &values)
}

/// Whether every integer of the range is a value of `dtype`.
fn holds_exactly(dtype: DType, range: Range) -> bool {
    let significant_bits = match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 | DType::F64 => f32::MANTISSA_DIGITS,
        _ => return range.fits(dtype),
    };
    range.least.abs().max(range.most.abs()) <= 1 << significant_bits
}

/// Adds the nearest `bf16` to `value`, as an `f32`. A *short* NaN has no bits in its low half, which could carry it into a number.
fn round_in_place(builder: &mut Builder<Read>, value: Value, has_short_nans: bool) -> Value {
    let bits = builder.apply(Op::Bitcast, DType::U32, &[value]);
    let high = builder.with_number(Op::Shr, bits, 16);
    let is_odd = builder.with_number(Op::And, high, 1);
    let below_half = builder.with_number(Op::Add, bits, 0x7fff);
    let carried = builder.binary(Op::Add, below_half, is_odd);
    let kept = builder.with_number(Op::And, carried, HIGH_HALF);
    let rounded = builder.apply(Op::Bitcast, DType::F32, &[kept]);
    if has_short_nans {
        return rounded;
    }
    let is_nan = builder.apply(Op::Ne, DType::Bool, &[value, value]);
    builder.apply(Op::Select, DType::F32, &[is_nan, value, rounded])
}
