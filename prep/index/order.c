#include "prep/index/order.h"

#include "prep/index/shuffle.h"
#include "shared/base/random.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    int32_t length;
    uint32_t place, record;
} block_entry;

/* transformers' length grouping: shuffle, cut into blocks, sort each longest first, and swap the longest
 * sample of all to the very front. */
typedef struct {
    const vl_record_size *sizes;
    const uint32_t *members;
    const vl_member_shuffle *shuffle;
    int64_t count, block_size;
    int64_t sorted_block; /* the one in `entries`, or -1 */
    block_entry *entries;
} grouping;

static int longer_first(const void *first, const void *second)
{
    const block_entry *a = first, *b = second;
    if (a->length != b->length)
        return a->length > b->length ? -1 : 1;
    return a->place < b->place ? -1 : 1;
}

static uint32_t sorted_record(grouping *groups, int64_t place)
{
    int64_t block = place / groups->block_size, first = block * groups->block_size;
    if (block != groups->sorted_block) {
        int64_t size = VL_MIN(groups->block_size, groups->count - first);
        for (int64_t i = 0; i < size; i++) {
            uint32_t record = groups->members[vl_member_at(groups->shuffle, first + i)];
            groups->entries[i] = (block_entry){groups->sizes[record].length, (uint32_t)i, record};
        }
        qsort(groups->entries, (size_t)size, sizeof *groups->entries, longer_first);
        groups->sorted_block = block;
    }
    return groups->entries[place - first].record;
}

static void group_by_length(const vl_index *index, const vl_address *address,
                            const vl_member_shuffle *shuffle, int64_t count, uint32_t *records)
{
    enum { MAX_BATCHES_IN_BLOCK = 50 };
    int64_t samples = index->summary.splits[address->split].samples;
    int64_t batch = (int64_t)address->micro_batch * address->accumulation;
    int64_t block_size = batch * VL_MAX(VL_MIN(samples / (4 * batch), MAX_BATCHES_IN_BLOCK), 1);
    grouping groups = {index->sizes,
                       index->members[address->split],
                       shuffle,
                       samples,
                       block_size,
                       -1,
                       vl_allocate((size_t)block_size, sizeof(block_entry))};

    int64_t longest = vl_member_place_of(shuffle, index->longest[address->split]);
    longest -= longest % block_size;
    for (int64_t i = 0; i < count; i++) {
        int64_t place = address->first_sample + i;
        if (place == 0 || place == longest)
            place = longest - place;
        records[i] = sorted_record(&groups, place);
    }
    free(groups.entries);
}

void vl_order_records(const vl_index *index, const vl_address *address, int64_t count, uint32_t *records)
{
    const uint32_t *members = index->members[address->split];
    if (address->ordering == VL_IN_ORDER) {
        memcpy(records, members + address->first_sample, (size_t)count * sizeof *records);
        return;
    }
    vl_member_shuffle *shuffle =
        vl_member_shuffle_create(index, address->split, vl_random(address->seed, (uint64_t)address->epoch));
    if (address->ordering == VL_GROUPED_BY_LENGTH)
        group_by_length(index, address, shuffle, count, records);
    else
        for (int64_t i = 0; i < count; i++)
            records[i] = members[vl_member_at(shuffle, address->first_sample + i)];
    vl_member_shuffle_destroy(shuffle);
}
