#include "prep/index/order.h"

#include "shared/base/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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

/* Members. They are first laid in a line: the blocks in random order, and then the loose ones. */

enum { BLOCK_STREAM = SHUFFLE_ROUNDS, LOOSE_STREAM, WINDOW_STREAM };

/* Both structs start with the key that their tables are searched by. */
typedef struct {
    int64_t start; /* in the line */
    int64_t first_member, count, bytes;
} run;

typedef struct {
    int64_t start;          /* in the epoch */
    int64_t blocked, loose; /* the members of each kind that earlier windows hold */
} window;

struct vl_member_shuffle {
    uint64_t key;
    int64_t count, blocked; /* all members, and those in blocks */
    run *runs;              /* NULL without blocks */
    size_t run_count;
    VL_LIST(window) windows; /* and one more, where the last ends */
};

/* Returns the number of blocks, which come first. */
static size_t lay_out(vl_member_shuffle *shuffle, const vl_index *index)
{
    size_t blocks = 0, laid = 0;
    for (int loose = 0; loose < 2; loose++) {
        blocks = laid;
        int64_t first = 0;
        for (size_t i = 0; i < index->blocks.count; first += index->blocks.items[i++].count)
            if ((index->blocks.items[i].bytes == 0) == loose)
                shuffle->runs[laid++] =
                    (run){0, first, index->blocks.items[i].count, index->blocks.items[i].bytes};
    }
    uint64_t key = vl_random(shuffle->key, BLOCK_STREAM);
    for (size_t left = blocks; left > 1; left--) {
        size_t other = vl_random_below(key, left, left);
        run last = shuffle->runs[left - 1];
        shuffle->runs[left - 1] = shuffle->runs[other];
        shuffle->runs[other] = last;
    }
    for (size_t i = 1; i < laid; i++)
        shuffle->runs[i].start = shuffle->runs[i - 1].start + shuffle->runs[i - 1].count;
    return blocks;
}

static void start_window(vl_member_shuffle *shuffle, int64_t blocked)
{
    int64_t loose = (shuffle->count - shuffle->blocked) * blocked / shuffle->blocked;
    VL_PUSH(&shuffle->windows, (window){blocked + loose, blocked, loose});
}

/* A block belongs to the window in which its middle falls. */
static void cut_windows(vl_member_shuffle *shuffle, size_t blocks, int64_t window_bytes)
{
    double total = 0, before = 0, current = -1;
    for (size_t i = 0; i < blocks; i++) {
        total += (double)shuffle->runs[i].bytes;
        shuffle->blocked += shuffle->runs[i].count;
    }
    double even_bytes = total / ceil(total / (double)window_bytes);
    for (size_t i = 0; i < blocks; before += (double)shuffle->runs[i++].bytes) {
        double own = floor((before + (double)shuffle->runs[i].bytes / 2) / even_bytes);
        if (own > current)
            start_window(shuffle, shuffle->runs[i].start);
        current = own;
    }
    if (blocks)
        start_window(shuffle, shuffle->blocked);
}

vl_member_shuffle *vl_member_shuffle_create(const vl_index *index, vl_split split, uint64_t key)
{
    vl_member_shuffle *shuffle = vl_allocate(1, sizeof *shuffle);
    *shuffle = (vl_member_shuffle){key, index->summary.splits[split].samples};
    if (split == VL_TRAIN_SPLIT && index->blocks.count) {
        shuffle->run_count = index->blocks.count;
        shuffle->runs = vl_allocate(shuffle->run_count, sizeof *shuffle->runs);
        cut_windows(shuffle, lay_out(shuffle, index), index->window_bytes);
    }
    return shuffle;
}

void vl_member_shuffle_destroy(vl_member_shuffle *shuffle)
{
    free(shuffle->runs);
    free(shuffle->windows.items);
    free(shuffle);
}

/* The last of `count` items whose start is not after `place`. */
static size_t find_start(const void *items, size_t count, size_t size, int64_t place)
{
    size_t low = 0;
    for (size_t high = count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        if (*(const int64_t *)((const char *)items + middle * size) <= place)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static uint64_t window_key(const vl_member_shuffle *shuffle, const window *own)
{
    return vl_random(vl_random(shuffle->key, WINDOW_STREAM), (uint64_t)own->start);
}

int64_t vl_member_at(const vl_member_shuffle *shuffle, int64_t place)
{
    if (!shuffle->windows.count)
        return vl_shuffle_at(shuffle->key, shuffle->count, place);
    const window *own = shuffle->windows.items +
                        find_start(shuffle->windows.items, shuffle->windows.count, sizeof *own, place);
    int64_t within = vl_shuffle_at(window_key(shuffle, own), own[1].start - own->start, place - own->start);
    int64_t blocked = own[1].blocked - own->blocked, in_line = own->blocked + within;
    if (within >= blocked)
        in_line = shuffle->blocked + vl_shuffle_at(vl_random(shuffle->key, LOOSE_STREAM),
                                                   shuffle->count - shuffle->blocked,
                                                   own->loose + within - blocked);
    const run *found = shuffle->runs + find_start(shuffle->runs, shuffle->run_count, sizeof *found, in_line);
    return found->first_member + in_line - found->start;
}

int64_t vl_member_place_of(const vl_member_shuffle *shuffle, int64_t member)
{
    if (!shuffle->windows.count)
        return vl_shuffle_place_of(shuffle->key, shuffle->count, member);
    const run *found = shuffle->runs;
    while (member < found->first_member || member >= found->first_member + found->count)
        found++;
    int64_t in_line = found->start + member - found->first_member, within;
    const window *own = shuffle->windows.items;
    if (found->bytes) {
        while (own[1].blocked <= in_line)
            own++;
        within = in_line - own->blocked;
    } else {
        int64_t loose = vl_shuffle_place_of(vl_random(shuffle->key, LOOSE_STREAM),
                                            shuffle->count - shuffle->blocked, in_line - shuffle->blocked);
        while (own[1].loose <= loose)
            own++;
        within = own[1].blocked - own->blocked + loose - own->loose;
    }
    return own->start + vl_shuffle_place_of(window_key(shuffle, own), own[1].start - own->start, within);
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
