#include "train/model/run/batch.h"

#include "kernels/operations/patches.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_SIDE = 1 << 20 }; /* keeps a medium's bytes within 64 bits */

int64_t vl_sample_outputs(const vl_sample *sample, vl_outputs outputs)
{
    if (outputs == VL_NO_ROWS)
        return 0;
    return outputs == VL_LAST_ROWS ? sample->tokens > 0 : vl_sample_count_role(sample, VL_TOKEN_LABEL);
}

static bool fits_side(const vl_model_config *config, int32_t side)
{
    return side <= LONGEST_SIDE && vl_medium_side_fits(config, side);
}

static vl_status check_media(const vl_model_config *config, const vl_sample *sample, vl_batch_size *size,
                             vl_error *err)
{
    int64_t features = 0, places = vl_sample_count_role(sample, VL_TOKEN_MEDIA);
    for (int32_t i = 0; i < sample->media_count && features <= places; i++) {
        const vl_medium *medium = &sample->media[i];
        if (!medium->pixels || medium->frames < 1 || medium->frames > LONGEST_SIDE ||
            !fits_side(config, medium->height) || !fits_side(config, medium->width))
            return vl_fail(err, VL_FAILED, "the tower cannot take %d frames of %dx%d pixels", medium->frames,
                           medium->width, medium->height);
        features += vl_medium_tokens(config, medium);
        size->patches += vl_medium_patches(config, medium);
        size->pixel_bytes += vl_medium_bytes(medium);
    }
    if (features != places)
        return vl_fail(err, VL_FAILED, "%" PRId64 " media tokens, but its media give %" PRId64, places,
                       features);
    size->features += features;
    return VL_OK;
}

static vl_status check_tokens(const vl_model_config *config, const vl_sample *sample, vl_error *err)
{
    if (sample->tokens > 0 && sample->roles[0] == VL_TOKEN_LABEL)
        return vl_fail(err, VL_FAILED, "the first token is a label, which nothing predicts");
    for (int32_t i = 0; i < sample->tokens; i++) {
        int32_t id = sample->ids[i];
        if (sample->roles[i] != VL_TOKEN_MEDIA && (id < 0 || id >= config->decoder.vocabulary))
            return vl_fail(err, VL_FAILED, "token id %d is outside the model's vocabulary of %d", id,
                           config->decoder.vocabulary);
    }
    return VL_OK;
}

static vl_status check_answers(const vl_batch_source *source, const vl_sample *sample, vl_batch_size *size,
                               vl_error *err)
{
    if (sample->answer_count > source->most_answers)
        return vl_fail(err, VL_FAILED, "a prompt has %d answers, but memory was planned for %d",
                       sample->answer_count, source->most_answers);
    int64_t tokens = sample->prompt_tokens;
    bool valid = tokens > 0 && source->outputs == VL_ROWS_BEFORE_LABELS;
    for (int32_t i = 0; i < sample->answer_count; i++) {
        valid = valid && sample->answer_tokens[i] >= 0;
        tokens += sample->answer_tokens[i];
        size->answers += sample->answer_tokens[i] > 0;
    }
    if (!valid || tokens != sample->tokens)
        return vl_fail(err, VL_FAILED, "its %d tokens are not a prompt and %d answers to learn from",
                       sample->tokens, sample->answer_count);
    return VL_OK;
}

static vl_status check_sample(const vl_batch_source *source, const vl_sample *sample, vl_batch_size *size,
                              vl_error *err)
{
    VL_TRY(check_tokens(source->config, sample, err));
    VL_TRY(check_media(source->config, sample, size, err));
    if (sample->answer_count > 0)
        VL_TRY(check_answers(source, sample, size, err));
    size->tokens += sample->tokens;
    size->outputs += vl_sample_outputs(sample, source->outputs);
    return VL_OK;
}

static vl_status check_limit(const char *what, int64_t count, int64_t limit, vl_error *err)
{
    if (count > limit)
        return vl_fail(err, VL_FAILED, "a pack has %" PRId64 " %s, but memory was planned for %" PRId64,
                       count, what, limit);
    return VL_OK;
}

vl_status vl_batch_check(const vl_batch_source *source, vl_pack_limits limits, vl_batch_size *size,
                         vl_error *err)
{
    vl_batch_size most = vl_batch_largest(source->config, limits, source->outputs);
    *size = (vl_batch_size){.samples = source->pack->count};
    for (int32_t i = 0; i < source->pack->count; i++) {
        const vl_sample *sample = &source->pack->entries[i].sample;
        if (check_sample(source, sample, size, err) != VL_OK)
            return vl_error_locate(err, "%s", sample->place ? sample->place : "a sample");
    }
    VL_TRY(check_limit("samples", size->samples, most.samples, err));
    VL_TRY(check_limit("tokens", size->tokens, most.tokens, err));
    VL_TRY(check_limit("labels", size->outputs, most.outputs, err));
    return check_limit("patches", size->patches, most.patches, err);
}

