/* Single-threaded fp32 kernels for time-major activations, loaded by native.py through ctypes.
 *
 * With `[time, channels]` in memory, a convolution is a matrix product whose rows overlap. BLAS
 * forbids that, and torch cannot fuse ELU into a product, which is why this file exists.
 * A row's result never depends on where the row lies or on how many rows there are.
 *
 * Built once for each vector width: LANES is 8 for AVX2 and 16 for AVX-512. */
#include <stdint.h>

#define PANEL (2 * LANES)              /* outputs computed at once */
#define ROWS (LANES == 16 ? 8 : 6)     /* rows computed at once: ROWS * 2 sums stay in registers */
#define DEPTH_BLOCK 512                /* ROWS rows of this depth stay in L1 */
#define WEIGHT_BLOCK (64 * 1024)       /* floats of weights that stay in L2 */
#define INLINE static inline __attribute__((always_inline))
#define AT(pointer) (*(vec *)(pointer))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t bits __attribute__((vector_size(4 * LANES)));
typedef int64_t size;
enum { IDENTITY, ELU, GELU };

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec pick(bits mask, vec yes, vec no) { return (vec)((mask & (bits)yes) | (~mask & (bits)no)); }
INLINE vec magnitude(vec x) { return (vec)((bits)x & INT32_MAX); }

