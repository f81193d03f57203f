/* Supervised tuning: the cross-entropy of the answers' tokens. */
#include "train/model/head.h"
#include "train/objectives/objective.h"

static vl_status adopt(vl_model_config *config, const vl_tuning_options *tuning, const vl_summary *summary,
                       vl_error *err)
{
    (void)summary;
    if (config->score_head.outputs)
        return vl_fail(err, VL_USAGE,
                       "this model has a classification head and writes no text; pass --task classify");
    if (tuning->loss_type != VL_CROSS_ENTROPY)
        return vl_fail(err, VL_USAGE, "--loss_type is for --task classify; text is trained on cross_entropy");
    if (tuning->mlp_head_dim > 0 || tuning->mlp_head_dropout > 0)
        return vl_fail(err, VL_USAGE, "--mlp_head_dim and --mlp_head_dropout need --task classify");
    return VL_OK;
}

const vl_objective vl_sft_objective = {.name = "sft", .head = &vl_language_head, .adopt = adopt};
