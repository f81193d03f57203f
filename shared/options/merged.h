/* A file of options and the flags that override it, seen as one configuration. */
#pragma once

#include "shared/options/assignments.h"

/* In the first `count` assignments, replaces each ${a.b} by the last value of that key. */
vl_status vl_merged_resolve(vl_assignments *list, size_t count, vl_error *err);

/* As YAML that --config reads back, with null in place of every secret. The caller frees it. */
char *vl_merged_yaml(const vl_assignments *list);
