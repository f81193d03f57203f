/* One record's text as a JSON value. */
#pragma once

#include "prep/records/fields.h"

enum { VL_RECORD_MAX_BYTES = 256 * VL_MIB, VL_RECORD_MAX_DEPTH = 100 };

/* As vl_json_parse(), within the limits. `first_line` is the text's line in its file, for the message. */
vl_status vl_record_parse(const char *text, size_t size, int64_t first_line, json_t **out, vl_error *err);

/* Text that was cut within an emoji holds half of a surrogate pair, which Python writes and reads. This puts
 * U+FFFD for each such escape, and returns whether there was any. */
bool vl_mend_surrogates(char *text, size_t size);
