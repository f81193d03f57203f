#include "kernels/operations/prefix_attention.h"

#include "kernels/operations/rotary.h"

/* The scratch holds the prefixes' output and both log sums, or going backward their three gradients. */
static vl_tensor carve(char *scratch, int64_t *used, vl_dtype dtype, int64_t rows, int64_t columns)
{
    vl_tensor x = vl_matrix(scratch ? scratch + *used : NULL, dtype, rows, columns);
    *used += vl_round_up(rows * columns * (int64_t)vl_dtype_size(dtype), 256);
    return x;
}

typedef struct {
    vl_tensor queries, keys, values; /* `queries` is also the output's shape */
    vl_tensor own_log_sums, shared_log_sums;
    int64_t bytes;
} layout;

static layout lay_out(const vl_attention *a, void *scratch, bool backward)
{
    layout parts = {0};
    int64_t rows = a->queries.rows;
    parts.queries = carve(scratch, &parts.bytes, a->queries.dtype, rows, a->queries.columns);
    if (backward) {
        parts.keys = carve(scratch, &parts.bytes, a->keys.dtype, rows, a->keys.columns);
        parts.values = carve(scratch, &parts.bytes, a->keys.dtype, rows, a->keys.columns);
    } else {
        parts.own_log_sums = carve(scratch, &parts.bytes, VL_F32, a->heads, rows);
        parts.shared_log_sums = carve(scratch, &parts.bytes, VL_F32, a->heads, rows);
    }
    return parts;
}

int64_t vl_prefix_attention_scratch_bytes(const vl_attention *attention, bool backward)
{
    return lay_out(attention, NULL, backward).bytes;
}

static vl_attention over_prefixes(const vl_attention *attention, const vl_prefixes *prefixes)
{
    VL_ASSERT(attention->queries.rows == attention->keys.rows && attention->dropout == 0);
    vl_attention shared = *attention;
    shared.causal = false;
    shared.span_count = prefixes->count;
    shared.spans = prefixes->spans;
    shared.host_spans = prefixes->host_spans;
    return shared;
}

void vl_op_prefix_attention(const vl_kernels *k, const vl_attention *attention, const vl_prefixes *prefixes)
{
    VL_ASSERT(!attention->out.largest);
    layout parts = lay_out(attention, prefixes->scratch, false);
    vl_attention own = *attention, shared = over_prefixes(attention, prefixes);
    own.log_sums = parts.own_log_sums.data;
    shared.log_sums = parts.shared_log_sums.data;
    shared.out = parts.queries;
    vl_op_attention(k, &own);
    vl_op_attention(k, &shared);
    if (!vl_begin(k, 0, 0, "merge_prefixes %d x %d", own.heads, own.head_size))
        return;
    k->prefix_attention->merge(k, &own, &shared, attention->log_sums);
    vl_end(k);
}

/* Attention rotates a key back by its query's row, which a prefix's is not. So the sums are rotated here. */
void vl_op_prefix_attention_backward(const vl_kernels *k, const vl_attention *attention,
                                     const vl_prefixes *prefixes, const vl_attention_gradients *gradients)
{
    VL_ASSERT(!gradients->values.largest && prefixes->count <= attention->span_count);
    layout parts = lay_out(attention, prefixes->scratch, true);
    vl_attention shared = over_prefixes(attention, prefixes);
    vl_attention_gradients sums = *gradients,
                           shares = {sums.out, parts.queries, parts.keys, parts.values, sums.scratch};
    sums.angles = (vl_tensor){0};
    sums.partial = shares.partial = true;
    vl_op_attention_backward(k, attention, &sums);
    vl_op_attention_backward(k, &shared, &shares);
    if (vl_begin(k, 0, 0, "merge_prefixes_backward %d x %d", shared.heads, shared.head_size)) {
        k->prefix_attention->add(k, &shared, &sums, &shares);
        vl_end(k);
    }
    if (gradients->angles.data) {
        vl_op_rotary(k, sums.queries, (int)gradients->angles.columns, gradients->angles, true);
        vl_op_rotary(k, sums.keys, (int)gradients->angles.columns, gradients->angles, true);
    }
}
