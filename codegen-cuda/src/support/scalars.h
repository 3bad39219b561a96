// What CUDA spells otherwise. These come before the C printer's own templates; NVRTC has no headers.

//> type: vector
struct __align__($ALIGNMENT) $V {
    $T lanes[$LANES];
    __device__ $T &operator[](int lane) { return lanes[lane]; }
    __device__ $T operator[](int lane) const { return lanes[lane]; }
};

//> type: u8
typedef unsigned char u8;

//> type: i8
typedef signed char i8;

//> type: i16
typedef short i16;

//> type: f16|bf16
typedef unsigned short $V;

//> type: i32
typedef int i32;

//> type: i64
typedef long long i64;

//> INLINE
#define INLINE static __device__ __forceinline__

//> least
template <class A, class B> INLINE auto least(A a, B b) { return a < b ? a + B() : b + A(); }

//> greatest
template <class A, class B> INLINE auto greatest(A a, B b) { return a > b ? a + B() : b + A(); }

//> min
// CUDA's own overloads are ambiguous for an i32 and an i64.
#define min least

//> max
#define max greatest

//> INFINITY: float
#define INFINITY_$V (($V)__int_as_float(0x7f800000))

//> NAN: float
#define NAN_$V (($V)__int_as_float(0x7fc00000))

//> exp expm1 tanh log log1p erf sin cos: f32
#define $NAME_$V $NAMEf

//> widen: bf16
INLINE f32 widen_$V($V x) { return __uint_as_float((unsigned)x << 16); }

//> narrow: bf16
INLINE $V narrow_$V(f32 x) {
#if __CUDA_ARCH__ >= 800
    $V narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
    return narrow;
#else
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

//> widen: f16
INLINE f32 widen_$V($V x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
}

//> narrow: f16
INLINE $V narrow_$V(f32 x) {
    $V narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
    return narrow;
}

//> add: i32|i64
// NVRTC has no -fwrapv, so what may overflow is done unsigned.
#define add_$V(a, b) (($V)((unsigned long long)(a) + (b)))

//> sub: i32|i64
#define sub_$V(a, b) (($V)((unsigned long long)(a) - (b)))

//> mul: i32|i64
#define mul_$V(a, b) (($V)((unsigned long long)(a) * (b)))

//> neg: i32|i64
#define neg_$V(a) sub_$V(0, a)
