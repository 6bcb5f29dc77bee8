/* Single-threaded fp32 kernels for time-major activations, loaded by native.py through ctypes.
 *
 * With `[time, channels]` in memory, a convolution is a matrix product whose rows overlap. BLAS
 * forbids that, and torch cannot fuse ELU into a product, which is why this file exists.
 * A row's result never depends on where the row lies or on how many rows there are.
 *
 * Built once for each vector width: LANES is 8 for AVX2 and 16 for AVX-512. */
#ifdef __clang__
#define INTERLEAVED
#else
/* GCC would turn the short loops into memset and memcpy, which are slow to start. */
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#define INTERLEAVED __attribute__((noinline, optimize("schedule-insns")))
#endif
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define PANEL (2 * LANES)           /* outputs computed at once */
#define ROWS (LANES == 16 ? 12 : 6) /* rows computed at once: ROWS * 2 sums stay in registers */
#define DEPTH 256                   /* ROWS rows of this depth stay in L1 */
#define SPAN (DEPTH + 16)           /* not a power of two, which would put all rows in one cache set */
#define CACHED_WEIGHTS (LANES * 8192) /* floats that stay in L2 */
#define CACHED_VALUES 8192            /* of each array that passes between fused steps */
#define INLINE static inline __attribute__((always_inline))
#define AT(pointer) (*(vec *)(pointer))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef int64_t size;
enum { IDENTITY, ELU, GELU };

/* A convolution, as native.py prepares it. Output row r is made from `reach` floats at x + r * step. */
typedef struct {
    size step, reach, depth, width, activation;
    size winograd_taps; /* 0 for a plain product */
    const float *weights, *bias;
    const float *odd_weights; /* for a stride of 2 whose middle tap is left out of Winograd's form */
} conv;

/* Part of an input. Several, read one after another, spare copying them into one array. */
typedef struct {
    const float *values;
    size count;
} piece;

INLINE size least(size a, size b) { return a < b ? a : b; }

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
    vec shifted = y + rounder, r = y - (shifted - rounder), square = r * r;
    vec high = (r * 0.000154035244f + 0.00133907451f) * square + (r * 0.0096182375f + 0.0555035742f);
    *scale = (vec)((bits)shifted << 23);
    return (high * square + (r * 0.240226498f + 0.693147188f)) * r;
}

INLINE vec in_octaves(vec x) { return HIGHER(x * 1.44269504f, splat(-126.0f)); }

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

/* Four vectors at a time, interleaved by the compiler: each is one long chain of dependent steps. */
#define EACH(function)                                                                                  \
    for (; count >= 4 * LANES; count -= 4 * LANES, x += 4 * LANES, out += 4 * LANES) {                  \
        vec y[4];                                                                                       \
        _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) y[i] = function(AT(x + i * LANES));         \
        _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) AT(out + i * LANES) = y[i];                 \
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

/* out = x w + bias + add, for `rows` rows and one panel. `bias` and `add` may be null.
 * Meanwhile it fetches the two rows `ahead`, which a later call will need. */
INLINE void panel(const int rows, const float *x, size depth, const float *w, const float *bias,
                  const float *add, float *out, size step, const float *const *ahead) {
    vec left[ROWS], right[ROWS];
    for (int r = 0; r < rows; r++) left[r] = right[r] = (vec){0};
    for (size k = 0; k < depth;) {
        __builtin_prefetch(ahead[0] + k, 0, 2);
        __builtin_prefetch(ahead[1] + k, 0, 2);
        if (k < 16 * rows) {
            const float *carried = (add ? add : out) + k / 16 * step;
            __builtin_prefetch(carried);
            __builtin_prefetch(carried + PANEL - 1);
        }
#pragma GCC unroll 2
        for (size stop = least(k + 16, depth); k < stop; k++, w += PANEL) {
            vec a = AT(w), b = AT(w + LANES);
            for (int line = 0; line < PANEL; line += 16) __builtin_prefetch(w + 16 * PANEL + line);
            for (int r = 0; r < rows; r++) {
                left[r] += x[r * SPAN + k] * a;
                right[r] += x[r * SPAN + k] * b;
            }
        }
    }
    vec first = {0}, second = {0};
    if (bias) first = AT(bias), second = AT(bias + LANES);
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        vec a = left[r] + first, b = right[r] + second;
        if (add) a += AT(add + r * step), b += AT(add + r * step + LANES);
        AT(out + r * step) = a;
        AT(out + r * step + LANES) = b;
    }
}

