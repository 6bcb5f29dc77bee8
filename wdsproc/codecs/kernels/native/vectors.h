/* Vectors of LANES floats, and the functions that the models apply to each value. */
#pragma once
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
#define AT(pointer) (*(vec *)(pointer))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef int64_t size;
enum { IDENTITY, ELU, GELU };

INLINE size least(size a, size b) { return a < b ? a : b; }
INLINE size rounded_up(size count, size unit) { return (count + unit - 1) / unit * unit; }

/* Arithmetic on subnormal numbers is many times slower on Intel CPUs, and real models make some. */
INLINE unsigned flush_subnormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec pick(bits mask, vec yes, vec no) { return (vec)((mask & (bits)yes) | (~mask & (bits)no)); }
INLINE vec magnitude(vec x) { return (vec)((bits)x & INT32_MAX); }

#if LANES == 16
#define LOWER(a, b) ((vec)_mm512_min_ps(a, b))
#define HIGHER(a, b) ((vec)_mm512_max_ps(a, b))
#else
#define LOWER(a, b) ((vec)_mm256_min_ps(a, b))
#define HIGHER(a, b) ((vec)_mm256_max_ps(a, b))
#endif

/* Splits 2^y into scale * (1 + the result), for -126 <= y <= 0. The polynomial is within 1.1e-8. */
INLINE vec power_parts(vec y, vec *scale) {
    const float rounder = 12582912.0f + 127; /* adding it leaves a biased exponent in the low bits */
    vec shifted = y + rounder, r = y - (shifted - rounder);
    vec high = ((r * 0.000154035244f + 0.00133907451f) * r + 0.0096182375f) * r + 0.0555035742f;
    *scale = (vec)((bits)shifted << 23);
    return ((high * r + 0.240226498f) * r + 0.693147188f) * r;
}

INLINE vec in_octaves(vec x) { return HIGHER(x, splat(-87.0f)) * 1.44269504f; }

INLINE vec exp_negative(vec x) {
    vec scale, p = power_parts(in_octaves(x), &scale);
    return scale * p + scale;
}

INLINE vec expm1_negative(vec x) {
    vec scale, p = power_parts(in_octaves(x), &scale);
    return scale * p + (scale - 1.0f);
}

INLINE vec elu(vec x) { return HIGHER(x, expm1_negative(LOWER(x, splat(0.0f)))); }

/* The polynomial is log2 of the normal tail, fitted so that the result is within 1e-7. */
INLINE vec gelu(vec x) {
    vec z = LOWER(magnitude(x), splat(6.0f)), square = z * z, scale;
    vec high = (z * 3.67924226e-06f - 9.35600305e-06f) * square + (z * -0.000577893082f + 0.00765047427f);
    vec y = (high * square + (z * -0.0529018958f - 0.459079632f)) * square + (z * -1.15111833f - 1.0f);
    vec p = power_parts(y, &scale);
    return HIGHER(x, splat(0.0f)) - z * (scale * p + scale);
}

INLINE vec sigmoid(vec x) {
    vec e = exp_negative(-magnitude(x));
    return pick((bits)(x > 0.0f), splat(1.0f), e) / (1.0f + e);
}

INLINE vec tangent(vec x) {
    vec e = expm1_negative(-2.0f * magnitude(x)), t = e / (2.0f + e);
    return pick((bits)(x > 0.0f), -t, t);
}

/* The polynomial is within a part in 6e7. The bound keeps it in range where x is too large to reduce. */
INLINE vec sine_squared(vec x) {
    const float rounder = 12582912.0f;
    vec turns = (x * 0.318309886f + rounder) - rounder;
    vec r = (x - turns * 3.14159274f) + turns * 8.74227801e-08f, u = LOWER(r * r, splat(2.5f));
    vec high = (u * -3.6202098e-06f + 0.000139289377f) * u - 0.0031722941f;
    return (((high * u + 0.0444431278f) * u - 0.333333083f) * u + 1.0f) * u;
}

/* Four vectors at a time, interleaved by the compiler: each is one long chain of dependent steps. */
#define EACH(function)                                                                                  \
    for (; count >= 4 * LANES; count -= 4 * LANES, x += 4 * LANES, out += 4 * LANES) {                  \
        vec y[4];                                                                                       \
        UNROLLED for (int i = 0; i < 4; i++) y[i] = function(AT(x + i * LANES));                        \
        UNROLLED for (int i = 0; i < 4; i++) AT(out + i * LANES) = y[i];                                \
    }                                                                                                   \
    for (size i = 0; i < count; i += LANES) AT(out + i) = function(AT(x + i));

/* `count` is a multiple of LANES. `out` may be `x`. */
INTERLEAVED static void apply(const float *x, size count, size activation, float *out) {
    if (activation == ELU) {
        EACH(elu)
    } else if (activation == GELU) {
        EACH(gelu)
    }
}
