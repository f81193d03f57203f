#include "prep/samples/draft.h"

#include "prep/image/source.h"
#include "prep/samples/boxes.h"
#include "prep/samples/cost.h"
#include "prep/samples/pair.h"
#include "shared/files/files.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Sizing the media */

/* For the rules' messages, which name no file. */
static vl_status naming(const char *location, vl_status status, vl_error *err)
{
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s", vl_source_name(location).text);
}

static vl_status measure_image(const vl_image_options *options, bool keep_file, vl_medium_origin *origin,
                               vl_extent *size, vl_error *err)
{
    vl_source source = origin->sources.items[0];
    if (!keep_file)
        return vl_image_probe(source, options, size, err);
    VL_TRY(vl_source_read(source, options->allow_http, &origin->file, err));
    return vl_image_measure(vl_source_loaded(source, &origin->file), options, size, err);
}

static vl_status fit_image(const vl_sizing *sizing, const vl_media_request *request, const char *location,
                           vl_fitted_medium *fitted, vl_error *err)
{
    vl_video_rule wishes = request->wishes;
    if (!wishes.resized.height)
        wishes.resized = (vl_extent){(int32_t)sizing->options->image_resized_height,
                                     (int32_t)sizing->options->image_resized_width};
    VL_TRY(
        naming(location, sizing->rule->fit_image(sizing, &wishes, fitted->source, &fitted->size, err), err));
    fitted->shape = vl_sizing_image_shape(sizing, fitted->size);
    return VL_OK;
}

static vl_status choose_from_list(const vl_sizing *sizing, const vl_video_rule *rule,
                                  const vl_sources *sources, vl_fitted_medium *fitted, vl_error *err)
{
    /* Probing all of them finds a missing frame before step 1. The first one's size counts. */
    for (size_t i = sources->count; i > 0; i--)
        VL_TRY(vl_image_probe(sources->items[i - 1], &sizing->reading, &fitted->source, err));
    VL_TRY(vl_frame_list_choose(sources, &sizing->reading, rule, &fitted->clip, err));
    fitted->seconds = vl_allocate((size_t)fitted->clip.count, sizeof *fitted->seconds);
    for (int32_t i = 0; i < fitted->clip.count; i++)
        fitted->seconds[i] = (double)VL_MIN((size_t)i, sources->count - 1) / fitted->clip.fps;
    fitted->source_seconds = fitted->seconds[fitted->clip.count - 1];
    return VL_OK;
}

/* At a steady rate, as Python's readers work it out: the last bit decides how 0.25 s is printed. */
static double frame_seconds(const vl_timeline *timeline, int64_t frame)
{
    return timeline->is_steady ? (double)frame / timeline->rate : vl_timeline_seconds(timeline, frame);
}

static vl_status choose_from_file(const vl_workshop *workshop, const vl_video_rule *rule, uint64_t key,
                                  vl_medium_origin *origin, vl_fitted_medium *fitted, vl_error *err)
{
    const vl_sizing *sizing = &workshop->processor.sizing;
    vl_source source = origin->sources.items[0];
    VL_TRY(vl_timelines_get(workshop->timelines, key, source, sizing->reading.allow_http, &origin->timeline,
                            err));
    vl_status status = rule->is_paced
                           ? vl_clip_choose_paced(&origin->timeline, rule, &fitted->clip, err)
                           : sizing->rule->choose_clip(&origin->timeline, rule, &fitted->clip, err);
    VL_TRY(naming(source.location, status, err));
    fitted->source = origin->timeline.size;
    fitted->source_seconds = vl_video_seconds(&origin->timeline);
    fitted->seconds = vl_allocate((size_t)fitted->clip.count, sizeof *fitted->seconds);
    for (int32_t i = 0; i < fitted->clip.count; i++)
        fitted->seconds[i] = frame_seconds(&origin->timeline, fitted->clip.frames[i]);
    return VL_OK;
}

