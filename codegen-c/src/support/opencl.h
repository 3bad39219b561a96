// What OpenCL C spells otherwise.

//> KERNEL
#define KERNEL(x, y, z) __kernel __attribute__((reqd_work_group_size(x, y, z)))

//> type: i64 scalar
typedef long i64;

//> type: u64 scalar
typedef ulong u64;

//> type: f64 scalar
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;

//> INLINE
#define INLINE static inline

//> min
// OpenCL's own overloads are ambiguous for a number and an i64.
#undef min
#define min(a, b) ((a) < (b) ? (a) : (b))

//> max
#undef max
#define max(a, b) ((a) > (b) ? (a) : (b))

//> float_of_bits
#define float_of_bits(bits) as_float((uint)(bits))

//> bits_of_float
#define bits_of_float(x) as_uint(x)

//> widen: f16
// Every device can load and store a `half`, though few compute with one. Only bytes may alias it.
INLINE f32 widen_$V($V x) {
    const uchar2 bytes = as_uchar2(x);
    return vload_half(0, (const half *)&bytes);
}

//> narrow: f16
INLINE $V narrow_$V(f32 x) {
    uchar2 bytes;
    vstore_half_rte(x, 0, (half *)&bytes);
    return as_ushort(bytes);
}

//> IN_DEVICE_MEMORY
#define IN_DEVICE_MEMORY __global

//> swap_if: i32
#define swap_if_$V atomic_cmpxchg

//> swap_if: i64
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define swap_if_$V atom_cmpxchg

//> add_atomically: i32|u32
#define add_atomically_$V atomic_add

//> add_atomically: float|i64|u64
INLINE void add_atomically_$V(__global $V *to, $V x) {
    // The first guess is 0, since a plain read would race.
    union { $V value; $I bits; } seen = {0}, sum;
    for (;;) {
        const $I guess = seen.bits;
        sum.value = seen.value + x;
        seen.bits = swap_if_$I((volatile __global $I *)to, guess, sum.bits);
        if (seen.bits == guess) return;
    }
}
