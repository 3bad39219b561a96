// The atomic operations that some of CUDA's architectures lack.

//> add_atomically: f64
// Before sm_60 there is no atomicAdd for it. Bits are compared, since a NaN would never equal itself.
INLINE void add_atomically_$V($V *to, $V x) {
#if __CUDA_ARCH__ >= 600
    atomicAdd(to, x);
#else
    u64 seen = 0;
    u64 guess;
    do {
        guess = seen;
        seen = atomicCAS((u64 *)to, guess, (u64)__double_as_longlong(__longlong_as_double(guess) + x));
    } while (seen != guess);
#endif
}
