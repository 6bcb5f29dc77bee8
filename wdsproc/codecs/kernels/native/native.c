/* Single-threaded fp32 kernels for time-major activations, which library.py loads through ctypes.
 *
 * With `[time, channels]` in memory, a convolution is a matrix product whose rows overlap. BLAS
 * forbids that, and torch cannot fuse ELU into a product, which is why this file exists.
 *
 * Python calls the functions that are not static, which end this file, attention.h and smooth_snake.h.
 * Each that takes `scratch` is called twice. Given a null pointer, it only returns how many floats of scratch
 * space it needs. The headers build on each other: vectors.h, then products.h, then the rest.
 *
 * The file is built once for each vector width: LANES is 8 floats for AVX2 and 16 for AVX-512. */
#include "attention.h"
#include "channelwise.h"
#include "points.h"
#include "products.h"
#include "smooth_snake.h"

#include <string.h>

#define CACHED_VALUES 2048 /* Each array that passes between the steps of a block has about so many floats. */

/* The plan of `NativeConv` in conv.py. Output row r is made from the `reach` floats at x + r * step. */
typedef struct {
    size step;
    size reach;
    size depth;                /* the terms of one product: `reach` for a plain one, else those of a wide tap */
    size width;                /* the output channels, a multiple of LANES */
    size activation;
    size winograd_taps;        /* 2 or 3 for Winograd's form at 4 points, and otherwise 0 */
    const float *weights;      /* a packed [depth, width] for each product */
    const float *bias;         /* [width], or null */
    const float *odd_weights;  /* the middle one of 3 taps at stride 2, which Winograd's form leaves out */
    const winograd_form *form; /* Winograd's form at 6 or 7 points, or null */
} conv;

/* The plan of `NativeResidual` in conv.py, which is SEANet's residual block:
 * widen(narrow(elu(y)), add = shortcut(x)), where y = first(x). */
typedef struct {
    const conv *first; /* If this is null, y is x. */
    const conv *narrow;
    const conv *widen;
    const conv *shortcut; /* If this is null, y is added. */
    size centre;          /* the tap of `narrow` whose input row the skip connection adds */
} residual_block;

/* The plan of `NativeSnakeUnit` in snake.py, which is the residual unit of SNAC and DAC:
 * after(x + mix(between(dense(before(x))))). */
typedef struct {
    const channel_filter *before;
    const channel_filter *between;
    const channel_filter *after; /* This may be null. */
    const conv *dense;           /* If this is null, `between` begins with a depthwise convolution. */
    const conv *mix;
    size extra_rows; /* The input has so many more rows than the output. */
    size block_rows; /* how many output rows to compute at a time */
} snake_unit;

/* A stretch of an input. An input is an array of segments, which spares copying them into one place. */
typedef struct {
    const float *values;
    size count;
} segment;

/* Counts the output rows that 4 input rows give in Winograd's form at 4 points. A plain product gives 1. */
INLINE size count_group_rows(const conv *op) { return op->winograd_taps ? 5 - op->winograd_taps : 1; }

/* Counts the weights of a plain product, or of Winograd's form at 4 points. */
INLINE size count_weights(const conv *op) { return (op->winograd_taps ? 4 : 1) * op->depth * op->width; }

/* Tells whether the weights stay in cache, or end in part of a panel, which only `multiply_cached` takes. */
INLINE int suits_cached_product(const conv *op) {
    size products = op->form            ? op->form->points + op->form->second_part_points
                    : op->winograd_taps ? 4
                                        : 1;
    return products * op->depth * op->width <= CACHED_WEIGHTS || op->width % PANEL;
}

/* Mixes each group's 4 input rows into points[4, groups, depth], whose rows lie `point_step` apart. */
static void mix_into_four_points(const conv *op, const float *x, size groups, size point_step, float *points) {
    const size step = op->step;
    const size depth = op->depth;
    const size plane = groups * point_step;
    const size group_step = count_group_rows(op) * step;
    for (size group = 0; group < groups; group++, x += group_step, points += point_step) {
        for (size k = 0; k < depth; k += LANES) {
            vec row_0 = VEC_AT(x + k);
            vec row_1 = VEC_AT(x + step + k);
            vec row_2 = VEC_AT(x + 2 * step + k);
            vec row_3 = VEC_AT(x + 3 * step + k);
            VEC_AT(points + k) = row_0 - row_2;
            VEC_AT(points + plane + k) = row_1 + row_2;
            VEC_AT(points + 2 * plane + k) = row_2 - row_1;
            VEC_AT(points + 3 * plane + k) = row_1 - row_3;
        }
    }
}

