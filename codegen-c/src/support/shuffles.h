// Loads and stores whose lanes lie apart in memory. As in memory.h, they touch only the lanes from `first` up to `end`.

//> permute: vector
#ifdef __clang__
#define permute_$V __builtin_shufflevector
#else
#define permute_$V(a, b, ...) __builtin_shuffle(a, b, ($I){__VA_ARGS__})
#endif

//> load_reversed: float|i32|i64|u32|u64 vector register
INLINE $V load_reversed_$V(const $T *buffer, i64 offset, i64 first, i64 end) {
    $V forward = first <= 0 && end >= $LANES ? load_$V(buffer, offset + 1 - $LANES)
                                            : load_part_$V(buffer, offset + 1 - $LANES, $LANES - end, $LANES - first);
    return permute_$V(forward, forward, $EACH<$LANES - 1 - #>);
}

//> load_alternate: float|i32|i64|u32|u64 vector x86 register
INLINE $V load_alternate_$V(const $T *buffer, i64 offset, i64 first, i64 end) {
    $V low = first <= 0 && 2 * end > $LANES ? load_$V(buffer, offset) : load_part_$V(buffer, offset, 2 * first, 2 * end - 1);
    $V high = load_part_$V(buffer, offset + $LANES, 2 * first - $LANES, 2 * end - 1 - $LANES);
    return permute_$V(low, high, $EACH<2 * #>);
}

//> load_span: vector x86 register
// The vector with this `number` of the `count` elements from `offset` on. Past their end it has zeros.
INLINE $V load_span_$V(const $T *buffer, i64 offset, i64 count, i64 number) {
    offset += number * $LANES, count -= number * $LANES;
    return count >= $LANES ? load_$V(buffer, offset) : count > 0 ? load_part_$V(buffer, offset, 0, count) : ($V){0};
}

//> look_up: f32 vector x8 x86
// The elements at these places, in a table of 16.
INLINE $V look_up_$V(const $T *table, $U places) {
    $V low, high;
    __asm__("vpermps %2, %1, %0" : "=x"(low) : "x"(places), "x"(load_$V(table, 0)));
    __asm__("vpermps %2, %1, %0" : "=x"(high) : "x"(places), "x"(load_$V(table, 8)));
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(low) : "x"(low), "x"(high), "x"(places << 28));
    return low;
}

//> look_up: f32 vector x16 x86
INLINE $V look_up_$V(const $T *table, $U places) {
    $V found;
    __asm__("vpermps %2, %1, %0" : "=v"(found) : "v"(places), "v"(load_$V(table, 0)));
    return found;
}

//> transpose: vector
// Each 128 bits of the four vectors are a matrix of their own.
INLINE void transpose_$V($V *a, $V *b, $V *c, $V *d) {
    $V ab_low = permute_$V(*a, *b, $EACH<# / 4 * 4 + # % 4 / 2 + # % 2 * $LANES>);
    $V cd_low = permute_$V(*c, *d, $EACH<# / 4 * 4 + # % 4 / 2 + # % 2 * $LANES>);
    $V ab_high = permute_$V(*a, *b, $EACH<# / 4 * 4 + # % 4 / 2 + # % 2 * $LANES + 2>);
    $V cd_high = permute_$V(*c, *d, $EACH<# / 4 * 4 + # % 4 / 2 + # % 2 * $LANES + 2>);
    *a = permute_$V(ab_low, cd_low, $EACH<# / 4 * 4 + # % 2 + # % 4 / 2 * $LANES>);
    *b = permute_$V(ab_low, cd_low, $EACH<# / 4 * 4 + # % 2 + # % 4 / 2 * $LANES + 2>);
    *c = permute_$V(ab_high, cd_high, $EACH<# / 4 * 4 + # % 2 + # % 4 / 2 * $LANES>);
    *d = permute_$V(ab_high, cd_high, $EACH<# / 4 * 4 + # % 2 + # % 4 / 2 * $LANES + 2>);
}

//> load_rows: vector x4
// Four elements from each of the rows `row`, `row + 4` and so on.
INLINE $V load_rows_$V(const $T *buffer, i64 offset, i64 stride, i64 first, i64 end, i64 row) {
    return row >= first && row < end ? load_$V(buffer, offset + row * stride) : ($V){0};
}

//> load_rows: vector x8 x86
INLINE $V load_rows_$V(const $T *buffer, i64 offset, i64 stride, i64 first, i64 end, i64 row) {
    $V rows;
    $Tx4 low = load_rows_$Tx4(buffer, offset, stride, first, end, row);
    $Tx4 high = load_rows_$Tx4(buffer, offset, stride, first, end, row + 4);
    __asm__("vinsertf128 $1, %2, %t1, %0" : "=x"(rows) : "x"(low), "x"(high));
    return rows;
}

//> load_rows: vector x16 x86
INLINE $V load_rows_$V(const $T *buffer, i64 offset, i64 stride, i64 first, i64 end, i64 row) {
    $V rows;
    $Tx8 low = load_rows_$Tx8(buffer, offset, stride, first, end, row);
    $Tx8 high = load_rows_$Tx8(buffer, offset, stride, first, end, row + 8);
    __asm__("vinsertf32x8 $1, %2, %g1, %0" : "=v"(rows) : "v"(low), "v"(high));
    return rows;
}

//> load_rows: vector
INLINE $V load_rows_$V(const $T *buffer, i64 offset, i64 stride, i64 first, i64 end, i64 row) {
    union { $V whole; $Tx4 parts[$LANES / 4]; } rows;
    for (int part = 0; part < $LANES / 4; part++) rows.parts[part] = load_rows_$Tx4(buffer, offset, stride, first, end, row + 4 * part);
    return rows.whole;
}

//> load_columns: f32|i32 vector register
// Lane `n` of the four vectors gets the four elements from `offset + n * stride` on.
INLINE void load_columns_$V(const $T *buffer, i64 offset, i64 stride, i64 first, i64 end, $V *a, $V *b, $V *c, $V *d) {
    *a = load_rows_$V(buffer, offset, stride, first, end, 0);
    *b = load_rows_$V(buffer, offset, stride, first, end, 1);
    *c = load_rows_$V(buffer, offset, stride, first, end, 2);
    *d = load_rows_$V(buffer, offset, stride, first, end, 3);
    transpose_$V(a, b, c, d);
}

//> store_rows: vector
INLINE void store_rows_$V($T *buffer, i64 offset, i64 stride, i64 first, i64 end, i64 row, $V rows) {
#pragma GCC unroll 4
    for (int part = 0; part < $LANES / 4; part++, row += 4) {
        if (row >= first && row < end) store_$Tx4(buffer, offset + row * stride, (($Tx4 *)&rows)[part]);
    }
}

//> store_columns: vector
INLINE void store_columns_$V($T *buffer, i64 offset, i64 stride, i64 first, i64 end, $V a, $V b, $V c, $V d) {
    transpose_$V(&a, &b, &c, &d);
    store_rows_$V(buffer, offset, stride, first, end, 0, a);
    store_rows_$V(buffer, offset, stride, first, end, 1, b);
    store_rows_$V(buffer, offset, stride, first, end, 2, c);
    store_rows_$V(buffer, offset, stride, first, end, 3, d);
}

//> store_columns_rarely: vector
// Inlined in each of a product's tails, these stores are most of the compiler's time.
static __attribute__((noinline)) void store_columns_rarely_$V($T *buffer, i64 offset, i64 stride, i64 first, i64 end, $V a, $V b, $V c, $V d) {
    store_columns_$V(buffer, offset, stride, first, end, a, b, c, d);
}
