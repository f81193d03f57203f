/* AdamW whose moments, for matrices, are coded block by block. */
#include "train/state/optimizers/kind.h"

static void update(const vl_kernels *k, const vl_training_options *options, const vl_range_update *range)
{
    vl_adamw_8bit coded = {vl_adamw_of(options, range), range->state[2].data, range->state[3].data};
    if (coded.first_scales)
        vl_op_adamw_8bit(k, &coded);
    else
        vl_op_adamw(k, &coded.adamw);
}

const vl_optimizer_kind vl_adamw_8bit_optimizer = {
    "adamw_8bit",
    {"first_moment", "second_moment"},
    {{"first_codes"}, {"second_codes"}, {"first_scales", true}, {"second_scales", true}},
    update,
};
