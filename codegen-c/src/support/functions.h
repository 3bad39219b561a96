// Functions of real numbers. One with only a vector template serves scalars too, so a value never depends on where it is computed.

//> exp_parts: f32 vector
// Splits `x`, from -88 to 89, into `n * log(2) + r`, and gives `exp(r) - 1`. `power` is 2^n: 0 for -127, infinite for 128.
// The polynomial is a minimax fit on |r| <= log(2) / 2, with an error of 0.22 ulp.
INLINE $V exp_parts_$V($V x, $V *power) {
    $V biased = fma_$V(x, splat_$V(1.442695f), splat_$V(0x1.8p23f + 127)), n = biased - (0x1.8p23f + 127);
    *power = ($V)(($I)biased << 23);
    $V r = fma_$V(n, splat_$V(-0.693145751953125f), x);
    r = fma_$V(n, splat_$V(-1.4286068e-6f), r);
    $V p = fma_$V(r, splat_$V(0x1.6bebf2p-10f), splat_$V(0x1.1227f6p-7f));
    p = fma_$V(p, r, splat_$V(0x1.555674p-5f));
    p = fma_$V(p, r, splat_$V(0x1.5554bp-3f));
    p = fma_$V(p, r, splat_$V(0x1.fffffep-2f));
    return fma_$V(p, r * r, r);
}

//> exp: f32 vector
INLINE $V exp_$V($V x) {
    $V power, rest = exp_parts_$V(smaller_$V(splat_$V(89.0f), larger_$V(splat_$V(-88.0f), x)), &power);
    // The largest float is within an ulp of 2^128.
    power = smaller_$V(power, splat_$V(0x1.fffffep127f));
    return fma_$V(rest, power, power);
}

//> expm1: f32 vector
INLINE $V expm1_$V($V x) {
    $V power, rest = exp_parts_$V(smaller_$V(splat_$V(89.0f), larger_$V(splat_$V(-20.0f), x)), &power);
    // Half the power, since 2^128 is not a float. Doubling would lose the last bit of a subnormal.
    $V half = ($V)(($I)power - (1 << 23));
    return select_$V(abs_$V(x) < 0x1p-30f, x, fma_$V(half, rest, half - 0.5f) * 2.0f);
}

//> tanh: f32 vector
// `t / (t + 2)` for `t = expm1(2 |x|)`, with the sign of `x`.
INLINE $V tanh_$V($V x) {
    $V size = abs_$V(x), power, rest = exp_parts_$V(smaller_$V(splat_$V(20.0f), size + size), &power);
    $V t = fma_$V(power, rest, power - 1.0f);
    return ($V)(($I)(t / (t + 2.0f)) | (($I)x ^ ($I)size));
}

//> log: f32 vector
// For `x = 2^e * m` with m near 1, `log(m)` is `2 atanh(s)` with `s = (m - 1) / (m + 1)`, by its series.
INLINE $V log_$V($V x) {
    $M is_tiny = x < 0x1p-126f;
    $I bits = ($I)select_$V(is_tiny, x * 0x1p23f, x), power = (bits - 0x3f3504f3) >> 23;
    $V f = ($V)(bits - (power << 23)) - 1.0f, e = __builtin_convertvector(power - (is_tiny & 23), $V);
    $V s = f / (f + 2.0f), z = s * s;
    $V p = fma_$V(z, splat_$V(2.0f / 9), splat_$V(2.0f / 7));
    p = fma_$V(p, z, splat_$V(2.0f / 5));
    p = fma_$V(p, z, splat_$V(2.0f / 3));
    // 2 s is f - s f, which keeps the rounding of s out of the leading term.
    $V rest = fma_$V(s, fma_$V(p, z, -f), fma_$V(e, splat_$V(1.4286068e-6f), f));
    $V usual = fma_$V(e, splat_$V(0.693145751953125f), rest);
    $V edge = select_$V(x == 0, splat_$V(-INFINITY_f32), select_$V(x < 0, splat_$V(NAN_f32), x));
    return select_$V((x > 0) & (x < INFINITY_f32), usual, edge);
}

//> log1p: f32 vector
// Corrects for what was lost in adding 1.
INLINE $V log1p_$V($V x) {
    $V sum = x + 1.0f, lost = (x - (sum - 1.0f)) / sum;
    return select_$V(sum == 1.0f, x, log_$V(sum) + select_$V(lost == lost, lost, splat_$V(0.0f)));
}