/* Mixes sums[4, groups, width] into out[groups * group_rows, width], with `add` and the activation. */
INLINE void mix_from_four_points(const int group_rows, const conv *op, const float *sums, size groups,
                                 const float *add, float *out) {
    const size width = op->width;
    const size plane = groups * width;
    for (size group = 0; group < groups; group++) {
        for (size c = 0; c < width; c += LANES) {
            const float *sum = sums + group * width + c;
            vec even = VEC_AT(sum + plane) + VEC_AT(sum + 2 * plane);
            vec odd = VEC_AT(sum + plane) - VEC_AT(sum + 2 * plane);
            vec y[3] = {VEC_AT(sum) + even, odd, even - VEC_AT(sum + 3 * plane)};
            if (group_rows == 2) y[1] -= VEC_AT(sum + 3 * plane); /* The last output gets the last point. */
            UNROLLED for (int i = 0; i < group_rows; i++) {
                size offset = (group * group_rows + i) * width + c;
                if (add) y[i] += VEC_AT(add + offset);
                VEC_AT(out + offset) = y[i];
            }
        }
        /* The activation runs on 4 groups at a time, while they are in cache. */
        size pending = group % 4 + 1;
        if (op->activation && (pending == 4 || group + 1 == groups)) {
            float *y = out + (group + 1 - pending) * group_rows * width;
            apply_activation(y, pending * group_rows * width, op->activation, y);
        }
    }
}

/* Computes a convolution of 2 or 3 taps in 4 products where the plain form needs 6. This is Winograd's
 * F(3, 2) or F(2, 3) at the points 0, 1, -1 and infinity, whose transforms only add and subtract.
 * Each group reads 4 rows and writes 5 - taps rows. The weights are the 4 transformed ones. */
static void convolve_at_four_points(const conv *op, const float *x, size rows, const float *add, float *out,
                                    float *scratch, prefetch_ranges *prefetch) {
    /* Each point is its `first_row` minus its `other_row`, except that point 1 is their sum. */
    static const int first_row[4] = {0, 1, 2, 1};
    static const int other_row[4] = {2, 2, 1, 3};
    size group_rows = count_group_rows(op);
    size groups = rows / group_rows;
    size point_step = op->depth + LINE;
    float *sums = take_scratch(&scratch, 4 * groups * op->width); /* [4, groups, width] */
    if (prefetch) mix_into_four_points(op, x, groups, point_step, scratch);
    for (int point = 0; point < 4; point++) {
        product p = {
            .x = scratch + point * groups * point_step,
            .step = point_step,
            .rows = groups,
            .depth = op->depth,
            .weights = op->weights + point * op->depth * op->width,
            .width = op->width,
            .bias = point == 1 ? op->bias : 0, /* The product of point 1 enters every output once. */
            .out = sums + point * groups * op->width,
        };
        if (prefetch) {
            multiply_cached(&p, prefetch);
        } else { /* This product forms the point itself, from two rows, as it packs them. */
            p.x = x + first_row[point] * op->step;
            p.step = group_rows * op->step;
            multiply_many_rows(&p, point == 1 ? 1.0f : -1.0f, (other_row[point] - first_row[point]) * op->step);
        }
    }
    if (group_rows == 2) {
        mix_from_four_points(2, op, sums, groups, add, out);
    } else {
        mix_from_four_points(3, op, sums, groups, add, out);
    }
}

/* Computes out[rows, width] = activation(conv(x) + add), in the form that the plan names.
 * With `prefetch`, the rows are a small block that is in cache. */
static void convolve_block(const conv *op, const float *x, size rows, const float *add, float *out,
                           float *scratch, prefetch_ranges *prefetch) {
    product p = {
        .x = x,
        .step = op->step,
        .rows = rows,
        .depth = op->depth,
        .weights = op->weights,
        .width = op->width,
        .bias = op->bias,
        .add = add,
        .activation = op->activation,
        .out = out,
    };
    if (!suits_cached_product(op)) prefetch = 0;
    if (op->odd_weights) {
        product odd_rows = {
            .x = x + op->depth,
            .step = op->step,
            .rows = rows,
            .depth = op->depth,
            .weights = op->odd_weights,
            .width = op->width,
            .bias = 0,
            .add = add,
            .out = out,
        };
        if (prefetch) {
            multiply_cached(&odd_rows, prefetch);
        } else {
            multiply_many_rows(&odd_rows, 0, 0);
        }
        p.add = out;
    }
    if (op->form) {
        convolve_in_form(op->form, &p, scratch, prefetch);
    } else if (op->winograd_taps) {
        convolve_at_four_points(op, x, rows, p.add, out, scratch, prefetch);
    } else if (prefetch) {
        multiply_cached(&p, prefetch);
    } else {
        multiply_many_rows(&p, 0, 0);
    }
}

