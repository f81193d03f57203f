/* Gated DeltaNet, a linear attention whose state has one size however long the sample is:
 *
 *     qkv, z, b, a = in_proj(norm(x))
 *     q, k, v = silu(convolution(qkv)), with q and k of unit length
 *     mixed = head_norm(delta_rule(q, k, v, rates(b, a))) * silu(z)
 *
 * The convolution and the rule start anew with each span, unless it names a state to go on from. */
#pragma once

#include "shared/model/config.h"
#include "train/model/layers/block.h"
#include "train/model/layers/norm.h"

/* The inventory owns the result. The heads' norm has the epsilon of `norm`, and a plain weight. */
vl_mixer *vl_delta_net_declare(vl_inventory *inventory, int64_t width, vl_delta_net_config sizes,
                               vl_norm_design norm);
