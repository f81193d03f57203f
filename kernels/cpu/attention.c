/* Attention in float32, a tile of scores at a time, so that its memory does not grow with a span.
 * One task makes each sum, in a fixed order, so the thread count does not change the result. */
#include "kernels/cpu/operations.h"
#include "kernels/operations/prefix_attention.h"

#include <math.h>
#include <string.h>

enum { TILE_QUERIES = 64, TILE_KEYS = 128 };

/* Some queries of one head against some keys. Both count from the start of their span. */
typedef struct {
    const vl_attention *attention;
    int span_index, head;
    vl_attention_span span;
    int query, queries, key, keys;
} tile;

typedef struct {
    const vl_attention *attention;
    const vl_attention_gradients *gradients;
} job;

static vl_tensor head_of(const tile *t, vl_tensor x, int head)
{
    return vl_columns(x, (int64_t)head * t->attention->head_size, t->attention->head_size);
}

static vl_tensor query_part(const tile *t, vl_tensor x)
{
    return head_of(t, vl_rows(x, t->span.first_query + t->query, t->queries), t->head);
}

static vl_tensor key_part(const tile *t, vl_tensor x)
{
    int group = t->attention->heads / t->attention->key_heads;
    return head_of(t, vl_rows(x, t->span.first_key + t->key, t->keys), t->head / group);
}

static float *row_of(vl_tensor x, int64_t row)
{
    return (float *)x.data + row * x.stride;
}

static float *log_sums_of(const tile *t)
{
    return t->attention->log_sums + t->head * t->attention->queries.rows + t->span.first_query + t->query;
}

/* How many of the span's keys the tile's query `row` sees. */
static int keys_seen(const tile *t, int row)
{
    if (!t->attention->causal)
        return t->span.keys;
    return VL_MAX(t->query + row + 1 + t->span.keys - t->span.queries, 0);
}

static int tile_keys_seen(const tile *t, int row)
{
    return VL_MIN(VL_MAX(keys_seen(t, row) - t->key, 0), t->keys);
}

/* These two size the tile at its present place, and say whether anything is left there. */
static bool fit_queries(tile *t)
{
    t->queries = VL_MIN(t->span.queries - t->query, TILE_QUERIES);
    return t->queries > 0;
}

static bool fit_keys(tile *t)
{
    t->keys = VL_MIN(keys_seen(t, t->queries - 1) - t->key, TILE_KEYS);
    return t->keys > 0;
}

static float dropout_factor(const tile *t, int row, int column)
{
    const vl_attention *a = t->attention;
    if (a->dropout == 0)
        return 1;
    return vl_attention_dropout_factor(a->dropout, a->dropout_keys[t->span_index], t->head, t->query + row,
                                       t->key + column);
}

static void clear(vl_tensor x)
{
    for (int64_t row = 0; row < x.rows; row++)
        memset(row_of(x, row), 0, (size_t)x.columns * sizeof(float));
}

static void scale_row(vl_tensor x, int row, float factor)
{
    for (int64_t column = 0; column < x.columns; column++)
        row_of(x, row)[column] *= factor;
}

/* scale * a * transpose(b), in `storage`. */
static vl_tensor dot_rows(float *storage, vl_tensor a, vl_tensor b, float scale)
{
    vl_tensor dots = vl_matrix(storage, VL_F32, a.rows, b.rows);
    vl_cpu_multiply(dots, a, false, b, true, scale, 0);
    return dots;
}

static void add_matmul(vl_tensor sum, vl_tensor a, bool transpose_a, vl_tensor b)
{
    vl_cpu_multiply(sum, a, transpose_a, b, false, 1, 1);
}

typedef struct {
    float maximum, sum; /* the sum is of exp(score - maximum) */
} running_softmax;

/* Turns a row of scores into weights. Returns the factor that brings earlier tiles' weights to their scale.
 */
