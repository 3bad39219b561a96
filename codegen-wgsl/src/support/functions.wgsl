// Functions of real numbers. WGSL's own promise few digits, and none takes an `f64`.
// Each sums a Taylor series on a short interval, with as many terms as the dtype needs, and none relies on a fused `fma`.

//> power_of_two: float
fn power_of_two_$V(n: i32) -> $T { return of_bits_$V(u$BITS(n + BIAS_$V) << FRACTION_$V); }

//> scaled: float
// `x * 2^n`, in two steps, since the power alone may be out of range.
fn scaled_$V(x: $T, n: i32) -> $T {
    let power = clamp(n, 2 - 2 * BIAS_$V, 2 * BIAS_$V);
    return mul_$V(mul_$V(x, power_of_two_$V(power >> 1u)), power_of_two_$V(power - (power >> 1u)));
}

//> Split: float
struct Split_$V { whole: i32, rest: $T }

//> exp_parts: float
// Splits `x` into `whole * log(2) + r`, and gives `exp(r) - 1`. The first part of log(2) has 15 bits, so its multiples are exact.
fn exp_parts_$V(x: $T) -> Split_$V {
    let limited = max_$V(min_$V(x, BIAS_$V), -BIAS_$V);
    let n = round(limited * 1.4426950408889634);
    let r = exact_$V(exact_$V(limited - n * 0.693145751953125) - n * 1.4286068203094173e-6);
    var series: $T = 1;
    for (var k = FRACTION_$V / 5 + 3; k > 2; k--) { series = 1 + series * (r * (1 / $T(k))); }
    return Split_$V(i32(n), exact_$V(r + exact_$V(r * r * 0.5 * series)));
}

//> exp: float
fn exp_$V(x: $T) -> $T {
    let parts = exp_parts_$V(x);
    return scaled_$V(add_$V(1, parts.rest), parts.whole);
}

//> expm1: float
fn expm1_$V(x: $T) -> $T {
    let parts = exp_parts_$V(x);
    if (is_nan_$V(x) || abs(x) < 0x1p-60) { return x; }
    if (abs(parts.whole) > FRACTION_$V + 1) { return sub_$V(exp_$V(x), 1); }
    let power = power_of_two_$V(parts.whole);
    return add_$V(power * parts.rest, exact_$V(power - 1));
}

//> tanh: float
// `t / (t + 2)` for `t = expm1(2 |x|)`, with the sign of `x`. Near 1, only the distance from it is divided out.
fn tanh_$V(x: $T) -> $T {
    let t = expm1_$V(min_$V(2 * abs_$V(x), 40));
    let ratio = exact_$V(select(t, 2, t > 2) / add_$V(t, 2));
    return signed_as_$V(select(ratio, 1 - ratio, t > 2), x);
}

//> odd_series: float
// `z / 3 + z^2 / 5 + ...`
fn odd_series_$V(z: $T, terms: i32) -> $T {
    var series: $T = 0;
    for (var k = terms; k > 0; k--) { series = (series + 1 / $T(2 * k + 1)) * z; }
    return series;
}

//> log_parts: float
// For a positive `x = 2^whole * m` with m near 1, `log(m)`: `2 atanh(s)` with `s = (m - 1) / (m + 1)`.
fn log_parts_$V(x: $T) -> Split_$V {
    // A subnormal is a whole number of the least steps.
    let is_tiny = (bits_$V(x) & EXPONENT_$V) == 0;
    let bits = bitcast<i$BITS>(select(x, $T(bits_$V(x)), is_tiny));
    let power = (bits - bitcast<i$BITS>(exact_$V(0.7071067811865476))) >> FRACTION_$V;
    let f = exact_$V(bitcast<$T>(bits - (power << FRACTION_$V)) - 1);
    let s = f / (f + 2);
    // 2 s is f - s f, which keeps the rounding of s out of the leading term.
    let rest = add_$V(f, exact_$V(s * (2 * odd_series_$V(s * s, FRACTION_$V / 5 + 1) - f)));
    return Split_$V(i32(power) - select(0, BIAS_$V + FRACTION_$V - 1, is_tiny), rest);
}

//> log: float
fn log_$V(x: $T) -> $T {
    if (rank_$V(x) <= 0) { return select(nan_$V(), neg_$V(infinity_$V()), rank_$V(x) == 0); }
    if (!is_finite_$V(x)) { return x; }
    let parts = log_parts_$V(x);
    return add_$V($T(parts.whole) * 0.693145751953125, add_$V($T(parts.whole) * 1.4286068203094173e-6, parts.rest));
}

