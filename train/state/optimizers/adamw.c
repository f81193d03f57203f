#include "train/state/optimizers/kind.h"

vl_adamw vl_adamw_of(const vl_training_options *options, const vl_range_update *range)
{
    return (vl_adamw){
        .master = range->master,
        .weights = range->weights,
        .gradient = range->gradient,
        .first_moment = range->state[0],
        .second_moment = range->state[1],
        .learning_rate = range->learning_rate,
        .beta1 = options->adam_beta1,
        .beta2 = options->adam_beta2,
        .epsilon = options->adam_epsilon,
        .weight_decay = range->weight_decay,
        .update = range->number,
        .gradient_scale = range->gradient_scale,
        .rounding_key = range->rounding_key,
        .first_element = range->first_element,
    };
}

static void update(const vl_kernels *k, const vl_training_options *options, const vl_range_update *range)
{
    vl_adamw adamw = vl_adamw_of(options, range);
    vl_op_adamw(k, &adamw);
}

const vl_optimizer_kind vl_adamw_optimizer = {
    "adamw_torch", {"first_moment", "second_moment"}, .update = update};
