#include "prep/dataset/indexing/builder.h"

#include "prep/dataset/indexing/blocks.h"
#include "prep/dataset/indexing/classes.h"
#include "prep/dataset/indexing/splits.h"
#include "prep/dataset/indexing/stamps.h"
#include "prep/dataset/indexing/unused.h"
#include "prep/image/source.h"
#include "shared/base/log.h"
#include "shared/base/random.h"
#include "shared/data/media_digest.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { BATCH_RECORDS = 4096, LARGE_IMAGE_TOKENS = 4096 };

typedef struct {
    char *reference; /* NULL for a blob or a data: URI, which the record holds itself */
    vl_stamp stamp;
} media_use;

/* Counts over the usable records. */
typedef struct {
    int64_t pixel_bytes, images, videos;
    int64_t large_images, largest_image_tokens; /* under an inherited limit */
    int64_t truncated, lost_labels;
} tally;

/* What a thread found out about one record. */
typedef struct {
    vl_status status;
    char *cause;
    vl_skip_kind kind;
    vl_record_size size;
    uint32_t media_hash;
    vl_block_place block;
    json_t *label;
    vl_strings unused;
    uint32_t notices;
    tally counts;
    VL_LIST(media_use) uses;
} finding;

typedef struct {
    vl_workshop *workshop;
    vl_index *index;
    vl_media_facts *media;
    vl_progress *progress;
    int64_t first; /* of the batch */
    finding findings[BATCH_RECORDS];
    atomic_bool has_failed;

    vl_classes classes;
    vl_groups groups;
    vl_record_runs runs;
    json_t *unused;
    vl_map stamped;
    vl_buffer stamps; /* of the batch */
    tally counts;
    struct {
        int64_t records, first;
    } noticed[VL_NOTICES];
} builder;

/* In parallel: examining a record */

static void stamp_media(const vl_records *records, int64_t record, const vl_conversation *conversation,
                        finding *found)
{
    for (size_t i = 0; i < conversation->media.count; i++) {
        const vl_sources *references = &conversation->media.items[i].references;
        for (size_t k = 0; k < references->count; k++) {
            vl_source reference = references->items[k];
            VL_PUSH(&found->uses,
                    (media_use){reference.bytes || vl_source_kind_of(reference) == VL_SOURCE_DATA
                                    ? NULL
                                    : vl_copy_text(reference.location),
                                vl_stamp_of(records, vl_records_file(records, record), reference)});
        }
    }
}

static tally count_draft(const vl_processor *processor, const vl_draft *draft)
{
    tally counts = {.truncated = draft->was_truncated, .lost_labels = draft->sequence.lost_labels};
    for (size_t i = 0; i < draft->sequence.media.count; i++) {
        const vl_placed_medium *placed = &draft->sequence.media.items[i];
        int64_t tokens = vl_medium_tokens(&processor->config, &placed->shape);
        counts.pixel_bytes += vl_medium_bytes(&placed->shape);
        counts.videos += placed->shape.is_video;
        counts.images += !placed->shape.is_video;
        if (!placed->shape.is_video && tokens > LARGE_IMAGE_TOKENS && processor->sizing.inherits_max_pixels &&
            draft->conversation.media.items[placed->source].wishes.max_pixels == 0) {
            counts.large_images++;
            counts.largest_image_tokens = VL_MAX(counts.largest_image_tokens, tokens);
        }
    }
    return counts;
}

static void free_finding(finding *found)
{
    for (size_t i = 0; i < found->uses.count; i++)
        free(found->uses.items[i].reference);
    free(found->uses.items);
    free(found->cause);
    json_decref(found->label);
    vl_strings_free(&found->unused);
    *found = (finding){0};
}

static void examine(vl_workshop *workshop, int64_t record, finding *found)
{
    vl_draft draft = {0};
    vl_error err;
    found->status =
        vl_records_read_first(&workshop->records, record, &draft.conversation, &found->block, &err);
    if (found->status == VL_OK) {
        stamp_media(&workshop->records, record, &draft.conversation, found);
        found->status = vl_draft_write(workshop, record, &draft, &err);
    }
    if (found->status == VL_OK)
        found->status = vl_media_hash(&draft, &found->media_hash, &err);
    if (found->status == VL_OK) {
        found->size = vl_draft_size(&workshop->processor, &draft);
        found->unused = draft.conversation.unused;
        draft.conversation.unused = (vl_strings){0};
        found->notices = draft.sequence.notices;
        found->counts = count_draft(&workshop->processor, &draft);
        if (vl_tasks[workshop->processor.options->task].has_targets)
            found->label = json_incref(draft.conversation.label);
    } else {
        found->cause = vl_copy_text(err.message);
        found->kind = draft.refusal;
    }
    vl_draft_free(&draft);
}