/* Splits e^x into scale * (1 + the result), for x <= 0. */
INLINE vec exp_parts(vec x, vec *scale) {
    const float rounder = 12582912.0f + 127; /* adding it leaves a biased exponent in the low bits */
    x = pick(x < -87.0f, splat(-87.0f), x);
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec p = r * (1.0f / 5040) + 1.0f / 720;
    p = (((p * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    *scale = (vec)(((bits)shifted & 255) << 23);
    return p * (r * r) + r;
}

INLINE vec exp_negative(vec x) {
    vec scale, p = exp_parts(x, &scale);
    return scale * p + scale;
}

INLINE vec expm1_negative(vec x) {
    vec scale, p = exp_parts(x, &scale);
    return scale * p + (scale - 1.0f);
}

INLINE vec elu(vec x) { return pick(x > 0.0f, x, expm1_negative(x)); }

/* The normal tail is Abramowitz and Stegun 7.1.26, within 1e-7 of the true value. */
INLINE vec gelu(vec x) {
    vec z = magnitude(x) * 0.70710678f, t = 1.0f / (z * 0.3275911f + 1.0f);
    vec p = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    vec tail = 0.5f * t * p * exp_negative(-z * z);
    return x * pick(x > 0.0f, 1.0f - tail, tail);
}

INLINE vec sigmoid(vec x) {
    vec e = exp_negative(-magnitude(x));
    return pick(x > 0.0f, splat(1.0f), e) / (1.0f + e);
}

INLINE vec tangent(vec x) {
    vec e = expm1_negative(-2.0f * magnitude(x)), t = e / (2.0f + e);
    return pick(x > 0.0f, -t, t);
}

/* `count` is a multiple of LANES. `out` may be `x`. */
void activate(const float *x, size count, size activation, float *out) {
    if (activation == ELU)
        for (size i = 0; i < count; i += LANES) AT(out + i) = elu(AT(x + i));
    else if (activation == GELU)
        for (size i = 0; i < count; i += LANES) AT(out + i) = gelu(AT(x + i));
}

/* out = x w + bias + add, for `rows` rows and one panel. `bias` and `add` may be null. */
INLINE void panel(const int rows, const float *x, size x_step, size depth, const float *w,
                  const float *bias, const float *add, size add_step, float *out, size out_step) {
    vec left[ROWS], right[ROWS];
    for (int r = 0; r < rows; r++) left[r] = right[r] = (vec){0};
#pragma GCC unroll 4
    for (size k = 0; k < depth; k++, w += PANEL) {
        vec a = AT(w), b = AT(w + LANES);
        __builtin_prefetch(w + 32 * PANEL);
        for (int r = 0; r < rows; r++) {
            float value = x[r * x_step + k];
            left[r] += value * a;
            right[r] += value * b;
        }
    }
    for (int r = 0; r < rows; r++) {
        vec a = left[r], b = right[r];
        if (bias) a += AT(bias), b += AT(bias + LANES);
        if (add) a += AT(add + r * add_step), b += AT(add + r * add_step + LANES);
        AT(out + r * out_step) = a;
        AT(out + r * out_step + LANES) = b;
    }
}

/* A constant row count lets the compiler keep every sum in a register. */
static __attribute__((noinline)) void any_panel(int rows, const float *x, size x_step, size depth,
                                                const float *w, const float *bias, const float *add,
                                                size add_step, float *out, size out_step) {
#define CASE(n) case n: panel(n, x, x_step, depth, w, bias, add, add_step, out, out_step); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if ROWS == 8
        CASE(7) CASE(8)
#endif
    }
}

/* out[rows, width] = activation(x w + bias + add). Row r of x is `depth` floats from x + r * x_step.
 * w is [width / PANEL, depth, PANEL]. `add` may be `out`. */
void product(const float *x, size x_step, size rows, size depth, const float *w, size width,
             const float *bias, const float *add, size add_step, size activation, float *out) {
    size blocks = (depth + DEPTH_BLOCK - 1) / DEPTH_BLOCK, block = (depth + blocks - 1) / blocks;
    /* With one group of rows no weight is used twice, so they are best read straight through. */
    size columns = rows <= ROWS ? PANEL : WEIGHT_BLOCK / block / PANEL * PANEL;
    for (size first = 0; first < width; first += columns) {
        size last = first + columns < width ? first + columns : width;
        for (size k = 0; k < depth; k += block) {
            size part = depth - k < block ? depth - k : block;
            for (size r = 0; r < rows; r += ROWS) {
                int count = rows - r < ROWS ? rows - r : ROWS;
                float *row = out + r * width;
                for (size c = first; c < last; c += PANEL) {
                    const float *carried = k ? row + c : add ? add + r * add_step + c : 0;
                    any_panel(count, x + r * x_step + k, x_step, part, w + c * depth + k * PANEL,
                              k || !bias ? 0 : bias + c, carried, k ? width : add_step, row + c, width);
                }
                if (activation && k + part == depth)
                    for (int i = 0; i < count; i++)
                        activate(row + i * width + first, last - first, activation, row + i * width + first);
            }
        }
    }
}

/* A convolution of 2 or 3 taps in 4 products where the plain form needs 6: Winograd's F(3, 2) and
 * F(2, 3) at the points 0, 1, -1 and infinity, whose transforms only add and subtract.
 * Each of `groups` groups reads 4 rows and writes 5 - taps. w holds the 4 transformed weights.
 * `scratch` holds groups * (depth + 4 * width) floats. */
void winograd(const float *x, size x_step, size groups, size taps, size depth, const float *w, size width,
              const float *bias, const float *add, size activation, float *out, float *scratch) {
    static const int plus[4] = {0, 1, 2, 1}, other[4] = {2, 2, 1, 3};
    size made = 5 - taps, plane = groups * width;
    float *sums = scratch + groups * depth;
    for (int point = 0; point < 4; point++) {
        float sign = point == 1 ? 1.0f : -1.0f;
        for (size g = 0; g < groups; g++) {
            const float *a = x + (g * made + plus[point]) * x_step, *b = x + (g * made + other[point]) * x_step;
            for (size k = 0; k < depth; k += LANES) AT(scratch + g * depth + k) = AT(a + k) + sign * AT(b + k);
        }
        /* The second product enters every output once, so it carries the bias. */
        product(scratch, depth, groups, depth, w + point * depth * width, width, point == 1 ? bias : 0,
                0, 0, IDENTITY, sums + point * plane);
    }
    for (size g = 0; g < groups; g++) {
        float *y = out + g * made * width;
        for (size c = 0; c < width; c += LANES) {
            const float *m = sums + g * width + c;
            vec even = AT(m + plane) + AT(m + 2 * plane), odd = AT(m + plane) - AT(m + 2 * plane);
            AT(y + c) = AT(m) + even;
            if (made == 3) AT(y + width + c) = odd;
            AT(y + (made - 1) * width + c) = (made == 3 ? even : odd) - AT(m + 3 * plane);
        }
        if (add)
            for (size c = 0; c < made * width; c += LANES) AT(y + c) += AT(add + g * made * width + c);
        activate(y, made * width, activation, y);
    }
}

/* Steps an LSTM over packed sequences. `gates` comes in as the input products, [rows, 4 * width].
 * Step t has batches[t] rows, never more than the step before. `hidden` and `cell` are updated. */
void lstm(float *gates, const size *batches, size steps, const float *w, size width, float *hidden,
          float *cell, float *out) {
    for (size t = 0; t < steps; t++) {
        product(hidden, width, batches[t], width, w, 4 * width, 0, gates, 4 * width, IDENTITY, gates);
        for (size r = 0; r < batches[t]; r++, gates += 4 * width, out += width)
            for (size c = 0; c < width; c += LANES) {
                const float *g = gates + c;
                vec state = sigmoid(AT(g + width)) * AT(cell + r * width + c);
                state += sigmoid(AT(g)) * tangent(AT(g + 2 * width));
                AT(cell + r * width + c) = state;
                AT(out + c) = AT(hidden + r * width + c) = sigmoid(AT(g + 3 * width)) * tangent(state);
            }
    }
}

size lanes(void) { return LANES; }
