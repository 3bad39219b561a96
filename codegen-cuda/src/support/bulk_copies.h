// Copies by sm_90's tensor memory accelerator, and the barriers in shared memory that they report to.
//
// A barrier's phase ends once the expected threads have arrived, and the expected bytes have landed.

//> start_barrier
INLINE void start_barrier(u64 *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

//> arrive_at
INLINE void arrive_at(u64 *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(shared_address(barrier)) : "memory");
}

//> expect_bytes
// The thread arrives too.
INLINE void expect_bytes(u64 *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

//> await_phase
// Waits until the barrier's present phase has another parity than `parity`.
INLINE void await_phase(const u64 *barrier, int parity) {
    for (unsigned has_ended = 0; !has_ended;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(has_ended) : "r"(shared_address(barrier)), "r"(parity) : "memory");
    }
}

//> tensor_map_in
// A tensor map starts on a multiple of 128 bytes.
INLINE u8 *tensor_map_in(const u8 *room) { return (u8 *)room + (-(u64)room & 127); }

//> set_in_map
#define set_in_map(map, field, operands, value) \
    asm volatile("tensormap.replace.tile." field ".shared::cta.b1024.b32 [%0], " operands ";" \
                 : : "r"(map), "r"((unsigned)(value)) : "memory")

//> set_wide_in_map
#define set_wide_in_map(map, field, operands, value) \
    asm volatile("tensormap.replace.tile." field ".shared::cta.b1024.b64 [%0], " operands ";" \
                 : : "r"(map), "l"((u64)(value)) : "memory")

//> describe_tensor
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
#error "`pipeline` needs NVRTC 12.8 or later, since some earlier versions give a tensor map's strides another unit"
#endif
// A whole warp describes a batch of matrices of 16 bits, whose tiles have `box_rows` swizzled rows of 64 elements.
INLINE void describe_tensor(u8 *room, u8 *draft_room, const void *source, i64 columns, i64 rows, i64 matrices, i64 row_bytes,
                            i64 matrix_bytes, int box_rows) {
    u8 *map = tensor_map_in(room);
    const unsigned draft = shared_address(tensor_map_in(draft_room));
    if (threadIdx.x == 0) {
        for (int word = 0; word < 32; word++) ((u32 *)tensor_map_in(draft_room))[word] = 0;
        set_wide_in_map(draft, "global_address", "%1", source);
        // The rank is given less 1. The type 1 is u16, and the swizzle 3 is that of 128 bytes.
        set_in_map(draft, "rank", "%1", 2);
        set_in_map(draft, "elemtype", "1", 0);
        set_in_map(draft, "swizzle_mode", "3", 0);
        set_in_map(draft, "interleave_layout", "0", 0);
        set_in_map(draft, "fill_mode", "0", 0);
        set_in_map(draft, "global_dim", "0, %1", columns);
        set_in_map(draft, "global_dim", "1, %1", rows);
        set_in_map(draft, "global_dim", "2, %1", matrices);
        set_wide_in_map(draft, "global_stride", "0, %1", row_bytes);
        set_wide_in_map(draft, "global_stride", "1, %1", matrix_bytes);
        set_in_map(draft, "box_dim", "0, %1", 64);
        set_in_map(draft, "box_dim", "1, %1", box_rows);
        set_in_map(draft, "box_dim", "2, %1", 1);
        set_in_map(draft, "element_stride", "0, %1", 1);
        set_in_map(draft, "element_stride", "1, %1", 1);
        set_in_map(draft, "element_stride", "2, %1", 1);
    }
    __syncwarp();
    asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
                 : : "l"(map), "r"(draft) : "memory");
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" : : "l"(map) : "memory");
    // Some versions of NVIDIA's assembler are reported to leave out a part of that fence, which these two supply.
    asm volatile("cp.async.bulk.commit_group;" : : : "memory");
    asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory");
}

//> fetch_tile
INLINE void fetch_tile(void *to, u64 *barrier, const u8 *room, int column, int row, int matrix) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
                 : : "r"(shared_address(to)), "l"(tensor_map_in(room)), "r"(shared_address(barrier)), "r"(column), "r"(row), "r"(matrix)
                 : "memory");
}
