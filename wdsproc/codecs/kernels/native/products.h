/* Matrix products, in three loop orders for three ways of missing the cache:
 *
 *   multiply_cached     the rows and the weights are in cache already
 *   multiply_many_rows  many rows stream past a block of weights that stays in cache
 *   multiply_few_rows   many weights stream past a few rows that stay in cache
 *
 * Each cuts the product into micro-tiles, whose sums stay in registers. All three add up in the same order,
 * so a row's result never depends on which one runs, on where the row lies, or on how many rows there are. */
#pragma once
#include "vectors.h"

#define ROWS 6                        /* the rows of a micro-tile */
#define VECTORS (LANES / 4)           /* its vectors of outputs, so that ROWS * VECTORS sums fit the registers */
#define PANEL (VECTORS * LANES)       /* its columns; the weights are packed in panels of this width */
#define TALL_ROWS (2 * ROWS)          /* its rows where a panel is half as wide, or less */
#define DEPTH (32 * LANES)            /* its terms of each sum; ROWS rows of this depth stay in L1 */
#define LINE 16                       /* the floats in a cache line */
#define CACHED_WEIGHTS (LANES * 8192) /* the floats that stay in L2 */
#define PREFETCH_TO_L2(pointer) __builtin_prefetch(pointer, 0, 2)

/* The distance between the rows that `pack_rows` writes. A power of two would put all in one cache set. */
#define PACKED_STEP (DEPTH + LINE)

/* Takes `count` floats off the front of `*scratch`, which stays aligned to a cache line. */
INLINE float *take_scratch(float **scratch, size count) {
    *scratch += round_up(count, LINE);
    return *scratch - round_up(count, LINE);
}

/* The product out = activation(x weights + bias + add). */
typedef struct {
    const float *x;       /* [rows, depth] */
    size step;            /* Row r begins at x + r * step, so rows may overlap. */
    size rows;
    size depth;
    const float *weights; /* Each DEPTH rows of [depth, width] are stored as [panels, rows, PANEL]. */
    size width;           /* This is a multiple of LANES. The last panel is as wide as what is left. */
    const float *bias;    /* [width], or null */
    const float *add;     /* [rows, width], or null. It may be `out`. */
    size activation;
    float *out;           /* [rows, width] */
} product;

/* The part of a product that is summed in registers: a few rows, at most DEPTH deep, and one panel wide.
 * The pointers are those of the product, moved to the micro-tile's corner. */
typedef struct {
    const float *x;
    const float *weights;
    const float *bias;
    const float *add;
    float *out;
    size step;
    size depth;            /* the micro-tile's own */
    size width;            /* the whole product's, which is the distance between rows of `add` and `out` */
    const float *ahead[2]; /* two places that a later micro-tile needs, which are prefetched bit by bit */
    size ahead_step;       /* With STREAMED_WEIGHTS, each place moves on by this for each step of depth. */
} micro_tile;

/* What a micro-tile cannot expect in cache. This decides what it prefetches. */
enum { ALL_CACHED, STREAMED_ROWS, STREAMED_WEIGHTS };

/* Describes the micro-tile that begins at this row, at term `k` of the sums, and at this column.
 * The first terms start from the bias and from `add`. Later terms are added to the sums in `out`. */
INLINE micro_tile micro_tile_at(const product *p, size row, size k, size column) {
    const float *addend = k ? p->out : p->add;
    size depth = min_of(p->depth - k, DEPTH);
    size corner = row * p->width + column;
    return (micro_tile){
        .x = p->x + row * p->step + k,
        .weights = p->weights + k * p->width + column * depth,
        .bias = k || !p->bias ? 0 : p->bias + column,
        .add = addend ? addend + corner : 0,
        .out = p->out + corner,
        .step = p->step,
        .depth = depth,
        .width = p->width,
    };
}

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

