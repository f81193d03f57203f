#include "train/state/optimizers/kind.h"

const vl_optimizer_kind *const vl_optimizer_kinds[] = {
    &vl_adamw_optimizer,      /* adamw_torch */
    &vl_adamw_optimizer,      /* adamw_torch_fused */
    &vl_adamw_optimizer,      /* adamw_apex_fused */
    &vl_adamw_optimizer,      /* paged_adamw_32bit */
    &vl_adamw_8bit_optimizer, /* adamw_8bit */
    &vl_adamw_8bit_optimizer, /* adamw_bnb_8bit */
    &vl_adamw_8bit_optimizer, /* paged_adamw_8bit */
};
