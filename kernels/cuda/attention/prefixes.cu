/* Merging attention over shared prefixes into attention over each span. */
#include "kernels/cuda/attention/schedule.cuh"
#include "kernels/cuda/elements.cuh"

extern "C" {
#include "kernels/operations/prefix_attention.h"
}

using namespace attention;

namespace
{

/* The rows that are some span's queries, or some span's keys. */
struct span_rows {
    const vl_attention_span *spans;
    int count;
    side of;

    __device__ bool contain(int row) const
    {
        int low = 0;
        for (int high = count; high - low > 1;) {
            int middle = (low + high) / 2;
            (first_row(spans[middle], of) <= row ? low : high) = middle;
        }
        return count > 0 && unsigned(row - first_row(spans[low], of)) < unsigned(row_count(spans[low], of));
    }
};

/* The grid gives each head whole chunks, so that a chunk has one pair of log sums. */
struct merging {
    span_rows merged;
    vl_tensor out, other;
    const float *own_log_sums, *other_log_sums;
    float *log_sums;
    int head_size, padded_size;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        int head = int(at.column) / padded_size, in_head = int(at.column) % padded_size;
        int64_t statistic = head * out.rows + at.row;
        bool reports = log_sums && in_head == 0;
        if (!merged.contain(int(at.row))) {
            if (reports)
                log_sums[statistic] = own_log_sums[statistic];
            return;
        }
        at = {at.row, head * head_size + in_head, FAST ? CHUNK : min(CHUNK, head_size - in_head)};
        chunk<FAST> x = load<FAST>(out, at), y = load<FAST>(other, at);
        float of_x = own_log_sums[statistic], of_y = other_log_sums[statistic];
        float log_sum = vl_merged_log_sum(of_x, of_y);
        float x_share = expf(of_x - log_sum), y_share = expf(of_y - log_sum), values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = x_share * x[i] + y_share * y[i];
        store<FAST>(out, at, values);
        if (reports)
            log_sums[statistic] = log_sum;
    }
};

void merge(const vl_kernels *k, const vl_attention *own, const vl_attention *shared, float *log_sums)
{
    int padded_size = int(vl_round_up(own->head_size, CHUNK));
    span_rows merged = {shared->spans, shared->span_count, side::queries};
    each_chunk(k, "merge_prefixes", all_fast(own->out, shared->out) && padded_size == own->head_size,
               {own->out.rows, int64_t(own->heads) * padded_size},
               merging{merged, own->out, shared->out, own->log_sums, shared->log_sums, log_sums,
                       own->head_size, padded_size});
}

struct adding {
    span_rows added;
    vl_tensor sum, share;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        if (!added.contain(int(at.row)))
            return;
        chunk<FAST> x = load<FAST>(sum, at), y = load<FAST>(share, at);
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = x[i] + y[i];
        store<FAST>(sum, at, values);
    }
};

void add(const vl_kernels *k, const vl_attention *shared, const vl_attention_gradients *sums,
         const vl_attention_gradients *shares)
{
    auto add_rows = [&](side of, vl_tensor sum, vl_tensor share) {
        each_chunk(k, "merge_prefixes_backward", all_fast(sum, share), {sum.rows, sum.columns},
                   adding{{shared->spans, shared->span_count, of}, sum, share});
    };
    add_rows(side::queries, sums->queries, shares->queries);
    add_rows(side::keys, sums->keys, shares->keys);
    add_rows(side::keys, sums->values, shares->values);
}

} // namespace

void vl_cuda_add_prefix_attention(vl_kernels *k)
{
    static const vl_prefix_attention_kernels kernels = {.merge = merge, .add = add};
    k->prefix_attention = &kernels;
}
