// Types and integers. codegen-c's support.rs says how templates are chosen. `$T` is what holds a `$V`.

//> type: vector
struct $V { lanes: array<$T, $LANES> }

//> unknown_zero
// A kernel sets it from its table, so a compiler cannot see through what is combined with it.
var<private> unknown_zero: u32;

//> hidden: f32
fn hidden_$V(bits: u32) -> u32 { return bits ^ unknown_zero; }

//> hidden: f64|i64|u64
// Mesa 22 wrongly compares a constant with what it sees was widened from 32 bits.
fn hidden_$V(bits: u64) -> u64 { return bits ^ joined(vec2(unknown_zero)); }

//> exact: i64|u64
fn exact_$V(x: $T) -> $T { return bitcast<$T>(hidden_$V(bitcast<u64>(x))); }

//> from_u32: i64
// naga extends an integer by the signedness of the result, so the width and the signedness change in two steps.
fn from_u32_$V(x: u32) -> i64 { return exact_$V(bitcast<i64>(u64(x))); }

//> from_i8 from_i16 from_i32: u64
fn $NAME_$V(x: i32) -> u64 { return exact_$V(bitcast<u64>(i64(x))); }

//> check_loops
// A driver that has begun to cut this thread's loops short cuts this one too.
@group(1) @binding(0) var<storage, read_write> were_loops_cut: u32;
fn check_loops() {
    var turns = 0u;
    while (turns < 2u + unknown_zero) { turns++; }
    if (turns < 2u) { were_loops_cut = 1u; }
}

//> elements_in
// The low 32 bits of the quotient, which are all that an offset into a buffer needs.
fn elements_in(offset: vec2u, bytes: u32) -> i32 {
    return bitcast<i32>(offset.x / bytes + offset.y * (0xffffffffu / bytes + 1u));
}

//> joined
fn joined(words: vec2u) -> u64 { return u64(words.x) | (u64(words.y) << 32u); }

//> parted
fn parted(x: u64) -> vec2u { return vec2(u32(x), u32(x >> 32u)); }

//> unpack: i64|u64
fn unpack_$V(words: vec2u) -> $T { return bitcast<$T>(joined(words)); }

//> pack: i64|u64
fn pack_$V(x: $T) -> vec2u { return parted(bitcast<u64>(x)); }

//> wrap: u8|u16|f16|bf16
fn wrap_$V(x: i32) -> i32 { return x & ((1 << $BITS) - 1); }

//> wrap: i8|i16
fn wrap_$V(x: i32) -> i32 { return extractBits(x, 0u, $BITSu); }

//> wrap: integer
fn wrap_$V(x: $T) -> $T { return x; }

//> select: scalar
fn select_$V(mask: i32, a: $T, b: $T) -> $T { return select(b, a, mask != 0); }

//> max min: integer
fn $NAME_$V(a: $T, b: $T) -> $T { return $NAME(a, b); }

//> neg: u32|u64
fn neg_$V(x: $T) -> $T { return ~x + 1; }

//> abs: unsigned
fn abs_$V(x: $T) -> $T { return x; }

//> abs: integer
fn abs_$V(x: $T) -> $T { return wrap_$V(select(x, -x, x < 0)); }

//> mulhigh: u32
// From 16-bit halves, since a device may lack 64-bit integers.
fn mulhigh_$V(a: u32, b: u32) -> u32 {
    let lower = (a >> 16u) * (b & 0xffff) + (((a & 0xffff) * (b & 0xffff)) >> 16u);
    let upper = (a & 0xffff) * (b >> 16u) + (lower & 0xffff);
    return (a >> 16u) * (b >> 16u) + (lower >> 16u) + (upper >> 16u);
}

//> floormod: integer
fn floormod_$V(a: $T, b: $T) -> $T {
    if (b == 0) { return 0; }
    // Vulkan leaves `%` of a negative number undefined.
    return wrap_$V(a - floordiv_$V(a, b) * b);
}

//> floordiv: unsigned
fn floordiv_$V(a: $T, b: $T) -> $T {
    if (b == 0) { return 0; }
    return a / b;
}

//> floordiv: integer
fn floordiv_$V(a: $T, b: $T) -> $T {
    if (b == 0 || b == -1) { return wrap_$V(a * b); }
    let quotient = a / b;
    return quotient - $T(quotient * b != a && (a < 0) != (b < 0));
}

//> pow: integer
fn pow_$V(base: $T, exponent: $T) -> $T {
    if (exponent < 0) { return select($T(0), select($T(1), base, (exponent & 1) != 0), abs(base) == 1); }
    var power: $T = 1;
    var square = base;
    for (var rest = exponent; rest != 0; rest >>= 1u) {
        if ((rest & 1) != 0) { power *= square; }
        square *= square;
    }
    return wrap_$V(power);
}

//> shl: integer
fn shl_$V(a: $T, count: $T) -> $T {
    if (count < 0 || count >= $BITS) { return 0; }
    return wrap_$V(a << u32(count));
}

//> shr: unsigned
fn shr_$V(a: $T, count: $T) -> $T { return select($T(0), a >> u32(count), count < $BITS); }

//> shr: integer
fn shr_$V(a: $T, count: $T) -> $T {
    if (count < 0 || count >= $BITS) { return -$T(a < 0); }
    return a >> u32(count);
}
