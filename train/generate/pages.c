#include "train/generate/pages.h"

#include <stdlib.h>

/* A stack that gives the low numbers first, so that a short job touches little memory. */
static int32_t *all_free(int64_t count)
{
    int32_t *stack = vl_allocate_raw((size_t)count, sizeof *stack);
    for (int64_t i = 0; i < count; i++)
        stack[i] = (int32_t)(count - 1 - i);
    return stack;
}

vl_pages vl_pages_create(const vl_cache_plan *plan)
{
    return (vl_pages){
        .slot_pages = vl_slot_pages(plan),
        .table = vl_allocate((size_t)plan->slots * (size_t)vl_slot_pages(plan), sizeof(int32_t)),
        .lengths = vl_allocate((size_t)plan->slots, sizeof(int32_t)),
        .holders = vl_allocate((size_t)plan->pages, sizeof(int32_t)),
        .free_slots = all_free(plan->slots),
        .free_pages = all_free(plan->pages),
        .free_slot_count = plan->slots,
        .free_page_count = plan->pages,
    };
}

void vl_pages_free(vl_pages *pages)
{
    free(pages->table);
    free(pages->lengths);
    free(pages->holders);
    free(pages->free_slots);
    free(pages->free_pages);
}

vl_cache_place vl_pages_take(vl_pages *pages, vl_cache_place other, int32_t shared, int32_t own)
{
    VL_ASSERT(pages->free_slot_count > 0 && own <= pages->free_page_count &&
              shared + own <= pages->slot_pages);
    int32_t slot = pages->free_slots[--pages->free_slot_count];
    int32_t *row = pages->table + (int64_t)slot * pages->slot_pages;
    pages->lengths[slot] = shared + own;
    for (int32_t i = 0; i < shared + own; i++) {
        row[i] = i < shared ? other.pages[i] : pages->free_pages[--pages->free_page_count];
        pages->holders[row[i]]++;
    }
    return (vl_cache_place){slot, row};
}

void vl_pages_release(vl_pages *pages, vl_cache_place place)
{
    for (int32_t i = pages->lengths[place.slot] - 1; i >= 0; i--)
        if (--pages->holders[place.pages[i]] == 0)
            pages->free_pages[pages->free_page_count++] = place.pages[i];
    pages->free_slots[pages->free_slot_count++] = place.slot;
}