static void examine_task(void *context, int64_t item, int worker)
{
    enum { RETRIES = 2, RETRY_WAIT_MS = 250 };
    (void)worker;
    builder *build = context;
    finding *found = &build->findings[item];
    if (build->has_failed)
        return;
    examine(build->workshop, build->first + item, found);
    for (int retry = 1; retry <= RETRIES && found->status == VL_IO; retry++) {
        vl_sleep_ms(retry * RETRY_WAIT_MS);
        free_finding(found);
        examine(build->workshop, build->first + item, found);
    }
    if (found->status != VL_OK && found->status != VL_BAD_DATA)
        build->has_failed = true;
    vl_progress_add(build->progress, 1);
}

/* In the records' order: entering what was found */

static void enter_uses(builder *build, int64_t record, const finding *found)
{
    const vl_records *records = &build->workshop->records;
    const vl_record_location *location = &records->locations.items[record];
    bool is_bad = found->status != VL_OK && found->kind == VL_SKIP_BAD;
    bool is_grouped = build->groups.parents && found->status == VL_OK;
    for (size_t i = 0; i < found->uses.count; i++) {
        const media_use *use = &found->uses.items[i];
        if (is_grouped)
            vl_groups_add_use(&build->groups, record, use->stamp.identity);
        if (!use->reference)
            continue;
        uint64_t key =
            XXH3_64bits_withSeed(use->reference, strlen(use->reference),
                                 2 * (uint64_t)vl_records_file(records, record)->folder_number + is_bad);
        size_t known = build->stamped.count;
        vl_map_keep_first(&build->stamped, key, 0);
        if (build->stamped.count > known)
            vl_stamps_append(&build->stamps, location->file, use->reference, use->stamp, is_bad);
    }
    if (is_grouped && !found->uses.count) /* copies of one text stay together too */
        vl_groups_add_use(&build->groups, record, vl_random(location->hash, location->span.size));
}

static void enter_skipped(builder *build, int64_t record, const finding *found)
{
    vl_summary *summary = &build->index->summary;
    summary->skipped_count++;
    summary->bad_count += found->kind == VL_SKIP_BAD;
    summary->overlong_count += found->kind == VL_SKIP_TOO_LONG;
    if (summary->skipped.count < VL_MAX_LISTED_SKIPS)
        VL_PUSH(&summary->skipped, (vl_skipped){record, vl_records_place(&build->workshop->records, record),
                                                vl_copy_text(found->cause), found->kind});
}

static void add_counts(tally *sum, const tally *counts)
{
    sum->pixel_bytes += counts->pixel_bytes;
    sum->images += counts->images;
    sum->videos += counts->videos;
    sum->large_images += counts->large_images;
    sum->largest_image_tokens = VL_MAX(sum->largest_image_tokens, counts->largest_image_tokens);
    sum->truncated += counts->truncated;
    sum->lost_labels += counts->lost_labels;
}

static vl_status enter(builder *build, int64_t record, finding *found, vl_error *err)
{
    const vl_records *records = &build->workshop->records;
    /* Evaluation records add no class to those of the training records. */
    if (vl_tasks[records->options->task].has_targets &&
        vl_records_file(records, record)->split == VL_EVAL_SPLIT &&
        vl_records_file(records, 0)->split == VL_TRAIN_SPLIT)
        VL_TRY(vl_classes_close(&build->classes, build->index->sizes, record, err));

    vl_error refusal;
    if (found->label &&
        vl_classes_number(&build->classes, found->label, &found->size.class_number, &refusal) != VL_OK) {
        found->status = VL_BAD_DATA;
        found->cause = vl_copy_text(refusal.message);
    }
    enter_uses(build, record, found);
    if (found->status == VL_OK) {
        build->index->sizes[record] = found->size;
        build->media->hashes[record] = found->media_hash;
        add_counts(&build->counts, &found->counts);
        for (int i = 0; found->notices >> i; i++)
            if ((found->notices >> i & 1) && !build->noticed[i].records++)
                build->noticed[i].first = record;
        vl_record_runs_add(&build->runs, record, records->locations.items[record].file, found->block);
        vl_unused_add(build->unused, &found->unused);
    } else {
        enter_skipped(build, record, found);
    }
    return VL_OK;
}

static vl_status first_failure(const builder *build, vl_error *err)
{
    const finding *found = build->findings;
    while (found->status == VL_OK || found->status == VL_BAD_DATA)
        found++;
    char *place = vl_records_place(&build->workshop->records, build->first + (found - build->findings));
    vl_error_set(err, found->status, "%s: %s", place, found->cause);
    free(place);
    return found->status;
}

