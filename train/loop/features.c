/* --feature_cache: when a run may use it, and when one should. */
#include "train/loop/run.h"

#include "shared/base/log.h"
#include "shared/model/family.h"
#include "shared/model/identity.h"
#include "train/model/features/cache.h"

#include <math.h>
#include <xxhash.h>

enum { FORMAT = 1 }; /* raise it when the files change, or what a tower computes */

/* NULL if nothing in the flags or the data stands against it. */
static const char *obstacle(const vl_run *run, bool on_gpu)
{
    if (run->session.summary && run->session.summary->varies_by_epoch)
        return "--random_crop, --random_flip or --rand_augment, which show the tower new pictures in every "
               "epoch";
    if (run->session.config.abstractor.attention_dropout > 0)
        return "dropout in the abstractor, which changes a picture's features at every step even when it is "
               "frozen; set attention_probs_dropout_prob to 0 in config.json";
    if (run->options->fp8)
        return "--fp8, with which a picture's features depend on its pack";
    if (run->options->full_determinism && on_gpu)
        return "--full_determinism on a GPU, where a picture's features may round differently in another "
               "pack";
    return NULL;
}

static bool reuses_in_any_pack(const vl_run *run)
{
    return run->session.k->is_gpu || vl_cpu_rows_round_alike(0);
}

static uint64_t identity_of(const vl_run *run)
{
    const vl_session *session = &run->session;
    const vl_tuning_options *tuning = &session->settings->tuning;
    vl_fingerprint model = {0};
    vl_model_describe_computation(&session->config, &model);
    vl_buffer text = {0};
    vl_buffer_printf(&text, "%d %s %s", FORMAT, session->config.family->tower,
                     vl_dtype_name(session->k->dtype));
    if (tuning->quantize_vision_tower)
        vl_buffer_printf(&text, " %d %s %d", (int)tuning->bits, vl_quant_type_name(tuning->quant_type),
                         tuning->double_quant);
    for (size_t i = 0; i < model.count; i++)
        vl_buffer_printf(&text, " %s=%s", model.items[i].name, model.items[i].value);
    uint64_t hash = XXH3_64bits_withSeed(text.data, text.size, vl_base_weights_visual_checksum(run->base));
    vl_buffer_free(&text);
    vl_fingerprint_free(&model);
    return hash;
}

static void suggest(const vl_run *run)
{
    const vl_session *session = &run->session;
    const vl_split_summary *data = &session->summary->splits[VL_TRAIN_SPLIT];
    double epochs = (double)(run->record.total_steps - run->record.step) /
                    (double)vl_divide_up(run->record.epoch_samples, run->batch);
    double bytes = (double)vl_batch_largest(&session->config, data->median, VL_NO_ROWS).features *
                   (double)vl_model_frozen_feature_width(session->model) *
                   (double)vl_dtype_size(session->k->dtype) * (double)data->samples;
    if (epochs >= 2 && bytes > 0 && !obstacle(run, session->k->is_gpu) && reuses_in_any_pack(run))
        vl_log("note: the frozen tower will run %.0f times on each picture; with --feature_cache DIR it "
               "would run once, for about %s of disk",
               epochs, vl_size(bytes).text);
}

vl_status vl_run_check_features(const vl_run *run, bool on_gpu, vl_error *err)
{
    const char *cause = run->options->feature_cache ? obstacle(run, on_gpu) : NULL;
    return cause ? vl_fail(err, VL_USAGE, "--feature_cache cannot be used with %s", cause) : VL_OK;
}

vl_status vl_run_open_features(vl_run *run, vl_error *err)
{
    const vl_session *session = &run->session;
    vl_feature_cache *cache = vl_model_feature_cache(session->model);
    if (!cache && session->rank == 0)
        suggest(run);
    if (!cache)
        return VL_OK;
    VL_TRY(vl_run_check_features(run, session->k->is_gpu, err));
    if (session->rank == 0 && !reuses_in_any_pack(run))
        vl_log(
            "note: on this CPU, OpenBLAS rounds a row by its place, so --feature_cache reuses a picture only "
            "at the same place in a pack of the same size; --shuffle false repeats every pack");
    vl_feature_place place = {run->options->feature_cache,
                              (int64_t)ceil(run->options->feature_cache_gib * VL_GIB), session->rank,
                              session->size};
    return vl_feature_cache_open(cache, session->k, &place, identity_of(run), session->plan.model.limits,
                                 err);
}

void vl_run_report_features(const vl_run *run)
{
    const vl_feature_cache *cache = vl_model_feature_cache(run->session.model);
    if (!cache)
        return;
    vl_feature_counts counts = vl_feature_cache_counts(cache);
    vl_log("The feature cache had %lld of %s%lld pictures and clips", (long long)counts.reused,
           run->session.size > 1 ? "rank 0's " : "", (long long)counts.media);
}
