/* Where a medium's bytes come from. A record gives a reference: a path, a `file:` URI, a `data:` URI or an
 * http(s) address. A location is a reference whose path, if it is one, has been resolved. */
#pragma once

#include "shared/base/memory.h"

typedef enum { VL_SOURCE_FILE, VL_SOURCE_DATA, VL_SOURCE_HTTP } vl_source_kind;

/* For anything held whole in memory: an image file, a `data:` URI or a download. */
enum { VL_SOURCE_MAX_BYTES = VL_GIB };

vl_source_kind vl_source_kind_of(const char *location);

/* A `file:` URI becomes a path, and a relative path is joined to `folder`. The caller frees the result. */
char *vl_source_locate(const char *folder, const char *reference);

/* A location as messages show it: a `data:` URI without its content, an address without its secrets. */
typedef struct {
    char text[1024];
} vl_source_label;

vl_source_label vl_source_name(const char *location);

/* Replaces the buffer's content. Without `allow_http`, an address is bad data and nothing is contacted. */
vl_status vl_source_read(const char *location, bool allow_http, vl_buffer *out, vl_error *err);

/* Opens a location of the kind VL_SOURCE_FILE, which must be a regular file. The caller closes `fd`. */
vl_status vl_source_open(const char *path, int *fd, int64_t *size, vl_error *err);
