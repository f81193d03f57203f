/* From the members of a WebDataset record to fields that the readers know. */
#pragma once

#include "prep/records/container.h"

/* Adds a member under the name that `datasets` gives it: all that follows the key and its dot, in lower case.
 */
vl_status vl_tar_add_field(const char *path, size_t key_size, const char *bytes, size_t size,
                           vl_record *record, vl_error *err);

/* After the last: an object in the member "json" gives way to its own fields. */
void vl_tar_open_json(json_t *fields);

/* Puts pictures and clips where the record names them, or else into its lists. Names the other members
 * without their extensions. */
void vl_tar_arrange(json_t *fields);