//> erf: f32 vector
// `-expm1(log(erfc(|x|)))`, with the sign of `x`. The fit of `log(erfc(t)) / t + 1` up to 4 is within 0.07 ulp of the result.
INLINE $V erf_$V($V x) {
    $V size = abs_$V(x), t = smaller_$V(splat_$V(4.0f), size);
    $V p = fma_$V(t, splat_$V(9.3336275e-6f), splat_$V(-1.1843501e-4f));
    p = fma_$V(p, t, splat_$V(6.361043e-4f));
    p = fma_$V(p, t, splat_$V(-1.6739425e-3f));
    p = fma_$V(p, t, splat_$V(1.6839865e-4f));
    p = fma_$V(p, t, splat_$V(1.9148095e-2f));
    p = fma_$V(p, t, splat_$V(-1.0277632e-1f));
    p = fma_$V(p, t, splat_$V(-6.3661957e-1f));
    p = fma_$V(p, t, splat_$V(-1.2837917e-1f));
    $V power, rest = exp_parts_$V(fma_$V(p, t, -t), &power);
    return ($V)(($I)fma_$V(-power, rest, 1.0f - power) | (($I)x ^ ($I)size));
}

//> sine: f32 vector
// `sin(x + quarters * pi / 2)`. The argument is reduced in f64, by a pi / 2 whose first part has 33 bits, so that
// its multiples are exact up to 2^20. Larger arguments go to the C library. The fits are within 0.07 ulp.
INLINE $V sine_$V($V x, i32 quarters) {
    f64x$LANES wide = __builtin_convertvector(x, f64x$LANES), n = wide * 0.6366197723675814 + 0x1.8p52 - 0x1.8p52;
    $V r = __builtin_convertvector(wide - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34, $V), z = r * r;
    $I quarter = ($I)(__builtin_convertvector(n, $V) + 0x1.8p23f) + quarters;
    $V p = fma_$V(fma_$V(z, splat_$V(-1.9514632e-4f), splat_$V(8.332156e-3f)), z, splat_$V(-1.6666655e-1f));
    $V q = fma_$V(fma_$V(z, splat_$V(2.4382722e-5f), splat_$V(-1.3886673e-3f)), z, splat_$V(4.166662e-2f));
    $V cosine = fma_$V(fma_$V(q, z, splat_$V(-0.5f)), z, splat_$V(1.0f));
    $V y = ($V)(($I)select_$V(-(quarter & 1), cosine, select_$V(z == 0, r, fma_$V(p * z, r, r))) ^ (quarter & 2) << 30);
    $M is_huge = abs_$V(x) > 0x1p20f;
    if (any_$M(is_huge)) {
        for (int lane = 0; lane < $LANES; lane++) {
            if (is_huge[lane]) y[lane] = quarters ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
        }
    }
    return y;
}

//> sin: float vector
#define sin_$V(x) sine_$V(x, 0)

//> cos: float vector
#define cos_$V(x) sine_$V(x, 1)

//> atan: f32 vector
// Beyond 1, `atan(x)` is `pi / 2 - atan(1 / x)`. The polynomial is a minimax fit up to 1, with an error of 0.35 ulp.
INLINE $V atan_$V($V x) {
    $V size = abs_$V(x);
    $M is_steep = size > 1.0f;
    $V t = select_$V(is_steep, 1.0f / size, size), z = t * t;
    $V p = fma_$V(z, splat_$V(2.9206877e-3f), splat_$V(-1.636791e-2f));
    p = fma_$V(p, z, splat_$V(4.3211833e-2f));
    p = fma_$V(p, z, splat_$V(-7.5522125e-2f));
    p = fma_$V(p, z, splat_$V(1.0666004e-1f));
    p = fma_$V(p, z, splat_$V(-1.4211056e-1f));
    p = fma_$V(p, z, splat_$V(1.9993773e-1f));
    p = fma_$V(p, z, splat_$V(-3.3333153e-1f));
    $V angle = fma_$V(p * z, t, t);
    return ($V)(($I)select_$V(is_steep, 1.5707964f - angle, angle) | (($I)x ^ ($I)size));
}

//> tan: float vector
INLINE $V tan_$V($V x) { return sin_$V(x) / cos_$V(x); }

//> asin: float vector
INLINE $V asin_$V($V x) { return atan_$V(x / sqrt_$V(fma_$V(-x, x, splat_$V(1.0f)))); }

//> acos: float vector
INLINE $V acos_$V($V x) { return 2.0f * atan_$V(sqrt_$V((1.0f - x) / (1.0f + x))); }

