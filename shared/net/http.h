/* Downloads into memory, over http and https only. Safe from any thread. */
#pragma once

#include "shared/base/memory.h"

#include <curl/curl.h>

/* Replaces the buffer's content. An answer that would be the same on any host (no such file, too large) is
 * VL_BAD_DATA; a network or server fault is VL_IO. The message leaves out the address, which may hold
 * secrets. */
vl_status vl_http_get(const char *address, size_t max_bytes, vl_buffer *out, vl_error *err);

/* For other kinds of transfer: a request with the same limits, which the caller cleans up, and its result. */
CURL *vl_http_request(const char *address);
vl_status vl_http_explain(CURLcode code, long answer, size_t max_bytes, vl_error *err);
