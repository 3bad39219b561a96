// What tensorized loops become on a CPU: `sums[rows, columns] += left[rows, depth] · right[depth, columns]`, where the operands
// are matrices of words. The suffix is a vector of sums. A stride is the bytes from one row to the next.

//> Matrix
typedef struct { char *start; i64 stride; } Matrix;

//> from_place
// The part of a matrix from a row and a column on. Both a word and a sum have 4 bytes.
INLINE Matrix from_place(Matrix matrix, i64 row, i64 column) {
    return (Matrix){matrix.start + row * matrix.stride + 4 * column, matrix.stride};
}

//> four_rows_bf16 four_rows_i16 four_rows_u8i8 four_rows_i8u8 four_rows_i8i8: vector
// Up to four rows by up to two vectors, in registers. In place of a missing row, it computes the last one again.
INLINE void $NAME_$V(Matrix sums, Matrix left, Matrix right, i64 rows, i64 columns, i64 depth) {
    $V tile[4][2] = {0};
    for (i64 k = 0; k < depth; k++) {
        const u32 *words = (const u32 *)from_place(right, k, 0).start;
        $U low = columns >= $LANES ? load_$U(words, 0) : load_part_$U(words, 0, 0, columns);
        $U high = columns >= 2 * $LANES ? load_$U(words, $LANES) : load_part_$U(words, $LANES, 0, columns - $LANES);
#pragma GCC unroll 4
        for (int row = 0; row < 4; row++) {
            u32 word;
            __builtin_memcpy(&word, from_place(left, min(row, rows - 1), k).start, sizeof word);
            tile[row][0] = dot_$KIND_$V(splat_$U(word), low, tile[row][0]);
            tile[row][1] = dot_$KIND_$V(splat_$U(word), high, tile[row][1]);
        }
    }
#pragma GCC unroll 8
    for (int vector = 0; vector < 8; vector++) {
        if (vector / 2 >= rows) break;
        $T *row = ($T *)from_place(sums, vector / 2, 0).start;
        i64 first = vector % 2 * $LANES, count = columns - first;
        if (count >= $LANES) store_$V(row, first, load_$V(row, first) + tile[vector / 2][vector % 2]);
        else store_part_$V(row, first, load_part_$V(row, first, 0, count) + tile[vector / 2][vector % 2], 0, count);
    }
}

//> by_vectors_bf16 by_vectors_i16 by_vectors_u8i8 by_vectors_i8u8 by_vectors_i8i8: vector
static void $NAME_$V(Matrix sums, Matrix left, Matrix right, i64 rows, i64 columns, i64 depth) {
    for (i64 column = 0; column < columns; column += 2 * $LANES) {
        for (i64 row = 0; row < rows; row += 4) {
            Matrix c = from_place(sums, row, column), a = from_place(left, row, 0), b = from_place(right, 0, column);
            if (columns - column >= 2 * $LANES) four_rows_$KIND_$V(c, a, b, rows - row, 2 * $LANES, depth);
            else four_rows_$KIND_$V(c, a, b, rows - row, columns - column, depth);
        }
    }
}
