// The forms for f64 of the functions in functions.h. Each table is a Chebyshev fit, with its highest power first.

//> exp_parts: f64 vector
// Splits `x`, from -746 to 710, into `n * log(2) + r`, and gives `exp(r) - 1` by its series. 2^n is `low * high`.
INLINE $V exp_parts_$V($V x, $V *low, $V *high) {
    $V n = fma_$V(x, splat_$V(1.4426950408889634), splat_$V(0x1.8p52)) - 0x1.8p52;
    $V biased_half = fma_$V(n, splat_$V(0.5), splat_$V(0x1.8p52 + 1023));
    *low = ($V)(($I)biased_half << 52);
    *high = ($V)(($I)(n - (biased_half - (0x1.8p52 + 1023)) + (0x1.8p52 + 1023)) << 52);
    $V r = fma_$V(n, splat_$V(-0x1.ef35793c7673p-45), fma_$V(n, splat_$V(-0x1.62e42fefa38p-1), x)), z = r * r;
    // The even and the odd terms do not wait for each other.
    $V even = fma_$V(z, splat_$V(1.0 / 479001600), splat_$V(1.0 / 3628800));
    $V odd = fma_$V(z, splat_$V(1.0 / 6227020800), splat_$V(1.0 / 39916800));
    even = fma_$V(even, z, splat_$V(1.0 / 40320)), odd = fma_$V(odd, z, splat_$V(1.0 / 362880));
    even = fma_$V(even, z, splat_$V(1.0 / 720)), odd = fma_$V(odd, z, splat_$V(1.0 / 5040));
    even = fma_$V(even, z, splat_$V(1.0 / 24)), odd = fma_$V(odd, z, splat_$V(1.0 / 120));
    even = fma_$V(even, z, splat_$V(1.0 / 2)), odd = fma_$V(odd, z, splat_$V(1.0 / 6));
    return fma_$V(fma_$V(odd, r, even), z, r);
}

//> exp: f64 vector
INLINE $V exp_$V($V x) {
    $V low, high, rest = exp_parts_$V(smaller_$V(splat_$V(710.0), larger_$V(splat_$V(-746.0), x)), &low, &high);
    return fma_$V(rest, low, low) * high;
}

//> expm1: f64 vector
INLINE $V expm1_$V($V x) {
    $V low, high, rest = exp_parts_$V(smaller_$V(splat_$V(710.0), larger_$V(splat_$V(-40.0), x)), &low, &high);
    return choose_$V(abs_$V(x) < 0x1p-60, x, fma_$V(rest, low, low - 1.0 / high) * high);
}

//> tanh: f64 vector
INLINE $V tanh_$V($V x) {
    $V size = abs_$V(x), low, high, rest = exp_parts_$V(smaller_$V(splat_$V(40.0), size + size), &low, &high);
    $V power = low * high, t = fma_$V(power, rest, power - 1.0);
    return ($V)(($I)(t / (t + 2.0)) | (($I)x ^ ($I)size));
}

//> log: f64 vector
// As for f32. The exponent becomes a float through its bits, since AVX2 converts no i64.
INLINE $V log_$V($V x) {
    $I is_tiny = ($I)(x < 0x1p-1022);
    $U bits = ($U)choose_$V(is_tiny, x * 0x1p52, x), biased = (bits + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd)) >> 52;
    $V e = ($V)(biased | 0x4330000000000000) - choose_$V(is_tiny, splat_$V(0x1p52 + 1075), splat_$V(0x1p52 + 1023));
    $V f = ($V)(bits - ((biased - 1023) << 52)) - 1.0, s = f / (f + 2.0), z = s * s, z2 = z * z;
    $V even = fma_$V(z2, splat_$V(2.0 / 19), splat_$V(2.0 / 15)), odd = fma_$V(z2, splat_$V(2.0 / 21), splat_$V(2.0 / 17));
    even = fma_$V(even, z2, splat_$V(2.0 / 11)), odd = fma_$V(odd, z2, splat_$V(2.0 / 13));
    even = fma_$V(even, z2, splat_$V(2.0 / 7)), odd = fma_$V(odd, z2, splat_$V(2.0 / 9));
    even = fma_$V(even, z2, splat_$V(2.0 / 3)), odd = fma_$V(odd, z2, splat_$V(2.0 / 5));
    $V rest = fma_$V(s, fma_$V(fma_$V(odd, z, even), z, -f), fma_$V(e, splat_$V(0x1.ef35793c7673p-45), f));
    $V usual = fma_$V(e, splat_$V(0x1.62e42fefa38p-1), rest);
    $V edge = choose_$V(x == 0, splat_$V(-INFINITY_f64), choose_$V(x < 0, splat_$V(NAN_f64), x));
    return choose_$V((x > 0) & (x < INFINITY_f64), usual, edge);
}

//> log1p: f64 vector
INLINE $V log1p_$V($V x) {
    $V sum = x + 1.0, lost = (x - (sum - 1.0)) / sum;
    return choose_$V(sum == 1.0, x, log_$V(sum) + choose_$V(lost == lost, lost, splat_$V(0.0)));
}