/* Adds `count` more terms to sums[rows][vectors], and moves the pointers on past those terms.
 *
 * Row r is at row_triples[r / 3] + r % 3 * row_bytes, so that few registers address all rows. The empty
 * assembly statements keep the compiler from working out an address for each row. The FMA is in assembly to
 * keep the compiler from reordering the sums, whereupon it would spill them. */
INLINE void accumulate(const int rows, const int vectors, const int streamed, const int count, micro_tile *tile,
                       vec sums[][VECTORS], const char **row_triples, size row_bytes) {
    if (streamed != STREAMED_ROWS) __asm__ volatile("" : "+r"(row_bytes));
    UNROLLED for (int k = 0; k < count; k++, tile->weights += vectors * LANES) {
        vec weights[VECTORS];
        EACH_VECTOR weights[v] = VEC_AT(tile->weights + v * LANES);

        /* With STREAMED_ROWS, the weights come from L2 to L1, 48 cache lines before they are needed. */
        for (int line = 0; streamed == STREAMED_ROWS && line < PANEL; line += LINE) {
            __builtin_prefetch(tile->weights + 48 * LINE + line);
        }
        /* With STREAMED_WEIGHTS, the two halves of the next panel come to L2. */
        for (int i = 0; streamed == STREAMED_WEIGHTS && i < 2; tile->ahead[i++] += tile->ahead_step) {
            for (int line = 0; line < PANEL / 2; line += LINE) PREFETCH_TO_L2(tile->ahead[i] + line);
        }

        EACH_ROW {
            vec x = broadcast(((const float *)(row_triples[r / 3] + r % 3 * row_bytes))[k]);
            EACH_VECTOR { /* sums[r][v] += weights[v] * x */
                __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sums[r][v]) : "v"(weights[v]), "v"(x));
            }
        }
    }
    UNROLLED for (int i = 0; 3 * i < rows; i++) {
        row_triples[i] += count * sizeof(float);
        if (streamed != STREAMED_ROWS) __asm__ volatile("" : "+r"(row_triples[i]));
    }
}

/* Computes one micro-tile, out[rows, vectors * LANES], without the activation. */
INLINE void multiply_micro_tile(const int rows, const int vectors, const int streamed, micro_tile tile) {
    const size row_bytes = (streamed == STREAMED_ROWS ? PACKED_STEP : tile.step) * sizeof(float);
    const size chunk = streamed == STREAMED_ROWS ? LINE : 4; /* the terms between two rounds of prefetching */
    const char *row_triples[TALL_ROWS / 3];
    vec sums[TALL_ROWS][VECTORS];
    EACH_ROW row_triples[r / 3] = (const char *)tile.x + r / 3 * 3 * row_bytes;
    EACH_ROW EACH_VECTOR sums[r][v] = (vec){0};

    for (size n = 0; n < tile.depth / chunk; n++) {
        for (int i = 0; streamed != STREAMED_WEIGHTS && i < 2; tile.ahead[i++] += LINE) {
            PREFETCH_TO_L2(tile.ahead[i]);
            if (streamed == STREAMED_ROWS) PREFETCH_TO_L2(tile.ahead[i] + ROWS / 2 * tile.step);
        }
        /* With STREAMED_ROWS, each of the first chunks also prefetches a row that the end will touch. */
        for (int line = 0; streamed == STREAMED_ROWS && n < rows && line < PANEL; line += LINE) {
            __builtin_prefetch((tile.add ? tile.add : tile.out) + n * tile.width + line);
        }
#pragma GCC unroll 1
        for (int k = 0; k < chunk; k += 4) {
            accumulate(rows, vectors, streamed, 4, &tile, sums, row_triples, row_bytes);
        }
    }
#pragma GCC unroll 1
    for (size k = tile.depth % chunk; k > 0; k--) {
        accumulate(rows, vectors, streamed, 1, &tile, sums, row_triples, row_bytes);
    }

    if (tile.bias) EACH_ROW EACH_VECTOR sums[r][v] += VEC_AT(tile.bias + v * LANES);
    if (tile.add) EACH_ROW EACH_VECTOR sums[r][v] += VEC_AT(tile.add + r * tile.width + v * LANES);
    EACH_ROW EACH_VECTOR VEC_AT(tile.out + r * tile.width + v * LANES) = sums[r][v];
}

