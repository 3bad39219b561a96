// Types, and arithmetic on indices. See support.rs for how templates are chosen.

//> type: vector
typedef $T $V __attribute__((vector_size($LANES * $BITS / 8)));

//> type: f32
typedef float f32;

//> type: f64
typedef double f64;

//> type: unsigned|f16|bf16
typedef __UINT$BITS_TYPE__ $V;

//> type: integer
typedef __INT$BITS_TYPE__ $V;

//> unaligned: vector
typedef $V unaligned_$V __attribute__((aligned(1), may_alias));

//> INLINE
#define INLINE static inline __attribute__((always_inline))

//> min
INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }

//> max
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }

//> INFINITY: float
#define INFINITY_$V __builtin_inf$f()

//> NAN: float
#define NAN_$V __builtin_nan$f("")

//> splat: vector
INLINE $V splat_$V($T x) { return ($V){$EACH<x>}; }

//> steps: i32|u32|i64 vector
INLINE $V steps_$V($T first, $T stride) { return first + ($V){$EACH<#>} * stride; }

//> between: i32 vector
// The mask of the lanes from `first` up to `end`.
INLINE $V between_$V(i64 first, i64 end) {
    $V lane = {$EACH<#>};
    return (lane >= (i32)min(max(first, 0), $LANES)) & (lane < (i32)min(max(end, 0), $LANES));
}

//> select: scalar
#define select_$V(mask, a, b) ((mask) ? (a) : (b))

//> select: vector
INLINE $V select_$V($M mask, $V a, $V b) {
    $I wide = __builtin_convertvector(mask, $I);
    return ($V)((wide & ($I)a) | (~wide & ($I)b));
}

//> choose: vector
// Like `select`, for the result of comparing such vectors, whose lanes are as wide as theirs.
#define choose_$V(mask, a, b) (($V)((($I)(mask) & ($I)(a)) | (~($I)(mask) & ($I)(b))))

//> any: i32|i64 vector avx2 register
INLINE int any_$V($V mask) {
    int signs;
    __asm__("vmovmsk$p %1, %0" : "=r"(signs) : "x"(mask));
    return signs;
}

//> any: i32|i64 vector
// Whether a mask has a lane that is set.
INLINE int any_$V($V mask) { return __builtin_memcmp(&mask, &($V){0}, sizeof mask) != 0; }

//> padded: vector short
// The vector in the low bytes of a register. Compilers take shorter vectors apart into their lanes.
INLINE u8x16 padded_$V($V x) {
    u64 bits = 0;
    __builtin_memcpy(&bits, &x, sizeof x);
    return (u8x16)(u64x2){bits};
}

//> padded: vector
#define padded_$V(x) (x)

//> unpadded: vector short
INLINE $V unpadded_$V(u8x16 padded) {
    $V x;
    __builtin_memcpy(&x, &padded, sizeof x);
    return x;
}
