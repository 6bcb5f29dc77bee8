/* Convolutions in Winograd's form at 6 or 7 points, by the matrices that winograd.py works out.
 *
 * A patch is as many input rows as there are points, `dilation` apart, and gives PATCH_OUTPUTS output rows.
 * Its rows are mixed into the points, each point is multiplied by weights of its own, and the sums are mixed
 * into the outputs. A convolution of more than PATCH_OUTPUTS taps has a second part, whose points are those
 * of the following patch. */
#pragma once
#include "products.h"

#define PATCH_OUTPUTS 4
#define MAX_POINTS 7

/* The plan of `WinogradForm` in winograd.py. */
typedef struct {
    size points;
    size dilation;
    size second_part_points;        /* how many points the second part has weights for, or 0 without one */
    size block_rows;                /* how many output rows to compute at a time */
    const float *rows_to_points;    /* [points, points] */
    const float *points_to_outputs; /* [PATCH_OUTPUTS, points] */
} winograd_form;

/* Counts the patches that so many output rows need, including those that only the second part reads. */
INLINE size count_input_patches(const winograd_form *form, size rows) {
    return rows / PATCH_OUTPUTS + (form->second_part_points ? form->dilation : 0);
}

/* Returns a patch's first row. Each `dilation` patches interleave, and together cover one stretch of rows. */
INLINE size first_row_of_patch(const winograd_form *form, size patch) {
    return patch / form->dilation * form->dilation * PATCH_OUTPUTS + patch % form->dilation;
}

/* Counts the floats of scratch space that `convolve_in_form` needs. */
INLINE size scratch_for_form(const winograd_form *form, size rows, size depth, size width) {
    return form->points * (count_input_patches(form, rows) * (depth + LINE) + rows / PATCH_OUTPUTS * width) +
           2 * LINE;
}

/* Mixes rows of `width` floats: out[o] = bias + add[o] + the sum over i of matrix[o, i] * x[i].
 *
 * The input rows lie `input_step` apart, except that the last is at `last_input`. The rows of `add` and `out`
 * lie `output_step` apart. `bias` and `add` may be null. */
INLINE void mix_rows(const int inputs, size outputs, const float *matrix, size width, const float *x,
                     size input_step, const float *last_input, const float *bias, const float *add, float *out,
                     size output_step) {
    for (size c = 0; c < width; c += LANES) {
        vec in[MAX_POINTS];
        UNROLLED for (int i = 0; i < inputs; i++) {
            in[i] = VEC_AT((i + 1 < inputs ? x + i * input_step : last_input) + c);
        }
        for (size o = 0; o < outputs; o++) {
            vec sum = {0};
            UNROLLED for (int i = 0; i < inputs; i++) sum += matrix[o * inputs + i] * in[i];
            if (bias) sum += VEC_AT(bias + c);
            if (add) sum += VEC_AT(add + o * output_step + c);
            VEC_AT(out + o * output_step + c) = sum;
        }
    }
}

/* The body of `convolve_in_form`, for a constant number of points. */
INLINE void convolve_at_points(const int points, const winograd_form *form, const product *p, float *scratch,
                               prefetch_ranges *prefetch) {
    const size dilation = form->dilation;
    const size width = p->width;
    const size point_step = p->depth + LINE;
    const size patches = p->rows / PATCH_OUTPUTS;
    const size input_patches = count_input_patches(form, p->rows);
    const size input_step = dilation * p->step;
    float *mixed = take_scratch(&scratch, points * input_patches * point_step); /* [points, patches, depth] */
    float *sums = take_scratch(&scratch, points * patches * width);             /* [points, patches, width] */

    /* Mix each patch's rows into its points. */
    for (size patch = 0; patch < input_patches; patch++) {
        const float *x = p->x + first_row_of_patch(form, patch) * p->step;
        /* A patch that only the second part reads lacks its last row, and that part has no use for the row. */
        const float *last_input = patch < patches ? x + (points - 1) * input_step : x;
        mix_rows(points, points, form->rows_to_points, p->depth, x, input_step, last_input, 0, 0,
                 mixed + patch * point_step, input_patches * point_step);
    }

    /* Multiply each point by its weights. Where the second part has weights too, add its product. */
    const float *weights = p->weights;
    for (int point = 0; point < points; point++) {
        for (int part = 0; part <= (point < form->second_part_points); part++, weights += p->depth * width) {
            float *out = sums + point * patches * width;
            product at_point = {
                .x = mixed + (point * input_patches + part * dilation) * point_step,
                .step = point_step,
                .rows = patches,
                .depth = p->depth,
                .weights = weights,
                .width = width,
                .add = part ? out : 0,
                .out = out,
            };
            if (prefetch) {
                multiply_cached(&at_point, prefetch);
            } else {
                multiply_few_rows(&at_point);
            }
        }
    }

    /* Mix each patch's sums into its outputs. */
    for (size patch = 0; patch < patches; patch++) {
        const size offset = first_row_of_patch(form, patch) * width;
        const float *x = sums + patch * width;
        const float *last_input = x + (points - 1) * patches * width;
        const float *add = p->add ? p->add + offset : 0;
        mix_rows(points, PATCH_OUTPUTS, form->points_to_outputs, width, x, patches * width, last_input, p->bias,
                 add, p->out + offset, dilation * width);
    }
    if (p->activation) apply_activation(p->out, p->rows * width, p->activation, p->out);
}

/* Computes the convolution that `p` describes. Without `prefetch`, the weights are too many for the cache. */
static void convolve_in_form(const winograd_form *form, const product *p, float *scratch,
                             prefetch_ranges *prefetch) {
    if (form->points == 6) {
        convolve_at_points(6, form, p, scratch, prefetch);
    } else {
        convolve_at_points(7, form, p, scratch, prefetch);
    }
}