vl_batch_size vl_batch_largest(const vl_model_config *config, vl_pack_limits limits, vl_outputs outputs)
{
    const vl_tower_config *tower = &config->tower;
    int32_t side = vl_medium_smallest_side(config);
    vl_medium smallest = {.frames = tower->temporal_patch_size, .height = side, .width = side};
    int64_t tokens = vl_medium_tokens(config, &smallest), patches = vl_medium_patches(config, &smallest);
    int64_t media = VL_MIN(limits.patches / patches, limits.tokens / tokens);
    return (vl_batch_size){
        .samples = limits.samples,
        .tokens = limits.tokens,
        .outputs = outputs == VL_NO_ROWS
                       ? 0
                       : VL_MIN(outputs == VL_LAST_ROWS ? limits.samples : limits.labels, limits.tokens),
        .patches = media * patches,
        .features = media * tokens,
        .pixel_bytes = media * vl_medium_bytes(&smallest),
    };
}

static vl_batch_rows reserve_rows(vl_staging *stage, int64_t count)
{
    vl_batch_rows rows;
    rows.keys = vl_stage_take(stage, count, sizeof(uint64_t));
    rows.features = vl_stage_take(stage, count, sizeof(int32_t));
    return rows;
}

void vl_batch_reserve(vl_batch *batch, vl_staging *stage, vl_batch_size size)
{
    batch->size = size;
    batch->tokens = reserve_rows(stage, size.tokens);
    batch->outputs = reserve_rows(stage, size.outputs);
    batch->spans = vl_stage_spans(stage, size.samples + size.answers);
    batch->prefixes = vl_stage_spans(stage, VL_MIN(size.samples, size.answers));
    batch->sequences = vl_stage_sequences(stage, size.samples, size.answers);
    batch->span_weights = vl_stage_take(stage, size.samples + size.answers, sizeof(float));
    batch->ids = vl_stage_take(stage, size.tokens, sizeof(int32_t));
    batch->learning_ids = vl_stage_take(stage, size.tokens, sizeof(int32_t));
    batch->positions = vl_stage_take(stage, 3 * size.tokens, sizeof(float));
    batch->cache_rows = vl_stage_take(stage, size.tokens, sizeof(int32_t));
    batch->token_outputs = vl_stage_take(stage, size.tokens, sizeof(int32_t));
    batch->output_tokens = vl_stage_take(stage, size.outputs, sizeof(int32_t));
    batch->output_numbers = vl_stage_take(stage, size.outputs, sizeof(int32_t));
    batch->targets = vl_stage_take(stage, size.outputs, sizeof(int32_t));
    batch->weights = vl_stage_take(stage, size.outputs, sizeof(float));
    batch->feature_tokens = vl_stage_take(stage, size.features, sizeof(int32_t));
    batch->pixels = vl_stage_take(stage, size.pixel_bytes, 1);
    batch->media.count = 0;
}

/* Stream 0 of a sample is its tokens', and the following ones are its media's. */
static uint64_t sample_key(const vl_batch_source *source, const vl_pack_entry *entry, int32_t stream)
{
    return vl_random(vl_random(source->key, (uint64_t)entry->ordinal), (uint64_t)stream);
}

void vl_batch_list_media(vl_batch *batch, const vl_batch_source *source)
{
    int64_t first_byte = 0;
    for (int32_t i = 0; i < source->pack->count; i++) {
        const vl_pack_entry *entry = &source->pack->entries[i];
        for (int32_t m = 0; m < entry->sample.media_count; m++) {
            const vl_medium *medium = &entry->sample.media[m];
            VL_PUSH(&batch->media, (vl_batch_medium){*medium, vl_medium_grid(source->config, medium),
                                                     first_byte, sample_key(source, entry, 1 + m)});
            first_byte += vl_medium_bytes(medium);
        }
    }
}

static int32_t *integers(vl_staged array)
{
    return array.host;
}

/* The entry that is being laid out, and how far the arrays are filled. */
typedef struct {
    vl_batch *batch;
    const vl_batch_source *source;
    const vl_pack_entry *entry;
    const vl_cache_place *place;
    int32_t token, row, outputs;
    const int32_t *feature_rows;
} cursor;

/* Makes a row that is already filled the next output. */
static void add_output(cursor *at, int32_t row, int32_t target)
{
    vl_batch *batch = at->batch;
    int32_t output = at->outputs++;
    integers(batch->token_outputs)[row] = output;
    integers(batch->output_tokens)[output] = row;
    integers(batch->output_numbers)[output] = output;
    integers(batch->outputs.features)[output] = integers(batch->tokens.features)[row];
    integers(batch->targets)[output] = target;
    ((uint64_t *)batch->outputs.keys.host)[output] = ((uint64_t *)batch->tokens.keys.host)[row];
    ((float *)batch->weights.host)[output] = (float)at->entry->loss_weight;
    ((float *)batch->span_weights.host)[batch->spans.count - 1] += (float)at->entry->loss_weight;
}