/* Returns `count` floats of an input, from `start` on. If they lie in one segment, they stay where they are.
 * Otherwise they are copied to `buffer`. */
static const float *read_input(const segment *x, size start, size count, float *buffer) {
    for (; start >= x->count; x++) start -= x->count;
    if (start + count <= x->count) return x->values + start;
    for (size copied = 0, length; copied < count; copied += length, start = 0, x++) {
        length = min_of(x->count - start, count - copied);
        memcpy(buffer + copied, x->values + start, length * sizeof(float));
    }
    return buffer;
}

/* Chooses how many rows to take at once: few, so that what passes between steps stays in cache.
 *
 * It returns 0, for all rows at once, if the weights are too many to stay in cache too. Only a small block
 * can end in part of a panel, so a width that does always gets one. */
static size choose_small_block(const conv *op, size width, size weights) {
    if (op->form) return op->form->block_rows;
    if (weights > CACHED_WEIGHTS && op->width % PANEL == 0 && width % PANEL == 0) return 0;
    return round_up(CACHED_VALUES / width + 1, count_group_rows(op) * TALL_ROWS);
}

/* Counts the floats of scratch space that `convolve_block` needs. */
static size scratch_for_block(const conv *op, size rows, int is_small_block) {
    if (op->form) return scratch_for_form(op->form, rows, op->depth, op->width);
    size sum_floats = op->width;
    size point_floats = is_small_block ? op->depth + LINE : 0;
    return op->winograd_taps ? 4 * rows / count_group_rows(op) * (sum_floats + point_floats) + LINE : 0;
}

/* Writes the activation of x[count] to out[count]. */
void activate(const float *x, size count, size activation, float *out) {
    unsigned old_mode = flush_subnormals();
    apply_activation(x, count, activation, out);
    _mm_setcsr(old_mode);
}

/* Computes out[rows, width] = activation(conv(x) + add), a block of rows at a time. `add` may be null. */
size convolve(const conv *op, const segment *x, size rows, const float *add, float *out, float *scratch) {
    size width = op->width;
    size small_block = choose_small_block(op, width, count_weights(op));
    size block_rows = small_block ? small_block : rows;
    size max_input = (block_rows - 1) * op->step + op->reach;
    if (!scratch) return max_input + LINE + scratch_for_block(op, block_rows, small_block > 0);

    unsigned old_mode = flush_subnormals();
    float *joined = take_scratch(&scratch, max_input);
    for (size r = 0; r < rows; r += block_rows, out += block_rows * width) {
        size count = min_of(rows - r, block_rows);
        size input_floats = (count - 1) * op->step + op->reach;
        const float *in = read_input(x, r * op->step, input_floats, joined);
        /* The next block's input and this block's output are prefetched, here and in the functions below. */
        prefetch_ranges ranges = {
            .next = {in + input_floats, out},
            .end = {in + input_floats + max_input, out + count * width},
        };
        convolve_block(op, in, count, add ? add + r * width : 0, out, scratch, small_block ? &ranges : 0);
    }
    _mm_setcsr(old_mode);
    return 0;
}

/* Computes out[rows, width] from x[rows + taps - 1, channels]. Each block of rows goes through all layers. */
size residual(const residual_block *op, const segment *x, size rows, float *out, float *scratch) {
    const conv *first = op->first;
    const conv *narrow = op->narrow;
    size width = op->widen->width;
    size channels = first ? first->step : width;
    size extra_rows = narrow->reach / width - 1;
    size small_block = choose_small_block(narrow, width, 3 * width * width);
    size block_rows = small_block ? small_block : rows;
    size y_floats = (block_rows + extra_rows) * width;
    if (!scratch) {
        return (block_rows + extra_rows) * channels + 2 * y_floats + block_rows * narrow->width + 4 * LINE +
               scratch_for_block(narrow, block_rows, small_block > 0);
    }

    unsigned old_mode = flush_subnormals();
    float *joined = take_scratch(&scratch, (block_rows + extra_rows) * channels);
    float *first_out = take_scratch(&scratch, first ? y_floats : 0);
    float *activated = take_scratch(&scratch, y_floats);
    float *hidden = take_scratch(&scratch, block_rows * narrow->width);
    for (size r = 0; r < rows; r += block_rows, out += block_rows * width) {
        size count = min_of(rows - r, block_rows);
        size input_floats = (count + extra_rows) * channels;
        const float *in = read_input(x, r * channels, input_floats, joined);
        const float *y = first ? first_out : in;
        prefetch_ranges ranges = {
            .next = {in + input_floats, out},
            .end = {in + 2 * input_floats, out + count * width},
        };
        prefetch_ranges *prefetch = small_block ? &ranges : 0;
        if (first) convolve_block(first, in, count + extra_rows, 0, first_out, 0, prefetch);
        apply_activation(y, (count + extra_rows) * width, ELU, activated);
        convolve_block(narrow, activated, count, 0, hidden, scratch, prefetch);
        if (op->shortcut) convolve_block(op->shortcut, in + op->centre * channels, count, 0, out, 0, prefetch);
        convolve_block(op->widen, hidden, count, op->shortcut ? out : y + op->centre * width, out, 0, prefetch);
    }
    _mm_setcsr(old_mode);
    return 0;
}

