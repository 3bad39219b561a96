// MinGW's sine, cosine and tangent know too few digits of pi, and so are wrong for large arguments. These stand in for them.

// Gives the angle from the nearest multiple of pi / 2 to `x`, and that multiple modulo 4.
static inline long double tenweft_reduce_angle(double x, int *quarter_turns) {
    typedef unsigned long long Word;
    typedef unsigned __int128 Pair;
    // These are the bits of 2 / pi, after one word of its whole part.
    static const Word bits[] = {
        0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
        0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
        0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
        0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
        0xf0cfbc209af4361d,
    };
    *quarter_turns = 0;
    if (!(__builtin_fabs(x) > 0.75 && __builtin_fabs(x) < __builtin_inf())) return x;

    const Word stored = (union { double number; Word bits; }){x}.bits;
    const Word significand = stored << 12 >> 12 | 1ull << 52;
    const int exponent = (int)(stored >> 52 & 0x7ff) - 1075;
    // Earlier bits than this one add only whole turns.
    const int first = exponent + 62;
    Word window[3];
    for (int n = 0; n < 3; n++) window[n] = ((Pair)bits[first / 64 + n] << 64 | bits[first / 64 + n + 1]) << first % 64 >> 64;

    // This counts quarter turns modulo 4, with 126 bits after the point.
    Pair angle = ((Pair)(significand * window[0]) << 64) + (Pair)significand * window[1] + ((Pair)significand * window[2] >> 64);
    if (x < 0) angle = -angle;
    *quarter_turns = (angle + ((Pair)1 << 125)) >> 126;
    angle -= (Pair)*quarter_turns << 126;
    return ((long long)(angle >> 64) * 0x1p-62L + (Word)angle * 0x1p-126L) * 1.57079632679489661923132169163975L;
}

// The sine of `x` plus so many quarter turns.
static inline double tenweft_shifted_sine(double x, int shift) {
    int quarter_turns;
    const long double angle = tenweft_reduce_angle(x, &quarter_turns);
    quarter_turns += shift;
    const long double value = quarter_turns & 1 ? __builtin_cosl(angle) : __builtin_sinl(angle);
    return quarter_turns & 2 ? -value : value;
}

static inline double tenweft_tangent(double x) {
    int quarter_turns;
    const long double value = __builtin_tanl(tenweft_reduce_angle(x, &quarter_turns));
    return quarter_turns & 1 ? -1 / value : value;
}

#define __builtin_sin(x) tenweft_shifted_sine(x, 0)
#define __builtin_cos(x) tenweft_shifted_sine(x, 1)
#define __builtin_tan(x) tenweft_tangent(x)
#define __builtin_sinf(x) ((float)__builtin_sin(x))
#define __builtin_cosf(x) ((float)__builtin_cos(x))
#define __builtin_tanf(x) ((float)__builtin_tan(x))
