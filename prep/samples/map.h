/* A table from hashes to small numbers. */
#pragma once

#include "shared/base/memory.h"

/* Start from {0}. */
typedef struct {
    uint64_t *keys;
    uint32_t *values;
    size_t count, capacity;
} vl_map;

bool vl_map_find(const vl_map *map, uint64_t key, uint32_t *value);
/* Gives a new key this value. Returns the value that the key then has. Keys must be well mixed. */
uint32_t vl_map_keep_first(vl_map *map, uint64_t key, uint32_t value);
void vl_map_free(vl_map *map);