static vl_status index_batch(builder *build, vl_pool *pool, vl_index_file *store, vl_error *err)
{
    int64_t count = VL_MIN(build->index->summary.records - build->first, BATCH_RECORDS);
    vl_pool_run(pool, count, examine_task, build);
    vl_status status = build->has_failed ? first_failure(build, err) : VL_OK;
    for (int64_t i = 0; i < count; i++) {
        if (status == VL_OK)
            status = enter(build, build->first + i, &build->findings[i], err);
        free_finding(&build->findings[i]);
    }
    vl_index_file_write(store, VL_PART_STAMPS, build->stamps.data, build->stamps.size);
    if (build->media->keeps_stamps && build->stamps.size)
        vl_buffer_append(&build->media->stamps, build->stamps.data, build->stamps.size);
    vl_buffer_truncate(&build->stamps, 0);
    return status;
}

/* The whole */

static void report_notices(const builder *build, vl_summary *summary)
{
    for (vl_notice notice = 0; notice < VL_NOTICES; notice++) {
        if (!build->noticed[notice].records)
            continue;
        char *place = vl_records_place(&build->workshop->records, build->noticed[notice].first);
        vl_chat_report(&build->workshop->processor.chat, notice, build->noticed[notice].records, place,
                       summary);
        free(place);
    }
}

static void sum_up(const builder *build, vl_summary *summary)
{
    const tally *counts = &build->counts;
    summary->has_images = counts->images > 0;
    summary->has_videos = counts->videos > 0;
    vl_unused_describe(build->unused, &build->workshop->records, summary);
    report_notices(build, summary);
    if (counts->large_images)
        vl_strings_take(
            &summary->warnings,
            vl_format("the inherited limit of %" PRId64 " pixels leaves %" PRId64 " image%s over %d "
                      "tokens, the largest at %" PRId64 "; a lower --max_pixels saves time and memory",
                      summary->image_pixels.max, counts->large_images, vl_plural(counts->large_images),
                      LARGE_IMAGE_TOKENS, counts->largest_image_tokens));
    if (counts->truncated)
        vl_strings_take(
            &summary->warnings,
            vl_format("%" PRId64 " record%s truncated to --model_max_length, which loses %" PRId64 " labels",
                      counts->truncated, counts->truncated == 1 ? " is" : "s are", counts->lost_labels));
}

/* A wrong shape or column type spoils every record, and reading a large data set to its end takes hours. */
static vl_status check_hope(const builder *build, vl_error *err)
{
    const vl_summary *summary = &build->index->summary;
    if (!build->workshop->stops_at_bad_records || !build->first || summary->bad_count < build->first)
        return VL_OK;
    return vl_fail(err, VL_BAD_DATA,
                   "%s: %s; the first %" PRId64 " records are all bad, so the others were not read",
                   summary->skipped.items[0].place, summary->skipped.items[0].cause, build->first);
}

static vl_status index_records(builder *build, vl_pool *pool, vl_index_file *store, vl_error *err)
{
    const vl_processor *processor = &build->workshop->processor;
    vl_index *index = build->index;
    bool has_targets = vl_tasks[processor->options->task].has_targets;
    if (has_targets)
        VL_TRY(vl_classes_start(&build->classes, processor->options, &processor->head_labels, err));
    if (processor->options->val_size > 0)
        vl_groups_start(&build->groups, index->summary.records);

    for (; build->first < index->summary.records; build->first += BATCH_RECORDS) {
        VL_TRY(check_hope(build, err));
        VL_TRY(index_batch(build, pool, store, err));
    }
    vl_map_free(&build->stamped);

    if (has_targets) {
        VL_TRY(vl_classes_close(&build->classes, index->sizes, index->summary.records, err));
        vl_classes_describe(&build->classes, &index->summary);
    }
    sum_up(build, &index->summary);
    VL_TRY(vl_splits_make(&build->workshop->records, &build->groups, index, err));
    vl_blocks_make(&build->runs, vl_shuffle_window_bytes(processor->options), index);
    index->summary.plan_hash = vl_index_plan_hash(index);
    index->summary.media_digest = vl_media_digest(build->media->hashes, index->summary.records);
    return VL_OK;
}

vl_status vl_index_build(vl_workshop *workshop, vl_pool *pool, vl_index_file *store, vl_index *index,
                         vl_media_facts *media, vl_error *err)
{
    VL_TRY(vl_records_find(&workshop->records, err));
    index->summary.records = (int64_t)workshop->records.locations.count;
    index->sizes = vl_allocate(workshop->records.locations.count, sizeof *index->sizes);

    builder *build = vl_allocate(1, sizeof *build);
    build->workshop = workshop;
    build->index = index;
    build->media = media;
    build->unused = json_object();
    media->hashes = vl_allocate(workshop->records.locations.count, sizeof *media->hashes);
    build->progress = vl_progress_start("Indexing", "records", index->summary.records);
    vl_status status = index_records(build, pool, store, err);
    media->pixel_bytes = build->counts.pixel_bytes;

    vl_progress_finish(build->progress);
    vl_classes_free(&build->classes);
    vl_groups_free(&build->groups);
    vl_map_free(&build->stamped);
    vl_buffer_free(&build->stamps);
    json_decref(build->unused);
    free(build->runs.items);
    free(build);
    return status;
}
