/* The paged KV cache of generation: storing keys and values, and attention of one new token over them.
 *
 * A layer's cache has a row for each token, keys beside values, in pages of VL_PAGE_TOKENS rows. A sequence's
 * answer starts on a page of its own, so that several answers share all of their prompt's pages. Rows that
 * were never stored may hold anything. */
#pragma once

#include "kernels/profile.h"

enum { VL_PAGE_TOKENS = 16 };

typedef struct {
    int32_t slot; /* its row of the page table, which lists the prompt's pages and then the answer's */
    int32_t prompt, answer; /* tokens in the cache; with none at all, the output is zero */
} vl_cached_sequence;

typedef struct {
    vl_tensor queries, out; /* a row for each sequence */
    vl_tensor cache;
    int heads, key_heads, head_size;
    float scale;
    const vl_cached_sequence *sequences;
    const int32_t *page_table;
    int32_t slot_pages; /* the table's width */
    int64_t tokens;     /* of all sequences, for the profile alone */
} vl_paged_attention;

typedef struct vl_kv_cache_kernels {
    void (*store)(const vl_kernels *k, vl_tensor cache, vl_tensor keys, vl_tensor values,
                  const int32_t *rows);
    void (*attend)(const vl_kernels *k, const vl_paged_attention *attention);
} vl_kv_cache_kernels;

/* Row i of the keys and the values goes to row rows[i] of the cache, unless that is negative. */
static inline void vl_op_store_keys(const vl_kernels *k, vl_tensor cache, vl_tensor keys, vl_tensor values,
                                    const int32_t *rows)
{
    if (!vl_begin_pass(k, "store_keys", cache, 4 * vl_bytes_of(keys)))
        return;
    k->kv_cache->store(k, cache, keys, values, rows);
    vl_end(k);
}

static inline void vl_op_paged_attention(const vl_kernels *k, const vl_paged_attention *attention)
{
    if (!vl_begin(k, 0, vl_bytes_of(vl_rows(attention->cache, 0, attention->tokens)),
                  "paged_attention %d x %d", attention->heads, attention->head_size))
        return;
    k->kv_cache->attend(k, attention);
    vl_end(k);
}
