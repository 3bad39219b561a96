// Functions that take one instruction, where the exact ones take several.

//> quickexp: f32
INLINE f32 quickexp_$V(f32 x) {
    const f32 log2_of_e = 1.442695041f;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * log2_of_e));
    return x;
}

//> quickmax: f32
INLINE f32 quickmax_$V(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
