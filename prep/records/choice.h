/* Finds the row of a table that an option names. */
#pragma once

#include "shared/base/memory.h"

/* Each row points to a struct that starts with its name. The error names `option` and lists the rows. */
vl_status vl_choose(const char *option, const char *name, const void *const *rows, size_t count,
                    size_t *chosen, vl_error *err);
