#include "prep/dataset/dataset.h"
#include "prep/dataset/indexing/builder.h"
#include "prep/dataset/indexing/stamps.h"
#include "prep/samples/annotation.h"
#include "shared/base/log.h"
#include "shared/base/random.h"
#include "shared/files/files.h"

#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct vl_dataset {
    vl_workshop workshop;
    vl_index index;
    vl_media_facts media;
    char *index_path;
    atomic_bool has_met_changed_media;
};

/* Opening */

static vl_status check_options(const vl_settings *settings, vl_error *err)
{
    const vl_data_options *options = &settings->data;
    if (options->val_size > 0 && options->eval_path.count)
        return vl_fail(err, VL_USAGE, "--val_size and --eval_path both give the evaluation data; pass one");
    if (options->val_size > 1 && options->val_size != floor(options->val_size))
        return vl_fail(err, VL_USAGE, "--val_size %g is neither a share below 1 nor a count",
                       options->val_size);
    if (options->nframes && VL_GIVEN(settings, data.fps))
        return vl_fail(err, VL_USAGE, "--nframes and --fps both set a clip's frames; pass one");
    if (!vl_tasks[options->task].has_targets && (options->labels.count || options->num_labels))
        return vl_fail(err, VL_USAGE, "--labels and --num_labels need --task %s", vl_task_with_targets());
    return vl_settings_check_needs(settings, err);
}

static vl_status describe_files(const vl_records *records, vl_summary *summary, vl_error *err)
{
    static const char *const flags[VL_SPLITS] = {"data_path", "eval_path"};
    vl_strings paths[VL_SPLITS] = {{0}};
    for (size_t i = 0; i < records->files.count; i++) {
        const vl_data_file *file = &records->files.items[i];
        vl_strings_add(&paths[records->reader->list_files ? 0 : file->split], file->path);
        vl_strings_add(&summary->files, vl_path_name(file->path));
    }
    vl_status status = VL_OK;
    for (int split = 0; split < VL_SPLITS; split++) {
        const char *name = records->reader->list_files ? "listed files" : flags[split];
        if (status == VL_OK)
            status = vl_fingerprint_add_files(&summary->fingerprint, name, &paths[split], (vl_split)split,
                                              records->options->index_dir, err);
        vl_strings_free(&paths[split]);
    }

    vl_summary_add_folders(summary, &records->options->data_path);
    vl_summary_add_folders(summary, &records->options->eval_path);

    const char *train = vl_fingerprint_get(&summary->fingerprint, flags[VL_TRAIN_SPLIT]);
    const char *eval = vl_fingerprint_get(&summary->fingerprint, flags[VL_EVAL_SPLIT]);
    if (train && eval && strcmp(train, eval) == 0)
        vl_strings_add(&summary->warnings, "the evaluation data is the training data");
    return status;
}

static vl_status open_parts(const vl_settings *settings, vl_dataset *dataset, vl_error *err)
{
    vl_workshop *workshop = &dataset->workshop;
    vl_summary *summary = &dataset->index.summary;
    VL_TRY(check_options(settings, err));
    VL_TRY(vl_records_open(&settings->data, &workshop->records, err));
    summary->task = settings->data.task;
    vl_fingerprint_add_options(&summary->fingerprint, settings);
    VL_TRY(vl_processor_open(settings, &workshop->processor, summary, err));
    VL_TRY(describe_files(&workshop->records, summary, err));
    dataset->media.keeps_stamps = settings->service.lmdb != NULL;
    VL_TRY(vl_index_obtain(workshop, &dataset->index, &dataset->media, &dataset->index_path, err));
    vl_summary_set_policy(summary, &settings->data);
    vl_chat_complete_summary(&workshop->processor.chat, summary);
    if (!summary->records)
        return vl_fail(err, VL_BAD_DATA, "%s: no records", workshop->records.files.items[0].path);
    return VL_OK;
}