/* MICRO_KERNEL(name, max_rows, vectors, streamed) defines the function `name(rows, tile)`. It holds a copy
 * of `multiply_micro_tile` for each number of rows up to `max_rows`, because only constant counts let the
 * compiler keep every sum in a register. */
#define CASE(n, max_rows, ...)                                                             \
    case n:                                                                                \
        if (n <= max_rows) multiply_micro_tile(n <= max_rows ? n : 1, __VA_ARGS__, *tile); \
        break;
#define THREE_CASES(n, ...) CASE(n + 1, __VA_ARGS__) CASE(n + 2, __VA_ARGS__) CASE(n + 3, __VA_ARGS__)
#define SIX_CASES(n, ...) THREE_CASES(n, __VA_ARGS__) THREE_CASES(n + 3, __VA_ARGS__)
#define MICRO_KERNEL(name, ...)                                                    \
    static __attribute__((noinline)) void name(int rows, const micro_tile *tile) { \
        switch (rows) { SIX_CASES(0, __VA_ARGS__) SIX_CASES(6, __VA_ARGS__) }      \
    }
MICRO_KERNEL(streamed_rows_kernel, ROWS, VECTORS, STREAMED_ROWS)
MICRO_KERNEL(streamed_weights_kernel, ROWS, VECTORS, STREAMED_WEIGHTS)
MICRO_KERNEL(cached_panel_kernel, ROWS, VECTORS, ALL_CACHED)
MICRO_KERNEL(cached_1_kernel, TALL_ROWS, 1, ALL_CACHED)

/* cached_kernels[v - 1] takes a panel of v vectors. */
#if VECTORS == 4
MICRO_KERNEL(cached_2_kernel, TALL_ROWS, 2, ALL_CACHED)
MICRO_KERNEL(cached_3_kernel, ROWS, 3, ALL_CACHED)
static void (*const cached_kernels[])(int, const micro_tile *) = {
    cached_1_kernel, cached_2_kernel, cached_3_kernel, cached_panel_kernel,
};
#else
static void (*const cached_kernels[])(int, const micro_tile *) = {cached_1_kernel, cached_panel_kernel};
#endif

/* Two ranges of memory that will be needed soon. Each has been prefetched up to `next`. */
typedef struct {
    const float *next[2];
    const float *end[2];
} prefetch_ranges;

/* Computes a product whose rows and weights are in cache already, and meanwhile works on `prefetch`. */
static void multiply_cached(const product *p, prefetch_ranges *prefetch) {
    for (size first_row = 0; first_row < p->rows; first_row += TALL_ROWS) {
        size stop_row = min_of(first_row + TALL_ROWS, p->rows);
        for (size k = 0; k < p->depth; k += DEPTH) {
            for (size column = 0; column < p->width; column += PANEL) {
                size vectors = min_of(p->width - column, PANEL) / LANES;
                size tile_rows = 2 * vectors > VECTORS ? ROWS : TALL_ROWS;
                for (size r = first_row; r < stop_row; r += tile_rows) {
                    micro_tile tile = micro_tile_at(p, r, k, column);
                    /* A micro-tile prefetches a line of each range for every 4 terms. In place of a range
                     * that is done, it prefetches its own weights, which does no harm. */
                    for (int i = 0; i < 2; prefetch->next[i++] += tile.depth / 4 * LINE) {
                        tile.ahead[i] = prefetch->next[i] < prefetch->end[i] ? prefetch->next[i] : tile.weights;
                    }
                    cached_kernels[vectors - 1](min_of(stop_row - r, tile_rows), &tile);
                }
            }
        }
        float *y = p->out + first_row * p->width;
        if (p->activation) apply_activation(y, (stop_row - first_row) * p->width, p->activation, y);
    }
}