//> log1p: float
// Corrects for what was lost in adding 1.
fn log1p_$V(x: $T) -> $T {
    let sum = add_$V(x, 1);
    if (!is_finite_$V(sum) || sum <= 0) { return log_$V(sum); }
    if (sum == 1) { return x; }
    return add_$V(log_$V(sum), sub_$V(x, sub_$V(sum, 1)) / sum);
}

//> pow: float
fn pow_$V(x: $T, y: $T) -> $T {
    if (rank_$V(y) == 0 || eq_$V(x, 1) != 0) { return 1; }
    if (!are_ordered_$V(x, y)) { return nan_$V(); }
    let is_whole = trunc_$V(y) == y;
    if (!is_whole && rank_$V(x) < 0 && is_finite_$V(x)) { return nan_$V(); }
    let size = abs_$V(x);
    var power: $T = 1;
    if (rank_$V(x) == 0 || !is_finite_$V(x) || !is_finite_$V(y)) {
        power = select(select($T(0), infinity_$V(), (size > 1) == (y > 0)), 1, size == 1);
    } else if (is_whole && abs(y) <= 8) {
        // Exact wherever the result is.
        for (var k = 0; k < i32(abs(y)); k++) { power = mul_$V(power, size); }
        if (y < 0) { power = div_$V(1, power); }
    } else {
        // The exponent of 2 is `whole * y`, and `y` is cut in two so that both products are exact.
        let parts = log_parts_$V(size);
        let high = of_bits_$V((bits_$V(y) >> 12u) << 12u);
        let twos = clamp(mul_$V($T(parts.whole), high), -8 * BIAS_$V, 8 * BIAS_$V);
        let fraction = add_$V(sub_$V(twos, round(twos)), $T(parts.whole) * sub_$V(y, high));
        let rest = exp_parts_$V(fraction * 0.6931471805599453 + y * parts.rest);
        power = scaled_$V(add_$V(1, rest.rest), rest.whole + i32(round(twos)));
    }
    return select(power, signed_as_$V(power, x), is_whole && trunc_$V(y * 0.5) != y * 0.5);
}

//> erf: f32
// `-expm1(log(erfc(|x|)))`, with the sign of `x`, by the fit that the CPU uses.
fn erf_$V(x: $T) -> $T {
    let t = min_$V(abs_$V(x), 4);
    var p = ((9.3336275e-6 * t - 1.1843501e-4) * t + 6.361043e-4) * t - 1.6739425e-3;
    p = ((p * t + 1.6839865e-4) * t + 1.9148095e-2) * t - 1.0277632e-1;
    p = (p * t - 6.3661957e-1) * t - 1.2837917e-1;
    return signed_as_$V(abs_$V(expm1_$V(sub_$V(p * t, t))), x);
}

//> erf: f64
// The series whose terms are all positive. Beyond 6 the result is 1.
fn erf_$V(x: $T) -> $T {
    let t = min_$V(abs_$V(x), 6);
    let square = mul_$V(t, t);
    var series: $T = 1;
    for (var k = 20 + i32(square * 2.5); k > 0; k--) { series = 1 + series * square / ($T(k) + 0.5); }
    return signed_as_$V(min_$V(1.1283791670955126 * t * series * exp_$V(-square), 1), x);
}

//> two_over_pi
// The 16 bits of 2 / pi that end `place` bits after the point.
fn two_over_pi(place: i32) -> u32 {
    var digits = array<u32, 75>(
        0x0000, 0xa2f9, 0x836e, 0x4e44, 0x1529, 0xfc27, 0x57d1, 0xf534, 0xddc0, 0xdb62, 0x9599, 0x3c43, 0x9041, 0xfe51, 0x63ab,
        0xdebb, 0xc561, 0xb724, 0x6e3a, 0x424d, 0xd2e0, 0x0649, 0x2eea, 0x09d1, 0x921c, 0xfe1d, 0xeb1c, 0xb129, 0xa73e, 0xe882,
        0x35f5, 0x2ebb, 0x4484, 0xe99c, 0x7026, 0xb45f, 0x7e41, 0x3991, 0xd639, 0x8353, 0x39f4, 0x9c84, 0x5f8b, 0xbdf9, 0x283b,
        0x1ff8, 0x97ff, 0xde05, 0x980f, 0xef2f, 0x118b, 0x5a0a, 0x6d1f, 0x6d36, 0x7ecf, 0x27cb, 0x09b7, 0x4f46, 0x3f66, 0x9e5f,
        0xea2d, 0x7527, 0xbac7, 0xebe5, 0xf17b, 0x3d07, 0x39f7, 0x8a52, 0x92ea, 0x6bfb, 0x5fb1, 0x1f8d, 0x5d08, 0x5603, 0x3046);
    let last = (place + 15) >> 4u;
    return (((digits[max(last - 1, 0)] << 16u) | digits[max(last, 0)]) >> u32(16 * last - place)) & 0xffffu;
}

