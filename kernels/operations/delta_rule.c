#include "kernels/operations/delta_rule.h"

enum { BF16_BYTES = 2 };

/* The inverse of each chunk's triangular system. */
int64_t vl_delta_rule_kept_bytes(vl_delta_heads heads, int64_t rows, int64_t spans)
{
    return vl_delta_slots(heads, rows, spans) * VL_DELTA_CHUNK * VL_DELTA_CHUNK * BF16_BYTES;
}

/* Two square matrices for each chunk. Going backward, one of them; two rows for each token; a state and a
 * gradient. */
int64_t vl_delta_rule_scratch_bytes(vl_delta_heads heads, int64_t rows, int64_t spans, bool backward)
{
    int64_t square = (int64_t)VL_DELTA_CHUNK * VL_DELTA_CHUNK, head = VL_DELTA_HEAD;
    int64_t each = backward ? square + 2 * (VL_DELTA_CHUNK + head) * head : 2 * square;
    return vl_delta_slots(heads, rows, spans) * each * BF16_BYTES;
}