static float weigh_row(const tile *t, int row, float *scores, running_softmax *softmax)
{
    int seen = tile_keys_seen(t, row);
    memset(scores + seen, 0, (size_t)(t->keys - seen) * sizeof(float));
    if (seen == 0)
        return 1;
    float maximum = softmax->maximum, sum = 0;
    for (int column = 0; column < seen; column++)
        maximum = VL_MAX(maximum, scores[column]);
    for (int column = 0; column < seen; column++) {
        float weight = expf(scores[column] - maximum);
        sum += weight;
        scores[column] = weight * dropout_factor(t, row, column);
    }
    float correction = expf(softmax->maximum - maximum);
    *softmax = (running_softmax){maximum, softmax->sum * correction + sum};
    return correction;
}

static void forward_queries(tile *t)
{
    const vl_attention *a = t->attention;
    float storage[TILE_QUERIES * TILE_KEYS];
    running_softmax softmax[TILE_QUERIES];
    for (int row = 0; row < TILE_QUERIES; row++)
        softmax[row] = (running_softmax){-INFINITY, 0};
    vl_tensor out = query_part(t, a->out);
    clear(out);
    for (t->key = 0; fit_keys(t); t->key += TILE_KEYS) {
        vl_tensor scores = dot_rows(storage, query_part(t, a->queries), key_part(t, a->keys), a->scale);
        for (int row = 0; row < t->queries; row++)
            scale_row(out, row, weigh_row(t, row, row_of(scores, row), &softmax[row]));
        add_matmul(out, scores, false, key_part(t, a->values));
    }
    for (int row = 0; row < t->queries; row++) {
        if (softmax[row].sum != 0)
            scale_row(out, row, 1 / softmax[row].sum);
        if (a->log_sums)
            log_sums_of(t)[row] = softmax[row].maximum + logf(softmax[row].sum);
    }
}

/* Turns a row of scores into weights, and the weights' gradients into those of the unscaled scores.
 * `mean_gradient` is the mean of the weights' gradients under the softmax. */
static void differentiate_row(const tile *t, int row, float *scores, float *gradients, float mean_gradient)
{
    int seen = tile_keys_seen(t, row);
    float log_sum = log_sums_of(t)[row];
    for (int column = 0; column < seen; column++) {
        float probability = expf(scores[column] - log_sum), factor = dropout_factor(t, row, column);
        scores[column] = probability * factor;
        gradients[column] = probability * (gradients[column] * factor - mean_gradient) * t->attention->scale;
    }
    for (int column = seen; column < t->keys; column++)
        scores[column] = gradients[column] = 0;
}

static void backward_queries(tile *t, const vl_attention_gradients *g)
{
    const vl_attention *a = t->attention;
    float score_storage[TILE_QUERIES * TILE_KEYS], gradient_storage[TILE_QUERIES * TILE_KEYS];
    float mean_gradients[TILE_QUERIES];
    vl_tensor queries = query_part(t, a->queries), out = query_part(t, a->out);
    vl_tensor out_gradient = query_part(t, g->out), query_gradient = query_part(t, g->queries);
    for (int row = 0; row < t->queries; row++) {
        double sum = 0;
        for (int column = 0; column < a->head_size; column++)
            sum += (double)row_of(out, row)[column] * row_of(out_gradient, row)[column];
        mean_gradients[row] = (float)sum;
    }
    clear(query_gradient);
    for (t->key = 0; fit_keys(t); t->key += TILE_KEYS) {
        vl_tensor scores = dot_rows(score_storage, queries, key_part(t, a->keys), a->scale);
        vl_tensor gradients = dot_rows(gradient_storage, out_gradient, key_part(t, a->values), 1);
        for (int row = 0; row < t->queries; row++)
            differentiate_row(t, row, row_of(scores, row), row_of(gradients, row), mean_gradients[row]);
        add_matmul(key_part(t, g->values), scores, true, out_gradient);
        add_matmul(key_part(t, g->keys), gradients, true, queries);
        add_matmul(query_gradient, gradients, false, key_part(t, a->keys));
    }
}

static tile whole_span(const vl_attention *a, int span_index, int head)
{
    vl_attention_span span = a->host_spans[span_index];
    return (tile){a, span_index, head, span, .queries = span.queries, .keys = span.keys};
}

