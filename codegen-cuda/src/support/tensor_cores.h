// Matrix instructions: a warp's `wmma`, whose fragments are opaque, and a warpgroup's `wgmma`.

//> clear: f32 vector
INLINE void clear_$V(f32 *fragment) {
#pragma unroll
    for (int element = 0; element < $LANES; element++) fragment[element] = 0;
}

//> load_wmma: bf16
#define load_wmma_$V(side, layout, to, from, stride) \
    unsigned to[4]; \
    asm volatile("wmma.load." #side ".sync.aligned." #layout ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) \
                 : "r"(shared_address(from)), "r"(stride) : "memory")

//> load_wmma: f16
#define load_wmma_$V(side, layout, to, from, stride) \
    unsigned to[8]; \
    asm volatile("wmma.load." #side ".sync.aligned." #layout ".m16n16k16.shared.f16" \
                 " {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]), "=r"(to[4]), "=r"(to[5]), "=r"(to[6]), "=r"(to[7]) \
                 : "r"(shared_address(from)), "r"(stride) : "memory")

//> wmma: bf16
#define wmma_$V(left, right, c, a, b) \
    asm volatile("wmma.mma.sync.aligned." #left "." #right ".m16n16k16.f32.bf16.bf16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}," \
                 " {%8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3, %4, %5, %6, %7};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]))

//> wmma: f16
#define wmma_$V(left, right, c, a, b) \
    asm volatile("wmma.mma.sync.aligned." #left "." #right ".m16n16k16.f32.f32 {%0, %1, %2, %3, %4, %5, %6, %7}," \
                 " {%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}," \
                 " {%0, %1, %2, %3, %4, %5, %6, %7};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(a[4]), "r"(a[5]), "r"(a[6]), "r"(a[7]), \
                   "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(b[4]), "r"(b[5]), "r"(b[6]), "r"(b[7]))

//> store_wmma
#define store_wmma(layout, to, stride, c) \
    asm volatile("wmma.store.d.sync.aligned." #layout ".m16n16k16.shared.f32 [%0], {%2, %3, %4, %5, %6, %7, %8, %9}, %1;" \
                 : : "r"(shared_address(to)), "r"(stride), "f"((c)[0]), "f"((c)[1]), "f"((c)[2]), "f"((c)[3]), \
                   "f"((c)[4]), "f"((c)[5]), "f"((c)[6]), "f"((c)[7]) : "memory")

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
                 " %$LANES, %$BEYOND, 1, 1, 1, " #transpose_a ", " #transpose_b ";" \
                 : $EACH<"+f"(c[#])> \
                 : "l"(a), "l"(b) : "memory")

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
