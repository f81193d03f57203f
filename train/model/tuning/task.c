#include "train/model/tuning/task.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Launch scripts keep these beside `--lora_enable False`, which is no mistake. Forgetting that flag is one.
 */
static vl_status check_without_adapters(const vl_settings *settings, vl_error *err)
{
    static const vl_option_id options[] = {VL_OPTION(tuning.lora_rank),
                                           VL_OPTION(tuning.lora_alpha),
                                           VL_OPTION(tuning.lora_dropout),
                                           VL_OPTION(tuning.lora_target_modules),
                                           VL_OPTION(tuning.lora_exclude_modules),
                                           VL_OPTION(tuning.num_lora_modules),
                                           VL_OPTION(tuning.lora_bias)};
    if (settings->tuning.vision_lora)
        return vl_fail(err, VL_USAGE, "--vision_lora needs --lora_enable");
    if (VL_GIVEN(settings, tuning.lora_enable) || VL_GIVEN(settings, command.recipe))
        return VL_OK;
    for (size_t i = 0; i < VL_COUNT(options); i++)
        if (vl_settings_origin(settings, options[i]))
            return vl_fail(err, VL_USAGE, "--%s needs --lora_enable; without it, the whole model would train",
                           vl_option_name(options[i]));
    return VL_OK;
}

static vl_status settle_adapters(vl_settings *settings, vl_error *err)
{
    vl_tuning_options *tuning = &settings->tuning;
    tuning->freeze_llm |= !VL_GIVEN(settings, tuning.freeze_llm);
    tuning->freeze_vision_tower |= !VL_GIVEN(settings, tuning.freeze_vision_tower);
    tuning->freeze_merger |= !VL_GIVEN(settings, tuning.freeze_merger);
    if (!tuning->freeze_llm)
        return vl_fail(err, VL_USAGE,
                       "--lora_enable contradicts --freeze_llm False: adapters go on a frozen decoder; "
                       "to train parts of it too, use --unfreeze_topk_llm or --modules_to_save");
    if (tuning->vision_lora && !tuning->freeze_vision_tower)
        return vl_fail(
            err, VL_USAGE,
            "--vision_lora contradicts --freeze_vision_tower False: adapters go on a frozen tower");
    if (VL_GIVEN(settings, tuning.lora_alpha) && tuning->lora_alpha == 0)
        return vl_fail(err, VL_USAGE, "--lora_alpha 0 would switch the adapters off");
    tuning->lora_alpha = vl_lora_alpha(tuning);
    return VL_OK;
}

static vl_status check_loss(const vl_tuning_options *tuning, vl_error *err)
{
    bool focal = tuning->loss_type == VL_FOCAL_LOSS || tuning->loss_type == VL_BALANCED_FOCAL_LOSS;
    if (tuning->focal_gamma > 0 && !focal)
        return vl_fail(err, VL_USAGE,
                       "--focal_gamma needs --loss_type focal_loss or class_balanced_focal_loss");
    if (tuning->focal_alpha.count > 0 && tuning->loss_type != VL_FOCAL_LOSS)
        return vl_fail(err, VL_USAGE, "--focal_alpha needs --loss_type focal_loss");
    if (tuning->label_smoothing_factor > 0 && tuning->loss_type != VL_CROSS_ENTROPY)
        return vl_fail(err, VL_USAGE, "--label_smoothing_factor needs --loss_type cross_entropy");
    return VL_OK;
}

vl_status vl_tuning_settle(vl_settings *settings, vl_error *err)
{
    const vl_tuning_options *tuning = &settings->tuning;
    VL_TRY(tuning->lora_enable ? settle_adapters(settings, err) : check_without_adapters(settings, err));
    if (tuning->unfreeze_topk_llm > 0 && !tuning->freeze_llm)
        return vl_fail(err, VL_USAGE,
                       "--unfreeze_topk_llm needs --freeze_llm; without it, every layer trains");
    if (tuning->unfreeze_topk_vision > 0 && !tuning->freeze_vision_tower)
        return vl_fail(err, VL_USAGE,
                       "--unfreeze_topk_vision needs --freeze_vision_tower; without it, every block trains");
    if (tuning->bits != 4 && tuning->bits != 8 && tuning->bits != 16)
        return vl_fail(err, VL_USAGE, "--bits is %" PRId64 ", but must be 4, 8 or 16", tuning->bits);
    return check_loss(tuning, err);
}

