/* Looks at a checkpoint's chat template without running it. */
#pragma once

#include <stdbool.h>

/* Whether every word that the template can print, or compares with, occurs in `known` as a word. A changed
 * system prompt or an added tag fails this; other variable names or spacing do not. */
bool vl_jinja_uses_only(const char *jinja, const char *known);