static vl_status open_dataset(const vl_settings *settings, bool is_strict, vl_dataset **out, vl_error *err)
{
    *out = vl_allocate(1, sizeof **out);
    (*out)->workshop.timelines = vl_timelines_create();
    (*out)->workshop.stops_at_bad_records = is_strict && settings->data.on_bad_record == VL_BAD_RECORD_ERROR;
    vl_status status = open_parts(settings, *out, err);
    if (status != VL_OK) {
        vl_dataset_close(*out);
        *out = NULL;
    }
    return status;
}

vl_status vl_dataset_open_leniently(const vl_settings *settings, vl_dataset **out, vl_error *err)
{
    return open_dataset(settings, false, out, err);
}

/* Fails with the first skipped record of the kind, if one is listed. */
static vl_status refuse_first(const vl_summary *summary, vl_skip_kind kind, vl_error *err)
{
    for (size_t i = 0; i < summary->skipped.count; i++) {
        const vl_skipped *skipped = &summary->skipped.items[i];
        if (skipped->kind == kind)
            return vl_fail(err, VL_BAD_DATA, "%s: %s", skipped->place, skipped->cause);
    }
    return vl_fail(err, VL_BAD_DATA, "a record after the first %d skipped ones is %s", VL_MAX_LISTED_SKIPS,
                   kind == VL_SKIP_BAD ? "bad" : "too long");
}

static vl_status apply_policy(const vl_summary *summary, const vl_data_options *options, vl_error *err)
{
    if (summary->bad_count && !summary->skip_bad_records) {
        refuse_first(summary, VL_SKIP_BAD, err);
        if (summary->bad_count == 1)
            return vl_error_advise(err, "fix the record or pass --on_bad_record skip");
        return vl_error_advise(err,
                               "it is the first of %" PRId64 " bad records, which `vltune-prep check` lists; "
                               "fix them or pass --on_bad_record skip",
                               summary->bad_count);
    }
    if (summary->overlong_count && options->on_overlength == VL_OVERLENGTH_ERROR) {
        refuse_first(summary, VL_SKIP_TOO_LONG, err);
        return vl_error_advise(err,
                               "%" PRId64 " in all; raise that limit, lower --max_pixels, or pass "
                               "--on_overlength skip or truncate",
                               summary->overlong_count);
    }
    if (summary->bad_count > summary->max_bad_records) {
        refuse_first(summary, VL_SKIP_BAD, err);
        return vl_error_advise(
            err, "it is the first of %" PRId64 " bad records, which is over --max_bad_records %" PRId64,
            summary->bad_count, summary->max_bad_records);
    }
    return VL_OK;
}

static vl_status check_splits(const vl_dataset *dataset, vl_error *err)
{
    const vl_data_files *files = &dataset->workshop.records.files;
    const vl_summary *summary = &dataset->index.summary;
    for (const vl_data_file *file = files->items; file < files->items + files->count; file++) {
        if (file->is_companion || summary->splits[file->split].samples)
            continue;
        vl_error_set(err, VL_BAD_DATA, "%s: no usable record is left for %s", file->path,
                     file->split == VL_TRAIN_SPLIT ? "training" : "evaluation");
        if (summary->skipped.count)
            vl_error_advise(err, "the first one skipped is %s: %s", summary->skipped.items[0].place,
                            summary->skipped.items[0].cause);
        return VL_BAD_DATA;
    }
    return VL_OK;
}

vl_status vl_dataset_open(const vl_settings *settings, vl_dataset **out, vl_error *err)
{
    VL_TRY(open_dataset(settings, true, out, err));
    vl_status status = apply_policy(&(*out)->index.summary, &settings->data, err);
    if (status == VL_OK)
        status = check_splits(*out, err);
    if (status != VL_OK) {
        vl_dataset_close(*out);
        *out = NULL;
    }
    return status;
}

void vl_dataset_close(vl_dataset *dataset)
{
    if (!dataset)
        return;
    vl_records_close(&dataset->workshop.records);
    vl_processor_close(&dataset->workshop.processor);
    vl_timelines_destroy(dataset->workshop.timelines);
    vl_index_free(&dataset->index);
    free(dataset->media.hashes);
    vl_buffer_free(&dataset->media.stamps);
    free(dataset->index_path);
    free(dataset);
}

