// How a block's threads pass data to each other.

//> shuffle
template <class T> INLINE T shuffle(T x, int distance) { return __shfl_xor_sync(0xffffffff, +x, distance); }

//> shared_address
INLINE unsigned shared_address(const void *element) { return __cvta_generic_to_shared(element); }

//> copy_ahead
// Writes zeros, and reads nothing, unless `is_inside`. Only the widest copy can bypass the L1 cache.
template <int bytes> INLINE void copy_ahead(void *to, const void *from, bool is_inside) {
    if (bytes == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     : : "r"(shared_address(to)), "l"(from), "r"(is_inside ? 16 : 0) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     : : "r"(shared_address(to)), "l"(from), "n"(bytes), "r"(is_inside ? bytes : 0) : "memory");
    }
}

//> commit_copies
INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}

//> await_copies
template <int left> INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" : : "n"(left) : "memory");
#endif
}
