// Vector loads and stores. A `part` touches only the lanes from `first` up to `end`, and loads 0 in the rest.

//> load: vector
#define load_$V(from) (*(const unaligned_$V *)(from))

//> store: vector
#define store_$V(to, value) (*(unaligned_$V *)(to) = (value))

//> lane_bits
INLINE unsigned lane_bits(i64 first, i64 end) {
    return ((1u << min(max(end, 0), 16)) - 1) & -(1u << min(max(first, 0), 16));
}

//> load_part: vector avx512 register
INLINE $V load_part_$V(const $T *from, i64 first, i64 end) {
    $V value;
    unsigned short lanes = lane_bits(first, min(end, $LANES));
    __asm__("vmovdqu$BITS %1, %0%{%2%}%{z%}" : "=v"(value) : "m"(load_$V(from)), "Yk"(lanes));
    return value;
}

//> store_part: vector avx512 register
INLINE void store_part_$V($T *to, $V value, i64 first, i64 end) {
    unsigned short lanes = lane_bits(first, min(end, $LANES));
    __asm__("vmovdqu$BITS %1, %0%{%2%}" : "+m"(*(unaligned_$V *)to) : "v"(value), "Yk"(lanes));
}

//> load_part: vector avx2 register float|i32|i64
INLINE $V load_part_$V(const $T *from, i64 first, i64 end) {
    $V value;
    $I lanes = __builtin_convertvector(between_$M(first, end), $I);
    __asm__("vmaskmov$p %1, %2, %0" : "=x"(value) : "m"(load_$V(from)), "x"(lanes));
    return value;
}

//> store_part: vector avx2 register float|i32|i64
INLINE void store_part_$V($T *to, $V value, i64 first, i64 end) {
    $I lanes = __builtin_convertvector(between_$M(first, end), $I);
    __asm__("vmaskmov$p %1, %2, %0" : "+m"(*(unaligned_$V *)to) : "x"(value), "x"(lanes));
}

//> load_part: vector
INLINE $V load_part_$V(const $T *from, i64 first, i64 end) {
    $V value = {0};
    for (i64 lane = max(first, 0); lane < min(end, $LANES); lane++) value[lane] = from[lane];
    return value;
}

//> store_part: vector
INLINE void store_part_$V($T *to, $V value, i64 first, i64 end) {
    for (i64 lane = max(first, 0); lane < min(end, $LANES); lane++) to[lane] = value[lane];
}
