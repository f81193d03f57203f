/* Builds the index by drafting every record, in parallel. The result does not depend on the threads. */
#pragma once

#include "prep/dataset/indexing/index_file.h"
#include "prep/samples/draft.h"
#include "shared/base/pool.h"

/* Fills the workshop's locations and timelines, and completes `index`, whose summary holds what is known
 * without the records. Bad records are listed, not refused. The media files' stamps go to the store. */
vl_status vl_index_build(vl_workshop *workshop, vl_pool *pool, vl_index_file *store, vl_index *index,
                         int64_t *pixel_bytes, vl_error *err);
