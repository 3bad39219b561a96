// IEEE arithmetic on the bits of an f64, rounded to nearest even, for GPUs that have none. Only `fma` rounds twice.

//> bits of_bits: f64
fn $NAME_$V(x: u64) -> u64 { return x; }

//> width_of
fn width_of(x: u64) -> i32 {
    let words = parted(x);
    return i32(select(64u - countLeadingZeros(words.y), 32u - countLeadingZeros(words.x), words.y == 0));
}

//> shifted
// To the right, or the left if `count` is negative. The last bit is set if any were lost.
fn shifted(x: u64, count: i32) -> u64 {
    if (count <= 0) { return x << u32(-count); }
    if (count >= 64) { return u64(x != 0); }
    return (x >> u32(count)) | u64((x << u32(64 - count)) != 0);
}

//> Unpacked
// `digits * 2^power`.
struct Unpacked { digits: u64, power: i32 }

//> unpacked: float
// The size of a finite number. Unless that is 0, the highest digit is bit 62.
fn unpacked_$V(x: $T) -> Unpacked {
    let field = i32(magnitude_$V(x) >> FRACTION_$V);
    let digits = u64(magnitude_$V(x) & ~EXPONENT_$V) | (u64(field != 0) << FRACTION_$V);
    let shift = 63 - width_of(digits);
    return Unpacked(digits << u32(shift), max(field, 1) - BIAS_$V - FRACTION_$V - shift);
}

//> rounded: float
fn rounded_$V(is_negative: bool, digits: u64, power: i32) -> $T {
    var bits: u$BITS = 0;
    let field = max(power + width_of(digits) - 1 + BIAS_$V, 1);
    if (digits != 0) {
        // Two more bits decide the rounding, which may carry into the exponent.
        let wide = shifted(digits, field - BIAS_$V - FRACTION_$V - power - 2);
        bits = (u$BITS(field - 1) << FRACTION_$V) + u$BITS((wide + 1 + ((wide >> 2u) & 1)) >> 2u);
        bits = select(bits, EXPONENT_$V, field > 2 * BIAS_$V);
    }
    return of_bits_$V(select(bits, bits | SIGN_$V, is_negative));
}

//> add: f64
fn add_$V(a: u64, b: u64) -> u64 {
    let large = select(a, b, magnitude_$V(b) > magnitude_$V(a));
    let small = a ^ b ^ large;
    let is_difference = (a ^ b) >= SIGN_$V;
    if ((a ^ b) == SIGN_$V) { return select(nan_$V(), 0, is_finite_$V(a)); }
    if (!is_finite_$V(large) || magnitude_$V(small) == 0) { return large; }
    let p = unpacked_$V(large);
    let q = unpacked_$V(small);
    let aligned = shifted(q.digits, p.power - q.power);
    return rounded_$V(large >= SIGN_$V, select(p.digits + aligned, p.digits - aligned, is_difference), p.power);
}

//> mul: f64
fn mul_$V(a: u64, b: u64) -> u64 {
    if (!is_finite_$V(a) || !is_finite_$V(b)) {
        let is_nan = !are_ordered_$V(a, b) || min(magnitude_$V(a), magnitude_$V(b)) == 0;
        return select(signed_as_$V(infinity_$V(), a ^ b), nan_$V(), is_nan);
    }
    let p = unpacked_$V(a);
    let q = unpacked_$V(b);
    let x = vec2<u64>(parted(p.digits));
    let y = vec2<u64>(parted(q.digits));
    let low = x.x * y.x;
    let middle = x.x * y.y + x.y * y.x + (low >> 32u);
    let high = (x.y * y.y + (middle >> 32u)) | u64(u32(middle | low) != 0);
    return rounded_$V((a ^ b) >= SIGN_$V, high, p.power + q.power + 64);
}

//> fma: f64
fn fma_$V(a: u64, b: u64, c: u64) -> u64 { return add_$V(mul_$V(a, b), c); }

//> div: f64
fn div_$V(a: u64, b: u64) -> u64 {
    // The reciprocals of 0 and of infinity are each other.
    if (is_nan_$V(b)) { return b; }
    if (!is_finite_$V(b) || magnitude_$V(b) == 0) { return mul_$V(a, b ^ EXPONENT_$V); }
    if (!is_finite_$V(a)) { return signed_as_$V(a, b); }
    let p = unpacked_$V(a);
    let q = unpacked_$V(b);
    var rest = p.digits;
    var quotient = 0lu;
    for (var step = 0; step < 57; step++) {
        let fits = rest >= q.digits;
        quotient = (quotient << 1u) | u64(fits);
        rest = select(rest, rest - q.digits, fits) << 1u;
    }
    return rounded_$V((a ^ b) >= SIGN_$V, quotient | u64(rest != 0), p.power - q.power - 56);
}

//> sqrt: f64
fn sqrt_$V(x: u64) -> u64 {
    if (rank_$V(x) < 0) { return nan_$V(); }
    if (rank_$V(x) == 0 || !is_finite_$V(x)) { return x; }
    let p = unpacked_$V(x);
    var digits = p.digits >> u32(p.power & 1);
    var rest = 0lu;
    var root = 0lu;
    for (var step = 0; step < 57; step++) {
        rest = (rest << 2u) | (digits >> 62u);
        digits <<= 2u;
        let fits = rest > (root << 2u);
        rest = select(rest, rest - (root << 2u) - 1, fits);
        root = (root << 1u) | u64(fits);
    }
    return rounded_$V(false, root | u64(rest != 0), ((p.power + 1) >> 1u) - 25);
}

//> from_f32: f64
fn from_f32_$V(x: f32) -> u64 {
    if (is_nan_f32(x)) { return nan_$V(); }
    let p = unpacked_f32(x);
    return rounded_$V(bits_f32(x) >= SIGN_f32, p.digits, select(BIAS_$V, p.power, is_finite_f32(x)));
}

//> from_f64: f32
fn from_f64_$V(x: u64) -> f32 {
    let p = unpacked_f64(x);
    return select(rounded_$V(x >= SIGN_f64, p.digits, p.power), nan_$V(), is_nan_f64(x));
}

//> from_i64: f64
fn from_i64_$V(x: i64) -> u64 { return rounded_$V(x < 0, bitcast<u64>(select(x, -x, x < 0)), 0); }

//> from_i32: f64
fn from_i32_$V(x: i32) -> u64 { return from_i64_$V(exact_i64(i64(x))); }

//> from_u64: f64
fn from_u64_$V(x: u64) -> u64 { return rounded_$V(false, x, 0); }

//> from_u32: f64
fn from_u32_$V(x: u32) -> u64 { return from_u64_$V(exact_u64(u64(x))); }
