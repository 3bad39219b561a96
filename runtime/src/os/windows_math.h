// Stands in for the functions that Windows's C libraries get wrong. `long double` is of no use here, since its precision
// differs from thread to thread.

#define Word unsigned long long
#define Pair unsigned __int128

static inline Word tenweft_bits(double x) { return (union { double number; Word bits; }){.number = x}.bits; }
static inline double tenweft_from_bits(Word bits) { return (union { double number; Word bits; }){.bits = bits}.number; }
static inline int tenweft_is_finite(double x) { return __builtin_fabs(x) < __builtin_inf(); }

// Counts the zero bits before the first set bit of `number`, which is not 0.
static inline int tenweft_leading_zeros(Pair number) {
    return number >> 64 ? __builtin_clzll(number >> 64) : 64 + __builtin_clzll(number);
}

// Gives the 53 bits that are the size of `x` in units of 2^exponent. `x` is finite, and not 0.
static inline Word tenweft_significand(double x, int *exponent) {
    const Word fraction = tenweft_bits(x) << 12 >> 12;
    const int stored_exponent = tenweft_bits(x) >> 52 & 0x7ff;
    if (stored_exponent == 0) {
        const int shift = __builtin_clzll(fraction) - 11;
        *exponent = -1074 - shift;
        return fraction << shift;
    }
    *exponent = stored_exponent - 1075;
    return fraction | 1ull << 52;
}

// Without the instruction, the libraries' multiply-adds round more than once.
#if defined(__x86_64__) && !defined(__FMA__)

// Shifts right, and sets the last bit if any bit is lost, so that a later rounding is still right.
static inline Pair tenweft_shift_to_odd(Pair number, int shift) {
    if (shift >= 128) return number != 0;
    return number >> shift | (number >> shift << shift != number);
}

// The double that is nearest to `size` times 2^exponent. `size` is not 0.
static inline double tenweft_round(Pair size, int exponent) {
    // A double has 53 bits, and the last of them is worth from 2^-1074 to 2^971.
    int last_place = exponent + 128 - tenweft_leading_zeros(size) - 53;
    if (last_place < -1074) last_place = -1074;
    if (last_place > 971) return __builtin_inf();
    // Two more bits decide the rounding, and a tie goes to the even neighbour.
    const int shift = last_place - 2 - exponent;
    const Word quarters = shift < 0 ? size << -shift : tenweft_shift_to_odd(size, shift);
    const Word significand = (quarters + 1 + (quarters >> 2 & 1)) >> 2;
    // The significand's first bit, and any carry, add to the exponent.
    return tenweft_from_bits(((Word)(last_place + 1074) << 52) + significand);
}

static __attribute__((noinline, unused)) double tenweft_fma(double a, double b, double c) {
    if (a == 0 || b == 0 || !tenweft_is_finite(a) || !tenweft_is_finite(b)) return a * b + c;
    if (!tenweft_is_finite(c)) return c;
    if (c == 0) return a * b;

    // Both terms get about 126 bits, so that their sum has room for its sign.
    int a_exponent, b_exponent, c_exponent;
    const Pair product = (Pair)tenweft_significand(a, &a_exponent) * tenweft_significand(b, &b_exponent) << 20;
    const Pair addend = (Pair)tenweft_significand(c, &c_exponent) << 73;
    const int product_exponent = a_exponent + b_exponent - 20;
    const int addend_exponent = c_exponent - 73;
    const int exponent = product_exponent > addend_exponent ? product_exponent : addend_exponent;
    const __int128 first = tenweft_shift_to_odd(product, exponent - product_exponent);
    const __int128 second = tenweft_shift_to_odd(addend, exponent - addend_exponent);

    const __int128 sum = ((a < 0) != (b < 0) ? -first : first) + (c < 0 ? -second : second);
    if (sum == 0) return 0;
    return sum < 0 ? -tenweft_round(-sum, exponent) : tenweft_round(sum, exponent);
}

// The product is exact in a double. An inexact sum is moved to its odd neighbour, so that rounding it again is right.
static __attribute__((noinline, unused)) float tenweft_fmaf(float a, float b, float c) {
    const double product = (double)a * b;
    const double sum = product + c;
    const double addend = sum - product;
    const double error = (product - (sum - addend)) + (c - addend);
    if (error == 0 || !tenweft_is_finite(sum)) return sum;
    const int is_too_large = (error < 0) != (sum < 0);
    return tenweft_from_bits((tenweft_bits(sum) - is_too_large) | 1);
}

#define __builtin_fma tenweft_fma
#define __builtin_fmaf tenweft_fmaf
#endif

// MinGW's sine and cosine know too few digits of pi, and so are wrong for large arguments.
#ifdef __MINGW32__

// Gives the angle from the nearest multiple of pi / 2 to `x`, and that multiple modulo 4.
static inline double tenweft_reduce_angle(double x, int *quarter_turns) {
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

    int exponent;
    const Word significand = tenweft_significand(x, &exponent);
    // Earlier bits than this one add only whole turns.
    const int first = exponent + 62;
    Word window[3];
    for (int n = 0; n < 3; n++) window[n] = ((Pair)bits[first / 64 + n] << 64 | bits[first / 64 + n + 1]) << first % 64 >> 64;

    // This counts quarter turns modulo 4, with 126 bits after the point.
    Pair angle = ((Pair)(significand * window[0]) << 64) + (Pair)significand * window[1] + ((Pair)significand * window[2] >> 64);
    if (x < 0) angle = -angle;
    *quarter_turns = (angle + ((Pair)1 << 125)) >> 126;
    angle -= (Pair)*quarter_turns << 126;

    // The first 64 bits of the angle are multiplied by pi / 2 as integers, so that the result is rounded only once.
    const int is_negative = angle >> 127;
    if (is_negative) angle = -angle;
    const int shift = tenweft_leading_zeros(angle);
    const Word quarter_of_pi = 0xc90fdaa22168c235;
    const Word radians = (angle << shift >> 64) * quarter_of_pi >> 64;
    const double size = __builtin_ldexp(radians, -61 - shift);
    return is_negative ? -size : size;
}

// The sine of `x` plus so many quarter turns.
static inline double tenweft_shifted_sine(double x, int shift) {
    int quarter_turns;
    const double angle = tenweft_reduce_angle(x, &quarter_turns);
    quarter_turns += shift;
    const double value = quarter_turns & 1 ? __builtin_cos(angle) : __builtin_sin(angle);
    return quarter_turns & 2 ? -value : value;
}

#define __builtin_sin(x) tenweft_shifted_sine(x, 0)
#define __builtin_cos(x) tenweft_shifted_sine(x, 1)
#define __builtin_sinf(x) ((float)__builtin_sin(x))
#define __builtin_cosf(x) ((float)__builtin_cos(x))
#endif

#undef Word
#undef Pair
