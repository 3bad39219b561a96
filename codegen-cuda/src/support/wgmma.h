// A warpgroup's matrix instruction, `wgmma`. Each of its four warps holds 16 rows of a fragment, in the order of `mma.sync`.

//> swizzle
// For elements of 2 bytes. A warpgroup undoes it as it reads.
INLINE i32 swizzle(i32 offset) { return offset ^ (offset >> 3 & 0x38); }

//> describe
// A matrix descriptor, in units of 16 bytes: the start, the stride of panels, that of 8 rows, and the 128-byte swizzle.
INLINE i64 describe(const void *start, int panel_stride) {
    return (i64)(1 << 30 | 1024 / 16) << 32 | (panel_stride ? panel_stride / 8 : 1) << 16 | (shared_address(start) & 0x3ffff) >> 4;
}

//> publish_to_warpgroups
// Their instructions read shared memory by another path than threads write it.
INLINE void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

//> begin_products
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }

//> await_products
template <int left> INLINE void await_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(left) : "memory");
}

//> wgmma: f32 vector
#define wgmma_$V(shape, transpose_a, transpose_b, c, a, b) \
    asm volatile("wgmma.mma_async.sync.aligned." #shape " {$EACH<%#>}," \
                 " %$LANES, %$PAST1, 1, 1, 1, " #transpose_a ", " #transpose_b ";" \
                 : $EACH<"+f"(c[#])> \
                 : "l"(a), "l"(b) : "memory")

//> wgmma_held: f32 vector
#define wgmma_held_$V(shape, transpose_b, c, a, b) \
    asm volatile("wgmma.mma_async.sync.aligned." #shape " {$EACH<%#>}," \
                 " {%$LANES, %$PAST1, %$PAST2, %$PAST3}, %$PAST4, 1, 1, 1, " #transpose_b ";" \
                 : $EACH<"+f"(c[#])> \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory")

//> settle: f32 vector
INLINE void settle_$V(f32 *fragment) {
#pragma unroll
    for (int element = 0; element < $LANES; element++) asm volatile("" : "+f"(fragment[element]) : : "memory");
}

//> store_wgmma: f32 vector
// Each warp has 16 rows. In each 8 columns a thread has a pair in one of the first 8 rows, and the pair 8 rows down.
INLINE void store_wgmma_$V(f32 *to, int stride, f32 *fragment) {
    to += (threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * stride + threadIdx.x % 4 * 2;
#pragma unroll
    for (int pair = 0; pair < $LANES / 2; pair++) {
        // Keeps these reads after the wait for the products.
        asm volatile("" : "+f"(fragment[2 * pair]), "+f"(fragment[2 * pair + 1]) : : "memory");
        *(f32x2 *)&to[pair % 2 * 8 * stride + pair / 2 * 8] = f32x2{{fragment[2 * pair], fragment[2 * pair + 1]}};
    }
}
