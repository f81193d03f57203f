/* Where a medium's bytes come from. A record gives a reference: a path, a `file:` URI, a `data:` URI or an
 * http(s) address. A location is a reference whose path, if it is one, has been resolved. A record
 * may also hold the bytes themselves, as a blob. */
#pragma once

#include "shared/base/memory.h"

typedef struct {
    const char *location; /* of a blob, its name in messages */
    const char *bytes;    /* of a blob, borrowed from its record; else NULL */
    size_t size;
    int32_t page; /* of a document, from 1; 0 if none is named */
} vl_source;

/* The source with the bytes that were read from it, which it borrows. */
static inline vl_source vl_source_loaded(vl_source source, const vl_buffer *file)
{
    return (vl_source){source.location, file->data, file->size, source.page};
}

/* Owns its locations. Start from {0}. */
typedef VL_LIST(vl_source) vl_sources;

void vl_sources_free(vl_sources *sources);

typedef enum { VL_SOURCE_BLOB, VL_SOURCE_FILE, VL_SOURCE_DATA, VL_SOURCE_HTTP } vl_source_kind;

/* For anything held whole in memory: an image file, a `data:` URI or a download. */
enum { VL_SOURCE_MAX_BYTES = VL_GIB };

vl_source_kind vl_source_kind_of(vl_source source);

/* A `file:` URI becomes a path, a relative path is joined to `folder`, and a last "#page=N" becomes the page.
 * The caller frees the location. */
vl_source vl_source_locate(const char *folder, const char *reference);

/* A location as messages show it: a `data:` URI without its content, an address without its secrets. */
typedef struct {
    char text[1024];
} vl_source_label;

vl_source_label vl_source_name(const char *location);

/* Replaces the buffer's content. Without `allow_http`, an address is bad data and nothing is contacted. */
vl_status vl_source_read(vl_source source, bool allow_http, vl_buffer *out, vl_error *err);

/* Opens a location of the kind VL_SOURCE_FILE, which must be a regular file. The caller closes `fd`. */
vl_status vl_source_open(const char *path, int *fd, int64_t *size, vl_error *err);
