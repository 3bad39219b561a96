// Operations that C lacks, or defines otherwise. One without a vector template runs lane by lane.
// Instructions are written as assembly: gcc's and clang's builtins differ, and their headers are slow to parse.

//> fma: f32 vector avx2 register
// With 16 registers it pays to let the compiler choose among the instruction's forms.
INLINE $V fma_$V($V a, $V b, $V c) {
#if $LANES == 8 && !defined __clang__
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#endif
}

//> fma: float vector x86 register
INLINE $V fma_$V($V a, $V b, $V c) {
    __asm__("vfmadd231$p %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}

//> fma: f32 vector neon register
INLINE $V fma_$V($V a, $V b, $V c) {
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
}

//> fma: f64 vector neon register
INLINE $V fma_$V($V a, $V b, $V c) {
    __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    return c;
}

//> fma: float vector
INLINE $V fma_$V($V a, $V b, $V c) {
    for (int lane = 0; lane < $LANES; lane++) c[lane] = $MATH_fma$f(a[lane], b[lane], c[lane]);
    return c;
}

//> fma: float scalar
#define fma_$V $MATH_fma$f

//> larger: float vector x86 register
// `b` if either is NaN.
INLINE $V larger_$V($V a, $V b) {
    __asm__("vmax$p %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

//> smaller: float vector x86 register
// `b` if either is NaN.
INLINE $V smaller_$V($V a, $V b) {
    __asm__("vmin$p %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

//> max min: i32 vector x86 register
INLINE $V $NAME_$V($V a, $V b) {
    __asm__("vp$NAMEsd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

//> max min: u32 vector x86 register
INLINE $V $NAME_$V($V a, $V b) {
    __asm__("vp$NAMEud %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

//> larger: vector
INLINE $V larger_$V($V a, $V b) { return choose_$V(a > b, a, b); }

//> smaller: vector
INLINE $V smaller_$V($V a, $V b) { return choose_$V(a < b, a, b); }

//> max min: float vector avx512 register
// Only `b` is tested for NaN, which keeps the test off the chain of a reduction into `a`.
INLINE $V $NAME_$V($V a, $V b) {
    unsigned short numbers;
    __asm__("vcmpord$p %1, %1, %0" : "=Yk"(numbers) : "v"(b));
    __asm__("v$NAME$p %1, %0, %0%{%2%}" : "+v"(b) : "v"(a), "Yk"(numbers));
    return b;
}

//> max: float vector
// A float with all bits set is a NaN.
INLINE $V max_$V($V a, $V b) { return ($V)(($I)larger_$V(b, a) | ($I)(b != b)); }

//> min: float vector
INLINE $V min_$V($V a, $V b) { return ($V)(($I)smaller_$V(b, a) | ($I)(b != b)); }

//> max: vector
#define max_$V larger_$V

//> min: vector
#define min_$V smaller_$V

//> max: scalar
INLINE $V max_$V($V a, $V b) { return b > a || b != b ? b : a; }

//> min: scalar
INLINE $V min_$V($V a, $V b) { return b < a || b != b ? b : a; }

//> abs: float vector
INLINE $V abs_$V($V x) { return ($V)(($I)x & __INT$BITS_MAX__); }

//> abs: float scalar
#define abs_$V $MATH_fabs$f

//> abs: integer vector
INLINE $V abs_$V($V x) { return choose_$V(x < 0, -x, x); }

//> abs: integer scalar
INLINE $V abs_$V($V x) { return x < 0 ? -(u64)x : x; }

//> mulhigh: u32 vector x86 register
// The instruction multiplies the even lanes into 64 bits each.
INLINE $V mulhigh_$V($V a, $V b) {
    typedef u64 pairs __attribute__((vector_size(sizeof a)));
    pairs even, odd;
    __asm__("vpmuludq %2, %1, %0" : "=v"(even) : "v"(a), "v"(b));
    __asm__("vpmuludq %2, %1, %0" : "=v"(odd) : "v"((pairs)a >> 32), "v"((pairs)b >> 32));
    return permute_$V(($V)(even >> 32), ($V)odd, $EACH<# + # % 2 * $LANES>);
}

//> mulhigh: u32 vector neon register
INLINE $V mulhigh_$V($V a, $V b) {
    $V low, high;
    __asm__("umull %0.2d, %1.2s, %2.2s" : "=w"(low) : "w"(a), "w"(b));
    __asm__("umull2 %0.2d, %1.4s, %2.4s" : "=w"(high) : "w"(a), "w"(b));
    return permute_$V(low, high, $EACH<2 * # + 1>);
}

//> mulhigh: u32 scalar
INLINE $V mulhigh_$V($V a, $V b) { return (u64)a * b >> 32; }

//> floordiv: i32|i16|u16|i8|u8 vector
// No quotient of two such integers is so near to a whole number that f64 rounds it to one.
INLINE $V floordiv_$V($V a, $V b) {
    $M dividend = __builtin_convertvector(a, $M), divisor = __builtin_convertvector(b, $M);
    $M is_odd_case = (divisor == 0) | (divisor == -1), safe = select_$M(is_odd_case, splat_$M(1), divisor);
    f64x$LANES exact = __builtin_convertvector(dividend, f64x$LANES) / __builtin_convertvector(safe, f64x$LANES);
    $M quotient = __builtin_convertvector(exact, $M), rest = dividend - quotient * safe;
    return __builtin_convertvector(select_$M(is_odd_case, dividend * divisor, quotient + ((rest != 0) & ((rest ^ safe) < 0))), $V);
}

//> floormod: i32|i16|u16|i8|u8 vector
INLINE $V floormod_$V($V a, $V b) {
    $M dividend = __builtin_convertvector(a, $M), divisor = __builtin_convertvector(b, $M);
    return __builtin_convertvector((dividend - floordiv_$M(dividend, divisor) * divisor) & (divisor != 0), $V);
}

//> floormod: unsigned scalar
INLINE $V floormod_$V($V a, $V b) { return b == 0 ? 0 : a % b; }

//> floordiv: unsigned scalar
INLINE $V floordiv_$V($V a, $V b) { return b == 0 ? 0 : a / b; }

//> floormod: integer scalar
INLINE $V floormod_$V($V a, $V b) {
    if (b == 0 || b == -1) return 0;
    $V rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

//> floordiv: integer scalar
INLINE $V floordiv_$V($V a, $V b) {
    if (b == 0 || b == -1) return (u64)a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

//> floormod: float scalar
INLINE $V floormod_$V($V a, $V b) {
    $V rest = $MATH_fmod$f(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

//> floordiv: float scalar
// Through the exact remainder, since floor(1.0 / 0.1) is 10 and the answer is 9.
INLINE $V floordiv_$V($V a, $V b) {
    $V rest = $MATH_fmod$f(a, b);
    return b == 0 ? a / b : $MATH_round$f((a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)));
}

//> pow: integer scalar
INLINE $V pow_$V($V base, $V exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    u64 power = 1, square = base;
    for (; exponent != 0; exponent >>= 1, square *= square) power *= exponent & 1 ? square : 1;
    return power;
}

//> shl: integer vector
INLINE $V shl_$V($V a, $V count) {
    return ($V)(($U)a << ($U)(count & ($BITS - 1))) & ($V)(($U)count < $BITS);
}

//> shr: unsigned vector
INLINE $V shr_$V($V a, $V count) { return a >> (count & ($BITS - 1)) & ($V)(count < $BITS); }

//> shr: integer vector
INLINE $V shr_$V($V a, $V count) { return a >> ((count | ($V)(($U)count >= $BITS)) & ($BITS - 1)); }

//> shl: integer scalar
INLINE $V shl_$V($V a, $V count) { return count < 0 || count >= $BITS ? 0 : (u64)a << count; }

//> shr: integer scalar
INLINE $V shr_$V($V a, $V count) { return count < 0 || count >= $BITS ? -(a < 0) : a >> count; }
