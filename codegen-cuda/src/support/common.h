// What CUDA and HIP spell alike.

//> type: vector
struct __align__($ALIGNMENT) $V { $T lanes[$LANES]; };

//> type: i64
typedef long long i64;

//> type: u64
typedef unsigned long long u64;

//> INLINE
#define INLINE static __device__ __forceinline__

//> least
template <class A, class B> INLINE auto least(A a, B b) { return a < b ? a + B() : b + A(); }

//> greatest
template <class A, class B> INLINE auto greatest(A a, B b) { return a > b ? a + B() : b + A(); }

//> min
// Their own overloads are ambiguous for an i32 and an i64.
#define min least

//> max
#define max greatest

//> float_of_bits
#define float_of_bits __uint_as_float

//> bits_of_float
#define bits_of_float __float_as_uint

//> IN_DEVICE_MEMORY
#define IN_DEVICE_MEMORY

//> swap_if: i32
#define swap_if_$V atomicCAS

//> swap_if: i64
#define swap_if_$V(to, guess, x) (($V)atomicCAS((u64 *)(to), (u64)(guess), (u64)(x)))

//> add_atomically: f32|f64|i32|u32
#define add_atomically_$V atomicAdd

//> add_atomically: i64|u64
#define add_atomically_$V(to, x) atomicAdd((u64 *)(to), (u64)(x))

//> store_colliding: scalar
// Plain stores to one element would be a data race, and volatile ones are not.
#define store_colliding_$V(to, x) (*(volatile $V *)(to) = (x))
