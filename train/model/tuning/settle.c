#include "train/model/tuning/tuning.h"

#include "shared/options/catalog.h"

#include <inttypes.h>

/* Launch scripts keep these beside `--lora_enable False`, which is no mistake. Forgetting that flag is one.
 */
static vl_status check_without_adapters(const vl_settings *settings, vl_error *err)
{
    static const vl_option_id options[] = {VL_OPTION(tuning.lora_rank),
                                           VL_OPTION(tuning.lora_alpha),
                                           VL_OPTION(tuning.use_rslora),
                                           VL_OPTION(tuning.loraplus_lr_ratio),
                                           VL_OPTION(tuning.lora_dropout),
                                           VL_OPTION(tuning.lora_target_modules),
                                           VL_OPTION(tuning.lora_exclude_modules),
                                           VL_OPTION(tuning.num_lora_modules),
                                           VL_OPTION(tuning.lora_bias),
                                           VL_OPTION(tuning.lora_anywhere)};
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

static vl_status settle_loss(vl_tuning_options *tuning, vl_error *err)
{
    int type =
        tuning->loss_names.count ? vl_alternative_index(VL_LOSS_TYPES, tuning->loss_names.items[0]) : 0;
    tuning->loss_type = (vl_loss_type)VL_MAX(type, 0); /* the objective checks the names */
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
    if (tuning->quantize_vision_tower && tuning->bits == 16)
        return vl_fail(err, VL_USAGE, "--quantize_vision_tower needs --bits 4 or --bits 8");
    return settle_loss(&settings->tuning, err);
}
