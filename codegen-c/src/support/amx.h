// The products of tiles.h on AMX. amx_twin.h has its instructions in plain C.

//> TileShapes
// What `ldtilecfg` reads. A tile with no rows is not in use.
typedef struct { u8 palette, first_row, reserved[14]; u16 bytes[16]; u8 rows[16]; } TileShapes;

//> may_use_tiles: vector amx
// Linux saves a process's tiles only if the process has asked for them, and it may refuse. A thread that races here asks again.
static int may_use_tiles_$V(void) {
    static int answer;
    int known = __atomic_load_n(&answer, __ATOMIC_ACQUIRE);
    if (known) return known > 0;
    unsigned leaf = 7, subleaf = 0, unused, features, saved;
    __asm__ volatile("cpuid" : "+a"(leaf), "=b"(unused), "+c"(subleaf), "=d"(features));
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    const unsigned bf16_tile_int8 = 1 << 22 | 1 << 24 | 1 << 25, shapes_and_data = 3 << 17;
    int is_granted = (features & bf16_tile_int8) == bf16_tile_int8 && (saved & shapes_and_data) == shapes_and_data;
#ifdef __linux__
    const long arch_prctl = 158, request_permission = 0x1023, tile_data = 18;
    long result = arch_prctl;
    if (is_granted) __asm__ volatile("syscall" : "+a"(result) : "D"(request_permission), "S"(tile_data) : "rcx", "r11", "memory");
    is_granted = result == 0;
#endif
    __atomic_store_n(&answer, is_granted ? 1 : -1, __ATOMIC_RELEASE);
    return is_granted;
}

//> shape_tiles: vector amx
// Another library may have changed this thread's shapes. Setting them also clears all tiles, so that is done only if needed.
INLINE void shape_tiles_$V(const TileShapes *wanted) {
    TileShapes current;
    __asm__ volatile("sttilecfg %0" : "=m"(current));
    if (any_i32x16(load_i32x16((const i32 *)&current, 0) != load_i32x16((const i32 *)wanted, 0))) {
        __asm__ volatile("ldtilecfg %0" : : "m"(*wanted) : "memory");
    }
}

//> load_tile: vector amx
#define load_tile_$V(tile, matrix) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"((matrix).start), "r"((matrix).stride) : "memory")

//> store_tile: vector amx
#define store_tile_$V(tile, matrix) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"((matrix).start), "r"((matrix).stride) : "memory")

//> TILE_PRODUCT
#define TILE_PRODUCT(name, sums, left, right) __asm__ volatile(#name " %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

//> tile_product_bf16: vector amx
#define $NAME_$V(sums, left, right) TILE_PRODUCT(tdpbf16ps, sums, left, right)

//> tile_product_u8i8: vector amx
#define $NAME_$V(sums, left, right) TILE_PRODUCT(tdpbusd, sums, left, right)

//> tile_product_i8u8: vector amx
#define $NAME_$V(sums, left, right) TILE_PRODUCT(tdpbsud, sums, left, right)

//> tile_product_i8i8: vector amx
#define $NAME_$V(sums, left, right) TILE_PRODUCT(tdpbssd, sums, left, right)

//> tile_shapes
// Tiles 0 to 3 hold the sums, row by row. Tiles 4 and 5 hold the left operand, and 6 and 7 the right one.
INLINE TileShapes tile_shapes(i64 rows, i64 columns, i64 step) {
    const i64 heights[2] = {min(rows, 16), rows - 16}, widths[2] = {min(columns, 16), columns - 16};
    TileShapes shapes = {.palette = 1};
#pragma GCC unroll 8
    for (int tile = 0; tile < 8; tile++) {
        i64 height = tile < 4 ? heights[tile / 2] : tile < 6 ? heights[tile % 2] : step;
        i64 width = tile / 2 == 2 ? step : widths[tile % 2];
        if (height > 0 && width > 0) shapes.rows[tile] = height, shapes.bytes[tile] = 4 * width;
    }
    return shapes;
}

//> four_tiles_bf16 four_tiles_u8i8 four_tiles_i8u8 four_tiles_i8i8: vector
// Up to 32 rows by up to 32 columns. The depth is a whole number of steps, of up to 16 words.
INLINE void $NAME_$V(Matrix sums, Matrix left, Matrix right, i64 rows, i64 columns, i64 depth, i64 step) {
    static const TileShapes full = {.palette = 1, .bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = 16}};
    const int is_tall = rows > 16, is_wide = columns > 16;
    if (rows == 32 && columns == 32 && step == 16) {
        shape_tiles_$V(&full);
    } else {
        const TileShapes shapes = tile_shapes(rows, columns, step);
        shape_tiles_$V(&shapes);
    }
    load_tile_$V(0, sums);
    if (is_wide) load_tile_$V(1, from_place(sums, 0, 16));
    if (is_tall) load_tile_$V(2, from_place(sums, 16, 0));
    if (is_tall && is_wide) load_tile_$V(3, from_place(sums, 16, 16));
    for (i64 k = 0; k < depth; k += step) {
        load_tile_$V(4, from_place(left, 0, k));
        load_tile_$V(6, from_place(right, k, 0));
        tile_product_$KIND_$V(0, 4, 6);
        if (is_wide) load_tile_$V(7, from_place(right, k, 16));
        if (is_wide) tile_product_$KIND_$V(1, 4, 7);
        if (is_tall) load_tile_$V(5, from_place(left, 16, k));
        if (is_tall) tile_product_$KIND_$V(2, 5, 6);
        if (is_tall && is_wide) tile_product_$KIND_$V(3, 5, 7);
    }
    store_tile_$V(0, sums);
    if (is_wide) store_tile_$V(1, from_place(sums, 0, 16));
    if (is_tall) store_tile_$V(2, from_place(sums, 16, 0));
    if (is_tall && is_wide) store_tile_$V(3, from_place(sums, 16, 16));
}

//> by_tiles_bf16 by_tiles_u8i8 by_tiles_i8u8 by_tiles_i8i8: vector
static void $NAME_$V(Matrix sums, Matrix left, Matrix right, i64 rows, i64 columns, i64 depth) {
    if (!KNOWS_AMX_AND_AVX_VNNI || !may_use_tiles_$V()) return by_vectors_$KIND_$V(sums, left, right, rows, columns, depth);
    // The whole steps of all tiles go before the rest of the depth, so that the shapes change seldom.
    for (i64 done = 0; done < depth;) {
        const i64 step = min(depth - done, 16), length = (depth - done) / step * step;
        for (i64 row = 0; row < rows; row += 32) {
            for (i64 column = 0; column < columns; column += 32) {
                Matrix c = from_place(sums, row, column), a = from_place(left, row, done), b = from_place(right, done, column);
                four_tiles_$KIND_$V(c, a, b, min(rows - row, 32), min(columns - column, 32), length, step);
            }
        }
        done += length;
    }
}
