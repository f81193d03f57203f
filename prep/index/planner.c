#include "prep/index/planner.h"

#include "prep/index/order.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* One sample of the step. */
typedef struct {
    int32_t place; /* in the step */
    uint32_t record;
    vl_record_size size;
    double weight, share;
    int32_t rank, pass;
} slot;

/* What a pack holds so far. */
typedef struct {
    int64_t samples, tokens, labels, patches;
    double cost;
} load;

/* Checking the address */

static vl_status check_shape(const vl_address *address, vl_error *err)
{
    if (address->micro_batch < 1 || address->accumulation < 1 || address->ranks < 1)
        return vl_fail(err, VL_USAGE, "the batch size, accumulation and rank count must be at least 1");
    if ((double)address->micro_batch * address->accumulation * address->ranks > VL_MAX_STEP_SAMPLES)
        return vl_fail(err, VL_USAGE, "a step of %d x %d x %d samples is over the limit of %d",
                       address->micro_batch, address->accumulation, address->ranks, VL_MAX_STEP_SAMPLES);
    if (address->rank < 0 || address->rank >= address->ranks || address->pass < 0)
        return vl_fail(err, VL_USAGE, "there is no pass %d of rank %d among %d ranks", address->pass,
                       address->rank, address->ranks);
    return VL_OK;
}

static vl_status check_class_weights(const vl_index *index, const vl_address *address, vl_error *err)
{
    if (address->class_weight_count && (size_t)address->class_weight_count != index->summary.classes.count)
        return vl_fail(err, VL_USAGE, "%d class weights for %zu classes", address->class_weight_count,
                       index->summary.classes.count);
    for (int32_t i = 0; i < address->class_weight_count; i++)
        if (!isfinite(address->class_weights[i]) || address->class_weights[i] < 0)
            return vl_fail(err, VL_USAGE, "class %d has the weight %g", i, address->class_weights[i]);
    return VL_OK;
}

static vl_status check_address(const vl_index *index, const vl_address *address, vl_error *err)
{
    if ((unsigned)address->split >= VL_SPLITS || (unsigned)address->ordering > VL_GROUPED_BY_LENGTH ||
        (unsigned)address->reduction > VL_BY_RANK)
        return vl_fail(err, VL_USAGE, "unknown split, ordering or loss reduction");
    int64_t samples = index->summary.splits[address->split].samples;
    if (address->epoch < 0 || address->first_sample < 0 || address->first_sample >= samples)
        return vl_fail(err, VL_USAGE,
                       "there is no sample %" PRId64 " of epoch %" PRId64 " in a split of %" PRId64
                       " samples",
                       address->first_sample, address->epoch, samples);
    VL_TRY(check_shape(address, err));
    return check_class_weights(index, address, err);
}

/* Weighing: each sample belongs to one of the groups whose means are averaged. */

static int32_t loss_group(const vl_address *address, int32_t place)
{
    int32_t micro_batch = place / address->micro_batch;
    if (address->reduction == VL_BY_RANK)
        return micro_batch % address->ranks;
    return address->reduction == VL_BY_MICRO_BATCH ? micro_batch : place;
}

static void weigh(const vl_address *address, slot *slots, int32_t count)
{
    double *group_shares = vl_allocate((size_t)count, sizeof *group_shares);
    for (int32_t i = 0; i < count; i++) {
        slot *sample = &slots[i];
        sample->weight = address->class_weight_count ? address->class_weights[sample->size.class_number] : 1;
        sample->share = sample->weight * sample->size.labels;
        /* A sample on its own is divided by its labels alone, or its class weight would cancel. */
        group_shares[loss_group(address, i)] +=
            address->reduction == VL_BY_SAMPLES ? sample->size.labels : sample->share;
    }
    for (int32_t i = 0; i < count && address->reduction != VL_BY_TOKENS; i++) {
        double total = group_shares[loss_group(address, i)];
        slots[i].weight = total > 0 ? slots[i].weight / total : 0;
        slots[i].share = total > 0 ? slots[i].share / total : 0;
    }
    free(group_shares);
}

void vl_entry_reweigh(const vl_index *index, const vl_address *address, vl_pack_entry *entry)
{
    if (!index->summary.varies_by_epoch || !vl_tasks[index->summary.task].learns_answers)
        return;
    int32_t planned = index->sizes[entry->sample.record].labels,
            own = vl_sample_count_role(&entry->sample, VL_TOKEN_LABEL);
    if (!own || own == planned)
        return;
    if (address->reduction == VL_BY_SAMPLES)
        entry->loss_weight = entry->loss_weight * planned / own;
    else
        entry->loss_share = entry->loss_share * own / planned;
}

/* Dealing */

static int by_place(const void *first, const void *second)
{
    return ((const slot *)first)->place - ((const slot *)second)->place;
}

static int by_rank_then_costlier(const void *first, const void *second)
{
    const slot *a = first, *b = second;
    if (a->rank != b->rank)
        return a->rank - b->rank;
    if (a->size.cost != b->size.cost)
        return a->size.cost > b->size.cost ? -1 : 1;
    return by_place(a, b);
}

