/* A growing list of token ids. */
#pragma once

#include "shared/base/memory.h"

/* Start from {0}; free `items`. */
typedef VL_LIST(int32_t) vl_tokens;
