// Functions of real numbers. One with only a vector template serves scalars too, so a value never depends on where it is computed.

//> exp_parts: f32 vector
// Splits `x` into `n * log(2) + r`, and gives `exp(r) - 1`. Needs |x| < 170.
// The polynomial is a minimax fit on |r| <= log(2) / 2, with an error of 0.22 ulp.
INLINE $V exp_parts_$V($V x, $V *n) {
    *n = fma_$V(x, splat_$V(1.442695f), splat_$V(0x1.8p23f)) - 0x1.8p23f;
    $V r = fma_$V(*n, splat_$V(-0.693145751953125f), x);
    r = fma_$V(*n, splat_$V(-1.4286068e-6f), r);
    $V p = fma_$V(r, splat_$V(0x1.6bebf2p-10f), splat_$V(0x1.1227f6p-7f));
    p = fma_$V(p, r, splat_$V(0x1.555674p-5f));
    p = fma_$V(p, r, splat_$V(0x1.5554bp-3f));
    p = fma_$V(p, r, splat_$V(0x1.fffffep-2f));
    return fma_$V(p, r * r, r);
}

//> two_to: f32 vector
// For whole `n` from -126 to 127.
INLINE $V two_to_$V($V n) { return ($V)(($I)(n + (0x1.8p23f + 127)) << 23); }

//> scale: f32 vector avx512 register
// `x * 2^n`, for whole `n`.
INLINE $V scale_$V($V x, $V n) {
    __asm__("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
    return x;
}

//> scale: f32 vector
// `x * 2^n`, for whole `n` from -252 to 254.
INLINE $V scale_$V($V x, $V n) {
    $V half = fma_$V(n, splat_$V(0.5f), splat_$V(0x1.8p23f)) - 0x1.8p23f;
    return x * two_to_$V(half) * two_to_$V(n - half);
}

//> exp: f32 vector
INLINE $V exp_$V($V x) {
    $V n, rest = exp_parts_$V(smaller_$V(splat_$V(89.0f), larger_$V(splat_$V(-110.0f), x)), &n);
    return scale_$V(rest + 1.0f, n);
}

//> expm1: f32 vector
INLINE $V expm1_$V($V x) {
    $V n, rest = exp_parts_$V(smaller_$V(splat_$V(89.0f), larger_$V(splat_$V(-20.0f), x)), &n);
    // Half the power, since 2^128 is not a float. Doubling would lose the last bit of a subnormal.
    $V half = two_to_$V(n - 1.0f);
    return select_$V(abs_$V(x) < 0x1p-30f, x, fma_$V(half, rest, half - 0.5f) * 2.0f);
}

//> tanh: f32 vector
// `t / (t + 2)` for `t = expm1(2 |x|)`, with the sign of `x`.
INLINE $V tanh_$V($V x) {
    $V size = abs_$V(x), n, rest = exp_parts_$V(smaller_$V(splat_$V(20.0f), size + size), &n);
    $V power = two_to_$V(n), t = fma_$V(power, rest, power - 1.0f);
    return ($V)(($I)(t / (t + 2.0f)) | (($I)x ^ ($I)size));
}

//> sqrt: float vector x86 register
INLINE $V sqrt_$V($V x) {
    __asm__("vsqrt$p %1, %0" : "=v"(x) : "v"(x));
    return x;
}

//> exp expm1 tanh: f64 scalar
#define $NAME_$V $MATH_$NAME

//> log log1p erf sqrt sin cos tan asin acos atan floor ceil trunc pow: float scalar
#define $NAME_$V $MATH_$NAME$f

//> round: float scalar
#define round_$V $MATH_rint$f