//> polynomial: f64 vector
INLINE $V polynomial_$V($V x, const f64 *coefficients, int count) {
    $V sum = splat_$V(coefficients[0]);
#pragma GCC unroll 16
    for (int term = 1; term < count; term++) sum = fma_$V(sum, x, splat_$V(coefficients[term]));
    return sum;
}

//> erf: f64 vector
// From 1 to 6, `erfc(t) * exp(t * t)` is fitted in `(t - 3) / (t + 3)`.
INLINE $V erf_$V($V x) {
    static const f64 near[] = {
        5.957176147748911e-11, -1.1372848856791674e-09, 1.4659775274047436e-08, -1.6350312701054695e-07,
        1.6461000484121368e-06, -1.4925595266831182e-05, 0.0001205533111164271, -0.000854832698083379,
        0.0052239776248180145, -0.026866170645076792, 0.11283791670954879, -0.3761263890318375,
        0.1283791670955126,
    };
    static const f64 far[] = {
        3.381355142042904e-09, 1.2755818949624478e-06, 2.0135111426447427e-06, -8.00978093907608e-06,
        -1.2845780030775907e-05, 6.406279226046039e-05, 4.525434558991009e-05, -0.0005970624964924544,
        0.0007077464666941425, 0.004269136356961225, -0.024392499318915004, 0.07166583719747308,
        -0.15011593650077898, 0.24560380171233487, -0.3262335600430372, 0.17900115118138996,
    };
    $V size = abs_$V(x), t = smaller_$V(splat_$V(6.0), size), z = t * t;
    $V small = fma_$V(polynomial_$V(z, near, 13), t, t);
    $V large = fma_$V(-exp_$V(-z), polynomial_$V((t - 3.0) / (t + 3.0), far, 16), splat_$V(1.0));
    return ($V)(($I)choose_$V(t < 1.0, small, large) | (($I)x ^ ($I)size));
}

//> sine: f64 vector
// `sin(x + quarters * pi / 2)`. The argument is reduced by a pi / 2 of three parts. Those past 2^20 go to the C library.
INLINE $V sine_$V($V x, i32 quarters) {
    static const f64 odd[] = {
        -7.585413158756367e-13, 1.6058509605642e-10, -2.5052106092079693e-08, 2.7557319218930736e-06,
        -0.00019841269841264534, 0.008333333333333331, -0.16666666666666666,
    };
    static const f64 even[] = {
        -1.1380761312687717e-11, 2.0876120020701785e-09, -2.755731714444461e-07, 2.480158729851767e-05,
        -0.001388888888888723, 0.041666666666666664,
    };
    $V biased = fma_$V(x, splat_$V(0.6366197723675814), splat_$V(0x1.8p52)), n = biased - 0x1.8p52;
    $V r = fma_$V(n, splat_$V(-0x1.1a62633145c07p-54), fma_$V(n, splat_$V(-0x1.921fb54442d18p0), x));
    r = choose_$V(n == 0, x, fma_$V(n, splat_$V(0x1.f1976b7ed8fbcp-110), r));
    $V z = r * r, sine = choose_$V(z == 0, r, fma_$V(polynomial_$V(z, odd, 7) * z, r, r));
    $V cosine = fma_$V(fma_$V(polynomial_$V(z, even, 6), z, splat_$V(-0.5)), z, splat_$V(1.0));
    $I quarter = ($I)biased + quarters;
    $V y = ($V)(($I)choose_$V(-(quarter & 1), cosine, sine) ^ (quarter & 2) << 62);
    $I is_huge = ($I)(abs_$V(x) > 0x1p20);
    if (any_$I(is_huge)) {
        for (int lane = 0; lane < $LANES; lane++) {
            if (is_huge[lane]) y[lane] = quarters ? __builtin_cos(x[lane]) : __builtin_sin(x[lane]);
        }
    }
    return y;
}

//> atan: f64 vector
// The angle is measured from the nearest of 0, pi / 4 and pi / 2, so that its tangent is at most a half.
INLINE $V atan_$V($V x) {
    static const f64 odd[] = {
        -0.009215792047089858, 0.025006503566489507, -0.03806653672057366, 0.04628024868570153,
        -0.05240099507994713, 0.05879578429582425, -0.06666435677235948, 0.07692294712540285,
        -0.09090908620322523, 0.11111111100917376, -0.14285714285599188, 0.19999999999999488,
        -0.3333333333333333,
    };
    $V size = abs_$V(x);
    $I is_flat = ($I)(size < 0.5), is_steep = ($I)(size > 2.0);
    $V rise = choose_$V(is_flat, size, choose_$V(is_steep, splat_$V(-1.0), size - 1.0));
    $V t = rise / choose_$V(is_flat, splat_$V(1.0), choose_$V(is_steep, size, size + 1.0)), z = t * t;
    $V eighths = choose_$V(is_flat, splat_$V(0.0), choose_$V(is_steep, splat_$V(2.0), splat_$V(1.0)));
    $V angle = fma_$V(polynomial_$V(z, odd, 13) * z, t, eighths * 0x1.1a62633145c07p-55) + t;
    return ($V)(($I)fma_$V(eighths, splat_$V(0x1.921fb54442d18p-1), angle) | (($I)x ^ ($I)size));
}
