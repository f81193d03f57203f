/* --dump_gradients: a step's gradients as a safetensors file, under the names and in the shapes that
 * transformers and peft give the trained tensors in memory. */
#pragma once

#include "train/state/store.h"

/* All ranks call it together, after the step's last pass, and get the same status. Rank 0 writes the
 * gradients times `scale`, as float32. */
vl_status vl_gradients_write(const vl_store *store, vl_ranks *ranks, double scale, const char *path,
                             vl_error *err);
