// Casts that C lacks, or leaves undefined.

//> saturate: float scalar
INLINE i64 saturate_$V($V x, i64 least, i64 greatest) {
    return x != x ? 0 : x <= least ? least : x >= greatest ? greatest : (i64)x;
}

//> saturate: f32 vector
// For limits within those of i32. The greatest i32 is no f32, so the clamp stops at the f32 below it.
INLINE $M saturate_$V($V x, i32 least, i32 greatest) {
    $V clamped = smaller_$V(larger_$V(x, splat_$V(least)), splat_$V(min(greatest, 0x7fffff80)));
    return select_$M(x >= 0x1p31f, splat_$M(greatest), __builtin_convertvector(clamped, $M)) & (x == x);
}

//> saturate_unsigned: float scalar
INLINE u64 saturate_unsigned_$V($V x) { return x >= 18446744073709551616.0f ? ~(u64)0 : x > 0 ? (u64)x : 0; }

//> bits: float vector
#define bits_$V(x) (($U)(x))

//> of_bits: float vector
#define of_bits_$V(bits) (($V)(bits))

//> bits: float scalar
INLINE $U bits_$V($V x) {
    union { $V value; $U bits; } both = {x};
    return both.bits;
}

//> of_bits: float scalar
INLINE $V of_bits_$V($U bits) {
    union { $U bits; $V value; } both = {bits};
    return both.value;
}

//> round_to_odd: f64 scalar
// An inexact value gets an odd last bit, so that a second, narrower rounding cannot mistake it for a tie.
INLINE f32 round_to_odd_$V($V x) {
    union { f32 value; i32 bits; } nearest = {(f32)x};
    if (nearest.value == x || !$MATH_isfinite(nearest.value)) return nearest.value;
    nearest.bits = (nearest.bits - ($MATH_fabs(nearest.value) > $MATH_fabs(x))) | 1;
    return nearest.value;
}

//> from_f32: f64 vector x86 register
// gcc would convert each half by itself.
INLINE $V from_f32_$V($F x) {
#if $LANES > 2 && !defined __clang__
    $V wide;
    __asm__("vcvtps2pd %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
#else
    return __builtin_convertvector(x, $V);
#endif
}

//> widen: bf16 scalar
INLINE f32 widen_$V($V x) { return (union { i32 bits; f32 value; }){x << 16}.value; }

//> widen: f16 scalar x86
INLINE f32 widen_$V($V x) {
    f32x4 wide;
    __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"((i32x4){x}));
    return wide[0];
}

//> widen: bf16 vector
INLINE $F widen_$V($V x) { return ($F)(__builtin_convertvector(x, u32x$LANES) << 16); }

//> narrow: bf16 vector
INLINE $V narrow_$V($F x) {
    u32x$LANES bits = (u32x$LANES)x;
    $M rounded = ($M)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    return __builtin_convertvector(select_$M(x != x, splat_$M(0x7fc0), rounded), $V);
}

//> widen: f16 vector x86 register f32-register
INLINE $F widen_$V($V x) {
    $F wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));
    return wide;
}

//> narrow: f16 vector x86 register f32-register
INLINE $V narrow_$V($F x) {
    $V narrow;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
}

//> widen: f16 vector
// No operation here meets a subnormal f32 or rounds, so the thread's floating-point mode does not matter.
INLINE $F widen_$V($V x) {
    $M bits = __builtin_convertvector(x, $M);
    $M magnitude = bits & 0x7fff;
    $M subnormal = ($M)(__builtin_convertvector(magnitude, $F) * 0x1p-24f);
    $M normal = (magnitude << 13) + (112 << 23);
    $M large = select_$M(magnitude >= 0x7c00, normal | 0x7f800000, normal);
    return ($F)(select_$M(magnitude < 0x400, subnormal, large) | (bits & 0x8000) << 16);
}

//> narrow: f16 vector
// The operations on floats are exact, so the result is the nearest even in any floating-point mode.
INLINE $V narrow_$V($F x) {
    $F size = abs_$F(x);
    $M bits = ($M)size;
    $M is_subnormal = size < 0x1p-14f;
    // A subnormal f16 is a whole number of steps of 2^-24.
    $F steps = ($F)(bits & is_subnormal) * 0x1p24f;
    $M whole = __builtin_convertvector(steps, $M);
    $F rest = steps - __builtin_convertvector(whole, $F);
    $M subnormal = whole + (((rest > 0.5f) | ((rest == 0.5f) & whole)) & 1);
    $M normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    $M half = select_$M(is_subnormal, subnormal, smaller_$M(normal, splat_$M(0x7c00)));
    return __builtin_convertvector(select_$M(x != x, splat_$M(0x7e00), half) | (($M)x >> 16 & 0x8000), $V);
}
