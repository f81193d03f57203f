/* Builds the index by drafting every record, in parallel. The result does not depend on the threads. */
#pragma once

#include "prep/dataset/indexing/index_file.h"
#include "prep/samples/draft.h"
#include "shared/base/pool.h"

/* What indexing learns of the media beyond the index. Owns what it points to. */
typedef struct {
    int64_t pixel_bytes; /* in all usable records, each counted once */
    uint32_t *hashes;    /* of each record, 0 for a skipped one; NULL from an index of the first release */
    bool keeps_stamps;   /* set it to get the next */
    vl_buffer stamps;
} vl_media_facts;

/* Fills the workshop's locations and timelines, and completes `index`, whose summary holds what is known
 * without the records. Bad records are listed, not refused. The media files' stamps go to the store. */
vl_status vl_index_build(vl_workshop *workshop, vl_pool *pool, vl_index_file *store, vl_index *index,
                         vl_media_facts *media, vl_error *err);

/* Gets a data set's index: from the store if it is there and still true, else by building it. On entry, the
 * index's summary holds what is known without the records. That, with the few other things that an index
 * depends on, names it in the store. `path` gets that name, which the caller frees. */
vl_status vl_index_obtain(vl_workshop *workshop, vl_index *index, vl_media_facts *media, char **path,
                          vl_error *err);
