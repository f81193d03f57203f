#include "prep/dataset/indexing/splits.h"

#include "prep/index/order.h"
#include "shared/base/random.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { HOLD_OUT_STREAM, SELECTION_STREAM };
enum { MAX_SAMPLES = INT32_MAX };

typedef VL_LIST(uint32_t) record_list;

/* Groups: a forest in which each tree's root is its lowest record. */

void vl_groups_start(vl_groups *groups, int64_t records)
{
    *groups = (vl_groups){vl_allocate((size_t)records, sizeof *groups->parents)};
    for (int64_t i = 0; i < records; i++)
        groups->parents[i] = (uint32_t)i;
}

static uint32_t root_of(vl_groups *groups, uint32_t record)
{
    while (groups->parents[record] != record)
        record = groups->parents[record] = groups->parents[groups->parents[record]];
    return record;
}

void vl_groups_add_use(vl_groups *groups, int64_t record, uint64_t identity)
{
    uint32_t own = root_of(groups, (uint32_t)record);
    uint32_t other = root_of(groups, vl_map_keep_first(&groups->first_users, identity, (uint32_t)record));
    groups->parents[VL_MAX(own, other)] = VL_MIN(own, other);
}

void vl_groups_free(vl_groups *groups)
{
    free(groups->parents);
    vl_map_free(&groups->first_users);
}

/* Holding out */

/* A share such as 0.07 of 100 must not come to 8 by rounding. */
static int64_t share_of(double share, int64_t count)
{
    return (int64_t)ceil(share * (double)count - 1e-9);
}

static int by_random_key(const void *first, const void *second, void *key)
{
    uint64_t a = vl_random(*(uint64_t *)key, *(const uint32_t *)first);
    uint64_t b = vl_random(*(uint64_t *)key, *(const uint32_t *)second);
    return (a > b) - (a < b);
}

/* Marks the roots of groups, in random order, as long as each brings the count nearer to `wanted`. */
static int64_t take_groups(const record_list *roots, const uint32_t *group_sizes, int64_t usable,
                           int64_t wanted, bool *held_out)
{
    int64_t taken = 0;
    uint32_t smallest = roots->items[0];
    for (size_t i = 0; i < roots->count; i++) {
        uint32_t root = roots->items[i];
        int64_t size = group_sizes[root];
        held_out[root] = 2 * taken + size < 2 * wanted && taken + size < usable;
        taken += held_out[root] ? size : 0;
        smallest = size < group_sizes[smallest] ? root : smallest;
    }
    held_out[smallest] |= !taken;
    return taken ? taken : group_sizes[smallest];
}

static vl_status hold_out(const vl_data_options *options, vl_groups *groups, vl_index *index, bool *held_out,
                          vl_error *err)
{
    uint32_t records = (uint32_t)index->summary.records;
    uint32_t *group_sizes = vl_allocate(records, sizeof *group_sizes);
    record_list roots = {0};
    int64_t usable = 0;
    for (uint32_t i = 0; i < records; i++) {
        usable += index->sizes[i].tokens > 0;
        if (index->sizes[i].tokens && group_sizes[root_of(groups, i)]++ == 0)
            VL_PUSH(&roots, root_of(groups, i));
    }
    int64_t wanted = options->val_size < 1 ? VL_MAX(share_of(options->val_size, usable), 1)
                                           : (int64_t)fmin(options->val_size, MAX_SAMPLES);

    vl_status status = VL_OK;
    if (usable && wanted >= usable) {
        status =
            vl_fail(err, VL_USAGE, "--val_size %g leaves none of the %" PRId64 " usable records for training",
                    options->val_size, usable);
    } else if (roots.count == 1) {
        status = vl_fail(err, VL_USAGE,
                         "--val_size keeps a media file on one side, but all records are linked "
                         "by shared files; pass --eval_path in its place");
    } else if (roots.count) {
        uint64_t key = vl_random((uint64_t)options->split_seed, HOLD_OUT_STREAM);
        qsort_r(roots.items, roots.count, sizeof *roots.items, by_random_key, &key);
        int64_t taken = take_groups(&roots, group_sizes, usable, wanted, held_out);
        if (4 * llabs(taken - wanted) > wanted)
            vl_strings_take(&index->summary.warnings,
                            vl_format("--val_size holds out %" PRId64 " records in place of %" PRId64
                                      ", to keep each media file on one side",
                                      taken, wanted));
        for (uint32_t i = 0; i < records; i++)
            held_out[i] = held_out[root_of(groups, i)];
    }
    free(roots.items);
    free(group_sizes);
    return status;
}

/* Selecting */

