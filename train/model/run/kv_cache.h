/* What generation keeps on the device, and how a pass reaches it. Each sequence has a slot: a row of the page
 * table, which lists its prompt's pages and then its answer's. The mixers hold their own part of every page.
 */
#pragma once

#include "kernels/operations/kv_cache.h"

/* All zero if the model does not generate. */
typedef struct {
    int32_t prompt_tokens, new_tokens; /* the most in one sequence */
    int32_t slots;
    int64_t pages;
} vl_cache_plan;

static inline int32_t vl_pages_for(int64_t tokens)
{
    return (int32_t)vl_divide_up(tokens, VL_PAGE_TOKENS);
}

static inline int32_t vl_slot_pages(const vl_cache_plan *plan)
{
    return vl_pages_for(plan->prompt_tokens) + vl_pages_for(plan->new_tokens);
}

/* A slot's row of the page table, on the host. */
typedef struct {
    int32_t slot;
    const int32_t *pages;
} vl_cache_place;

/* `index` counts rows of the place's pages. */
static inline int32_t vl_cache_row(vl_cache_place place, int32_t index)
{
    return place.pages[index / VL_PAGE_TOKENS] * VL_PAGE_TOKENS + index % VL_PAGE_TOKENS;
}

/* All arrays are on the device. */
typedef struct {
    const int32_t *rows; /* where each row's key and value go; -1 for nowhere */
    /* In decoding, each row is the newest token of a sequence. NULL in a pass over prompts. */
    const vl_cached_sequence *sequences;
    const int32_t *page_table;
    int32_t slot_pages;
    int64_t tokens; /* of all the sequences */
} vl_cache_access;
