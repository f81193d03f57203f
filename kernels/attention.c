#include "kernels/attention.h"

#include "shared/base/memory.h"

int64_t vl_attention_scratch_bytes(int64_t query_rows, int64_t key_rows, int64_t spans, int heads,
                                   int key_heads, int head_size)
{
    int64_t width = head_size <= 80 ? 80 : 128;
    int64_t floats = heads * (query_rows + 64 * spans) * (width + 2);
    if (heads != key_heads)
        floats += 2 * key_heads * (key_rows + 128 * spans) * width;
    return vl_round_up(floats * (int64_t)sizeof(float), 256) + 1024;
}