//> quarter_turns: float
// Splits `x`, from 0 up, into `whole * pi / 2 + rest`.
fn quarter_turns_$V(x: $T) -> Split_$V {
    if (x < 64) {
        // The first three parts of pi / 2 have 17 bits each, so their multiples are exact.
        let n = round(x * 0.6366197723675814);
        let rest = sub_$V(sub_$V(x, n * 0x1.921fp+0), n * 0x1.6a88p-17);
        return Split_$V(i32(n), sub_$V(rest, add_$V(n * 0x1.0b46p-34, n * 0x1.1a62633145c07p-54)));
    }
    // `x * 2 / pi` modulo 4, in digits of 16 bits from the lowest up. The top two bits are the whole part.
    let place = i32(bits_$V(x) >> FRACTION_$V) - BIAS_$V - FRACTION_$V + 190;
    let significand = (bits_$V(x) & ~EXPONENT_$V) | (SIGN_$V - EXPONENT_$V);
    var product: array<u32, 12>;
    for (var i = 0; i < $BITS / 16; i++) {
        var carry = 0u;
        for (var j = 0; i + j < 12; j++) {
            carry += product[i + j] + (u32(significand >> u32(16 * i)) & 0xffffu) * two_over_pi(place - 16 * j);
            product[i + j] = carry & 0xffffu;
            carry >>= 16u;
        }
    }
    let whole = (product[11] + 0x2000u) >> 14u;
    let flip = select(0u, 0xffffu, (product[11] & 0x2000u) != 0);
    var fraction: $T = 0;
    for (var j = 0; j < 11; j++) { fraction = add_$V(fraction, $T(product[j] ^ flip)) * 0x1p-16; }
    let rest = mul_$V(add_$V(fraction, $T((product[11] ^ flip) & 0x3fffu)), 0x1p-14 * 1.5707963267948966);
    return Split_$V(i32(whole), select(rest, -rest, flip != 0));
}

//> sine: float
// `sin(|x| + quarters * pi / 2)`.
fn sine_$V(x: $T, quarters: i32) -> $T {
    if (!is_finite_$V(x)) { return nan_$V(); }
    let parts = quarter_turns_$V(abs_$V(x));
    let square = parts.rest * parts.rest;
    var odd: $T = 0;
    var even: $T = 0;
    for (var k = FRACTION_$V / 6 + 2; k > 0; k--) {
        odd = (1 - odd) * square * (1 / $T(2 * k * (2 * k + 1)));
        even = (1 - even) * square * (1 / $T(2 * k * (2 * k - 1)));
    }
    let quarter = parts.whole + quarters;
    let y = select(sub_$V(parts.rest, parts.rest * odd), sub_$V(1, even), (quarter & 1) != 0);
    return select(y, neg_$V(y), (quarter & 2) != 0);
}

//> sin: float
fn sin_$V(x: $T) -> $T { return signed_as_$V(sine_$V(x, 0), x); }

//> cos: float
fn cos_$V(x: $T) -> $T { return sine_$V(x, 1); }

//> tan: float
fn tan_$V(x: $T) -> $T { return div_$V(sin_$V(x), cos_$V(x)); }

//> atan: float
// The angle is taken from the nearest of 0, pi / 4 and pi / 2.
fn atan_$V(x: $T) -> $T {
    let size = abs_$V(x);
    var t = size;
    var angle: $T = 0;
    if (size > 2.414213562373095) {
        t = div_$V(-1, size);
        angle = 1.5707963267948966;
    } else if (size > 0.414213562373095) {
        t = sub_$V(size, 1) / (size + 1);
        angle = 0.7853981633974483;
    }
    return signed_as_$V(add_$V(angle, add_$V(t, t * odd_series_$V(-t * t, FRACTION_$V * 2 / 5))), x);
}

//> asin: float
fn asin_$V(x: $T) -> $T { return atan_$V(div_$V(x, sqrt_$V(sub_$V(1, x) * add_$V(1, x)))); }

//> acos: float
fn acos_$V(x: $T) -> $T { return 2 * atan_$V(sqrt_$V(div_$V(sub_$V(1, x), add_$V(1, x)))); }