static void forward_head(void *context, int64_t item, int worker)
{
    (void)worker;
    const vl_attention *a = ((const job *)context)->attention;
    for (tile t = whole_span(a, item / a->heads, item % a->heads); fit_queries(&t); t.query += TILE_QUERIES)
        forward_queries(&t);
}

static void backward_key_head(void *context, int64_t item, int worker)
{
    (void)worker;
    const vl_attention *a = ((const job *)context)->attention;
    const vl_attention_gradients *g = ((const job *)context)->gradients;
    int group = a->heads / a->key_heads;
    tile t = whole_span(a, item / a->key_heads, item % a->key_heads * group);
    clear(key_part(&t, g->keys));
    clear(key_part(&t, g->values));
    for (int member = 0; member < group; member++, t.head++)
        for (t.query = 0; fit_queries(&t); t.query += TILE_QUERIES)
            backward_queries(&t, g);
}

static void attend(const vl_kernels *k, const vl_attention *attention)
{
    job work = {attention, NULL};
    vl_pool_run(vl_cpu_pool(k), (int64_t)attention->span_count * attention->heads, forward_head, &work);
    vl_cpu_note_largest(attention->out);
}

static void attend_backward(const vl_kernels *k, const vl_attention *attention,
                            const vl_attention_gradients *gradients)
{
    job work = {attention, gradients};
    vl_pool_run(vl_cpu_pool(k), (int64_t)attention->span_count * attention->key_heads, backward_key_head,
                &work);
    vl_cpu_note_largest(gradients->values);
    vl_rotate_gradients_back(k, gradients);
    if (vl_gradients_largest(gradients) && !gradients->angles.data) {
        vl_cpu_raise_largest(gradients->queries);
        vl_cpu_raise_largest(gradients->keys);
    }
}

/* Merging attention over shared prefixes into attention over each span. */

static void merge_row(const vl_attention *own, const vl_attention *shared, float *log_sums, int64_t row)
{
    float *out = vl_cpu_row(own->out, row);
    const float *other = vl_cpu_row(shared->out, row);
    for (int64_t head = 0, column = 0; head < own->heads; head++) {
        int64_t at = head * own->out.rows + row;
        float log_sum = vl_merged_log_sum(own->log_sums[at], shared->log_sums[at]);
        float own_share = expf(own->log_sums[at] - log_sum),
              other_share = expf(shared->log_sums[at] - log_sum);
        for (int i = 0; i < own->head_size; i++, column++)
            out[column] = own_share * out[column] + other_share * other[column];
        if (log_sums)
            log_sums[at] = log_sum;
    }
}

static void merge(const vl_kernels *k, const vl_attention *own, const vl_attention *shared, float *log_sums)
{
    (void)k;
    if (log_sums)
        memcpy(log_sums, own->log_sums, (size_t)(own->heads * own->out.rows) * sizeof(float));
    for (int i = 0; i < shared->span_count; i++)
        for (int32_t query = 0; query < shared->host_spans[i].queries; query++)
            merge_row(own, shared, log_sums, shared->host_spans[i].first_query + query);
}

static void add_rows(const vl_kernels *k, vl_tensor sum, vl_tensor share, int32_t first, int32_t rows)
{
    k->add->add(k, (vl_accumulator){vl_rows(sum, first, rows)}, vl_rows(share, first, rows), 1);
}

static void add_shares(const vl_kernels *k, const vl_attention *shared, const vl_attention_gradients *sums,
                       const vl_attention_gradients *shares)
{
    for (int i = 0; i < shared->span_count; i++) {
        vl_attention_span span = shared->host_spans[i];
        add_rows(k, sums->queries, shares->queries, span.first_query, span.queries);
        add_rows(k, sums->keys, shares->keys, span.first_key, span.keys);
        add_rows(k, sums->values, shares->values, span.first_key, span.keys);
    }
}

void vl_cpu_add_attention(vl_kernels *k)
{
    static const vl_attention_kernels attention_kernels = {.forward = attend, .backward = attend_backward};
    static const vl_prefix_attention_kernels prefix_kernels = {.merge = merge, .add = add_shares};
    k->attention = &attention_kernels;
    k->prefix_attention = &prefix_kernels;
}