static bool is_in_part(const vl_file_selection *selection, uint64_t key, int64_t count, int64_t part,
                       int64_t place)
{
    if (selection->take == VL_TAKE_RANDOM || selection->take == VL_TAKE_EXACTLY)
        return part && vl_shuffle_place_of(key, count, place) < part;
    return selection->take == VL_TAKE_FIRST ? place < part : place >= count - part;
}

static vl_status select_from(const record_list *usable, const vl_file_selection *selection, uint64_t key,
                             record_list *members, vl_error *err)
{
    int64_t count = (int64_t)usable->count, copies = selection->count ? 0 : (int64_t)selection->weight;
    int64_t part = selection->count ? VL_MIN(selection->count, count)
                                    : share_of(selection->weight - (double)copies, count);
    if (selection->take == VL_TAKE_EXACTLY && count) {
        copies = selection->count / count;
        part = selection->count % count;
    }
    if ((int64_t)members->count + copies * count + part > MAX_SAMPLES)
        return vl_fail(err, VL_USAGE, "the weights give an epoch over the limit of %d samples", MAX_SAMPLES);
    for (int64_t copy = 0; copy <= copies; copy++)
        for (int64_t i = 0; i < count; i++)
            if (copy < copies || is_in_part(selection, key, count, part, i))
                VL_PUSH(members, usable->items[i]);
    return VL_OK;
}

static vl_status select_members(const vl_records *records, const vl_index *index, const bool *held_out,
                                record_list members[VL_SPLITS], vl_error *err)
{
    const vl_record_location *locations = records->locations.items;
    uint64_t key = vl_random((uint64_t)records->options->split_seed, SELECTION_STREAM);
    record_list usable = {0};
    vl_status status = VL_OK;
    for (uint32_t i = 0; i < records->locations.count && status == VL_OK; i++) {
        if (index->sizes[i].tokens)
            VL_PUSH(held_out[i] ? &members[VL_EVAL_SPLIT] : &usable, i);
        if (i + 1 < records->locations.count && locations[i + 1].file == locations[i].file)
            continue;
        const vl_data_file *file = vl_records_file(records, i);
        status = select_from(&usable, &file->selection, vl_random(key, locations[i].file),
                             &members[file->split], err);
        usable.count = 0;
    }
    free(usable.items);
    return status;
}

/* Summing up */

static int ascending(const void *first, const void *second)
{
    int32_t a = *(const int32_t *)first, b = *(const int32_t *)second;
    return (a > b) - (a < b);
}

/* Of one field of the members' sizes. Returns its sum. */
static int64_t spread(const vl_index *index, vl_split split, size_t field, int32_t *median, int32_t *largest)
{
    size_t count = (size_t)index->summary.splits[split].samples;
    int32_t *values = vl_allocate(count, sizeof *values);
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        values[i] = *(const int32_t *)((const char *)&index->sizes[index->members[split][i]] + field);
        sum += values[i];
    }
    qsort(values, count, sizeof *values, ascending);
    *median = values[count / 2];
    *largest = values[count - 1];
    free(values);
    return sum;
}

static void sum_up(vl_index *index, vl_split split)
{
    vl_summary *summary = &index->summary;
    vl_split_summary *sums = &summary->splits[split];
    vl_pack_limits *median = &sums->median, *largest = &sums->largest;
    median->samples = largest->samples = 1;
    sums->tokens = spread(index, split, offsetof(vl_record_size, tokens), &median->tokens, &largest->tokens);
    sums->labels = spread(index, split, offsetof(vl_record_size, labels), &median->labels, &largest->labels);
    spread(index, split, offsetof(vl_record_size, patches), &median->patches, &largest->patches);

    const uint32_t *members = index->members[split];
    for (int64_t i = 0; i < sums->samples; i++) {
        const vl_record_size *size = &index->sizes[members[i]];
        if (size->length > index->sizes[members[index->longest[split]]].length)
            index->longest[split] = i;
        if (split == VL_TRAIN_SPLIT && summary->classes.count)
            summary->class_counts[size->class_number]++;
    }
}

vl_status vl_splits_make(const vl_records *records, vl_groups *groups, vl_index *index, vl_error *err)
{
    bool *held_out = vl_allocate(records->locations.count, sizeof *held_out);
    record_list members[VL_SPLITS] = {{0}};
    vl_status status =
        records->options->val_size > 0 ? hold_out(records->options, groups, index, held_out, err) : VL_OK;
    if (status == VL_OK)
        status = select_members(records, index, held_out, members, err);
    free(held_out);

    index->summary.class_counts = vl_allocate(index->summary.classes.count, sizeof(int64_t));
    for (int split = 0; split < VL_SPLITS; split++) {
        index->members[split] = members[split].items;
        index->summary.splits[split].samples = (int64_t)members[split].count;
        if (members[split].count)
            sum_up(index, (vl_split)split);
    }
    return status;
}