/* A group's slot is the number of its prefix, which is added after its spans. */
static void add_span(const cursor *at, int32_t tokens, bool is_answer)
{
    vl_batch *batch = at->batch;
    int32_t slot = tokens < at->entry->sample.tokens ? batch->prefixes.count
                   : at->place                       ? at->place->slot
                                                     : VL_NO_SLOT;
    ((float *)batch->span_weights.host)[batch->spans.count] = 0;
    vl_spans_add_rows(&batch->spans, at->row, tokens);
    if (is_answer)
        vl_sequences_add(&batch->sequences, VL_ANSWER_WAVE,
                         (vl_recurrent_span){at->row, tokens, slot, VL_NO_SLOT});
    else
        vl_sequences_add(&batch->sequences, VL_FIRST_WAVE,
                         (vl_recurrent_span){at->row, tokens, VL_NO_SLOT, slot});
}

/* Adds the entry's next tokens as a span. They follow the `earlier` rows that start at `first_row`. */
static void fill_span(cursor *at, int32_t tokens, int32_t first_row, int32_t earlier)
{
    vl_batch *batch = at->batch;
    const vl_sample *sample = &at->entry->sample;
    uint64_t key = sample_key(at->source, at->entry, 0);
    if (tokens > 0)
        add_span(at, tokens, earlier > 0);
    for (int32_t i = 0; i < tokens; i++) {
        int32_t row = at->row++, token = at->token++;
        int32_t feature = sample->roles[token] == VL_TOKEN_MEDIA ? *at->feature_rows++ : -1;
        int32_t id = feature < 0 ? sample->ids[token] : -1;
        integers(batch->ids)[row] = id;
        integers(batch->learning_ids)[row] = id == at->source->config->tokens.padding_row ? -1 : id;
        integers(batch->cache_rows)[row] = at->place ? vl_cache_row(*at->place, token) : -1;
        integers(batch->token_outputs)[row] = -1;
        integers(batch->tokens.features)[row] = feature;
        ((uint64_t *)batch->tokens.keys.host)[row] = vl_random(key, (uint64_t)earlier + (uint64_t)i);
        if (feature >= 0)
            integers(batch->feature_tokens)[feature] = row;
        if (sample->roles[token] == VL_TOKEN_LABEL && at->source->outputs == VL_ROWS_BEFORE_LABELS)
            add_output(at, i > 0 ? row - 1 : first_row + earlier - 1, id);
    }
}

static void fill_sample(cursor *at)
{
    vl_batch *batch = at->batch;
    const vl_sample *sample = &at->entry->sample;
    int32_t first = at->row, prompt = sample->answer_count > 0 ? sample->prompt_tokens : sample->tokens;
    for (int axis = 0; axis < 3; axis++)
        memcpy((float *)batch->positions.host + axis * batch->size.tokens + first,
               sample->positions + (int64_t)axis * sample->tokens, (size_t)sample->tokens * sizeof(float));
    fill_span(at, prompt, first, 0);
    for (int32_t i = 0; i < sample->answer_count; i++)
        fill_span(at, sample->answer_tokens[i], first, prompt);
    if (sample->tokens > prompt)
        vl_spans_add(&batch->prefixes,
                     (vl_attention_span){first + prompt, sample->tokens - prompt, first, prompt});
    if (at->source->outputs == VL_LAST_ROWS)
        add_output(at, at->row - 1, -1);
}

void vl_batch_fill(vl_batch *batch, const vl_batch_source *source, const int32_t *feature_rows)
{
    cursor at = {batch, source, .feature_rows = feature_rows};
    batch->spans.count = batch->prefixes.count = 0;
    batch->sequences.waves[VL_FIRST_WAVE].count = batch->sequences.waves[VL_ANSWER_WAVE].count = 0;
    for (int32_t i = 0; i < source->pack->count; i++) {
        at.entry = &source->pack->entries[i];
        at.place = source->cache ? &source->cache[i] : NULL;
        at.token = 0;
        if (at.entry->sample.tokens > 0)
            fill_sample(&at);
    }
}

void vl_batch_free(vl_batch *batch)
{
    free(batch->media.items);
}

void vl_batch_patches(const vl_batch *batch, const vl_runner *run, const vl_model_config *config,
                      vl_tensor out)
{
    int64_t first_row = 0;
    for (size_t i = 0; i < batch->media.count; i++) {
        const vl_batch_medium *item = &batch->media.items[i];
        vl_patching patching = {
            .pixels = (const uint8_t *)batch->pixels.device + item->first_byte,
            .frames = item->medium.frames,
            .height = item->medium.height,
            .width = item->medium.width,
            .patch_size = config->tower.patch_size,
            .temporal_patch_size = config->tower.temporal_patch_size,
            .merge_size = config->tower.merge_size,
        };
        memcpy(patching.mean, config->processor.mean, sizeof patching.mean);
        memcpy(patching.deviation, config->processor.deviation, sizeof patching.deviation);
        int64_t rows = vl_medium_patches(config, &item->medium);
        vl_op_patches(run->k, vl_rows(out, first_row, rows), &patching);
        first_row += rows;
    }
}
