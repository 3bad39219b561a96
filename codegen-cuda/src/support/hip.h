// What HIP spells otherwise than CUDA.

//> shuffle
template <class T> INLINE T shuffle(T x, int distance) { return __shfl_xor(+x, distance); }

//> widen: f16
INLINE f32 widen_$V($V x) { return __builtin_bit_cast(_Float16, x); }

//> narrow: f16
INLINE $V narrow_$V(f32 x) { return __builtin_bit_cast($V, (_Float16)x); }
