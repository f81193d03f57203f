/* Supervised tuning: the cross-entropy of the answers' tokens. */
#include "train/model/head.h"
#include "train/objectives/objective.h"

static vl_status adopt(vl_model_config *config, const vl_tuning_options *tuning, const vl_summary *summary,
                       vl_error *err)
{
    (void)summary;
    bool frozen = tuning->freeze_llm && tuning->freeze_vision_tower && tuning->freeze_merger;
    if (config->score_head.outputs)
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

const vl_objective vl_sft_objective = {.name = "sft", .head = &vl_language_head, .adopt = adopt};