//> pow_of_positive: f32 vector
// `2^(y * log2(x))` for finite numbers. It is computed in f64 to about 36 bits, so a power that is an f32 comes out exact.
INLINE $V pow_of_positive_$V($V x, $V y) {
    typedef f64x$LANES wide;
    $M is_tiny = x < 0x1p-126f;
    $I bits = ($I)select_$V(is_tiny, x * 0x1p23f, x), power = (bits - 0x3f3504f3) >> 23;
    wide m = __builtin_convertvector(($V)(bits - (power << 23)), wide), s = (m - 1.0) / (m + 1.0), z = s * s, z2 = z * z;
    // This is the series of `2 atanh(s) / log(2)`, in pairs of terms that do not wait for each other.
    wide series = 1.0 + z * (1.0 / 3) + z2 * (1.0 / 5 + z * (1.0 / 7) + z2 * (1.0 / 9 + z * (1.0 / 11) + z2 * (1.0 / 13 + z * (1.0 / 15))));
    wide log2 = __builtin_convertvector(power - (is_tiny & 23), wide) + s * 2.8853900817779268 * series;
    wide t = __builtin_convertvector(y, wide) * log2;
    $V rough = __builtin_convertvector(t, $V), biased = rough + 0x1.8p23f;
    wide r = (t - __builtin_convertvector(biased - 0x1.8p23f, wide)) * 0.6931471805599453, r2 = r * r;
    wide high = 1.0 / 24 + r * (1.0 / 120) + r2 * (1.0 / 720 + r * (1.0 / 5040) + r2 * (1.0 / 40320 + r * (1.0 / 362880)));
    $V fraction = __builtin_convertvector(1.0 + r + r2 * (0.5 + r * (1.0 / 6) + r2 * high), $V);
    // The scale is applied in two halves, since all of it may be no f32.
    $I whole = ($I)biased - 0x4b400000, half = whole >> 1;
    $V scaled = fraction * ($V)((half + 127) << 23) * ($V)((whole - half + 127) << 23);
    return select_$V(rough > 129.0f, splat_$V(INFINITY_f32), select_$V(rough < -151.0f, splat_$V(0.0f), scaled));
}

//> pow: f32 vector
INLINE $V pow_$V($V x, $V y) {
    $V size = abs_$V(x), result = pow_of_positive_$V(size, y);
    result = select_$V((x == 0) & (y != 0), select_$V(y > 0, splat_$V(0.0f), splat_$V(INFINITY_f32)), result);
    // Every f32 from 2^24 on is even.
    $V small = select_$V(abs_$V(y) < 0x1p24f, y, splat_$V(0.0f));
    $I whole = __builtin_convertvector(small, $I);
    $M is_whole = __builtin_convertvector(whole, $V) == small;
    result = select_$V((x < 0) & ~is_whole, splat_$V(NAN_f32), ($V)(($I)result | (($I)x & whole << 31 & is_whole)));
    $M is_unusual = ~((size < INFINITY_f32) & (abs_$V(y) < INFINITY_f32));
    if (any_$M(is_unusual)) {
        for (int lane = 0; lane < $LANES; lane++) {
            if (is_unusual[lane]) result[lane] = __builtin_powf(x[lane], y[lane]);
        }
    }
    return result;
}

//> round_by: float vector avx512 register
#define round_by_$V(x, mode) ({ $V whole; __asm__("vrndscale$p $" #mode ", %1, %0" : "=v"(whole) : "v"(x)); whole; })

//> round_by: float vector avx2 register
#define round_by_$V(x, mode) ({ $V whole; __asm__("vround$p $" #mode ", %1, %0" : "=x"(whole) : "x"(x)); whole; })

//> round: float vector x86 register
INLINE $V round_$V($V x) { return round_by_$V(x, 8); }

//> floor: float vector x86 register
INLINE $V floor_$V($V x) { return round_by_$V(x, 9); }

//> ceil: float vector x86 register
INLINE $V ceil_$V($V x) { return round_by_$V(x, 10); }

//> trunc: float vector x86 register
INLINE $V trunc_$V($V x) { return round_by_$V(x, 11); }

//> sqrt: float vector x86 register
INLINE $V sqrt_$V($V x) {
    __asm__("vsqrt$p %1, %0" : "=v"(x) : "v"(x));
    return x;
}

//> sqrt: float vector
INLINE $V sqrt_$V($V x) {
    for (int lane = 0; lane < $LANES; lane++) x[lane] = $MATH_sqrt$f(x[lane]);
    return x;
}

//> pow: f64 scalar
#define $NAME_$V $MATH_$NAME

//> exp expm1 tanh log log1p tan asin acos pow: float scalar gpu
#define $NAME_$V $MATH_$NAME$f

//> erf sin cos atan: f64 scalar gpu
#define $NAME_$V $MATH_$NAME

//> sqrt floor ceil trunc: float scalar
#define $NAME_$V $MATH_$NAME$f

//> round: float scalar
#define round_$V $MATH_rint$f
