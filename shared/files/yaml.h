/* YAML files, through libyaml, as jansson values. JSON is YAML too. */
#pragma once

#include "shared/files/json.h"

/* The file must hold one map. Every scalar stays the text that was written, but for null: the reader knows
 * which type it wants, and `3e-4` or `no` needs no guess. Aliases and merge keys are followed. */
vl_status vl_yaml_read(const char *path, json_t **out, vl_error *err);
/* The same, but below the top-level keys that `is_typed` picks, numbers and booleans are typed as in JSON. */
vl_status vl_yaml_read_typed(const char *path, bool (*is_typed)(const char *key), json_t **out,
                             vl_error *err);
