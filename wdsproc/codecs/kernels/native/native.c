/* Single-threaded fp32 kernels for time-major activations, loaded by library.py through ctypes.
 *
 * With `[time, channels]` in memory, a convolution is a matrix product whose rows overlap. BLAS
 * forbids that, and torch cannot fuse ELU into a product, which is why this file exists.
 *
 * Built once for each vector width: LANES is 8 for AVX2 and 16 for AVX-512. */
#include "attention.h"
#include "channelwise.h"
#include "points.h"
#include "products.h"

#include <string.h>

#define CACHED_VALUES 2048 /* of each array that passes between the steps of a block */

/* A convolution, as conv.py prepares it. Output row r is made from `reach` floats at x + r * step. */
typedef struct {
    size step, reach, depth, width, activation;
    size winograd_taps; /* 0 for a plain product */
    const float *weights, *bias;
    const float *odd_weights; /* for a stride of 2 whose middle tap is left out of Winograd's form */
    const form *form;         /* in place of the 4 points of `winograd_taps` */
} conv;

/* SEANet's residual block: widen(narrow(elu(y)), add = shortcut(x)), where y = first(x).
 * Without `first`, y is x. Without `shortcut`, y is added. `centre` is the tap under which that passes. */
typedef struct {
    const conv *first, *narrow, *widen, *shortcut;
    size centre;
} residual_block;

/* The residual unit of SNAC and DAC: after(x + mix(between(dense(before(x))))), `block` rows at a time.
 * `dense` and `after` may be null. If `dense` is, `between` holds a depthwise convolution. */
typedef struct {
    const channel_filter *before, *between, *after;
    const conv *dense, *mix;
    size extra, block;
} snake_unit;

/* Part of an input. Several, read one after another, spare copying them into one array. */
typedef struct {
    const float *values;
    size count;
} piece;

INLINE size group_of(const conv *op) { return op->winograd_taps ? 5 - op->winograd_taps : 1; }
INLINE size weights_of(const conv *op) { return (op->winograd_taps ? 4 : 1) * op->depth * op->width; }

INLINE int in_cache(const conv *op) {
    size planes = op->form ? op->form->points + op->form->second_points : op->winograd_taps ? 4 : 1;
    return planes * op->depth * op->width <= CACHED_WEIGHTS || op->width % PANEL;
}

/* The four inputs of Winograd's products, as planes whose rows are `span` apart. */
static void to_points(const conv *op, const float *x, size groups, size span, float *points) {
    const size step = op->step, depth = op->depth, plane = groups * span, stride = group_of(op) * step;
    for (size g = 0; g < groups; g++, x += stride, points += span) {
        for (size k = 0; k < depth; k += LANES) {
            vec a = AT(x + k), b = AT(x + step + k), c = AT(x + 2 * step + k), d = AT(x + 3 * step + k);
            AT(points + k) = a - c;
            AT(points + plane + k) = b + c;
            AT(points + 2 * plane + k) = c - b;
            AT(points + 3 * plane + k) = b - d;
        }
    }
}

INLINE void from_points(const int made, const conv *op, const float *sums, size groups, const float *add,
                        float *out) {
    const size width = op->width, plane = groups * width;
    for (size g = 0; g < groups; g++) {
        for (size c = 0; c < width; c += LANES) {
            const float *m = sums + g * width + c;
            vec even = AT(m + plane) + AT(m + 2 * plane), odd = AT(m + plane) - AT(m + 2 * plane);
            vec y[3] = {AT(m) + even, odd, even - AT(m + 3 * plane)};
            if (made == 2) y[1] -= AT(m + 3 * plane);
            UNROLLED for (int i = 0; i < made; i++) {
                size at = (g * made + i) * width + c;
                if (add) y[i] += AT(add + at);
                AT(out + at) = y[i];
            }
        }
        size done = g % 4 + 1;
        if (op->activation && (done == 4 || g + 1 == groups)) {
            float *y = out + (g + 1 - done) * made * width;
            apply(y, done * made * width, op->activation, y);
        }
    }
}

/* A convolution of 2 or 3 taps in 4 products where the plain form needs 6: Winograd's F(3, 2) and
 * F(2, 3) at the points 0, 1, -1 and infinity, whose transforms only add and subtract.
 * Each group reads 4 rows and writes 5 - taps. The weights are the 4 transformed ones. */