/* Copies a micro-tile's rows to packed[rows, PACKED_STEP].
 * Unless `sign` is 0, it adds `sign` times the floats that lie `other_offset` after each row. */
INLINE void pack_rows(const micro_tile *tile, int rows, float sign, size other_offset, float *packed) {
    for (const float *x = tile->x; rows > 0; rows--, x += tile->step, packed += PACKED_STEP) {
        size k = 0;
        if (sign) {
            for (; k < tile->depth; k += LANES) {
                VEC_AT(packed + k) = VEC_AT(x + k) + sign * VEC_AT(x + other_offset + k);
            }
        }
        for (; k + LANES <= tile->depth; k += LANES) VEC_AT(packed + k) = VEC_AT(x + k);
        for (; k < tile->depth; k++) packed[k] = x[k];
    }
}

/* Computes a product of many rows and many weights: all rows stream past each block of weights that fits
 * the cache. `sign` and `other_offset` are as for `pack_rows`. The width must be a multiple of PANEL. */
static void multiply_many_rows(const product *p, float sign, size other_offset) {
    float packed[ROWS * PACKED_STEP] __attribute__((aligned(64)));
    size block_columns = CACHED_WEIGHTS / min_of(p->depth, DEPTH) / PANEL * PANEL;
    for (size first_column = 0; first_column < p->width; first_column += block_columns) {
        size stop_column = min_of(first_column + block_columns, p->width);
        for (size k = 0; k < p->depth; k += DEPTH) {
            for (size r = 0; r < p->rows; r += ROWS) {
                int tile_rows = min_of(p->rows - r, ROWS);
                micro_tile tile = micro_tile_at(p, r, k, first_column);
                const float *next_rows = tile.x + ROWS * p->step;
                pack_rows(&tile, tile_rows, sign, other_offset, packed);
                for (size column = first_column; column < stop_column; column += PANEL) {
                    tile = micro_tile_at(p, r, k, column);
                    tile.x = packed;
                    /* The panels take turns at prefetching the next ROWS rows, two rows each. */
                    tile.ahead[0] = next_rows + column / PANEL % (ROWS / 2) * p->step;
                    tile.ahead[1] = tile.ahead[0] + other_offset;
                    streamed_rows_kernel(tile_rows, &tile);
                }
                /* The activation follows the last terms. Whole rows lie end to end, as one stretch. */
                size stretches = block_columns < p->width ? tile_rows : 1;
                for (size i = 0; p->activation && k + tile.depth == p->depth && i < stretches; i++) {
                    float *y = p->out + (r + i) * p->width + first_column;
                    apply_activation(y, (stop_column - first_column) * tile_rows / stretches, p->activation, y);
                }
            }
        }
    }
}

/* Computes a product of few rows and many weights, which are read once, straight through. While the rows
 * pass one panel, the two halves of the next panel are prefetched, a share of them with each group of rows.
 * The width must be a multiple of PANEL, and there is no activation. */
static void multiply_few_rows(const product *p) {
    size groups = (p->rows + ROWS - 1) / ROWS;
    for (size k = 0; k < p->depth; k += DEPTH) {
        for (size column = 0; column < p->width; column += PANEL) {
            for (size group = 0; group < groups; group++) {
                size first_row = p->rows * group / groups;
                micro_tile tile = micro_tile_at(p, first_row, k, column);
                size half_panel = tile.depth * PANEL / 2;
                tile.ahead_step = (PANEL / 2 + groups - 1) / groups;
                tile.ahead[0] = tile.weights + 2 * half_panel + half_panel * group / groups;
                tile.ahead[1] = tile.ahead[0] + half_panel;
                streamed_weights_kernel(p->rows * (group + 1) / groups - first_row, &tile);
            }
        }
    }
}
