// Sums of the products of two words' parts, as `Dot` in abi/src/target/dot.rs defines them. The last template of each is its
// twin in plain C.

//> KNOWS_AMX_AND_AVX_VNNI
// Assemblers learnt both in the year of these compilers. With older ones, kernels do without.
#if !defined KNOWS_AMX_AND_AVX_VNNI && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define KNOWS_AMX_AND_AVX_VNNI 1
#elif !defined KNOWS_AMX_AND_AVX_VNNI
#define KNOWS_AMX_AND_AVX_VNNI 0
#endif

//> dot_bf16: f32 vector avx512-bf16 register
INLINE $V dot_bf16_$V($U a, $U b, $V sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

//> flushed: f32 vector
// A subnormal number becomes a 0 of its sign.
INLINE $V flushed_$V($V x) { return ($V)(($U)x & (($U)((($U)x & 0x7f800000) != 0) | 0x80000000)); }

//> dot_bf16: f32 vector
static __attribute__((noinline)) $V dot_bf16_$V($U a, $U b, $V sum) {
    sum = fma_$V(flushed_$V(($V)(a & 0xffff0000)), flushed_$V(($V)(b & 0xffff0000)), flushed_$V(sum));
    return flushed_$V(fma_$V(flushed_$V(($V)(a << 16)), flushed_$V(($V)(b << 16)), flushed_$V(sum)));
}

//> dot_i16: i32 vector avx512-vnni register
INLINE $V dot_i16_$V($U a, $U b, $V sum) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

//> dot_i16: i32 vector avx-vnni register
INLINE $V dot_i16_$V($U a, $U b, $V sum) {
    if (!KNOWS_AMX_AND_AVX_VNNI) return add_i16_$V(a, b, sum);
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

//> KEEP_SUM
// The compiler would otherwise move all additions of a chain to its end, and keep every product until then.
#define KEEP_SUM(sum) __asm__("" : "+v"(sum))

//> dot_i16 add_i16: i32 vector x86 register
INLINE $V $NAME_$V($U a, $U b, $V sum) {
    $V products;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    sum += products;
    KEEP_SUM(sum);
    return sum;
}

//> dot_i16: i32 vector
static __attribute__((noinline)) $V dot_i16_$V($U a, $U b, $V sum) {
    return sum + (($V)(a << 16) >> 16) * (($V)(b << 16) >> 16) + (($V)a >> 16) * (($V)b >> 16);
}

//> unsigned_byte: i32 vector
#define unsigned_byte_$V(word, number) (($V)((word) >> 8 * (number) & 255))

//> signed_byte: i32 vector
#define signed_byte_$V(word, number) (($V)((word) << (24 - 8 * (number))) >> 24)

//> dot_u8i8: i32 vector avx512-vnni register
INLINE $V dot_u8i8_$V($U a, $U b, $V sum) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

//> dot_u8i8: i32 vector avx-vnni register
INLINE $V dot_u8i8_$V($U a, $U b, $V sum) {
    if (!KNOWS_AMX_AND_AVX_VNNI) return add_u8i8_$V(a, b, sum);
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

//> dot_u8i8 add_u8i8: i32 vector x86 register
// `vpmaddubsw` would saturate, so the bytes are multiplied as halves.
INLINE $V $NAME_$V($U a, $U b, $V sum) {
    typedef i16 halves __attribute__((vector_size(sizeof a)));
    sum = dot_i16_$V(a & 0x00ff00ff, ($U)((halves)(b << 8) >> 8), sum);
    return dot_i16_$V(a >> 8 & 0x00ff00ff, ($U)((halves)b >> 8), sum);
}

//> dot_u8i8: i32 vector neon-dot register
// Flipping the top bit takes 128 from each byte, which two products with 64 give back.
INLINE $V dot_u8i8_$V($U a, $U b, $V sum) {
    $U sixty_fours = splat_$U(0x40404040);
    return dot_i8i8_$V(a ^ 0x80808080, b, dot_i8i8_$V(sixty_fours, b, dot_i8i8_$V(sixty_fours, b, sum)));
}

//> dot_u8i8: i32 vector
static __attribute__((noinline)) $V dot_u8i8_$V($U a, $U b, $V sum) {
    for (int part = 0; part < 4; part++) sum += unsigned_byte_$V(a, part) * signed_byte_$V(b, part);
    return sum;
}

//> dot_i8u8: i32 vector
#define dot_i8u8_$V(a, b, sum) dot_u8i8_$V(b, a, sum)

//> dot_i8i8: i32 vector neon-dot register
INLINE $V dot_i8i8_$V($U a, $U b, $V sum) {
    // A flag would let the compiler itself use later instructions, in kernels that claim to need none.
#ifndef __ARM_FEATURE_DOTPROD
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#else
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#endif
    return sum;
}

//> dot_i8i8: i32 vector x86 register
// Flipping the top bit adds 128 to each byte, whose products are taken away again.
INLINE $V dot_i8i8_$V($U a, $U b, $V sum) {
    return dot_u8i8_$V(a ^ 0x80808080, b, sum) - dot_u8i8_$V(splat_$U(0x80808080), b, splat_$V(0));
}

//> dot_i8i8: i32 vector
static __attribute__((noinline)) $V dot_i8i8_$V($U a, $U b, $V sum) {
    for (int part = 0; part < 4; part++) sum += signed_byte_$V(a, part) * signed_byte_$V(b, part);
    return sum;
}

//> dot_u8i8halves: u32 vector x86 register
INLINE $V dot_u8i8halves_$V($V a, $V b, $V sums) {
    typedef i16 halves __attribute__((vector_size(sizeof a)));
    halves products;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    sums = ($V)((halves)sums + products);
    KEEP_SUM(sums);
    return sums;
}

//> dot_u8i8halves: u32 vector
static __attribute__((noinline)) $V dot_u8i8halves_$V($V a, $V b, $V sums) {
    $V result = {0};
    for (int half = 0; half < 2; half++) {
        $I pair = dot_u8i8_$I(a & 0xffffu << 16 * half, b, splat_$I(0));
        pair = smaller_$I(larger_$I(pair, splat_$I(-32768)), splat_$I(32767));
        result |= ((sums >> 16 * half) + ($V)pair & 0xffff) << 16 * half;
    }
    return result;
}

//> oddbytes: u32 vector
INLINE $V oddbytes_$V($V word) {
    typedef u16 halves __attribute__((vector_size(sizeof word)));
    return ($V)((halves)word >> 8);
}
