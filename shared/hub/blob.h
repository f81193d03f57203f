/* Brings one file into the cache: its content to ROOT/blobs/DIGEST, with a link to that in the snapshot, or
 * straight to the snapshot on a mount without links. Any number of processes may do so at once. Where locks
 * work one of them downloads, and where they do not, each downloads under a name of its own. */
#pragma once

#include "shared/hub/transfer.h"

typedef struct {
    const char *root, *snapshot; /* of the repository, and of its commit */
    const char *name;
    char *address;
    vl_hub_file facts;
} vl_hub_blob;

vl_status vl_hub_blob_fetch(const vl_hub_environment *hub, const vl_hub_blob *blob, vl_progress *progress,
                            vl_error *err);
