/* --columns: other names for a record's fields. */
#pragma once

#include "prep/records/fields.h"

enum { VL_MAX_COLUMNS = 64 };

/* The name that has a meaning here and equals `name` in any case, or NULL. */
const char *vl_known_name(const char *name);

/* For a field that can only be text where it comes from: if it takes a number or a boolean, it becomes one.
 */
void vl_type_text_field(json_t *fields, const char *name);

/* Gives an object from their names to ours, or to null for a field to drop; NULL without `text`. */
vl_status vl_columns_parse(const char *text, json_t **columns, vl_error *err);

/* Renames all at once, so that two fields can swap. Several that get the name "images" or "videos" become one
 * list. Bit i of the result says that the record has the i-th of their names. */
uint64_t vl_columns_apply(json_t *columns, json_t *fields);

/* Before that, in an imagefolder's table: "file_name" becomes "image" or "video", "file_names" their plural,
 * and "X_file_name" or "X_file_names" becomes "X". A field that `columns` names is left to it. */
void vl_columns_of_metadata(const json_t *columns, json_t *fields);