const vl_index *vl_dataset_index(const vl_dataset *dataset)
{
    return &dataset->index;
}

const vl_processor *vl_dataset_processor(const vl_dataset *dataset)
{
    return &dataset->workshop.processor;
}

int64_t vl_dataset_pixel_bytes(const vl_dataset *dataset)
{
    return dataset->media.pixel_bytes;
}

const vl_buffer *vl_dataset_stamps(const vl_dataset *dataset)
{
    return &dataset->media.stamps;
}

/* Preparing */

/* Says why the index skipped a record that drafts well, which its class can cause. */
static vl_status explain_skip(const vl_summary *summary, int64_t record, vl_error *err)
{
    const vl_skipped *skipped = vl_summary_find_skipped(summary, record);
    return vl_fail(err, VL_BAD_DATA, "%s",
                   skipped ? skipped->cause : "the record was bad when it was indexed");
}

static vl_status compare_with_index(const vl_dataset *dataset, int64_t record, const vl_draft *draft,
                                    vl_error *err)
{
    const vl_record_size *indexed = &dataset->index.sizes[record];
    if (!indexed->tokens)
        return explain_skip(&dataset->index.summary, record, err);
    vl_record_size size = vl_draft_size(&dataset->workshop.processor, draft);
    bool text_fits = draft->length_varies ? size.tokens <= indexed->tokens && size.labels <= indexed->labels
                                          : size.tokens == indexed->tokens && size.labels == indexed->labels;
    if (text_fits && size.patches == indexed->patches)
        return VL_OK;
    unlink(dataset->index_path); /* the stamps miss a change that keeps a file's size */
    return vl_fail(err, VL_FAILED,
                   "its media have changed since they were indexed, from %d tokens to %d; start "
                   "again, which indexes them anew",
                   indexed->tokens, size.tokens);
}

static double target_of(const vl_dataset *dataset, int64_t record, const json_t *label)
{
    const vl_summary *summary = &dataset->index.summary;
    if (!vl_tasks[summary->task].has_targets)
        return 0;
    if (!label)
        return NAN;
    return summary->classes.count ? dataset->index.sizes[record].class_number : json_number_value(label);
}

/* Only a warning, since the change may be a repair. */
static void notice_changed_media(vl_dataset *dataset, const vl_draft *draft, const vl_sample *sample)
{
    if (!dataset->media.hashes || sample->media_hash == dataset->media.hashes[sample->record] ||
        !draft->conversation.media.count || atomic_exchange(&dataset->has_met_changed_media, true))
        return;
    unlink(dataset->index_path);
    vl_warn("%s: %s%s has changed since it was indexed; this and any other changed media are used as they "
            "are now",
            sample->place, vl_source_name(draft->origins[0].sources.items[0].location).text,
            draft->conversation.media.count > 1 ? " or another of its media" : "");
}

static vl_status make_draft(vl_dataset *dataset, vl_draft *draft, vl_sample *sample, vl_error *err)
{
    const vl_workshop *workshop = &dataset->workshop;
    VL_TRY(vl_records_read(&workshop->records, sample->record, &draft->conversation, err));
    VL_TRY(vl_draft_write(workshop, sample->record, draft, err));
    VL_TRY(compare_with_index(dataset, sample->record, draft, err));
    VL_TRY(vl_media_hash(draft, &sample->media_hash, err));
    notice_changed_media(dataset, draft, sample);
    return VL_OK;
}

vl_status vl_dataset_media_hash(vl_dataset *dataset, int64_t record, uint32_t *hash, vl_error *err)
{
    vl_draft draft = {0};
    vl_sample sample = {record, vl_records_place(&dataset->workshop.records, record)};
    vl_status status = make_draft(dataset, &draft, &sample, err);
    if (status != VL_OK)
        vl_error_locate(err, "%s", sample.place);
    *hash = sample.media_hash;
    vl_sample_free(&sample);
    vl_draft_free(&draft);
    return status;
}

