/* YAML files, through libyaml, as jansson values. JSON is YAML too. */
#pragma once

#include "shared/files/json.h"

/* The file must hold a map. Every scalar stays the text that was written, but for null: the reader knows
 * which type it wants, and `3e-4` or `no` needs no guess. Aliases and merge keys are followed. */
vl_status vl_yaml_read(const char *path, json_t **out, vl_error *err);
