#include "shared/feed/check.h"

#include <math.h>

typedef struct {
    int64_t tokens, labels, patches;
} totals;

/* These return what is wrong, or NULL. */

static const char *media_flaw(const vl_sample *sample, const vl_model_config *config, totals *used)
{
    int64_t tokens = 0;
    for (int32_t i = 0; i < sample->media_count; i++) {
        const vl_medium *medium = &sample->media[i];
        if (!vl_medium_side_fits(config, medium->height) || !vl_medium_side_fits(config, medium->width))
            return "a picture's size does not fit the model's patches";
        tokens += vl_medium_tokens(config, medium);
        used->patches += vl_medium_patches(config, medium);
    }
    return tokens == vl_sample_count_role(sample, VL_TOKEN_MEDIA) ? NULL
                                                                  : "its media do not fill their tokens";
}

static const char *sample_flaw(const vl_sample *sample, const vl_summary *summary,
                               const vl_model_config *config, totals *used)
{
    if (sample->record >= summary->records)
        return "the data has no such record";
    if (sample->fault)
        return NULL;
    int32_t rows = config ? config->decoder.vocabulary : summary->vocabulary;
    for (int32_t i = 0; i < sample->tokens; i++)
        if (sample->ids[i] < 0 || sample->ids[i] >= rows)
            return "a token is outside the model's vocabulary";
    double target = sample->target, classes = (double)summary->classes.count;
    if (classes > 0 && !isnan(target) && (target < 0 || target >= classes || target != floor(target)))
        return "its class is unknown";
    used->tokens += sample->tokens;
    used->labels += vl_sample_count_role(sample, VL_TOKEN_LABEL);
    return config ? media_flaw(sample, config, used) : NULL;
}

/* A cache or a host may have prepared the video for a model whose files say otherwise. */
static vl_status check_colours(const vl_sample *sample, const vl_model_config *config, vl_error *err)
{
    for (int32_t i = 0; config && i < sample->media_count; i++)
        if (sample->media[i].is_video)
            return vl_unmet_key_refuse(&config->processor.unmet[VL_VIDEO_COLOURS], err);
    return VL_OK;
}

vl_status vl_pack_check(const vl_pack *pack, const vl_address *address, const vl_summary *summary,
                        const vl_model_config *config, vl_error *err)
{
    int64_t step_samples = (int64_t)address->micro_batch * address->accumulation * address->ranks;
    if (pack->passes > step_samples || (address->pass >= pack->passes && pack->count > 0))
        return vl_fail(err, VL_FAILED, "a step has an impossible number of passes");
    totals used = {0};
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_pack_entry *entry = &pack->entries[i];
        bool in_step =
            entry->ordinal >= address->first_sample && entry->ordinal - address->first_sample < step_samples;
        const char *flaw =
            in_step ? sample_flaw(&entry->sample, summary, config, &used) : "it is of another step";
        if (flaw)
            return vl_fail(err, VL_FAILED, "%s: %s; was it prepared for this model?", entry->sample.place,
                           flaw);
        VL_TRY(check_colours(&entry->sample, config, err));
    }
    const vl_pack_limits *limits = &address->limits;
    if (pack->count > limits->samples || used.tokens > limits->tokens || used.labels > limits->labels ||
        used.patches > limits->patches)
        return vl_fail(err, VL_FAILED, "a pack is larger than was asked for");
    return VL_OK;
}
