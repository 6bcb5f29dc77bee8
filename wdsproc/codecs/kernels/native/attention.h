/* Attention within one clip, a head at a time.
 *
 * Queries lie along the vectors, a panel of them at once. So the softmax needs no sum across lanes, and
 * its result is laid out as the weights of the next product. */
#include "products.h"

#include <string.h>

/* Replaces each of scores[keys, width] by exp(score - its column's highest), and writes the columns' sums to
 * sums[width]. Column 0 is the query in the same row as key `first_query`. With a `window`, a query sees
 * that many keys up to itself, and any other key gets 0. */
static void exponentiate(float *scores, size keys, size width, size first_query, size window, float *sums) {
    for (size column = 0; column < width; column += LANES) {
        const vec masked = broadcast(-__builtin_inff());
        vec query_rows;
        vec highest = masked;
        vec sum = {0};
        for (int i = 0; i < LANES; i++) query_rows[i] = first_query + column + i;
        float *x = scores + column;
        for (size k = 0; k < keys; k++) {
            vec distance = query_rows - (float)k;
            vec score = VEC_AT(x + k * width);
            vec_bits visible = (vec_bits)((distance >= 0.0f) & (distance < (float)window));
            if (window) VEC_AT(x + k * width) = score = where(visible, score, masked);
            highest = VEC_MAX(highest, score);
        }
        for (size k = 0; k < keys; k++) {
            vec score = VEC_AT(x + k * width);
            sum += VEC_AT(x + k * width) =
                where((vec_bits)(score == masked), (vec){0}, exp_negative(score - highest));
        }
        VEC_AT(sums + column) = sum;
    }
}

/* Adds to scores[keys, width] what each of the first `queries` columns gives for its distance to each key.
 * Column 0 is the query in row `first_query`. The queries' `distances` scores lie `step` apart, and begin with
 * that for a key `max_left` rows back. */
static void add_distance_scores(float *scores, size keys, size width, size first_query, size queries,
                                const float *distance_scores, size step, size distances, size max_left) {
    /* Most keys of a long clip are far from all these queries, and so get their first or their last score. */
    float far_scores[2][PANEL] = {{0}, {0}};
    for (size r = 0; r < queries; r++) {
        far_scores[0][r] = distance_scores[r * step];
        far_scores[1][r] = distance_scores[r * step + distances - 1];
    }
    for (size k = 0; k < keys; k++, scores += width) {
        const size distance = k - first_query + max_left; /* for column 0; each later column has one less */
        if (distance <= 0 || distance - queries >= distances) {
            const float *far = far_scores[distance > 0];
            for (size r = 0; r < width; r += LANES) VEC_AT(scores + r) += VEC_AT(far + r);
        } else {
            for (size r = 0; r < queries; r++) {
                scores[r] += distance_scores[r * step + clamp(distance - r, 0, distances - 1)];
            }
        }
    }
}

/* Computes out[rows, heads, head_width] from qkv[rows, 3, heads, head_width]. A `window` of 0 lets each
 * query see the whole clip, and only then may there be distance_scores[rows, heads, distances]. Without
 * `scratch`, it only returns how many floats of scratch space it needs. */
size attend(const float *qkv, size rows, size heads, size head_width, size window, const float *distance_scores,
            size distances, size max_left, float *out, float *scratch) {
    const size all_heads = heads * head_width;
    const size value_step = round_up(rows, 2 * LINE) + LINE; /* an odd number of cache lines */
    const size max_keys = window ? min_of(rows, window + PANEL) : rows;
    if (!scratch) return (rows + value_step + PANEL) * head_width + (max_keys + 1) * PANEL + LINE;

    unsigned old_mode = flush_subnormals();
    float *keys = take_scratch(&scratch, rows * head_width);         /* [rows, head_width] */
    float *values = take_scratch(&scratch, head_width * value_step); /* [head_width, rows] */
    float *panel = take_scratch(&scratch, head_width * PANEL); /* [head_width, width]: queries, then outputs */
    float *sums = take_scratch(&scratch, PANEL);               /* [width] */
    float *scores = scratch;                                   /* [key_count, width] */
    const float scale = 1.0f / _mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(head_width)));

    for (size head = 0; head < heads; head++, qkv += head_width, out += head_width) {
        for (size r = 0; r < rows; r++) {
            memcpy(keys + r * head_width, qkv + (3 * r + 1) * all_heads, head_width * sizeof(float));
            for (size d = 0; d < head_width; d++) values[d * value_step + r] = qkv[(3 * r + 2) * all_heads + d];
        }
        for (size first_query = 0; first_query < rows; first_query += PANEL) {
            size queries = min_of(rows - first_query, PANEL);
            size width = round_up(queries, LANES); /* The clip's last query is repeated to fill a vector. */
            size first_key = window && first_query >= window ? first_query + 1 - window : 0;
            size key_count = (window ? first_query + queries : rows) - first_key;
            prefetch_ranges nothing = {.next = {keys, keys}, .end = {keys, keys}};
            for (size r = 0; r < width; r++) {
                const float *query = qkv + 3 * min_of(first_query + r, rows - 1) * all_heads;
                for (size d = 0; d < head_width; d++) panel[d * width + r] = scale * query[d];
            }
            product scoring = {
                .x = keys + first_key * head_width,
                .step = head_width,
                .rows = key_count,
                .depth = head_width,
                .weights = panel,
                .width = width,
                .out = scores,
            };
            product mixing = {
                .x = values + first_key,
                .step = value_step,
                .rows = head_width,
                .depth = key_count,
                .weights = scores,
                .width = width,
                .out = panel,
            };
            multiply_cached(&scoring, &nothing);
            if (distance_scores) {
                add_distance_scores(scores, key_count, width, first_query, queries,
                                    distance_scores + (first_query * heads + head) * distances,
                                    heads * distances, distances, max_left);
            }
            exponentiate(scores, key_count, width, first_query - first_key, window, sums);
            multiply_cached(&mixing, &nothing);
            for (size r = 0; r < queries; r++) {
                for (size d = 0; d < head_width; d++) {
                    out[(first_query + r) * all_heads + d] = panel[d * width + r] / sums[r];
                }
            }
        }
    }
    _mm_setcsr(old_mode);
    return 0;
}
