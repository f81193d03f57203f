/* Supervised tuning: the cross-entropy of the answers' tokens. */
#include "train/model/head.h"
#include "train/objectives/objective.h"

vl_status vl_adopt_language_model(vl_model_config *config, const vl_tuning_options *tuning,
                                  const vl_summary *summary, vl_error *err)
{
    (void)summary;
    if (tuning->feedback.disable_dropout)
        config->abstractor.attention_dropout = 0;
    if (config->score_head.outputs)
        return vl_fail(err, VL_USAGE,
                       "this model has a classification head and writes no text; pass --task classify");
    if (tuning->mlp_head_dim > 0 || tuning->mlp_head_dropout > 0)
        return vl_fail(err, VL_USAGE, "--mlp_head_dim and --mlp_head_dropout need --task classify");
    return VL_OK;
}

const vl_objective vl_sft_objective = {
    .name = "sft", .head = &vl_language_head, .losses = "cross_entropy", .adopt = vl_adopt_language_model};