static vl_status check_text_task(const vl_model_config *config, const vl_tuning_options *tuning,
                                 vl_error *err)
{
    bool frozen = tuning->freeze_llm && tuning->freeze_vision_tower && tuning->freeze_merger;
    if (config->classifier.labels)
        return vl_fail(err, VL_USAGE,
                       "this model has a classification head and writes no text; pass --task classify");
    if (tuning->loss_type != VL_CROSS_ENTROPY)
        return vl_fail(err, VL_USAGE, "--loss_type is for --task classify; text is trained on cross_entropy");
    if (tuning->mlp_head_dim > 0 || tuning->mlp_head_dropout > 0)
        return vl_fail(err, VL_USAGE, "--mlp_head_dim and --mlp_head_dropout need --task classify");
    if (frozen && !tuning->lora_enable && !tuning->unfreeze_topk_llm && !tuning->unfreeze_topk_vision &&
        !tuning->modules_to_save.count)
        return vl_fail(err, VL_USAGE,
                       "--freeze_llm, --freeze_vision_tower and --freeze_merger leave nothing to train; "
                       "drop one of them, or add --lora_enable");
    return VL_OK;
}

vl_status vl_task_adopt(vl_model_config *config, const vl_tuning_options *tuning, const vl_summary *summary,
                        vl_error *err)
{
    if (summary->task != VL_TASK_CLASSIFY)
        return check_text_task(config, tuning, err);
    vl_classifier_config *head = &config->classifier;
    int32_t labels = VL_MAX((int32_t)summary->classes.count, 1);
    if (summary->classes.count == 1)
        return vl_fail(
            err, VL_USAGE,
            "the data has only the class '%s'; list all with --labels, or pass --num_labels 1 to regress",
            summary->classes.items[0]);
    if (labels == 1 && (tuning->loss_type != VL_CROSS_ENTROPY || tuning->label_smoothing_factor > 0))
        return vl_fail(err, VL_USAGE,
                       "--num_labels 1 is a regression on the squared error, and takes no --loss_type or "
                       "--label_smoothing_factor");
    if (head->labels && head->labels != labels)
        return vl_fail(err, VL_USAGE,
                       "the model's head has %d outputs, but the data has %d; see --labels and --num_labels",
                       head->labels, labels);
    if (head->labels && tuning->mlp_head_dim && tuning->mlp_head_dim != head->hidden_width)
        return vl_fail(err, VL_USAGE, "--mlp_head_dim is %" PRId64 ", but the model's head has %d",
                       tuning->mlp_head_dim, head->hidden_width);
    if (!head->labels)
        *head = (vl_classifier_config){labels, (int32_t)tuning->mlp_head_dim};
    if (tuning->mlp_head_dropout > 0 && !head->hidden_width)
        return vl_fail(err, VL_USAGE, "--mlp_head_dropout needs --mlp_head_dim");
    if (tuning->mlp_head_dropout > 0)
        head->dropout = tuning->mlp_head_dropout;
    return VL_OK;
}

static vl_status read_alphas(const vl_strings *alphas, size_t classes, double *weights, vl_error *err)
{
    if (alphas->count != classes)
        return vl_fail(err, VL_USAGE, "--focal_alpha has %zu weights, but there are %zu classes",
                       alphas->count, classes);
    for (size_t i = 0; i < classes; i++) {
        char *end;
        weights[i] = strtod(alphas->items[i], &end);
        if (*end || end == alphas->items[i] || !isfinite(weights[i]) || weights[i] < 0)
            return vl_fail(err, VL_USAGE, "--focal_alpha: '%s' is not a weight of 0 or more",
                           alphas->items[i]);
    }
    return VL_OK;
}

static vl_status balance(const vl_summary *summary, double beta, double *weights, vl_error *err)
{
    size_t classes = summary->classes.count;
    double sum = 0;
    for (size_t i = 0; i < classes; i++) {
        if (summary->class_counts[i] == 0)
            return vl_fail(err, VL_USAGE,
                           "class '%s' has no training record, so a class-balanced loss cannot weigh it",
                           summary->classes.items[i]);
        weights[i] = (1 - beta) / (1 - pow(beta, (double)summary->class_counts[i]));
        sum += weights[i];
    }
    for (size_t i = 0; i < classes; i++)
        weights[i] *= (double)classes / sum;
    return VL_OK;
}

vl_status vl_task_class_weights(const vl_tuning_options *tuning, const vl_summary *summary, double **weights,
                                vl_error *err)
{
    bool balanced =
        tuning->loss_type == VL_BALANCED_CROSS_ENTROPY || tuning->loss_type == VL_BALANCED_FOCAL_LOSS;
    *weights = NULL;
    if (summary->classes.count == 0 || (!balanced && tuning->focal_alpha.count == 0))
        return VL_OK;
    double *values = vl_allocate(summary->classes.count, sizeof *values);
    vl_status status = balanced ? balance(summary, tuning->class_balanced_beta, values, err)
                                : read_alphas(&tuning->focal_alpha, summary->classes.count, values, err);
    if (status == VL_OK)
        *weights = values;
    else
        free(values);
    return status;
}
