/* Vectors of LANES floats, and the functions that the models apply to each value. */
#pragma once

/* UNROLLED unrolls the loop after it completely. INTERLEAVED lets the compiler interleave the independent
 * chains of steps in the function after it. */
#ifdef __clang__
#define INTERLEAVED
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 12")
/* GCC would turn the short loops into memset and memcpy, which are slow to start. */
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#define INTERLEAVED __attribute__((noinline, optimize("schedule-insns")))
#endif
#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

/* The LANES floats from `pointer` on, to be read or assigned. They need no alignment. */
#define VEC_AT(pointer) (*(vec *)(pointer))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));
typedef int64_t size; /* Every count and offset has this type, and counts floats unless it says otherwise. */
enum { IDENTITY, ELU, GELU }; /* ACTIVATION_CODES in library.py has the same numbers. */

INLINE size min_of(size a, size b) { return a < b ? a : b; }
INLINE size clamp(size x, size low, size high) { return x < low ? low : min_of(x, high); }
INLINE size round_up(size count, size multiple) { return (count + multiple - 1) / multiple * multiple; }

#define SUBNORMALS_ARE_ZERO 0x8040 /* the flags FTZ and DAZ of the register MXCSR */

/* Makes this thread treat subnormal numbers as zero, and returns the mode for `_mm_setcsr` to restore.
 * Arithmetic on subnormal numbers is many times slower on Intel CPUs, and real models make some. */
INLINE unsigned flush_subnormals(void) {
    unsigned old_mode = _mm_getcsr();
    _mm_setcsr(old_mode | SUBNORMALS_ARE_ZERO);
    return old_mode;
}

/* Returns a vector that has `value` in every lane. */
INLINE vec broadcast(float value) { return value - (vec){0}; }

/* Takes each lane from `yes` where the mask is set, and from `no` elsewhere. */
INLINE vec where(vec_bits mask, vec yes, vec no) {
    return (vec)((mask & (vec_bits)yes) | (~mask & (vec_bits)no));
}

INLINE vec absolute(vec x) { return (vec)((vec_bits)x & INT32_MAX); }

#if LANES == 16
#define VEC_MIN(a, b) ((vec)_mm512_min_ps(a, b))
#define VEC_MAX(a, b) ((vec)_mm512_max_ps(a, b))
#else
#define VEC_MIN(a, b) ((vec)_mm256_min_ps(a, b))
#define VEC_MAX(a, b) ((vec)_mm256_max_ps(a, b))
#endif

#define ROUNDER 12582912.0f /* This is 1.5 * 2^23. Adding it rounds a small float to an integer. */
#define EXPONENT_BIAS 127
#define MANTISSA_BITS 23
#define LOG2_E 1.44269504f
#define MIN_EXP_ARGUMENT -87.0f /* Not far below this, exp(x) is no longer a normal float. */
#define INVERSE_PI 0.318309886f
#define PI_ROUNDED 3.14159274f
#define PI_EXCESS 8.74227801e-08f /* PI_ROUNDED is so much larger than pi. */

/* Splits 2^y into *scale * (1 + the result), for -126 <= y <= 0. The polynomial is within 1.1e-8. */
INLINE vec split_exp2(vec y, vec *scale) {
    const float rounder = ROUNDER + EXPONENT_BIAS; /* Adding it leaves a biased exponent in the low bits. */
    vec shifted = y + rounder;
    vec rest = y - (shifted - rounder); /* from -0.5 to 0.5 */
    vec high_terms = ((rest * 0.000154035244f + 0.00133907451f) * rest + 0.0096182375f) * rest + 0.0555035742f;
    *scale = (vec)((vec_bits)shifted << MANTISSA_BITS);
    return ((high_terms * rest + 0.240226498f) * rest + 0.693147188f) * rest;
}

