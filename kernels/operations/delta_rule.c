#include "kernels/operations/delta_rule.h"

enum { BF16_BYTES = 2 };

/* For each value head. A span's last chunk may be partly empty. */
static int64_t most_chunks(vl_delta_heads heads, int64_t rows, int64_t spans)
{
    return VL_MIN(rows, rows / VL_DELTA_CHUNK + spans) * heads.value_heads;
}

/* The inverse of each chunk's triangular system. */
int64_t vl_delta_rule_kept_bytes(vl_delta_heads heads, int64_t rows, int64_t spans)
{
    return most_chunks(heads, rows, spans) * VL_DELTA_CHUNK * VL_DELTA_CHUNK * BF16_BYTES;
}

/* Each chunk's first state, and a row of keys and one of values for each token. The backward pass also has
 * their gradients. */
int64_t vl_delta_rule_scratch_bytes(vl_delta_heads heads, int64_t rows, int64_t spans, bool backward)
{
    int64_t each = heads.key_size * heads.value_size + VL_DELTA_CHUNK * (heads.key_size + heads.value_size);
    return (backward ? 2 : 1) * most_chunks(heads, rows, spans) * each * BF16_BYTES;
}
