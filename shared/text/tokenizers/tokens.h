/* A growing list of token ids. */
#pragma once

#include "shared/base/memory.h"

/* Start from {0}; free `items`. */
typedef struct {
    int32_t *items;
    size_t count, capacity;
} vl_tokens;
