#include "train/session/generation.h"

#include "shared/files/json.h"
#include "train/scores/score.h"

#include <inttypes.h>

static vl_status refuse_metric(const char *name, vl_error *err)
{
    vl_buffer names = {0};
    for (size_t i = 0; i < VL_SCORES; i++)
        vl_buffer_printf(&names, "%s%s", i ? ", " : "", vl_scores[i]->name);
    vl_error_set(err, VL_USAGE, "--metrics: '%s' is none of %s", name, names.data);
    vl_buffer_free(&names);
    return VL_USAGE;
}

vl_status vl_generation_settle(vl_settings *settings, vl_error *err)
{
    static const vl_option_id sampling[] = {VL_OPTION(command.temperature), VL_OPTION(command.top_k),
                                            VL_OPTION(command.top_p)};
    bool draws = settings->command.do_sample || vl_has_rewards(&settings->tuning.rewards);
    for (size_t i = 0; i < VL_COUNT(sampling) && !draws; i++)
        if (vl_settings_origin(settings, sampling[i]))
            return vl_fail(err, VL_USAGE, "--%s needs --do_sample; without it, answers are greedy",
                           vl_option_name(sampling[i]));
    vl_strings *metrics = &settings->training.metrics, distinct = {0};
    for (size_t i = 0; i < metrics->count; i++)
        if (!vl_score_find(metrics->items[i]))
            return refuse_metric(metrics->items[i], err);
    for (size_t i = 0; i < metrics->count; i++)
        if (vl_strings_find(&distinct, metrics->items[i]) < 0)
            vl_strings_add(&distinct, metrics->items[i]);
    vl_strings_free(metrics);
    *metrics = distinct;
    return VL_OK;
}

void vl_describe_generation(const vl_settings *settings, vl_fingerprint *out)
{
    const vl_command_options *options = &settings->command;
    vl_fingerprint_set(out, "max_new_tokens", "%" PRId64, options->max_new_tokens);
    vl_fingerprint_set(out, "do_sample", "%s", options->do_sample ? "true" : "false");
    vl_fingerprint_set(out, "temperature", "%g", options->temperature);
    vl_fingerprint_set(out, "top_k", "%" PRId64, options->top_k);
    vl_fingerprint_set(out, "top_p", "%g", options->top_p);
    if (VL_GIVEN(settings, command.repetition_penalty))
        vl_fingerprint_set(out, "repetition_penalty", "%g", options->repetition_penalty);
    if (options->do_sample)
        vl_fingerprint_set(out, "seed", "%" PRId64, settings->training.seed);
}

vl_status vl_generation_read(const vl_settings *settings, const char *folder, const vl_strings *added_tokens,
                             vl_tokenizer **tokenizer, vl_sampling *sampling, vl_error *err)
{
    const vl_command_options *options = &settings->command;
    double penalty = options->repetition_penalty;
    /* transformers applies the checkpoint's penalty to greedy answers too. */
    if (!VL_GIVEN(settings, command.repetition_penalty)) {
        json_t *file;
        VL_TRY(vl_json_read_in(folder, "generation_config.json", &file, err));
        penalty = json_number_value(json_object_get(file, "repetition_penalty"));
        json_decref(file);
    }
    *sampling = (vl_sampling){options->do_sample, (float)options->temperature, (float)options->top_p,
                              penalty > 0 ? (float)penalty : 1, (int32_t)VL_MIN(options->top_k, INT32_MAX)};
    VL_TRY(vl_tokenizer_open(folder, tokenizer, err));
    for (size_t i = 0; i < added_tokens->count; i++)
        vl_tokenizer_add(*tokenizer, added_tokens->items[i]);
    return VL_OK;
}