static vl_status fit_video(const vl_workshop *workshop, const vl_data_file *file,
                           const vl_media_request *request, vl_medium_origin *origin,
                           vl_fitted_medium *fitted, vl_error *err)
{
    const vl_sizing *sizing = &workshop->processor.sizing;
    if (!sizing->rule->choose_clip)
        return vl_fail(err, VL_BAD_DATA, "the %s pixel rule takes no video", sizing->rule->name);
    VL_TRY(vl_sizing_admit_clip(sizing, &request->wishes, request->is_frame_list, err));
    vl_video_rule rule = vl_sizing_video_rule(sizing, &request->wishes);
    vl_source reference = request->references.items[0];
    uint64_t key = reference.bytes ? XXH3_64bits(reference.bytes, reference.size)
                                   : XXH3_64bits_withSeed(reference.location, strlen(reference.location),
                                                          file->folder_number);
    VL_TRY(request->is_frame_list ? choose_from_list(sizing, &rule, &origin->sources, fitted, err)
                                  : choose_from_file(workshop, &rule, key, origin, fitted, err));

    vl_clip *clip = &fitted->clip;
    int32_t frames = request->is_frame_list ? (int32_t)origin->sources.count : clip->count;
    if (sizing->rule->refit_clip)
        VL_TRY(naming(origin->sources.items[0].location,
                      sizing->rule->refit_clip(sizing, &rule, fitted->source, frames, clip, err), err));
    fitted->size = clip->size;
    fitted->shape = (vl_medium){.is_video = true,
                                .frames = (int32_t)vl_round_up(clip->count, rule.frame_factor),
                                .height = clip->size.height,
                                .width = clip->size.width,
                                .seconds_per_grid = (float)(rule.frame_factor / clip->fps)};
    return VL_OK;
}

/* Repeats the last frame until the temporal patches are full. */
static void fill_last_patch(vl_fitted_medium *fitted)
{
    vl_clip *clip = &fitted->clip;
    size_t frames = (size_t)fitted->shape.frames;
    if (clip->count == fitted->shape.frames)
        return;
    clip->frames = vl_reallocate(clip->frames, frames, sizeof *clip->frames);
    fitted->seconds = vl_reallocate(fitted->seconds, frames, sizeof *fitted->seconds);
    for (; clip->count < fitted->shape.frames; clip->count++) {
        clip->frames[clip->count] = clip->frames[clip->count - 1];
        fitted->seconds[clip->count] = fitted->seconds[clip->count - 1];
    }
}

static vl_status fit_media(const vl_workshop *workshop, const vl_data_file *file, vl_draft *draft,
                           vl_error *err)
{
    size_t count = draft->conversation.media.count;
    draft->media = vl_allocate(count, sizeof *draft->media);
    draft->origins = vl_allocate(count, sizeof *draft->origins);
    for (size_t i = 0; i < count; i++) {
        const vl_media_request *request = &draft->conversation.media.items[i];
        vl_sources *sources = &draft->origins[i].sources;
        for (size_t k = 0; k < request->references.count; k++)
            VL_PUSH(sources, vl_reader_locate(workshop->records.reader, file, request->references.items[k]));
        VL_ASSERT(sources->count > 0);
        draft->origins[i].augmenting = workshop->processor.sizing.augmenting;
        if (request->is_video) {
            VL_TRY(fit_video(workshop, file, request, &draft->origins[i], &draft->media[i], err));
            fill_last_patch(&draft->media[i]);
        } else {
            const vl_sizing *sizing = &workshop->processor.sizing;
            VL_TRY(measure_image(&sizing->reading, draft->will_be_finished, &draft->origins[i],
                                 &draft->media[i].source, err));
            VL_TRY(fit_image(sizing, request, sources->items[0].location, &draft->media[i], err));
        }
    }
    return VL_OK;
}

/* Writing the tokens */