/* A constant row count lets the compiler keep every sum in a register. */
static __attribute__((noinline)) void any_panel(int rows, const float *x, size depth, const float *w,
                                                const float *bias, const float *add, float *out, size step,
                                                const float *const *ahead) {
#define CASE(n) case n: panel(n, x, depth, w, bias, add, out, step, ahead); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if ROWS == 12
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif
    }
}

/* The left side of a product: row r is at x + r * step, plus `sign` times the floats `apart` from those. */
typedef struct {
    const float *x;
    size step, apart;
    float sign;
} input;

INLINE void gather(input in, const float *x, int rows, size depth, float *packed) {
    for (int r = 0; r < rows; r++, x += in.step, packed += SPAN) {
        size k = 0;
        if (in.sign)
            for (; k < depth; k += LANES) AT(packed + k) = AT(x + k) + in.sign * AT(x + in.apart + k);
        for (; k + LANES <= depth; k += LANES) AT(packed + k) = AT(x + k);
        for (; k + 4 <= depth; k += 4) _mm_store_ps(packed + k, _mm_loadu_ps(x + k));
        for (int rest = 0; rest < 3; rest++)
            if (k + rest < depth) packed[k + rest] = x[k + rest];
    }
}

/* out[rows, width] = activation(in w + bias + add). For each DEPTH rows, w is [width / PANEL, rows, PANEL].
 * `add` may be `out`. */
static void product(input in, size rows, size depth, const float *w, size width, const float *bias,
                    const float *add, size activation, float *out) {
    float packed[ROWS * SPAN] __attribute__((aligned(64)));
    /* With one group of rows no weight is used twice, so they are best read straight through. */
    size columns = rows <= ROWS ? width : CACHED_WEIGHTS / least(depth, DEPTH) / PANEL * PANEL;
    for (size first = 0; first < width; first += columns) {
        size last = least(first + columns, width);
        for (size k = 0; k < depth; k += DEPTH) {
            size part = least(depth - k, DEPTH);
            for (size r = 0; r < rows; r += ROWS) {
                int count = least(rows - r, ROWS), next = 0;
                const float *x = in.x + r * in.step + k, *carried = k ? out : add;
                gather(in, x, count, part, packed);
                for (size c = first; c < last; c += PANEL, next += in.sign ? 1 : 2) {
                    const float *row = x + (ROWS + next % ROWS) * in.step;
                    const float *ahead[2] = {row, row + (in.sign ? in.apart : in.step)};
                    any_panel(count, packed, part, w + k * width + c * part, k || !bias ? 0 : bias + c,
                              carried ? carried + r * width + c : 0, out + r * width + c, width, ahead);
                }
                size runs = columns < width ? count : 1; /* whole rows lie end to end */
                for (size i = 0; activation && k + part == depth && i < runs; i++) {
                    float *y = out + (r + i) * width + first;
                    apply(y, (last - first) * count / runs, activation, y);
                }
            }
        }
    }
}

/* How many rows to take at once: few, so that what passes between steps stays in cache, unless the
 * weights are too many to stay there too. */
static size rows_at_once(size rows, size width, size weights) {
    size block = 6 * ROWS;
    return weights > CACHED_WEIGHTS ? rows : least(rows, (CACHED_VALUES / width / block + 1) * block);
}

/* A convolution of 2 or 3 taps in 4 products where the plain form needs 6: Winograd's F(3, 2) and
 * F(2, 3) at the points 0, 1, -1 and infinity, whose transforms only add and subtract.
 * Each group reads 4 rows and writes 5 - taps. The weights are the 4 transformed ones. */
static void winograd(const conv *op, const float *x, size rows, const float *add, float *out, float *sums) {
    static const int plus[4] = {0, 1, 2, 1}, other[4] = {2, 2, 1, 3};
    size made = 5 - op->winograd_taps, width = op->width, groups = rows / made, plane = groups * width;
    for (int point = 0; point < 4; point++) {
        input in = {x + plus[point] * op->step, made * op->step, (other[point] - plus[point]) * op->step,
                    point == 1 ? 1.0f : -1.0f};
        /* The second product enters every output once, so it carries the bias. */
        product(in, groups, op->depth, op->weights + point * op->depth * width, width,
                point == 1 ? op->bias : 0, 0, IDENTITY, sums + point * plane);
    }
    for (size g = 0; g < groups; g++) {
        for (size c = 0; c < width; c += LANES) {
            const float *m = sums + g * width + c;
            vec even = AT(m + plane) + AT(m + 2 * plane), odd = AT(m + plane) - AT(m + 2 * plane);
            vec y[3] = {AT(m) + even, odd, even - AT(m + 3 * plane)};
            if (made == 2) y[1] -= AT(m + 3 * plane);
            for (size i = 0, at = g * made * width + c; i < 3 && i < made; i++, at += width) {
                if (add) y[i] += AT(add + at);
                AT(out + at) = y[i];
            }
        }
        size done = g % 4 + 1;
        if (done == 4 || g + 1 == groups) {
            float *y = out + (g + 1 - done) * made * width;
            apply(y, done * made * width, op->activation, y);
        }
    }
}

