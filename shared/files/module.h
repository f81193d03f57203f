/* Modules: libraries in lib/vltune/ that a program loads on first use. A run that needs none neither needs
 * what they link nor pays for loading it. */
#pragma once

#include "shared/base/error.h"

/* Define one for each process, with the first four fields. */
typedef struct {
    const char *file;
    const char *symbol; /* a function that returns a struct, which begins with its version as an int */
    int version;
    const char *advice; /* for when it cannot be loaded: what needs it, and what to install */

    const void *entries;
    char *failure;
} vl_lazy_module;

/* Gives that struct. The module is tried once, and never unloaded. Safe from any thread. */
vl_status vl_module_get(vl_lazy_module *module, const void **entries, vl_error *err);
