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

//> load_first: vector avx2 register float|i32|i64|u32|u64
// A part that starts at lane 0, as most do, takes less of the compiler's time.
INLINE $V load_first_$V(const $T *buffer, i64 offset, i64 count) {
    $V value;
    $I lanes = ($I){$EACH<#>} < (i$BITS)max(min(count, $LANES), 0);
    __asm__("vmaskmov$p (%1,%2,$BYTES), %3, %0"
            : "=x"(value) : "r"(buffer), "r"(offset), "x"(lanes), "m"(ALL_OF(buffer)));
    return value;
}

//> store_first: vector avx2 register float|i32|i64|u32|u64
// This is faster than a masked store on AMD's processors. Inlined in each tail, it would take much of the compiler's time.
static __attribute__((noinline)) void store_first_$V($T *buffer, i64 offset, $V value, i64 count) {
    union { $V value; u8 bytes[sizeof($V)]; } both = {value};
    u8 *to = (u8 *)(buffer + offset), *from = both.bytes;
    i64 bytes = min(count, $LANES) * $BYTES;
    if (bytes >= 16) __builtin_memcpy(to, from, 16), __builtin_memcpy(to + bytes - 16, from + bytes - 16, 16);
    else if (bytes >= 8) __builtin_memcpy(to, from, 8), __builtin_memcpy(to + bytes - 8, from + bytes - 8, 8);
    else if (bytes >= 4) __builtin_memcpy(to, from, 4);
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

//> load_bytes
// Up to 8 bytes as the low bytes of a word, in at most three loads, which may overlap.
INLINE u64 load_bytes(const u8 *bytes, i64 count) {
    u32 low, high;
    if (count < 4) return bytes[0] | (u64)bytes[count / 2] << count / 2 * 8 | (u64)bytes[count - 1] << (count - 1) * 8;
    __builtin_memcpy(&low, bytes, 4);
    __builtin_memcpy(&high, bytes + count - 4, 4);
    return low | (u64)high << (count - 4) * 8;
}

//> store_bytes
INLINE void store_bytes(u8 *bytes, i64 count, u64 word) {
    if (count < 4) {
        bytes[0] = word, bytes[count / 2] = word >> count / 2 * 8, bytes[count - 1] = word >> (count - 1) * 8;
        return;
    }
    u32 low = word, high = word >> (count - 4) * 8;
    __builtin_memcpy(bytes, &low, 4);
    __builtin_memcpy(bytes + count - 4, &high, 4);
}

//> load_part: vector f16|bf16|i16|u16|i8|u8
// The lanes move in words. One at a time they would go through the stack, where the vector's load waits for all their stores.
INLINE $V load_part_$V(const $T *buffer, i64 offset, i64 first, i64 end) {
    union { $V value; u64 words __attribute__((vector_size((sizeof($V) + 7) / 8 * 8))); } both = {.words = {0}};
#pragma GCC unroll 4
    for (int word = 0; word < sizeof both / 8; word++) {
        i64 from = max(first, word * 8 / $BYTES), to = min(end, min((word + 1) * 8 / $BYTES, $LANES));
        if (from < to) both.words[word] = load_bytes((const u8 *)&buffer[offset + from], (to - from) * $BYTES) << (from * $BITS & 63);
    }
    return both.value;
}

//> store_part: vector f16|bf16|i16|u16|i8|u8
INLINE void store_part_$V($T *buffer, i64 offset, $V value, i64 first, i64 end) {
    union { $V value; u64 words __attribute__((vector_size((sizeof($V) + 7) / 8 * 8))); } both = {value};
#pragma GCC unroll 4
    for (int word = 0; word < sizeof both / 8; word++) {
        i64 from = max(first, word * 8 / $BYTES), to = min(end, min((word + 1) * 8 / $BYTES, $LANES));
        if (from < to) store_bytes((u8 *)&buffer[offset + from], (to - from) * $BYTES, both.words[word] >> (from * $BITS & 63));
    }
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
