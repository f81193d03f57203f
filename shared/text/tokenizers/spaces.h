/* White space in UTF-8 text, as Python's str.strip() and str.split() see it. */
#pragma once

#include "shared/base/memory.h"

bool vl_is_space(int32_t character);
/* Moves the two ends of a text inwards, past the white space there. */
void vl_trim_spaces(const char **start, const char **end);
size_t vl_count_words(const char *text, size_t size);
