// Arithmetic on floats, and their casts.
//
// A shader's compiler may regroup sums, fuse a product in one copy of an expression and not in another, and assume that
// nothing is NaN. So each result passes through `exact`, which it cannot see through, and NaN is told by its bits.

//> FRACTION: f32
const FRACTION_$V = 23;

//> FRACTION: f64
const FRACTION_$V = 52;

//> BIAS: float
const BIAS_$V = (1 << ($BITS - FRACTION_$V - 2)) - 1;

//> SIGN: f32
const SIGN_$V = 0x80000000u;

//> SIGN: f64
const SIGN_$V = 0x8000000000000000lu;

//> EXPONENT: f32
const EXPONENT_$V = 0x7f800000u;

//> EXPONENT: f64
const EXPONENT_$V = 0x7ff0000000000000lu;

//> bits: float
fn bits_$V(x: $T) -> u$BITS { return bitcast<u$BITS>(x); }

//> of_bits: float
fn of_bits_$V(bits: u$BITS) -> $T { return bitcast<$T>(hidden_$V(bits)); }

//> exact: float
fn exact_$V(x: $T) -> $T { return of_bits_$V(bits_$V(x)); }

//> unpack: f64
fn unpack_$V(words: vec2u) -> $T { return of_bits_$V(joined(words)); }

//> pack: f64
fn pack_$V(x: $T) -> vec2u { return parted(bits_$V(x)); }

//> magnitude: float
fn magnitude_$V(x: $T) -> u$BITS { return bits_$V(x) & ~SIGN_$V; }

//> infinity: float
fn infinity_$V() -> $T { return of_bits_$V(EXPONENT_$V); }

//> nan: float
fn nan_$V() -> $T { return of_bits_$V(~SIGN_$V); }

//> is_nan: float
fn is_nan_$V(x: $T) -> bool { return magnitude_$V(x) > EXPONENT_$V; }

//> is_finite: float
fn is_finite_$V(x: $T) -> bool { return magnitude_$V(x) < EXPONENT_$V; }

//> signed_as: float
// `x`, negated if `other` has a sign.
fn signed_as_$V(x: $T, other: $T) -> $T { return of_bits_$V(bits_$V(x) ^ (bits_$V(other) & SIGN_$V)); }

//> neg: float
fn neg_$V(x: $T) -> $T { return of_bits_$V(bits_$V(x) ^ SIGN_$V); }

//> abs: float
fn abs_$V(x: $T) -> $T { return of_bits_$V(magnitude_$V(x)); }

//> add: float
fn add_$V(a: $T, b: $T) -> $T { return exact_$V(a + b); }

//> sub: float
fn sub_$V(a: $T, b: $T) -> $T { return add_$V(a, neg_$V(b)); }

//> mul: float
fn mul_$V(a: $T, b: $T) -> $T { return exact_$V(a * b); }

//> div: float
// A GPU multiplies by the reciprocal, which is out of range for the largest and the smallest divisors.
fn div_$V(a: $T, b: $T) -> $T {
    let size = magnitude_$V(b) >> FRACTION_$V;
    let unit = select(select($T(1), 0x1p24, size == 0), 0.25, size >= 2 * BIAS_$V - 1);
    return exact_$V(exact_$V(a * unit) / exact_$V(b * unit));
}

//> fma: float
fn fma_$V(a: $T, b: $T, c: $T) -> $T { return fma(a, b, c); }

//> floor ceil trunc round: f32
fn $NAME_$V(x: $T) -> $T { return signed_as_$V(abs_$V($NAME(x)), x); }

//> trunc: f64
// By its bits, since lavapipe's own roundings of an f64 are wrong on some processors.
fn trunc_$V(x: $T) -> $T {
    let power = i32(magnitude_$V(x) >> FRACTION_$V) - BIAS_$V;
    let cut = u32(select(max(FRACTION_$V - power, 0), 63, power < 0));
    return of_bits_$V((bits_$V(x) >> cut) << cut);
}

//> floor: f64
fn floor_$V(x: $T) -> $T {
    let whole = trunc_$V(x);
    return select(whole, sub_$V(whole, 1), lt_$V(x, whole) != 0);
}

//> ceil: f64
fn ceil_$V(x: $T) -> $T { return neg_$V(floor_$V(neg_$V(x))); }

//> round: f64
fn round_$V(x: $T) -> $T {
    let whole = trunc_$V(abs_$V(x));
    let rest = sub_$V(abs_$V(x), whole);
    let is_odd = trunc_$V(whole * 0.5) != whole * 0.5;
    return signed_as_$V(add_$V(whole, select($T(0), 1, rest > 0.5 || (rest == 0.5 && is_odd))), x);
}

//> sqrt: float
fn sqrt_$V(x: $T) -> $T { return select(sqrt(x), nan_$V(), x < 0); }

//> rank: float
// Ordered as the floats are, subnormal ones too.
fn rank_$V(x: $T) -> i$BITS {
    let size = i$BITS(magnitude_$V(x));
    return select(size, -size, bits_$V(x) >= SIGN_$V);
}

//> are_ordered: float
fn are_ordered_$V(a: $T, b: $T) -> bool { return max(magnitude_$V(a), magnitude_$V(b)) <= EXPONENT_$V; }

//> eq: float
fn eq_$V(a: $T, b: $T) -> i32 { return -i32(are_ordered_$V(a, b) & (rank_$V(a) == rank_$V(b))); }

