/* Merging attention over shared prefixes into attention over each span. */
#include "kernels/operations/prefix_attention.h"

#include "kernels/cpu/operations.h"

#include <string.h>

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

static void add(const vl_kernels *k, const vl_attention *shared, const vl_attention_gradients *sums,
                const vl_attention_gradients *shares)
{
    for (int i = 0; i < shared->span_count; i++) {
        vl_attention_span span = shared->host_spans[i];
        add_rows(k, sums->queries, shares->queries, span.first_query, span.queries);
        add_rows(k, sums->keys, shares->keys, span.first_key, span.keys);
        add_rows(k, sums->values, shares->values, span.first_key, span.keys);
    }
}

void vl_cpu_add_prefix_attention(vl_kernels *k)
{
    static const vl_prefix_attention_kernels kernels = {.merge = merge, .add = add};
    k->prefix_attention = &kernels;
}
