#include "prep/index/order.h"

#include "shared/base/random.h"

#include <stdlib.h>

/* The swap-or-not shuffle of Hoang, Morris and Rogaway. A round pairs the places at random and swaps half
 * of the pairs, so it is its own inverse. */
enum { SHUFFLE_ROUNDS = 96 };

static int64_t swap_or_not(uint64_t key, int round, int64_t count, int64_t place)
{
    uint64_t round_key = vl_random(key, (uint64_t)round);
    int64_t partner = (int64_t)(round_key % (uint64_t)count) - place;
    partner += partner < 0 ? count : 0;
    return vl_random(round_key, (uint64_t)VL_MAX(place, partner)) & 1 ? partner : place;
}

int64_t vl_shuffle_at(uint64_t key, int64_t count, int64_t place)
{
    for (int round = 0; round < SHUFFLE_ROUNDS; round++)
        place = swap_or_not(key, round, count, place);
    return place;
}

int64_t vl_shuffle_place_of(uint64_t key, int64_t count, int64_t thing)
{
    for (int round = SHUFFLE_ROUNDS - 1; round >= 0; round--)
        thing = swap_or_not(key, round, count, thing);
    return thing;
}

typedef struct {
    int32_t length;
    uint32_t place, record;
} block_entry;

/* transformers' length grouping: shuffle, cut into blocks, sort each longest first, and swap the longest
 * sample of all to the very front. */
typedef struct {
    const vl_record_size *sizes;
    const uint32_t *members;
    uint64_t key;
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
            uint32_t record = groups->members[vl_shuffle_at(groups->key, groups->count, first + i)];
            groups->entries[i] = (block_entry){groups->sizes[record].length, (uint32_t)i, record};
        }
        qsort(groups->entries, (size_t)size, sizeof *groups->entries, longer_first);
        groups->sorted_block = block;
    }
    return groups->entries[place - first].record;
}

static void group_by_length(const vl_index *index, const vl_address *address, uint64_t key, int64_t count,
                            uint32_t *records)
{
    enum { MAX_BATCHES_IN_BLOCK = 50 };
    int64_t samples = index->summary.splits[address->split].samples;
    int64_t batch = (int64_t)address->micro_batch * address->accumulation;
    int64_t block_size = batch * VL_MAX(VL_MIN(samples / (4 * batch), MAX_BATCHES_IN_BLOCK), 1);
    grouping groups = {index->sizes,
                       index->members[address->split],
                       key,
                       samples,
                       block_size,
                       -1,
                       vl_allocate((size_t)block_size, sizeof(block_entry))};

    int64_t longest = vl_shuffle_place_of(key, samples, index->longest[address->split]);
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
    uint64_t key = vl_random(address->seed, (uint64_t)address->epoch);
    if (address->ordering == VL_GROUPED_BY_LENGTH) {
        group_by_length(index, address, key, count, records);
        return;
    }
    int64_t samples = index->summary.splits[address->split].samples;
    for (int64_t i = 0; i < count; i++) {
        int64_t place = address->first_sample + i;
        if (address->ordering == VL_SHUFFLED)
            place = vl_shuffle_at(key, samples, place);
        records[i] = index->members[address->split][place];
    }
}