static void run(const conv *op, const float *x, size rows, const float *add, float *out, float *scratch) {
    input plain = {x, op->step}, odd = {x + op->depth, op->step};
    if (!op->winograd_taps) {
        product(plain, rows, op->depth, op->weights, op->width, op->bias, add, op->activation, out);
        return;
    }
    if (op->odd_weights) product(odd, rows, op->depth, op->odd_weights, op->width, 0, add, IDENTITY, out);
    winograd(op, x, rows, op->odd_weights ? out : add, out, scratch);
}

/* The input of some output rows: in place if it lies in one piece, else copied to `buffer`. */
static const float *input_of(const conv *op, const piece *x, size first, size rows, float *buffer) {
    size start = first * op->step, count = (rows - 1) * op->step + op->reach;
    for (; start >= x->count; x++) start -= x->count;
    if (start + count <= x->count) return x->values + start;
    for (size done = 0, part; done < count; done += part, start = 0, x++) {
        part = least(x->count - start, count - done);
        memcpy(buffer + done, x->values + start, part * sizeof(float));
    }
    return buffer;
}

void activate(const float *x, size count, size activation, float *out) {
    unsigned mode = flush_subnormals();
    apply(x, count, activation, out);
    _mm_setcsr(mode);
}

/* out[rows, width] = activation(conv(x) + add). `scratch` holds as many floats as x, plus twice `out`. */
void convolve(const conv *op, const piece *x, size rows, const float *add, float *out, float *scratch) {
    unsigned mode = flush_subnormals();
    size width = op->width, block = rows_at_once(rows, width, (op->winograd_taps ? 4 : 1) * op->depth * width);
    for (size r = 0; r < rows; r += block) {
        size count = least(rows - r, block);
        const float *in = input_of(op, x, r, count, scratch + 2 * block * width);
        run(op, in, count, add ? add + r * width : 0, out + r * width, scratch);
    }
    _mm_setcsr(mode);
}

/* SEANet's residual block: widen(narrow(elu(x)), add = shortcut(x)), where `shortcut` may be null.
 * `scratch` holds twice as many floats as x, plus 3 * rows * narrow->width. */
void residual(const conv *narrow, const conv *widen, const conv *shortcut, const piece *x, size rows,
              size centre, float *out, float *scratch) {
    unsigned mode = flush_subnormals();
    size width = widen->width, block = rows_at_once(rows, width, 3 * width * width);
    size read = (block - 1) * width + narrow->reach;
    float *activated = scratch + read, *inner = activated + read, *rest = inner + block * narrow->width;
    for (size r = 0; r < rows; r += block, out += block * width) {
        size count = least(rows - r, block);
        const float *in = input_of(narrow, x, r, count, scratch), *skipped = in + centre * width;
        apply(in, (count - 1) * width + narrow->reach, ELU, activated);
        run(narrow, activated, count, 0, inner, rest);
        if (shortcut) run(shortcut, skipped, count, 0, out, 0);
        run(widen, inner, count, shortcut ? out : skipped, out, 0);
    }
    _mm_setcsr(mode);
}

/* Steps an LSTM over packed sequences. `gates` comes in as the input products, [rows, 4 * width].
 * Step t has batches[t] rows, never more than the step before. `hidden` and `cell` are updated. */
void lstm(float *gates, const size *batches, size steps, const float *w, size width, float *hidden,
          float *cell, float *out) {
    unsigned mode = flush_subnormals();
    for (size t = 0; t < steps; t++) {
        product((input){hidden, width}, batches[t], width, w, 4 * width, 0, gates, IDENTITY, gates);
        for (size r = 0; r < batches[t]; r++, gates += 4 * width, out += width)
            for (size c = 0; c < width; c += LANES) {
                const float *g = gates + c;
                vec state = sigmoid(AT(g + width)) * AT(cell + r * width + c);
                state += sigmoid(AT(g)) * tangent(AT(g + 2 * width));
                AT(cell + r * width + c) = state;
                AT(out + c) = AT(hidden + r * width + c) = sigmoid(AT(g + 3 * width)) * tangent(state);
            }
    }
    _mm_setcsr(mode);
}

size lanes(void) { return LANES; }
size depth_block(void) { return DEPTH; }
