// Vector loads and stores. A `part` touches only the lanes from `first` up to `end`, and loads 0 in the rest.
// Its lane 0 may lie outside the buffer, so C never sees that address: it would assume that the access is dead.

//> load: vector
#define load_$V(buffer, offset) (($V)*(const unaligned_$V *)&(buffer)[offset])

//> store: vector
#define store_$V(buffer, offset, value) (*(unaligned_$V *)&(buffer)[offset] = (value))

//> fetch
// Into L2. The place may lie past the buffer's end, so it is found as a number.
#define fetch(buffer, offset) __builtin_prefetch((void *)((__UINTPTR_TYPE__)(buffer) + (offset) * sizeof *(buffer)), 0, 2)

//> KEEP_ORDER
// A value that was loaded early would push a tile out of the registers.
#define KEEP_ORDER __asm__ volatile("")

//> FORGET_LOADS
// So would one that was kept for the next step.
#define FORGET_LOADS __asm__ volatile("" ::: "memory")

//> ALL_OF
// Tells the compiler what an instruction may touch. To clang, any operand in memory stands for all that it could reach.
#ifdef __clang__
#define ALL_OF(buffer) *(buffer)
#else
#define ALL_OF(buffer) *(__typeof__(*(buffer)) (*)[])(buffer)
#endif

//> lane_bits
INLINE unsigned lane_bits(i64 first, i64 end) {
    return ((1u << min(max(end, 0), 16)) - 1) & -(1u << min(max(first, 0), 16));
}

//> load_part: vector avx512 register
INLINE $V load_part_$V(const $T *buffer, i64 offset, i64 first, i64 end) {
    $V value;
    unsigned short lanes = lane_bits(first, min(end, $LANES));
    __asm__("vmovdqu$BITS (%1,%2,$BYTES), %0%{%3%}%{z%}"
            : "=v"(value) : "r"(buffer), "r"(offset), "Yk"(lanes), "m"(ALL_OF(buffer)));
    return value;
}

//> store_part: vector avx512 register
INLINE void store_part_$V($T *buffer, i64 offset, $V value, i64 first, i64 end) {
    unsigned short lanes = lane_bits(first, min(end, $LANES));
    __asm__("vmovdqu$BITS %3, (%1,%2,$BYTES)%{%4%}"
            : "+m"(ALL_OF(buffer)) : "r"(buffer), "r"(offset), "v"(value), "Yk"(lanes));
}

//> load_part: vector avx2 register float|i32|i64|u32|u64
INLINE $V load_part_$V(const $T *buffer, i64 offset, i64 first, i64 end) {
    $V value;
    $I lanes = __builtin_convertvector(between_$M(first, end), $I);
    __asm__("vmaskmov$p (%1,%2,$BYTES), %3, %0"
            : "=x"(value) : "r"(buffer), "r"(offset), "x"(lanes), "m"(ALL_OF(buffer)));
    return value;
}

//> store_part: vector avx2 register float|i32|i64|u32|u64
INLINE void store_part_$V($T *buffer, i64 offset, $V value, i64 first, i64 end) {
    // On AMD's processors a masked store takes as long as twenty plain ones.
    if (__builtin_constant_p(first) && __builtin_constant_p(end)) {
        first = max(first, 0), end = min(end, $LANES);
        if (first < end) __builtin_memcpy(&buffer[offset + first], ($T *)&value + first, (end - first) * $BYTES);
        return;
    }
    $I lanes = __builtin_convertvector(between_$M(first, end), $I);
    __asm__("vmaskmov$p %3, %4, (%1,%2,$BYTES)"
            : "+m"(ALL_OF(buffer)) : "r"(buffer), "r"(offset), "x"(value), "x"(lanes));
}

//> load_part: vector
INLINE $V load_part_$V(const $T *buffer, i64 offset, i64 first, i64 end) {
    $V value = {0};
    for (i64 lane = max(first, 0); lane < min(end, $LANES); lane++) value[lane] = buffer[offset + lane];
    return value;
}

//> store_part: vector
INLINE void store_part_$V($T *buffer, i64 offset, $V value, i64 first, i64 end) {
    for (i64 lane = max(first, 0); lane < min(end, $LANES); lane++) buffer[offset + lane] = value[lane];
}
