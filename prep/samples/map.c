#include "prep/samples/map.h"

#include <stdlib.h>

/* 0 marks a free slot, so that key is stored as 1. */
static uint64_t stored(uint64_t key)
{
    return key ? key : 1;
}

static size_t slot_of(const vl_map *map, uint64_t key)
{
    size_t slot = key & (map->capacity - 1);
    while (map->keys[slot] && map->keys[slot] != key)
        slot = (slot + 1) & (map->capacity - 1);
    return slot;
}

static void grow(vl_map *map)
{
    vl_map old = *map;
    map->capacity = VL_MAX(2 * old.capacity, 64);
    map->keys = vl_allocate(map->capacity, sizeof *map->keys);
    map->values = vl_allocate(map->capacity, sizeof *map->values);
    for (size_t i = 0; i < old.capacity; i++) {
        if (!old.keys[i])
            continue;
        size_t slot = slot_of(map, old.keys[i]);
        map->keys[slot] = old.keys[i];
        map->values[slot] = old.values[i];
    }
    vl_map_free(&old);
}

bool vl_map_find(const vl_map *map, uint64_t key, uint32_t *value)
{
    if (!map->count)
        return false;
    size_t slot = slot_of(map, stored(key));
    *value = map->values[slot];
    return map->keys[slot] != 0;
}

uint32_t vl_map_keep_first(vl_map *map, uint64_t key, uint32_t value)
{
    if (5 * map->count >= 4 * map->capacity)
        grow(map);
    size_t slot = slot_of(map, stored(key));
    if (!map->keys[slot]) {
        map->keys[slot] = stored(key);
        map->values[slot] = value;
        map->count++;
    }
    return map->values[slot];
}

void vl_map_free(vl_map *map)
{
    free(map->keys);
    free(map->values);
    *map = (vl_map){0};
}
