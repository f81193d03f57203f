/* The errors for a record that fits no shape. They list its fields, and propose flags under which it would.
 */
#pragma once

#include "prep/records/formats/shapes.h"

/* `question` and `answer` name the fields that were found for these, or are NULL. Both give VL_BAD_DATA. */
vl_status vl_propose_columns(const vl_shaping *shaping, const char *question, const char *answer,
                             vl_error *err);
vl_status vl_propose_media_columns(const vl_shaping *shaping, vl_error *err);
