/* Gets a data set's index: from the store if it is there and still true, else by building it. */
#pragma once

#include "prep/dataset/indexing/builder.h"

/* On entry, the index's summary holds what is known without the records. That, with the few other things
 * that an index depends on, names it in the store. `path` gets that name, which the caller frees. */
vl_status vl_index_obtain(vl_workshop *workshop, vl_index *index, vl_media_facts *media, char **path,
                          vl_error *err);
