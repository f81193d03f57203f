/* A mixture of experts. With n = norm(x), and each expert a SwiGLU MLP:
 *
 *     y = x + sum of weight * expert(n) over the experts that the router chooses
 *           + sigmoid(shared_gate(n)) * shared_expert(n)
 *
 * The last term is optional. kernels/operations/routing.h shows how rows go to their experts and back. */
#pragma once

#include "kernels/operations/routing.h"
#include "shared/model/config.h"
#include "train/model/layers/block.h"
#include "train/model/layers/norm.h"

/* The inventory owns the result. In a pass in which `balance` has tallies, the layer adds to them, and takes
 * the loss's gradient; it must then run on all rows. */
vl_feed_forward *vl_experts_declare(vl_inventory *inventory, int64_t width, vl_experts_config sizes,
                                    vl_norm_design norm, const vl_balance *balance);