static vl_status limit_length(const vl_data_options *options, vl_draft *draft, vl_sequence *sequence,
                              vl_error *err)
{
    size_t tokens = sequence->ids.count;
    if ((int64_t)tokens <= options->model_max_length)
        return VL_OK;
    if (options->on_overlength != VL_OVERLENGTH_TRUNCATE || draft->length_varies) {
        bool cannot_be_cut = options->on_overlength == VL_OVERLENGTH_TRUNCATE;
        draft->refusal = cannot_be_cut ? VL_SKIP_BAD : VL_SKIP_TOO_LONG;
        return vl_fail(err, VL_BAD_DATA, "%zu tokens is over --model_max_length %" PRId64 "%s", tokens,
                       options->model_max_length,
                       cannot_be_cut ? ", and boxes that move with their picture cannot be cut" : "");
    }
    draft->was_truncated = true;
    vl_sequence_truncate(sequence, (int32_t)options->model_max_length);
    bool lost_answer = sequence->lost_labels && !vl_sequence_labels(sequence);
    bool lost_media =
        vl_tasks[options->task].has_targets && draft->conversation.media.count && !sequence->media.count;
    if (lost_answer || lost_media || !sequence->ids.count)
        return vl_fail(err, VL_BAD_DATA,
                       "cutting its %zu tokens to --model_max_length %" PRId64 " leaves no %s", tokens,
                       options->model_max_length, lost_media ? "image" : "labels");
    return VL_OK;
}

static vl_status check_answer(const vl_data_options *options, const vl_draft *draft,
                              const vl_sequence *sequence, vl_error *err)
{
    if (!sequence->ids.count)
        return vl_fail(err, VL_BAD_DATA, "the record is empty");
    if (vl_answers_are_optional(options) && !draft->conversation.rejected.count)
        return VL_OK;
    if (vl_tasks[options->task].has_pairs && !draft->conversation.rejected.count)
        return vl_fail(err, VL_BAD_DATA, "the %s format has no preference pairs", options->data_format);
    if (vl_tasks[options->task].has_targets)
        return draft->conversation.label ? VL_OK
                                         : vl_fail(err, VL_BAD_DATA,
                                                   "the record has no \"label\"; --columns '{\"labels\": "
                                                   "\"label\"}' would rename a field");
    if (!vl_sequence_labels(sequence))
        return vl_fail(err, VL_BAD_DATA, "the record has no answer to train on, so no labels");
    return VL_OK;
}

static vl_status check_ids(const vl_processor *processor, const vl_tokens *ids, vl_error *err)
{
    for (size_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= processor->embedded_tokens)
            return vl_fail(err, VL_BAD_DATA,
                           "the tokenizer gives the id %d, but config.json's vocab_size is %d", ids->items[i],
                           processor->embedded_tokens);
    return VL_OK;
}

/* Writes the draft's conversation with these turns in place of its own. */
static vl_status write_turns(const vl_processor *processor, vl_draft *draft, vl_turns turns,
                             vl_sequence *sequence, vl_error *err)
{
    vl_conversation chat = draft->conversation;
    chat.turns = turns;
    vl_status status = vl_chat_write(&processor->chat, &chat, draft->media, sequence, err);
    if (sequence->is_over_limit)
        draft->refusal = VL_SKIP_TOO_LONG;
    VL_TRY(status);
    VL_TRY(check_ids(processor, &sequence->ids, err));
    VL_TRY(check_answer(processor->options, draft, sequence, err));
    return limit_length(processor->options, draft, sequence, err);
}

static vl_status write_prompt(const vl_processor *processor, vl_draft *draft, vl_error *err)
{
    vl_turns turns = draft->conversation.turns;
    while (turns.count && turns.items[turns.count - 1].role == VL_ASSISTANT)
        turns.count--;
    if (!turns.count)
        return vl_fail(err, VL_BAD_DATA, "the record has no prompt");
    VL_TRY(write_turns(processor, draft, turns, &draft->sequence, err));
    vl_buffer *roles = &draft->sequence.roles;
    for (size_t i = 0; i < roles->size; i++)
        if (roles->data[i] == VL_TOKEN_LABEL)
            roles->data[i] = VL_TOKEN_TEXT;
    return VL_OK;
}