/* Returns the y for which 2^y is exp(x), within the range that `split_exp2` takes. */
INLINE vec to_base_2(vec x) { return VEC_MAX(x, broadcast(MIN_EXP_ARGUMENT)) * LOG2_E; }

/* Returns exp(x), for x <= 0. */
INLINE vec exp_negative(vec x) {
    vec scale;
    vec fraction = split_exp2(to_base_2(x), &scale);
    return scale * fraction + scale;
}

/* Returns exp(x) - 1, for x <= 0, without losing the digits of a small x. */
INLINE vec expm1_negative(vec x) {
    vec scale;
    vec fraction = split_exp2(to_base_2(x), &scale);
    return scale * fraction + (scale - 1.0f);
}

INLINE vec elu(vec x) { return VEC_MAX(x, expm1_negative(VEC_MIN(x, broadcast(0.0f)))); }

/* Returns max(x, 0) - |x| * tail(|x|), where tail is the upper tail of the normal distribution.
 * The polynomial is log2 of that tail, fitted so that the result is within 1e-7. */
INLINE vec gelu(vec x) {
    vec z = VEC_MIN(absolute(x), broadcast(6.0f));
    vec square = z * z;
    vec scale;
    vec high_terms = (z * 3.67924226e-06f - 9.35600305e-06f) * square + (z * -0.000577893082f + 0.00765047427f);
    vec log2_tail =
        (high_terms * square + (z * -0.0529018958f - 0.459079632f)) * square + (z * -1.15111833f - 1.0f);
    vec fraction = split_exp2(log2_tail, &scale);
    return VEC_MAX(x, broadcast(0.0f)) - z * (scale * fraction + scale);
}

INLINE vec sigmoid(vec x) {
    vec power = exp_negative(-absolute(x));
    return where((vec_bits)(x > 0.0f), broadcast(1.0f), power) / (1.0f + power);
}

INLINE vec vec_tanh(vec x) {
    vec power_less_one = expm1_negative(-2.0f * absolute(x));
    vec negative = power_less_one / (2.0f + power_less_one); /* tanh(-|x|) */
    return where((vec_bits)(x > 0.0f), -negative, negative);
}

/* Returns sin(x)^2, whose period is pi. The polynomial is within a part in 6e7. The bound on `square` keeps
 * the polynomial in range where x is too large to reduce. */
INLINE vec sine_squared(vec x) {
    const float rounder = ROUNDER;
    vec periods = (x * INVERSE_PI + rounder) - rounder;
    vec rest = (x - periods * PI_ROUNDED) + periods * PI_EXCESS;
    vec square = VEC_MIN(rest * rest, broadcast(2.5f));
    vec high_terms = (square * -3.6202098e-06f + 0.000139289377f) * square - 0.0031722941f;
    return (((high_terms * square + 0.0444431278f) * square - 0.333333083f) * square + 1.0f) * square;
}

/* The body of `apply_activation` for one function. It takes four vectors at a time, for the compiler to
 * interleave, because each vector needs one long chain of dependent steps. */
#define APPLY_TO_ALL(function)                                                         \
    for (; count >= 4 * LANES; count -= 4 * LANES, x += 4 * LANES, out += 4 * LANES) { \
        vec y[4];                                                                      \
        UNROLLED for (int i = 0; i < 4; i++) y[i] = function(VEC_AT(x + i * LANES));   \
        UNROLLED for (int i = 0; i < 4; i++) VEC_AT(out + i * LANES) = y[i];           \
    }                                                                                  \
    for (size i = 0; i < count; i += LANES) VEC_AT(out + i) = function(VEC_AT(x + i));

/* Writes the activation of x[count] to out[count], which may be `x`. `count` is a multiple of LANES.
 * For IDENTITY, nothing is written. */
INTERLEAVED static void apply_activation(const float *x, size count, size activation, float *out) {
    if (activation == ELU) {
        APPLY_TO_ALL(elu)
    } else if (activation == GELU) {
        APPLY_TO_ALL(gelu)
    }
}
