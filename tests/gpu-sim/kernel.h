// What CUDA C++ and HIP have built in, for g++. It includes no header, since every kernel is compiled behind it.
#pragma once

namespace sim {

struct Dim { unsigned x, y, z; };

// An operand of inline PTX: where a result goes, or the bits of an argument.
struct Operand {
    void *place;
    unsigned long long bits;
};

// A kernel, and the function that calls it with the driver's array of parameters.
struct Kernel {
    void (*call)(const unsigned long long *parameters);
    unsigned parameter_count, max_threads, warp;
};

[[gnu::const]] Dim thread_index(), block_index();
void barrier(int line);
void synchronize_warp();
unsigned long long shuffle(unsigned long long bits, int distance);
void touch_atomically(const void *address, unsigned long bytes);
// `parsed` is where the site keeps its instruction from one run to the next.
void execute(void **parsed, const char *text, const Operand *operands);

template <class T> union Bits {
    unsigned long long bits;
    T value;
};

template <class T> Operand in(T value) {
    Bits<T> both{0};
    both.value = value;
    return {nullptr, both.bits};
}

template <class T> Operand out(T &place) { return {&place, 0}; }

// Becomes whatever parameter it is passed as.
struct Word {
    unsigned long long bits;
    template <class T> operator T() const {
        static_assert(sizeof(T) == sizeof bits, "the runtime passes 64 bits for each parameter");
        return (T)bits;
    }
};

}  // namespace sim

extern "C" char shared[];

#ifdef __CUDA_ARCH__
#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx sim::thread_index()
#define blockIdx sim::block_index()
#define __syncthreads() sim::barrier(__LINE__)
#define __syncwarp sim::synchronize_warp
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __cvta_generic_to_shared(pointer) ((const char *)(pointer) - shared)
#define isfinite __builtin_isfinite

// nvrtc.cpp turns each `asm` statement into this.
#define SIM_ASM(text, ...) \
    do { \
        static void *parsed; \
        const sim::Operand operands[] = {__VA_ARGS__ __VA_OPT__(,) {}}; \
        sim::execute(&parsed, text, operands); \
    } while (0)

// HIP's source is compiled as architecture 0.
#if __CUDA_ARCH__
#define SIM_WARP 32
template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
#else
#define SIM_WARP 64
template <class T> T __shfl_xor(T value, int distance) {
#endif
    return sim::Bits<T>{sim::shuffle(sim::in(value).bits, distance)}.value;
}

template <class T, class U> [[gnu::no_sanitize_thread]] void atomicAdd(T *to, U value) {
    sim::touch_atomically(to, sizeof *to);
    *to += value;
}
#if __CUDA_ARCH__ && __CUDA_ARCH__ < 600
void atomicAdd(double *to, double value) = delete;
#endif

template <class T> [[gnu::no_sanitize_thread]] T atomicCAS(T *to, T expected, T value) {
    sim::touch_atomically(to, sizeof *to);
    const T seen = *to;
    if (seen == expected) *to = value;
    return seen;
}

#define SIM_UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
SIM_UNARY(exp) SIM_UNARY(expm1) SIM_UNARY(log) SIM_UNARY(log1p) SIM_UNARY(erf) SIM_UNARY(sqrt) SIM_UNARY(fabs)
SIM_UNARY(sin) SIM_UNARY(cos) SIM_UNARY(tan) SIM_UNARY(asin) SIM_UNARY(acos) SIM_UNARY(atan) SIM_UNARY(tanh)
SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(round) SIM_UNARY(rint)
extern "C" double pow(double, double), fmod(double, double), fma(double, double, double);
extern "C" float powf(float, float), fmodf(float, float), fmaf(float, float, float);
#endif
