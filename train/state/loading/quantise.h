/* Quantising while loading. A piece's scales depend on all of it, so each passes whole through scratch
 * memory, which is given back before the activations take theirs. */
#pragma once

#include "train/state/loading/upload.h"

/* Fills what this rank holds of the quantised flats. */
vl_status vl_store_load_quantised(const vl_store *store, vl_chunk_source *source, void *context,
                                  vl_error *err);
