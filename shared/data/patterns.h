/* From the names and patterns in --data_path to files. */
#pragma once

#include "shared/base/memory.h"

/* Appends `pattern` itself if a file has that name, and else the files that match it, in sorted order.
 * Patterns are the shell's: * ? [a-c] {a,b}. No match is an error. */
vl_status vl_pattern_expand(const char *pattern, vl_strings *paths, vl_error *err);
