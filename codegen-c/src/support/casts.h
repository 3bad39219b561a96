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

//> saturate: f64 vector
// For limits within those of i32.
INLINE $M saturate_$V($V x, i32 least, i32 greatest) {
    $V clamped = smaller_$V(larger_$V(x, splat_$V(least)), splat_$V(greatest));
    return __builtin_convertvector(choose_$V(x == x, clamped, splat_$V(0)), $M);
}

//> saturate_wide: float vector
// To i64. Most numbers are within the limits of i32, to which every processor converts whole vectors.
INLINE i64x$LANES saturate_wide_$V($V x) {
    $I is_small = ($I)(abs_$V(x) < 0x1p31f);
    i64x$LANES whole = __builtin_convertvector(__builtin_convertvector(($V)(($I)x & is_small), $M), i64x$LANES);
    if (any_$I(~is_small)) {
        for (int lane = 0; lane < $LANES; lane++) whole[lane] = saturate_$T(x[lane], -__INT64_MAX__ - 1, __INT64_MAX__);
    }
    return whole;
}

//> extend: integer vector x86 register
// `how` names the two widths, and whether the sign is copied. gcc would extend each half by itself.
// On AMD's processors the instruction takes less than half as long from memory, but clang would store `x` just to allow that.
#ifdef __clang__
#define extend_$V(x, padded, how) ({ $V wide; __asm__("vpmov" #how " %1, %0" : "=v"(wide) : "v"(padded(x))); wide; })
#else
#define extend_$V(x, padded, how) ({ \
    __auto_type narrow = (x); \
    $V wide; \
    if (sizeof narrow >= 8) __asm__("vpmov" #how " %1, %0" : "=v"(wide) : "vm"(narrow)); \
    else __asm__("vpmov" #how " %1, %0" : "=v"(wide) : "v"(padded(narrow))); \
    wide; })
#endif

//> low_halves: integer vector x86 short
// The low half of each lane of `wide`.
INLINE $V low_halves_$V(u8x16 wide) {
    enum { b = $BYTES };
    return unpadded_$V(permute_u8x16(wide, wide, 0, 2 - 1 % b, 4 - 2 % b, 6 - 3 % b, 8 - 4 % b, 10 - 5 % b, 12 - 6 % b, 14 - 7 % b,
                                     0, 0, 0, 0, 0, 0, 0, 0));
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

//> round_to_odd: f64 vector
// With 14 bits, every value that a narrower float can tell from 0 is an f32.
INLINE $F round_to_odd_$V($V x) {
    const u64 dropped = (1ull << 39) - 1;
    return __builtin_convertvector(($V)((($U)x | ((($U)x & dropped) + dropped)) & ~dropped), $F);
}

//> from_i64: float vector avx2
// AVX2 converts only lanes of 32 bits, which most numbers fit.
INLINE $V from_i64_$V(i64x$LANES x) {
    $M low = __builtin_convertvector(x, $M);
    if (any_i64x$LANES((i64x$LANES)((u64x$LANES)(x + 0x80000000) >> 32 != 0))) return __builtin_convertvector(x, $V);
    return __builtin_convertvector(low, $V);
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

//> widen: bf16 vector x86 f32-register
INLINE $F widen_$V($V x) { return ($F)(extend_$M(x, padded_$V, zxwd) << 16); }

//> widen: bf16 vector
INLINE $F widen_$V($V x) { return ($F)(__builtin_convertvector(x, u32x$LANES) << 16); }

//> round_to_bf16: f32 vector
// The bits of the nearest bf16, in the low half of each lane.
INLINE $M round_to_bf16_$V($V x) {
    $U bits = ($U)x;
    return select_$M(x != x, splat_$M(0x7fc0), ($M)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

//> as_bf16: f32 vector
// The nearest bf16, as an f32.
INLINE $V as_bf16_$V($V x) {
    $U bits = ($U)x;
    return select_$V(x != x, ($V)splat_$U(0x7fc00000), ($V)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

//> narrow: bf16 vector x86 x4
INLINE $V narrow_$V($F x) { return ($V)low_halves_$U((u8x16)round_to_bf16_$F(x)); }

//> narrow: bf16 vector
INLINE $V narrow_$V($F x) { return __builtin_convertvector(round_to_bf16_$F(x), $V); }

//> widen: f16 vector x86 f32-register
INLINE $F widen_$V($V x) {
    $F wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(padded_$V(x)));
    return wide;
}

//> narrow: f16 vector x86 x4
INLINE $V narrow_$V($F x) {
    u8x16 narrow;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
    return unpadded_$V(narrow);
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
