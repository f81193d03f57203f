/* Requests to the hub. The token goes only to the endpoint's own scheme, host and port, wherever redirects
 * lead. Faults of the network are tried again a few times, and then give VL_IO. Safe from any thread. */
#pragma once

#include "shared/base/log.h"
#include "shared/base/progress.h"

typedef struct {
    char *endpoint, *token; /* the token may be NULL */
} vl_hub_access;

typedef struct {
    bool exists;
    char commit[41];
    char digest[65]; /* SHA-256 of a large file, and git's SHA-1 of a small one */
    int64_t size;
} vl_hub_file;

bool vl_is_hex(const char *text, size_t digits);

/* `path` follows the endpoint: "/owner/model/resolve/main/config.json". */
vl_status vl_hub_describe(const vl_hub_access *hub, const char *path, vl_hub_file *file, vl_error *err);

/* Completes `partial` from what it holds already, verifies and syncs it. It stays after a fault of the
 * network, and goes if its content is wrong. */
vl_status vl_hub_download(const vl_hub_access *hub, const char *path, const vl_hub_file *file,
                          const char *partial, vl_progress *progress, vl_error *err);
