#include "kernels/operations/attention.h"

#include "shared/base/memory.h"

int64_t vl_attention_scratch_bytes(int64_t query_rows, int64_t key_rows, int64_t spans, int heads,
                                   int key_heads, int head_size)
{
    int64_t padding = VL_ATTENTION_SUM_ROWS * VL_MIN(spans, vl_attention_most_summed_spans(query_rows));
    int64_t width = vl_attention_width(head_size);
    /* Each query of each head has two statistics and a sum. Keys and values have sums if heads share them. */
    int64_t floats = heads * (query_rows + padding) * (2 + width);
    if (heads > key_heads)
        floats += key_heads * (key_rows + padding) * 2 * width;
    return vl_round_up(floats * (int64_t)sizeof(float), 256);
}
