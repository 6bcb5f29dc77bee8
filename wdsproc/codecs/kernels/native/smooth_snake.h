/* The anti-aliased Snake. ../smooth_snake.py explains its pairs, which are the rows at the doubled rate. */
#pragma once
#include "vectors.h"

#define PAIR_TAPS 6     /* A pair is made of so many input rows, and an output row of so many pairs. */
#define SMOOTH_BLOCK 96 /* the output rows of a block, whose pairs stay in L1 */
#define PAIRS_AT_ONCE 2 /* Several pairs are interleaved, because Snake is one long chain of dependent steps. */
#define MAX_PAIRS (SMOOTH_BLOCK + PAIR_TAPS - 1 + PAIRS_AT_ONCE)

/* The plan of `NativeSmoothSnake` in snake.py. */
typedef struct {
    size width;           /* This is a multiple of LANES. */
    const float *factors; /* [2, width]: each channel's frequency, and then each gain */
    const float *filters; /* [4, PAIR_TAPS]: the taps that make a pair's two rows, and those that read them */
} smooth_snake_plan;

/* Computes `count` rows, from the row `first` on, of one vector of channels of a clip of `length` rows.
 * `x` and `out` point to those channels in the clip's first row, and `factors` to their frequencies. */
INTERLEAVED static void smooth_block(const smooth_snake_plan *op, const float *factors, const float *x,
                                     size length, size first, size count, float *out) {
    const size width = op->width;
    const float *filters = op->filters;
    const size first_pair = first - PAIR_TAPS / 2;
    const size pair_count = count + PAIR_TAPS - 1;
    vec input[MAX_PAIRS + PAIR_TAPS] __attribute__((aligned(64)));
    vec doubled[2 * MAX_PAIRS] __attribute__((aligned(64)));

    /* Gather the input, with the clip's first and last rows repeated beyond its ends. */
    for (size i = 0; i < round_up(pair_count, PAIRS_AT_ONCE) + PAIR_TAPS - 1; i++) {
        input[i] = VEC_AT(x + clamp(first_pair - 2 + i, 0, length - 1) * width);
    }

    /* Double the rate, and apply the Snake. */
    const vec frequency = VEC_AT(factors);
    const vec gain = VEC_AT(factors + width);
    for (size pair = 0; pair < pair_count; pair += PAIRS_AT_ONCE) {
        UNROLLED for (int i = 0; i < 2 * PAIRS_AT_ONCE; i++) {
            vec y = {0};
            UNROLLED for (int tap = 0; tap < PAIR_TAPS; tap++) {
                y += filters[i % 2 * PAIR_TAPS + tap] * input[pair + i / 2 + tap];
            }
            doubled[2 * pair + i] = y + gain * sine_squared(frequency * y);
        }
    }

    /* Repeat the clip's ends at the doubled rate too. It begins with the second row of pair -1. */
    const size clip_first = -1 - 2 * first_pair;
    const size clip_last = clip_first + 2 * length - 1;
    for (size i = 0; i < clip_first; i++) doubled[i] = doubled[clip_first];
    for (size i = clip_last + 1; i < 2 * pair_count; i++) doubled[i] = doubled[clip_last];

    /* Halve the rate. */
    for (size r = 0; r < count; r++) {
        vec sums[2] = {{0}, {0}};
        UNROLLED for (int i = 0; i < 2 * PAIR_TAPS; i++) {
            sums[i % 2] += filters[(2 + i % 2) * PAIR_TAPS + i / 2] * doubled[2 * r + i];
        }
        VEC_AT(out + (first + r) * width) = sums[0] + sums[1];
    }
}

/* Computes out[rows, width] from x[rows, width], in the rows of spans[clips, 2]. Other rows are not written. */
void smooth_snake(const smooth_snake_plan *op, const float *x, const size *spans, size clips, float *out) {
    unsigned old_mode = flush_subnormals();
    for (; clips > 0; clips--, spans += 2) {
        const size length = spans[1] - spans[0];
        for (size first = 0; first < length; first += SMOOTH_BLOCK) {
            const size count = min_of(length - first, SMOOTH_BLOCK);
            for (size c = 0; c < op->width; c += LANES) {
                const size corner = spans[0] * op->width + c;
                smooth_block(op, op->factors + c, x + corner, length, first, count, out + corner);
            }
        }
    }
    _mm_setcsr(old_mode);
}