static vl_status add_rejected(const vl_processor *processor, vl_draft *draft, vl_error *err)
{
    const vl_conversation *pair = &draft->conversation;
    vl_turns turns = {0};
    for (size_t i = 0; i < pair->prompt_turns; i++)
        VL_PUSH(&turns, pair->turns.items[i]);
    for (size_t i = 0; i < pair->rejected.count; i++)
        VL_PUSH(&turns, pair->rejected.items[i]);
    vl_sequence rejected = {0};
    vl_status status = write_turns(processor, draft, turns, &rejected, err) == VL_OK
                           ? vl_pair_join(&draft->sequence, &rejected, &draft->rejected_tokens, err)
                           : vl_error_locate(err, "with the rejected answer");
    vl_sequence_free(&rejected);
    free(turns.items);
    return status;
}

vl_status vl_draft_write(const vl_workshop *workshop, int64_t record, vl_draft *draft, vl_error *err)
{
    const vl_processor *processor = &workshop->processor;
    if (draft->conversation.left_out) {
        draft->refusal = VL_SKIP_BY_FORMAT;
        return vl_fail(err, VL_BAD_DATA, "%s", draft->conversation.left_out);
    }
    vl_status fitted = fit_media(workshop, vl_records_file(&workshop->records, record), draft, err);
    if (fitted == VL_BAD_DATA)
        vl_draft_misses_folder(draft, err);
    VL_TRY(fitted);
    uint32_t notices = 0;
    VL_TRY(vl_boxes_write(processor, draft, &notices, err));
    VL_TRY(vl_tasks[processor->options->task].rolls_out
               ? write_prompt(processor, draft, err)
               : write_turns(processor, draft, draft->conversation.turns, &draft->sequence, err));
    draft->sequence.notices |= notices;
    return draft->conversation.rejected.count ? add_rejected(processor, draft, err) : VL_OK;
}

vl_record_size vl_draft_size(const vl_processor *processor, const vl_draft *draft)
{
    const vl_sequence *sequence = &draft->sequence;
    vl_record_size size = {.tokens = (int32_t)sequence->ids.count};
    size.labels = vl_tasks[processor->options->task].learns_answers ? vl_sequence_labels(sequence) : 1;
    size.length = sequence->length ? sequence->length : size.tokens;
    double cost = vl_decoder_cost(&processor->config, size.tokens, size.labels);
    for (size_t i = 0; i < sequence->media.count; i++) {
        size.patches += (int32_t)vl_medium_patches(&processor->config, &sequence->media.items[i].shape);
        cost += vl_tower_cost(&processor->config, &sequence->media.items[i].shape);
    }
    size.cost = (float)cost;
    return size;
}

void vl_draft_free(vl_draft *draft)
{
    for (size_t i = 0; draft->media && i < draft->conversation.media.count; i++) {
        free(draft->media[i].clip.frames);
        free(draft->media[i].seconds);
        vl_sources_free(&draft->origins[i].sources);
        vl_timeline_free(&draft->origins[i].timeline);
        vl_buffer_free(&draft->origins[i].file);
    }
    free(draft->media);
    free(draft->origins);
    free(draft->regions.items);
    vl_sequence_free(&draft->sequence);
    vl_conversation_free(&draft->conversation);
}

static bool is_gone_or_empty(const char *folder)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return errno == ENOENT;
    const struct dirent *entry = readdir(listing);
    while (entry && (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0))
        entry = readdir(listing);
    closedir(listing);
    return !entry;
}

bool vl_draft_misses_folder(const vl_draft *draft, vl_error *err)
{
    bool missing = vl_cause_missing_folder(err->message) != NULL;
    for (size_t i = 0; !missing && draft->origins && i < draft->conversation.media.count; i++) {
        const vl_sources *sources = &draft->origins[i].sources;
        if (!sources->count || vl_source_kind_of(sources->items[0]) != VL_SOURCE_FILE)
            continue;
        char *folder = vl_path_folder(sources->items[0].location);
        missing = is_gone_or_empty(folder);
        if (missing)
            vl_error_advise(err, VL_MISSING_FOLDER "%s", folder);
        free(folder);
    }
    return missing;
}
