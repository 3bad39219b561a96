// AMX's instructions in plain C, for targets that are twins. A sum of `bf16` may round otherwise than on the processor.

//> may_use_tiles: vector
// A test defines this to have the twin refused.
#ifndef TILES_ARE_REFUSED
#define TILES_ARE_REFUSED 0
#endif
#define may_use_tiles_$V() (!TILES_ARE_REFUSED)

//> twin_tiles
// The registers of AMX's twin. Like the processor, the twin traps on a tile that is not in use, and on shapes that do not agree.
static __thread struct { TileShapes shapes; u32x16 rows[8][16]; } twin_tiles;

//> shape_tiles: vector
static void shape_tiles_$V(const TileShapes *wanted) {
    if (!may_use_tiles_$V()) __builtin_trap();
    for (int tile = 0; tile < 8; tile++) {
        int rows = wanted->rows[tile], bytes = wanted->bytes[tile];
        if (wanted->palette != 1 || rows > 16 || bytes > 64 || (rows == 0) != (bytes == 0)) __builtin_trap();
    }
    __builtin_memset(&twin_tiles, 0, sizeof twin_tiles);
    twin_tiles.shapes = *wanted;
}

//> load_tile: vector
static void load_tile_$V(int tile, Matrix matrix) {
    if (twin_tiles.shapes.rows[tile] == 0) __builtin_trap();
    for (int row = 0; row < twin_tiles.shapes.rows[tile]; row++) {
        __builtin_memcpy(&twin_tiles.rows[tile][row], from_place(matrix, row, 0).start, twin_tiles.shapes.bytes[tile]);
    }
}

//> store_tile: vector
static void store_tile_$V(int tile, Matrix matrix) {
    if (twin_tiles.shapes.rows[tile] == 0) __builtin_trap();
    for (int row = 0; row < twin_tiles.shapes.rows[tile]; row++) {
        __builtin_memcpy(from_place(matrix, row, 0).start, &twin_tiles.rows[tile][row], twin_tiles.shapes.bytes[tile]);
    }
}

//> tile_product_bf16 tile_product_u8i8 tile_product_i8u8 tile_product_i8i8: vector
static void $NAME_$V(int sums, int left, int right) {
    const u8 *rows = twin_tiles.shapes.rows;
    const u16 *bytes = twin_tiles.shapes.bytes;
    if (!rows[sums] || rows[sums] != rows[left] || bytes[sums] != bytes[right] || bytes[left] != 4 * rows[right]) __builtin_trap();
    for (int row = 0; row < rows[sums]; row++) {
        $V sum = ($V)twin_tiles.rows[sums][row];
        for (int k = 0; k < rows[right]; k++) {
            sum = dot_$KIND_$V(splat_$U(twin_tiles.rows[left][row][k]), twin_tiles.rows[right][k], sum);
        }
        twin_tiles.rows[sums][row] = ($U)sum;
    }
}