//> ne: float
fn ne_$V(a: $T, b: $T) -> i32 { return ~eq_$V(a, b); }

//> lt: float
fn lt_$V(a: $T, b: $T) -> i32 { return -i32(are_ordered_$V(a, b) & (rank_$V(a) < rank_$V(b))); }

//> le: float
fn le_$V(a: $T, b: $T) -> i32 { return -i32(are_ordered_$V(a, b) & (rank_$V(a) <= rank_$V(b))); }

//> max: float
fn max_$V(a: $T, b: $T) -> $T { return select(a, b, (lt_$V(a, b) != 0) | is_nan_$V(b)); }

//> min: float
fn min_$V(a: $T, b: $T) -> $T { return select(a, b, (lt_$V(b, a) != 0) | is_nan_$V(b)); }

//> remainder: float
// C's `fmod`. Each subtraction is exact; WGSL's `%` is not.
fn remainder_$V(a: $T, b: $T) -> $T {
    if (!is_finite_$V(a) || is_nan_$V(b) || b == 0) { return nan_$V(); }
    var rest = abs_$V(a);
    var step = abs_$V(b);
    var count = 0;
    for (; count < 3 * BIAS_$V && step <= rest * 0.5; count++) { step *= 2; }
    for (; count >= 0; count--) {
        if (rest >= step) { rest = exact_$V(rest - step); }
        step *= 0.5;
    }
    return signed_as_$V(rest, a);
}

//> floormod: float
fn floormod_$V(a: $T, b: $T) -> $T {
    let rest = remainder_$V(a, b);
    return select(rest, add_$V(rest, b), rest != 0 && (rest < 0) != (b < 0));
}

//> floordiv: float
// Through the exact remainder, since floor(1.0 / 0.1) is 10 and the answer is 9.
fn floordiv_$V(a: $T, b: $T) -> $T {
    if (b == 0) { return div_$V(a, b); }
    let rest = remainder_$V(a, b);
    let near = sub_$V(div_$V(sub_$V(a, rest), b), select($T(0), 1, rest != 0 && (rest < 0) != (b < 0)));
    // A tie goes away from 0, as in C's `round`.
    return select(round_$V(near), near + 0.5 * sign(near), abs(sub_$V(near, trunc_$V(near))) == 0.5);
}

//> from_f32: f64
fn from_f32_$V(x: f32) -> $T { return exact_$V($T(x)); }

//> from_f64: f32
fn from_f64_$V(x: f64) -> $T { return exact_$V($T(x)); }

//> saturate: float
// By its bits, since WGSL leaves the conversion of a large float inexact.
fn saturate_$V(x: $T, least: i64, greatest: i64) -> i64 {
    let power = i32(magnitude_$V(x) >> FRACTION_$V) - BIAS_$V;
    let is_negative = bits_$V(x) >= SIGN_$V;
    if (is_nan_$V(x) || power < 0) { return 0; }
    if (power >= 63) { return select(greatest, least, is_negative); }
    let size = i64(((u64(bits_$V(x)) << (63 - FRACTION_$V)) | SIGN_f64) >> u32(63 - power));
    return clamp(select(size, -size, is_negative), least, greatest);
}

//> saturate_unsigned: float
fn saturate_unsigned_$V(x: $T) -> u64 {
    let power = i32(magnitude_$V(x) >> FRACTION_$V) - BIAS_$V;
    if (is_nan_$V(x) || power < 0 || bits_$V(x) >= SIGN_$V) { return 0; }
    if (power >= 64) { return 0xfffffffffffffffflu; }
    return ((u64(bits_$V(x)) << (63 - FRACTION_$V)) | SIGN_f64) >> u32(63 - power);
}

//> round_to_odd: f64
// An inexact value gets an odd last bit, so that a second, narrower rounding cannot mistake it for a tie.
fn round_to_odd_$V(x: $T) -> f32 {
    let nearest = from_f64_f32(x);
    let size = magnitude_$V(from_f32_$V(nearest));
    if (size == magnitude_$V(x) || !is_finite_f32(nearest)) { return nearest; }
    return of_bits_f32((bits_f32(nearest) - u32(size > magnitude_$V(x))) | 1u);
}

//> widen: bf16
fn widen_$V(x: i32) -> f32 { return of_bits_f32(u32(x) << 16u); }

//> narrow: bf16
fn narrow_$V(x: f32) -> i32 {
    let bits = bits_f32(x);
    return select(i32((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u), 0x7fc0, is_nan_f32(x));
}

//> widen: f16
// WGSL's own conversions may flush subnormals, and round either way.
fn widen_$V(x: i32) -> f32 {
    let size = u32(x & 0x7fff);
    let normal = (size << 13u) + select(112u << 23u, 224u << 23u, size >= 0x7c00u);
    return of_bits_f32(select(normal, bits_f32(f32(size) * 0x1p-24), size < 0x400u) | (u32(x & 0x8000) << 16u));
}

//> narrow: f16
fn narrow_$V(x: f32) -> i32 {
    let size = magnitude_f32(x);
    let normal = min((size - (112u << 23u) + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let half = select(normal, u32(round(abs_f32(x) * 0x1p24)), size < (113u << 23u));
    return i32(select(half, 0x7e00u, is_nan_f32(x)) | ((bits_f32(x) >> 16u) & 0x8000u));
}