static void winograd(const conv *op, const float *x, size rows, const float *add, float *out, float *scratch,
                     upcoming *next) {
    static const int plus[4] = {0, 1, 2, 1}, other[4] = {2, 2, 1, 3};
    size made = group_of(op), groups = rows / made, span = op->depth + LINE;
    float *sums = take(&scratch, 4 * groups * op->width);
    if (next) to_points(op, x, groups, span, scratch);
    for (int point = 0; point < 4; point++) {
        product p = {
            scratch + point * groups * span, span, groups, op->depth,
            op->weights + point * op->depth * op->width, op->width,
            .bias = point == 1 ? op->bias : 0, /* the second product enters every output once */
            .out = sums + point * groups * op->width,
        };
        if (next) {
            near_product(&p, next);
        } else { /* this one forms the point itself, from two rows, as it gathers them */
            p.x = x + plus[point] * op->step, p.step = made * op->step;
            large_product(&p, point == 1 ? 1.0f : -1.0f, (other[point] - plus[point]) * op->step);
        }
    }
    if (made == 2) from_points(2, op, sums, groups, add, out);
    else from_points(3, op, sums, groups, add, out);
}

/* With `next`, the rows are a block that is in cache. */
static void run(const conv *op, const float *x, size rows, const float *add, float *out, float *scratch,
                upcoming *next) {
    product p = {x, op->step, rows, op->depth, op->weights, op->width, op->bias, add, op->activation, out};
    if (!in_cache(op)) next = 0;
    if (op->odd_weights) {
        product odd = {x + op->depth, op->step, rows, op->depth, op->odd_weights, op->width, 0, add, .out = out};
        next ? near_product(&odd, next) : large_product(&odd, 0, 0);
        p.add = out;
    }
    if (op->form) in_form(op->form, &p, scratch, next);
    else if (op->winograd_taps) winograd(op, x, rows, p.add, out, scratch, next);
    else next ? near_product(&p, next) : large_product(&p, 0, 0);
}

/* Some floats of an input: in place if they lie in one piece, else copied to `buffer`. */
static const float *part_of(const piece *x, size start, size count, float *buffer) {
    for (; start >= x->count; x++) start -= x->count;
    if (start + count <= x->count) return x->values + start;
    for (size done = 0, part; done < count; done += part, start = 0, x++) {
        part = least(x->count - start, count - done);
        memcpy(buffer + done, x->values + start, part * sizeof(float));
    }
    return buffer;
}

/* How many rows to take at once: few, so that what passes between steps stays in cache, or 0 for all,
 * if the weights are too many to stay there too. Only a small block can end in part of a panel. */
static size rows_at_once(const conv *op, size width, size weights) {
    if (op->form) return op->form->block;
    if (weights > CACHED_WEIGHTS && op->width % PANEL == 0 && width % PANEL == 0) return 0;
    return rounded_up(CACHED_VALUES / width + 1, group_of(op) * TALL);
}

/* How many floats `run` needs to work in. */
static size room_for(const conv *op, size rows, int near) {
    if (op->form) return room_for_points(op->form, rows, op->depth, op->width);
    size sums = op->width, points = near ? op->depth + LINE : 0;
    return op->winograd_taps ? 4 * rows / group_of(op) * (sums + points) + LINE : 0;
}

void activate(const float *x, size count, size activation, float *out) {
    unsigned mode = flush_subnormals();
    apply(x, count, activation, out);
    _mm_setcsr(mode);
}

/* out[rows, width] = activation(conv(x) + add). Without `scratch`, only says how many floats that needs. */
size convolve(const conv *op, const piece *x, size rows, const float *add, float *out, float *scratch) {
    size width = op->width, few = rows_at_once(op, width, weights_of(op)), block = few ? few : rows;
    size most = (block - 1) * op->step + op->reach;
    if (!scratch) return most + LINE + room_for(op, block, few > 0);
    unsigned mode = flush_subnormals();
    float *joined = take(&scratch, most);
    for (size r = 0; r < rows; r += block, out += block * width) {
        size count = least(rows - r, block), read = (count - 1) * op->step + op->reach;
        const float *in = part_of(x, r * op->step, read, joined);
        upcoming next = {{in + read, out}, {in + read + most, out + count * width}};
        run(op, in, count, add ? add + r * width : 0, out, scratch, few ? &next : 0);
    }
    _mm_setcsr(mode);
    return 0;
}

