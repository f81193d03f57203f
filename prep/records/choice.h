/* Finds the row of a table that an option names. */
#pragma once

#include "shared/base/memory.h"

/* Each row points to a struct that starts with its name. Without a match, gives NULL and a VL_USAGE error
 * that names `option` and lists the rows. */
const void *vl_choose(const char *option, const char *name, const void *const *rows, size_t count,
                      vl_error *err);
