// What the GPUs' dialects of C share. Their compilers have no headers, and compute with scalars.

//> type: vector
typedef struct __attribute__((aligned($ALIGNMENT))) { $T lanes[$LANES]; } $V;

//> type: u8
typedef unsigned char u8;

//> type: i8
typedef signed char i8;

//> type: i16
typedef short i16;

//> type: u16|f16|bf16
typedef unsigned short $V;

//> type: i32
typedef int i32;

//> type: u32
typedef unsigned u32;

//> INFINITY: float
#define INFINITY_$V (($V)float_of_bits(0x7f800000))

//> NAN: float
#define NAN_$V (($V)float_of_bits(0x7fc00000))

//> exp expm1 tanh log log1p erf sin cos atan: f32
#define $NAME_$V $NAME$f

//> widen: bf16
INLINE f32 widen_$V($V x) { return float_of_bits((unsigned)x << 16); }

//> round_to_bfloat
INLINE bf16 round_to_bfloat(f32 x) {
    unsigned bits = bits_of_float(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

//> narrow: bf16
#define narrow_$V round_to_bfloat

//> add: i32|i64
// Not all have -fwrapv, so what may overflow is done unsigned.
#define add_$V(a, b) (($V)((u64)(a) + (b)))

//> sub: i32|i64
#define sub_$V(a, b) (($V)((u64)(a) - (b)))

//> mul: u16|i32|i64
#define mul_$V(a, b) (($V)((u64)(a) * (b)))

//> multiply: float
#define multiply_$V(a, b) ((a) * (b))

//> multiply: integer
#define multiply_$V(a, b) (($V)((u64)(a) * (b)))

//> multiply_atomically max_atomically min_atomically: scalar
INLINE void $NAME_$V(IN_DEVICE_MEMORY $V *to, $V x) {
    // The first guess is 0, since a plain read would race. Bits are compared, since a NaN would never equal itself.
    union { $V value; $I bits; } seen = {0}, combined;
    combined.value = $VERB_$V(seen.value, x);
    do {
        const $I guess = seen.bits;
        seen.bits = swap_if_$I((IN_DEVICE_MEMORY $I *)to, guess, combined.bits);
        if (seen.bits == guess) return;
        combined.value = $VERB_$V(seen.value, x);
    } while (combined.bits != seen.bits);
}

//> neg: i32|i64
#define neg_$V(a) sub_$V(0, a)
