/* The operations that treat each channel by itself: Snake, and depthwise convolutions. */
#pragma once
#include "vectors.h"

#define ROWS_AT_ONCE 4 /* Several rows are interleaved, because Snake is one long chain of dependent steps. */

/* The plan of `ChannelFilter` in snake.py.
 *
 * Output row r is the bias plus the sum over the taps of weights[tap] * x[r + tap * dilation]. Without
 * `weights`, it is x[r]. With `alphas`, Snake follows. */
typedef struct {
    size width; /* This is a multiple of LANES. */
    size taps;
    size dilation;
    const float *weights; /* [taps, width], or null */
    const float *bias;    /* [width], if there are weights */
    const float *alphas;  /* [2, width]: each channel's alpha, and then each 1 / alpha. It may be null. */
} channel_filter;

/* Computes out[rows, width], for at most ROWS_AT_ONCE rows. `convolves` tells whether there are weights. */
INLINE void filter_rows(const int rows, const int convolves, const channel_filter *op, const float *x,
                        float *out) {
    const size width = op->width;
    const size taps = op->taps;
    const size tap_step = op->dilation * width;
    const float *weights = op->weights;
    const float *bias = op->bias;
    const float *alphas = op->alphas;
    for (size c = 0; c < width; c += LANES) {
        vec y[ROWS_AT_ONCE];
        UNROLLED for (int r = 0; r < rows; r++) y[r] = convolves ? VEC_AT(bias + c) : VEC_AT(x + r * width + c);
        for (size tap = 0; convolves && tap < taps; tap++) {
            vec weight = VEC_AT(weights + tap * width + c);
            UNROLLED for (int r = 0; r < rows; r++) y[r] += weight * VEC_AT(x + tap * tap_step + r * width + c);
        }
        if (alphas) {
            vec alpha = VEC_AT(alphas + c);
            vec inverse = VEC_AT(alphas + width + c);
            UNROLLED for (int r = 0; r < rows; r++) y[r] += inverse * sine_squared(alpha * y[r]);
        }
        UNROLLED for (int r = 0; r < rows; r++) VEC_AT(out + r * width + c) = y[r];
    }
}

/* Computes out[rows, width] from x[rows + (taps - 1) * dilation, width]. Without weights, `out` may be `x`. */
INTERLEAVED static void apply_filter(const channel_filter *op, const float *x, size rows, float *out) {
    for (; rows >= ROWS_AT_ONCE;
         rows -= ROWS_AT_ONCE, x += ROWS_AT_ONCE * op->width, out += ROWS_AT_ONCE * op->width) {
        if (op->weights) {
            filter_rows(ROWS_AT_ONCE, 1, op, x, out);
        } else {
            filter_rows(ROWS_AT_ONCE, 0, op, x, out);
        }
    }
    for (; rows > 0; rows--, x += op->width, out += op->width) {
        if (op->weights) {
            filter_rows(1, 1, op, x, out);
        } else {
            filter_rows(1, 0, op, x, out);
        }
    }
}