/* `scratch` is as for `convolve`. */
size residual(const residual_block *op, const piece *x, size rows, float *out, float *scratch) {
    const conv *first = op->first, *narrow = op->narrow;
    size width = op->widen->width, channels = first ? first->step : width, extra = narrow->reach / width - 1;
    size few = rows_at_once(narrow, width, 3 * width * width), block = few ? few : rows;
    size most = (block + extra) * width;
    if (!scratch)
        return (block + extra) * channels + 2 * most + block * narrow->width + 4 * LINE +
               room_for(narrow, block, few > 0);
    unsigned mode = flush_subnormals();
    float *joined = take(&scratch, (block + extra) * channels), *made = take(&scratch, first ? most : 0);
    float *activated = take(&scratch, most), *inner = take(&scratch, block * narrow->width);
    for (size r = 0; r < rows; r += block, out += block * width) {
        size count = least(rows - r, block), read = (count + extra) * channels;
        const float *in = part_of(x, r * channels, read, joined), *y = first ? made : in;
        upcoming later = {{in + read, out}, {in + 2 * read, out + count * width}}, *next = few ? &later : 0;
        if (first) run(first, in, count + extra, 0, made, 0, next);
        apply(y, (count + extra) * width, ELU, activated);
        run(narrow, activated, count, 0, inner, scratch, next);
        if (op->shortcut) run(op->shortcut, in + op->centre * channels, count, 0, out, 0, next);
        run(op->widen, inner, count, op->shortcut ? out : y + op->centre * width, out, 0, next);
    }
    _mm_setcsr(mode);
    return 0;
}

void channelwise(const channel_filter *op, const float *x, size rows, float *out) {
    unsigned mode = flush_subnormals();
    filter(op, x, rows, out);
    _mm_setcsr(mode);
}

/* `scratch` is as for `convolve`. */
size unit(const snake_unit *op, const piece *x, size rows, float *out, float *scratch) {
    const size width = op->mix->width, extra = op->extra, block = op->block, most = (block + extra) * width;
    if (!scratch) return 2 * most + block * width + 3 * LINE + (op->dense ? room_for(op->dense, block, 1) : 0);
    unsigned mode = flush_subnormals();
    float *joined = take(&scratch, most), *activated = take(&scratch, most), *inner = take(&scratch, block * width);
    for (size r = 0; r < rows; r += block, out += block * width) {
        size count = least(rows - r, block), read = (count + extra) * width, known = r ? extra * width : 0;
        const float *in = part_of(x, r * width, read, joined);
        upcoming next = {{in + read, out}, {in + read + block * width, out + count * width}};
        memmove(activated, activated + block * width, known * sizeof(float));
        filter(op->before, in + known, (read - known) / width, activated + known);
        if (op->dense) run(op->dense, activated, count, 0, inner, scratch, &next);
        filter(op->between, op->dense ? inner : activated, count, inner);
        run(op->mix, inner, count, in + extra / 2 * width, out, 0, &next);
        if (op->after) filter(op->after, out, count, out);
    }
    _mm_setcsr(mode);
    return 0;
}

/* Steps an LSTM over packed sequences. `gates` comes in as the input products, [rows, 4 * width].
 * Step t has batches[t] rows, never more than the step before. `hidden`, whose rows are `step` apart,
 * and the cells' `memory` are updated. */
void lstm(float *gates, const size *batches, size steps, const float *w, size width, float *hidden, size step,
          float *memory, float *out) {
    unsigned mode = flush_subnormals();
    for (size t = 0; t < steps; t++) {
        product p = {hidden, step, batches[t], width, w, 4 * width, .add = gates, .out = gates};
        if (p.rows > ROWS) short_product(&p);
        else large_product(&p, 0, 0); /* which uses each weight once, and fetches it straight to L1 */
        for (size r = 0; r < batches[t]; r++, gates += 4 * width, out += width)
            for (size c = 0; c < width; c += LANES) {
                const float *g = gates + c;
                vec state = sigmoid(AT(g + width)) * AT(memory + r * width + c);
                state += sigmoid(AT(g)) * tangent(AT(g + 2 * width));
                AT(memory + r * width + c) = state;
                AT(out + c) = AT(hidden + r * step + c) = sigmoid(AT(g + 3 * width)) * tangent(state);
            }
    }
    _mm_setcsr(mode);
}

size revision(void) { return 4; } /* of these functions' arguments, as library.py expects */
size lanes(void) { return LANES; }
size panel(void) { return PANEL; }
size depth_block(void) { return DEPTH; }
