/* What treats each channel by itself: Snake, and depthwise convolutions. Widths are multiples of LANES. */
#pragma once
#include "vectors.h"

#define CHAINS 4 /* rows at once, as Snake is one long chain of dependent steps */

/* Output row r is the sum over the taps of w[tap] * x[r + tap * dilation], plus the bias. Without `w` it
 * is x[r]. With `alphas`, which is each channel's alpha and then each one's 1 / alpha, Snake follows. */
typedef struct {
    size width, taps, dilation;
    const float *w, *bias, *alphas;
} channel_filter;

INLINE void filter_rows(const int rows, const int convolves, const channel_filter *op, const float *x,
                        float *out) {
    const size width = op->width, taps = op->taps, apart = op->dilation * width;
    const float *w = op->w, *bias = op->bias, *alphas = op->alphas;
    for (size c = 0; c < width; c += LANES) {
        vec y[CHAINS];
        UNROLLED for (int r = 0; r < rows; r++) y[r] = convolves ? AT(bias + c) : AT(x + r * width + c);
        for (size tap = 0; convolves && tap < taps; tap++) {
            vec weight = AT(w + tap * width + c);
            UNROLLED for (int r = 0; r < rows; r++) y[r] += weight * AT(x + tap * apart + r * width + c);
        }
        if (alphas) {
            vec alpha = AT(alphas + c), inverse = AT(alphas + width + c);
            UNROLLED for (int r = 0; r < rows; r++) y[r] += inverse * sine_squared(alpha * y[r]);
        }
        UNROLLED for (int r = 0; r < rows; r++) AT(out + r * width + c) = y[r];
    }
}

/* Without weights, `out` may be `x`. */
INTERLEAVED static void filter(const channel_filter *op, const float *x, size rows, float *out) {
    for (; rows >= CHAINS; rows -= CHAINS, x += CHAINS * op->width, out += CHAINS * op->width)
        op->w ? filter_rows(CHAINS, 1, op, x, out) : filter_rows(CHAINS, 0, op, x, out);
    for (; rows > 0; rows--, x += op->width, out += op->width)
        op->w ? filter_rows(1, 1, op, x, out) : filter_rows(1, 0, op, x, out);
}
