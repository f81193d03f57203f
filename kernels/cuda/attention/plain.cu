/* Attention as its formula reads, a warp to each row of a result. It is slow, and takes what the tensor-core
 * kernels do not. */
#include "kernels/cuda/attention/heads.cuh"

namespace attention::plain
{
namespace
{

constexpr int WARPS = 4;

/* The warp's own row of the block's item. */
__device__ work find_row(const schedule &rows)
{
    work w = rows.find(blockIdx.x);
    int row = w.row + threadIdx.x / 32;
    w.row = w.row >= 0 && row < row_count(w.span, rows.tiled) ? row : -1;
    return w;
}

__device__ float dot(const bf16 *x, const bf16 *y, int count)
{
    float sum = 0;
    int i = 0;
    if (((uintptr_t)x | (uintptr_t)y) % 16 == 0)
        for (; i + 8 <= count; i += 8)
            sum = add_dot(sum, load_eight(x + i), load_eight(y + i));
    for (; i < count; i++)
        sum += __bfloat162float(x[i]) * __bfloat162float(y[i]);
    return sum;
}

/* One head of one span. */
struct head_problem {
    const vl_attention &a;
    vl_attention_span span;
    int span_index, head;

    __device__ const bf16 *query_row(const vl_tensor &x, int query) const
    {
        return head_view(a, x, span, side::queries, head, query).data;
    }

    __device__ const bf16 *key_row(const vl_tensor &x, int key) const
    {
        return head_view(a, x, span, side::keys, key_head_of(a, head), key).data;
    }

    __device__ float score(int query, int key) const
    {
        return a.scale * dot(query_row(a.queries, query), key_row(a.keys, key), a.head_size);
    }

    __device__ float kept(int query, int key) const
    {
        if (a.dropout == 0)
            return 1;
        return vl_attention_dropout_factor(a.dropout, a.dropout_keys[span_index], head, query, key);
    }

    __device__ float probability(int query, int key) const
    {
        return expf(score(query, key) - a.log_sums[statistic_index(a, span, head, query)]);
    }

    __device__ float product_gradient(const vl_attention_gradients &g, int query, int key) const
    {
        const bf16 *out_gradient = query_row(g.out, query);
        float gradient = kept(query, key) * dot(out_gradient, key_row(a.values, key), a.head_size);
        float mean = dot(out_gradient, query_row(a.out, query), a.head_size);
        return a.scale * probability(query, key) * (gradient - mean);
    }
};

/* out = the sum of weight(i) * row(i) for i below `count`. Lanes share the weights, then the columns. */
template <typename Weight, typename Row>
__device__ void write_weighted_sum(const head_view &out, int count, Weight weight, Row row)
{
    constexpr int COLUMNS_EACH = 4;
    peak written;
    for (int first_column = 0; first_column < out.columns; first_column += 32 * COLUMNS_EACH) {
        float sums[COLUMNS_EACH] = {};
        int column = first_column + lane();
        for (int first = 0; first < count; first += 32) {
            float own_weight = first + lane() < count ? weight(first + lane()) : 0;
#pragma unroll 1
            for (int i = first; i < min(first + 32, count); i++) {
                float factor = __shfl_sync(ALL_LANES, own_weight, i - first);
                const bf16 *values = row(i);
                for (int j = 0; j < COLUMNS_EACH; j++)
                    if (column + 32 * j < out.columns)
                        sums[j] += factor * __bfloat162float(values[column + 32 * j]);
            }
        }
        for (int j = 0; j < COLUMNS_EACH; j++)
            if (column + 32 * j < out.columns) {
                out.data[column + 32 * j] = __float2bfloat16(sums[j]);
                written.largest = fmaxf(written.largest, fabsf(sums[j]));
            }
    }
    written.report_by_warp(out.largest);
}

__device__ float log_sum_of(const head_problem &p, int query, int keys)
{
    float maximum = -INFINITY, sum = 0;
    for (int key = lane(); key < keys; key += 32)
        maximum = fmaxf(maximum, p.score(query, key));
    for (int distance = 16; distance > 0; distance /= 2)
        maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, distance));
    for (int key = lane(); key < keys; key += 32)
        sum += expf(p.score(query, key) - maximum);
    for (int distance = 16; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return maximum + logf(sum);
}

__global__ void outputs(const vl_attention a, const schedule rows)
{
    await_earlier_kernels();
    work w = find_row(rows);
    if (w.row < 0)
        return;
    head_problem p = {a, w.span, w.span_index, w.head};
    int keys = keys_seen(w.span, a.causal, w.row);
    float log_sum = log_sum_of(p, w.row, keys);
    if (a.log_sums && lane() == 0)
        a.log_sums[statistic_index(a, w.span, w.head, w.row)] = log_sum;
    write_weighted_sum(
        head_view(a, a.out, w.span, side::queries, w.head, w.row), keys,
        [&](int key) { return expf(p.score(w.row, key) - log_sum) * p.kept(w.row, key); },
        [&](int key) { return p.key_row(a.values, key); });
}

__global__ void query_gradients(const vl_attention a, const vl_attention_gradients g, const schedule rows)
{
    await_earlier_kernels();
    work w = find_row(rows);
    if (w.row < 0)
        return;
    head_problem p = {a, w.span, w.span_index, w.head};
    write_weighted_sum(
        head_view(a, g.queries, w.span, side::queries, w.head, w.row), keys_seen(w.span, a.causal, w.row),
        [&](int key) { return p.product_gradient(g, w.row, key); },
        [&](int key) { return p.key_row(a.keys, key); });
}

__global__ void key_gradients(const vl_attention a, const vl_attention_gradients g, const schedule rows)
{
    await_earlier_kernels();
    work w = find_row(rows);
    if (w.row < 0)
        return;
    /* The sums run over the queries that see this key, in every head of its group. */
    int group = a.heads / a.key_heads, first_query = first_query_seeing(w.span, a.causal, w.row);
    int count = (w.span.queries - first_query) * group;
    auto problem = [&](int i) { return head_problem{a, w.span, w.span_index, w.head * group + i % group}; };
    auto query = [&](int i) { return first_query + i / group; };
    write_weighted_sum(
        head_view(a, g.keys, w.span, side::keys, w.head, w.row), count,
        [&](int i) { return problem(i).product_gradient(g, query(i), w.row); },
        [&](int i) { return problem(i).query_row(a.queries, query(i)); });
    write_weighted_sum(
        head_view(a, g.values, w.span, side::keys, w.head, w.row), count,
        [&](int i) { return problem(i).probability(query(i), w.row) * problem(i).kept(query(i), w.row); },
        [&](int i) { return problem(i).query_row(g.out, query(i)); });
}

} // namespace

void run_forward(const vl_kernels *k, const vl_attention &a)
{
    schedule queries(a, side::queries, WARPS, a.heads);
    launch(k, outputs, queries.items, 32 * WARPS, 0, a, queries);
}

void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g)
{
    schedule queries(a, side::queries, WARPS, a.heads), keys(a, side::keys, WARPS, a.key_heads);
    launch(k, query_gradients, queries.items, 32 * WARPS, 0, a, g, queries);
    launch(k, key_gradients, keys.items, 32 * WARPS, 0, a, g, keys);
}

} // namespace attention::plain
