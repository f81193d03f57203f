/* Which of the KV cache's slots and pages are taken. Pages are counted, so that answers can share a prompt's.
 */
#pragma once

#include "train/model/run/kv_cache.h"

typedef struct {
    int32_t slot_pages;
    int32_t *table;   /* slots x slot_pages */
    int32_t *lengths; /* the pages in each slot's row */
    int32_t *holders; /* of each page */
    int32_t *free_slots, *free_pages;
    int64_t free_slot_count, free_page_count;
} vl_pages;

vl_pages vl_pages_create(const vl_cache_plan *plan);
void vl_pages_free(vl_pages *pages);

/* Takes a slot with the first `shared` pages of `other`, and then `own` free ones. There must be enough. */
vl_cache_place vl_pages_take(vl_pages *pages, vl_cache_place other, int32_t shared, int32_t own);
void vl_pages_release(vl_pages *pages, vl_cache_place place);
