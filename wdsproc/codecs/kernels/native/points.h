/* Winograd's form at 6 or 7 points, by the matrices that winograd.py works out.
 *
 * A tile is as many input rows as points, `dilation` apart, and gives MADE output rows. Its rows are mixed
 * into the points, each is multiplied by weights of its own, and the sums are mixed into the outputs.
 * A kernel of more than MADE taps has a second part, whose points are those of the following tile. */
#pragma once
#include "products.h"

#define MADE 4
#define MOST_POINTS 7

typedef struct {
    size points, dilation;
    size second_points;       /* that the second part has weights for */
    size block;               /* rows to take at once */
    const float *into, *back; /* [points, points] and [MADE, points] */
} form;

INLINE size tiles_read(const form *f, size rows) {
    return rows / MADE + (f->second_points ? f->dilation : 0);
}

INLINE size first_row(const form *f, size tile) {
    return tile / f->dilation * f->dilation * MADE + tile % f->dilation;
}

INLINE size room_for_points(const form *f, size rows, size depth, size width) {
    return f->points * (tiles_read(f, rows) * (depth + LINE) + rows / MADE * width) + 2 * LINE;
}

/* out[o] = bias + add[o] + the sum over i of matrix[o, i] * x[i], for rows of `width` that are `step` apart.
 * The last input is at `last`, and each other one `apart` from the one before. */
INLINE void mix(const int inputs, size outputs, const float *matrix, size width, const float *x, size apart,
                const float *last, const float *bias, const float *add, float *out, size step) {
    for (size c = 0; c < width; c += LANES) {
        vec in[MOST_POINTS];
        UNROLLED for (int i = 0; i < inputs; i++) in[i] = AT((i + 1 < inputs ? x + i * apart : last) + c);
        for (size o = 0; o < outputs; o++) {
            vec sum = {0};
            UNROLLED for (int i = 0; i < inputs; i++) sum += matrix[o * inputs + i] * in[i];
            if (bias) sum += AT(bias + c);
            if (add) sum += AT(add + o * step + c);
            AT(out + o * step + c) = sum;
        }
    }
}

INLINE void with_points(const int points, const form *f, const product *p, float *scratch, upcoming *next) {
    const size d = f->dilation, width = p->width, span = p->depth + LINE;
    const size tiles = p->rows / MADE, read = tiles_read(f, p->rows), apart = d * p->step;
    float *mixed = take(&scratch, points * read * span), *sums = take(&scratch, points * tiles * width);
    for (size n = 0; n < read; n++) {
        const float *x = p->x + first_row(f, n) * p->step;
        /* A tile that only the second part reads lacks its last row, and that part has no use for it. */
        const float *last = n < tiles ? x + (points - 1) * apart : x;
        mix(points, points, f->into, p->depth, x, apart, last, 0, 0, mixed + n * span, read * span);
    }
    const float *w = p->w;
    for (int point = 0; point < points; point++) {
        for (int part = 0; part <= (point < f->second_points); part++, w += p->depth * width) {
            float *out = sums + point * tiles * width;
            product one = {mixed + (point * read + part * d) * span, span, tiles, p->depth, w, width,
                           .add = part ? out : 0, .out = out};
            next ? near_product(&one, next) : short_product(&one);
        }
    }
    for (size n = 0; n < tiles; n++) {
        const size at = first_row(f, n) * width;
        const float *x = sums + n * width, *last = x + (points - 1) * tiles * width;
        const float *add = p->add ? p->add + at : 0;
        mix(points, MADE, f->back, width, x, tiles * width, last, p->bias, add, p->out + at, d * width);
    }
    if (p->activation) apply(p->out, p->rows * width, p->activation, p->out);
}

/* `p` describes the convolution. Without `next`, the weights are too many to stay in cache. */
static void in_form(const form *f, const product *p, float *scratch, upcoming *next) {
    f->points == 6 ? with_points(6, f, p, scratch, next) : with_points(7, f, p, scratch, next);
}
