// A warp's matrix instruction, `mma.sync`, on fragments of 16 x 16.
//
// Thread t holds parts of the rows t / 4 and t / 4 + 8. Its elements 2 * p and 2 * p + 1 are neighbours in the row
// t / 4 + 8 * (p % 2), from the column 2 * (t % 4) + 8 * (p / 2) on.

//> clear: vector
INLINE void clear_$V($T *fragment) {
#pragma unroll
    for (int element = 0; element < $LANES; element++) fragment[element] = 0;
}

//> load_matrices
// Each eight threads name the eight lines of a matrix, and each thread gets four bytes of each of the four matrices.
template <bool transposes> INLINE u32x4 load_matrices(const void *line) {
    u32x4 parts;
    u32 *to = parts.lanes;
    if (transposes) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(line)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(line)) : "memory");
    }
    return parts;
}

//> side_of_quarter
// An operand has four quarters. Those of the left one go along its rows first, and those of the right one along its depth.
template <bool is_right> INLINE int side_of_quarter(int quarter) { return is_right ? quarter / 2 : quarter % 2; }

//> depth_of_quarter
template <bool is_right> INLINE int depth_of_quarter(int quarter) { return is_right ? quarter % 2 : quarter / 2; }

//> load_operand: f16|bf16
template <bool is_right, bool is_transposed> INLINE u32x4 load_operand_$V(const $V *tile, int stride) {
    const int quarter = threadIdx.x / 8, line = threadIdx.x % 8;
    const int side = 8 * side_of_quarter<is_right>(quarter), depth = 8 * depth_of_quarter<is_right>(quarter);
    return load_matrices<is_transposed>(is_transposed ? &tile[(depth + line) * stride + side] : &tile[(side + line) * stride + depth]);
}

//> load_operand: i8|u8
template <bool is_right, bool is_transposed> INLINE u32x4 load_operand_$V(const $V *tile, int stride) {
    if (!is_transposed) {
        const int quarter = threadIdx.x / 8, line = threadIdx.x % 8;
        return load_matrices<false>(&tile[(8 * side_of_quarter<is_right>(quarter) + line) * stride + 16 * depth_of_quarter<is_right>(quarter)]);
    }
    // `ldmatrix` cannot transpose single bytes.
    u32x4 parts = {{0}};
#pragma unroll
    for (int element = 0; element < 16; element++) {
        const int quarter = element / 4, byte = element % 4;
        const int side = 8 * side_of_quarter<is_right>(quarter) + threadIdx.x / 4;
        const int depth = 16 * depth_of_quarter<is_right>(quarter) + threadIdx.x % 4 * 4 + byte;
        parts.lanes[quarter] |= (u32)(u8)tile[depth * stride + side] << 8 * byte;
    }
    return parts;
}

//> load_operand: f32
// A thread takes the elements that it would take of an operand of 16 bits, where `mma.sync` expects others. Both operands do,
// so that only changes the order of the terms.
template <bool is_right, bool is_transposed> INLINE f32x8 load_operand_$V(const f32 *tile, int stride) {
    f32x8 parts;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        const int side = 8 * side_of_quarter<is_right>(quarter) + threadIdx.x / 4;
        const int depth = 8 * depth_of_quarter<is_right>(quarter) + threadIdx.x % 4 * 2;
        const f32x2 pair = is_transposed ? f32x2{{tile[depth * stride + side], tile[(depth + 1) * stride + side]}}
                                         : *(const f32x2 *)&tile[side * stride + depth];
        parts.lanes[2 * quarter] = tf32_f32(pair.lanes[0]);
        parts.lanes[2 * quarter + 1] = tf32_f32(pair.lanes[1]);
    }
    return parts;
}

//> held_operand: f16|bf16
INLINE u32x4 held_operand_$V(const $V *elements) {
    u32x4 parts;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        asm("mov.b32 %0, {%1, %2};" : "=r"(parts.lanes[pair]) : "h"(elements[2 * pair]), "h"(elements[2 * pair + 1]));
    }
    return parts;
}

//> held_operand: f32
INLINE f32x8 held_operand_$V(const f32 *elements) {
    f32x8 parts;
#pragma unroll
    for (int element = 0; element < 8; element++) parts.lanes[element] = tf32_f32(elements[element]);
    return parts;
}

//> mma_sync: f32
#define mma_sync_$V(shape, c, a0, a1, a2, a3, b0, b1) \
    asm volatile("mma.sync.aligned." #shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

//> mma_sync: i32
#define mma_sync_$V(shape, c, a0, a1, a2, a3, b0, b1) \
    asm volatile("mma.sync.aligned." #shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

//> mma: f32|i32
#define mma_$V(shape, c, a, b) \
    mma_sync_$V(shape, c, a[0], a[1], a[2], a[3], b[0], b[1]); \
    mma_sync_$V(shape, (c + 4), a[0], a[1], a[2], a[3], b[2], b[3])

//> mma_twice
// An instruction for TF32 has a depth of 8, which is one quarter of the right operand and two of the left.
#define mma_twice(types, c, a, b) \
    mma_quarter(types, c, a, b); \
    mma_quarter(types, (c + 4), a, (b + 4)); \
    mma_quarter(types, c, (a + 4), (b + 2)); \
    mma_quarter(types, (c + 4), (a + 4), (b + 6))

//> mma_quarter
#define mma_quarter(types, c, a, b) \
    mma_sync_f32(m16n8k8.row.col.types, c, bits_of_float(a[0]), bits_of_float(a[2]), bits_of_float(a[1]), bits_of_float(a[3]), \
                 bits_of_float(b[0]), bits_of_float(b[1]))

//> store_fragment: x8
template <bool is_transposed> INLINE void store_fragment_$V($T *to, int stride, const $T *fragment) {
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        const int row = threadIdx.x / 4 + pair % 2 * 8, column = threadIdx.x % 4 * 2 + pair / 2 * 8;
        if (is_transposed) {
            to[column * stride + row] = fragment[2 * pair];
            to[(column + 1) * stride + row] = fragment[2 * pair + 1];
        } else {
            *($Tx2 *)&to[row * stride + column] = $Tx2{{fragment[2 * pair], fragment[2 * pair + 1]}};
        }
    }
}
