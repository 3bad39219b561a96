// CUDA's instructions for narrow floats.

//> narrow: bf16
INLINE $V narrow_$V(f32 x) {
#if __CUDA_ARCH__ >= 800
    $V narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
    return narrow;
#else
    return round_to_bfloat(x);
#endif
}

//> widen: f16
INLINE f32 widen_$V($V x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
}

//> narrow: f16
INLINE $V narrow_$V(f32 x) {
    $V narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
    return narrow;
}

//> tf32: f32
INLINE f32 tf32_$V(f32 x) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return float_of_bits(bits);
}
