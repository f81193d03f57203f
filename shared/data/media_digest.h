/* A digest of a data set's pictures and clips: text with a checksum for each of up to 256 stretches of
 * records, so that a difference can be placed. It holds no path or time. It stands apart from the
 * fingerprint, since a difference must not block a resume. NULL is the digest of unknown media, and equals
 * any other. */
#pragma once

#include "shared/base/memory.h"

char *vl_media_digest(const uint32_t *hashes, int64_t records); /* from each record's; the caller frees it */
uint64_t vl_media_id(const char *digest);                       /* 0 for NULL */
bool vl_media_ids_agree(uint64_t first, uint64_t second);

/* Fails with "the pictures or clips of records 8 to 11 differ". */
vl_status vl_media_digest_compare(const char *first, const char *second, int64_t records, vl_error *err);