static vl_status make_sample(vl_dataset *dataset, int64_t record, vl_draw draw, vl_draft *draft,
                             vl_sample *sample, vl_error *err)
{
    const vl_workshop *workshop = &dataset->workshop;
    draft->key =
        vl_random(vl_random(~draw.seed, (uint64_t)draw.epoch), (uint64_t)record); /* not the shuffle's */
    draft->is_augmented =
        draw.split == VL_TRAIN_SPLIT && vl_records_file(&workshop->records, record)->split == VL_TRAIN_SPLIT;
    VL_TRY(make_draft(dataset, draft, sample, err));
    VL_TRY(vl_draft_finish(&workshop->processor, draft, sample, err));
    sample->target = target_of(dataset, record, draft->conversation.label);
    return VL_OK;
}

/* Whether the nearest records with media can no longer be read either. A lost file that some of them share
 * with this record gives the same `cause`, and counts only if all do. */
static bool neighbours_are_lost(vl_dataset *dataset, int64_t record, const char *cause)
{
    enum { ASKED = 8, FARTHEST = 100000 };
    int asked = 0, lost = 0, lost_otherwise = 0;
    for (int64_t turn = 1; asked < ASKED && turn <= FARTHEST; turn++) {
        int64_t other = turn % 2 ? record + (turn + 1) / 2 : record - turn / 2;
        if (other < 0 || other >= dataset->index.summary.records || !dataset->index.sizes[other].patches)
            continue;
        vl_error err;
        uint32_t hash;
        asked++;
        if (vl_dataset_media_hash(dataset, other, &hash, &err) != VL_OK) {
            lost++;
            lost_otherwise += !vl_ends_with(err.message, cause);
        }
    }
    return lost > 1 && (lost == asked || 2 * lost_otherwise >= asked);
}

/* For a record that has proved bad. It is not to blame if this host has lost the media that it indexed. */
static vl_status assign_blame(vl_dataset *dataset, int64_t record, const vl_draft *draft, vl_error *err)
{
    if (!dataset->index.sizes[record].patches)
        return VL_BAD_DATA;
    if (!vl_draft_misses_folder(draft, err)) {
        if (!neighbours_are_lost(dataset, record, err->message))
            return VL_BAD_DATA;
        vl_error_advise(err, "the media of the records around it are lost too");
    }
    err->status = VL_FAILED;
    return vl_error_advise(
        err, "the media were there when the data was indexed, so no record is skipped for this");
}

vl_status vl_dataset_inspect(vl_dataset *dataset, int64_t record, vl_draw draw, vl_draft *draft,
                             vl_sample *sample, vl_error *err)
{
    int64_t records = dataset->index.summary.records;
    *draft = (vl_draft){.will_be_finished = true};
    *sample = (vl_sample){.record = record};
    if (record < 0 || record >= records)
        return vl_fail(err, VL_USAGE, "there is no record %" PRId64 "; they are numbered from 0 to %" PRId64,
                       record, records - 1);
    sample->place = vl_records_place(&dataset->workshop.records, record);
    vl_status status = make_sample(dataset, record, draw, draft, sample, err);
    sample->annotation = vl_draft_annotate(dataset->workshop.processor.options, draft, status == VL_OK);
    if (status == VL_BAD_DATA)
        status = assign_blame(dataset, record, draft, err);
    if (status == VL_BAD_DATA)
        sample->fault = vl_copy_text(err->message);
    if (status == VL_OK || status == VL_BAD_DATA)
        return VL_OK;
    vl_error_locate(err, "%s", sample->place);
    vl_sample_free(sample);
    return status;
}

vl_status vl_dataset_prepare(vl_dataset *dataset, int64_t record, vl_draw draw, vl_sample *sample,
                             vl_error *err)
{
    vl_draft draft;
    vl_status status = vl_dataset_inspect(dataset, record, draw, &draft, sample, err);
    vl_draft_free(&draft);
    return status;
}
