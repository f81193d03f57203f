/* Requests to the hub, and downloads into its cache. The token goes only to the endpoint's own scheme, host
 * and port, wherever redirects lead. A busy server or a broken network is tried five more times, over 23 s or
 * as long as the server asks, and then gives VL_IO. Safe from any thread. */
#pragma once

#include "shared/base/log.h"
#include "shared/files/json.h"

/* What huggingface_hub's environment variables say, read as it reads them. */
typedef struct {
    char *endpoint, *cache;
    char *token;         /* NULL if there is none */
    const char *offline; /* the variable that forbids requests, or NULL */
    bool without_links;
    long answer_seconds, stall_seconds; /* for a description, and for a download */
} vl_hub_environment;

/* `cache_dir`, which may be NULL, goes before the variables. */
vl_hub_environment vl_hub_environment_read(const char *cache_dir, bool for_dataset);
void vl_hub_environment_free(vl_hub_environment *hub);

typedef struct {
    enum {
        VL_HUB_HAS,
        VL_HUB_LACKS,
        VL_HUB_SEEMS_TO_LACK, /* 404 without the hub's reason, which a mirror or a proxy may send in error */
    } presence;
    char commit[41];
    char digest[65]; /* SHA-256 of a large file, and git's SHA-1 of a small one */
    int64_t size;
} vl_hub_file;

bool vl_is_hex(const char *text, size_t digits);

/* Unless `needed`, a hub that cannot be reached at all is tried only once. */
vl_status vl_hub_describe(const vl_hub_environment *hub, const char *address, bool needed, vl_hub_file *file,
                          vl_error *err);

/* Completes `partial` from what it holds already, verifies and syncs it. It stays after a fault of the
 * network, and goes if its content is wrong. */
vl_status vl_hub_download(const vl_hub_environment *hub, const char *address, const vl_hub_file *file,
                          const char *partial, vl_progress *progress, vl_error *err);

/* An answer of the hub's API. `next_page` is NULL after the last page. Both are the caller's. */
vl_status vl_hub_query(const vl_hub_environment *hub, const char *address, json_t **out, char **next_page,
                       vl_error *err);

/* Brings one file into the cache: its content to ROOT/blobs/DIGEST, with a link to that in the snapshot, or
 * straight to the snapshot on a mount without links. Any number of processes may do so at once. Where locks
 * work one of them downloads, and where they do not, each downloads under a name of its own. */
typedef struct {
    const char *root, *snapshot; /* of the repository, and of its commit */
    const char *name;
    char *address;
    vl_hub_file facts;
} vl_hub_blob;

vl_status vl_hub_blob_fetch(const vl_hub_environment *hub, const vl_hub_blob *blob, vl_progress *progress,
                            vl_error *err);
