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

//> steps: u32 vector
INLINE $V steps_$V(u32 first, u32 stride) { return first + ($V){$EACH<#>} * stride; }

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