/* Computes out[rows, width] of a depthwise convolution, a Snake, or both. */
void channelwise(const channel_filter *op, const float *x, size rows, float *out) {
    unsigned old_mode = flush_subnormals();
    apply_filter(op, x, rows, out);
    _mm_setcsr(old_mode);
}

/* Computes out[rows, width] from x[rows + extra_rows, width]. Each block of rows goes through all layers. */
size unit(const snake_unit *op, const segment *x, size rows, float *out, float *scratch) {
    const size width = op->mix->width;
    const size extra_rows = op->extra_rows;
    const size block_rows = op->block_rows;
    const size max_input = (block_rows + extra_rows) * width;
    if (!scratch) {
        return 2 * max_input + block_rows * width + 3 * LINE +
               (op->dense ? scratch_for_block(op->dense, block_rows, 1) : 0);
    }

    unsigned old_mode = flush_subnormals();
    float *joined = take_scratch(&scratch, max_input);
    float *activated = take_scratch(&scratch, max_input);
    float *hidden = take_scratch(&scratch, block_rows * width);
    for (size r = 0; r < rows; r += block_rows, out += block_rows * width) {
        size count = min_of(rows - r, block_rows);
        size input_floats = (count + extra_rows) * width;
        size reused = r ? extra_rows * width : 0; /* The block before has put these through the first Snake. */
        const float *in = read_input(x, r * width, input_floats, joined);
        prefetch_ranges ranges = {
            .next = {in + input_floats, out},
            .end = {in + input_floats + block_rows * width, out + count * width},
        };
        memmove(activated, activated + block_rows * width, reused * sizeof(float));
        apply_filter(op->before, in + reused, (input_floats - reused) / width, activated + reused);
        if (op->dense) convolve_block(op->dense, activated, count, 0, hidden, scratch, &ranges);
        apply_filter(op->between, op->dense ? hidden : activated, count, hidden);
        convolve_block(op->mix, hidden, count, in + extra_rows / 2 * width, out, 0, &ranges);
        if (op->after) apply_filter(op->after, out, count, out);
    }
    _mm_setcsr(old_mode);
    return 0;
}

/* Steps one direction of an LSTM over packed sequences, and writes out[rows, width].
 *
 * gates[rows, 4 * width] comes in as the input products, in torch's order: input, forget, candidate, output.
 * Step t has batch_sizes[t] rows, never more than the step before. The states hidden[clips, width], whose
 * rows lie `hidden_step` apart, and cells[clips, width] are updated. */
void lstm(float *gates, const size *batch_sizes, size steps, const float *weights, size width, float *hidden,
          size hidden_step, float *cells, float *out) {
    unsigned old_mode = flush_subnormals();
    for (size t = 0; t < steps; t++) {
        product p = {
            .x = hidden,
            .step = hidden_step,
            .rows = batch_sizes[t],
            .depth = width,
            .weights = weights,
            .width = 4 * width,
            .add = gates,
            .out = gates,
        };
        if (p.rows > ROWS) {
            multiply_few_rows(&p);
        } else { /* With so few rows, this product uses each weight once, and prefetches it straight to L1. */
            multiply_many_rows(&p, 0, 0);
        }
        for (size r = 0; r < batch_sizes[t]; r++, gates += 4 * width, out += width) {
            for (size c = 0; c < width; c += LANES) {
                const float *gate = gates + c;
                vec cell = sigmoid(VEC_AT(gate + width)) * VEC_AT(cells + r * width + c);
                cell += sigmoid(VEC_AT(gate)) * vec_tanh(VEC_AT(gate + 2 * width));
                VEC_AT(cells + r * width + c) = cell;
                VEC_AT(out + c) = VEC_AT(hidden + r * hidden_step + c) =
                    sigmoid(VEC_AT(gate + 3 * width)) * vec_tanh(cell);
            }
        }
    }
    _mm_setcsr(old_mode);
}

/* Returns the revision of these functions' arguments, which must equal _REVISION in library.py. */
size revision(void) { return 5; }

/* These tell Python how to pack the weights for this build. */
size lanes(void) { return LANES; }
size panel(void) { return PANEL; }
size depth_block(void) { return DEPTH; }