/* Gives the costliest sample left to the rank with the least work. Leaves the slots sorted by rank. */
static void deal(slot *slots, int32_t count, int32_t ranks)
{
    double *costs = vl_allocate((size_t)ranks, sizeof *costs);
    qsort(slots, (size_t)count, sizeof *slots, by_rank_then_costlier);
    for (int32_t i = 0; i < count; i++) {
        for (int32_t rank = 1; rank < VL_MIN(ranks, i + 1); rank++)
            if (costs[rank] < costs[slots[i].rank])
                slots[i].rank = rank;
        costs[slots[i].rank] += slots[i].size.cost;
    }
    qsort(slots, (size_t)count, sizeof *slots, by_rank_then_costlier);
    free(costs);
}

/* Packing one rank's samples, which come costliest first */

static bool fits(const load *pack, const vl_record_size *size, const vl_pack_limits *limits)
{
    return pack->samples < limits->samples && pack->tokens + size->tokens <= limits->tokens &&
           pack->labels + size->labels <= limits->labels && pack->patches + size->patches <= limits->patches;
}

static void put(slot *sample, load *packs, int32_t pass)
{
    sample->pass = pass;
    packs[pass].samples++;
    packs[pass].tokens += sample->size.tokens;
    packs[pass].labels += sample->size.labels;
    packs[pass].patches += sample->size.patches;
    packs[pass].cost += sample->size.cost;
}

/* Each sample goes into the first pack with room. Returns the packs used. */
static int32_t pack_tightly(slot *slots, int32_t count, const vl_pack_limits *limits)
{
    load *packs = vl_allocate((size_t)count, sizeof *packs);
    int32_t used = 0;
    for (int32_t i = 0; i < count; i++) {
        int32_t pass = 0;
        while (pass < used && !fits(&packs[pass], &slots[i].size, limits))
            pass++;
        put(&slots[i], packs, pass);
        used = VL_MAX(used, pass + 1);
    }
    free(packs);
    return used;
}

/* Each sample goes into the lightest pack with room. Returns false if one finds none. */
static bool pack_evenly(slot *slots, int32_t count, int32_t passes, const vl_pack_limits *limits)
{
    load *packs = vl_allocate((size_t)passes, sizeof *packs);
    int32_t lightest = 0;
    for (int32_t i = 0; i < count && lightest >= 0; i++) {
        lightest = -1;
        for (int32_t pass = 0; pass < passes; pass++)
            if (fits(&packs[pass], &slots[i].size, limits) &&
                (lightest < 0 || packs[pass].cost < packs[lightest].cost))
                lightest = pass;
        if (lightest >= 0)
            put(&slots[i], packs, lightest);
    }
    free(packs);
    return lightest >= 0;
}

static void collect(const vl_address *address, slot *slots, int32_t count, vl_pack *pack)
{
    qsort(slots, (size_t)count, sizeof *slots, by_place);
    pack->entries = vl_allocate((size_t)count, sizeof *pack->entries);
    for (const slot *sample = slots; sample < slots + count; sample++)
        if (sample->pass == address->pass)
            pack->entries[pack->count++] = (vl_pack_entry){.sample.record = sample->record,
                                                           .ordinal = address->first_sample + sample->place,
                                                           .loss_weight = sample->weight,
                                                           .loss_share = sample->share};
}

static void pack_step(const vl_address *address, slot *slots, int32_t count, vl_pack *pack)
{
    int32_t own_first = 0, own_count = 0;
    for (int32_t first = 0, end = 0; first < count; first = end) {
        while (end < count && slots[end].rank == slots[first].rank)
            end++;
        int32_t needed = pack_tightly(slots + first, end - first, &address->limits);
        pack->passes = VL_MAX(pack->passes, needed);
        if (slots[first].rank == address->rank) {
            own_first = first;
            own_count = end - first;
        }
    }
    if (!pack_evenly(slots + own_first, own_count, pack->passes, &address->limits))
        pack_tightly(slots + own_first, own_count, &address->limits);
    collect(address, slots + own_first, own_count, pack);
}

static vl_status fill_slots(const vl_index *index, const vl_address *address, slot *slots, int32_t count,
                            vl_error *err)
{
    uint32_t *records = vl_allocate((size_t)count, sizeof *records);
    vl_order_records(index, address, count, records);
    for (int32_t i = 0; i < count; i++)
        slots[i] = (slot){.place = i, .record = records[i], .size = index->sizes[records[i]]};
    free(records);

    const vl_pack_limits *limits = &address->limits;
    for (const slot *sample = slots; sample < slots + count; sample++)
        if (!fits(&(load){0}, &sample->size, limits))
            return vl_fail(
                err, VL_USAGE,
                "record %u has %d tokens, %d labels and %d patches, but a pack holds %d, %d and %d "
                "in %d samples",
                sample->record, sample->size.tokens, sample->size.labels, sample->size.patches,
                limits->tokens, limits->labels, limits->patches, limits->samples);
    return VL_OK;
}

vl_status vl_plan(const vl_index *index, const vl_address *address, vl_pack *pack, vl_error *err)
{
    *pack = (vl_pack){0};
    VL_TRY(check_address(index, address, err));
    int64_t left = index->summary.splits[address->split].samples - address->first_sample;
    int32_t count = (int32_t)VL_MIN(left, address->micro_batch * address->accumulation * address->ranks);

    slot *slots = vl_allocate((size_t)count, sizeof *slots);
    vl_status status = fill_slots(index, address, slots, count, err);
    if (status == VL_OK) {
        weigh(address, slots, count);
        deal(slots, count, address->ranks);
        pack_step(address, slots, count, pack);
    }
    free(slots);
    return status;
}
