/* Requests to the hub. The token goes only to the endpoint's own scheme, host and port, wherever redirects
 * lead. A busy server or a broken network is tried five more times, over 23 s or as long as the server asks,
 * and then gives VL_IO. Safe from any thread. */
#pragma once

#include "shared/base/progress.h"
#include "shared/files/json.h"
#include "shared/hub/environment.h"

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
