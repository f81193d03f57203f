/* The order of an epoch's samples. Any stretch of it is worked out without the rest. Resumed runs rely on
 * these exact orders. */
#pragma once

#include "prep/index/index.h"

/* What a shuffle of `count` things puts at `place`, and where it puts `thing`. */
int64_t vl_shuffle_at(uint64_t key, int64_t count, int64_t place);
int64_t vl_shuffle_place_of(uint64_t key, int64_t count, int64_t thing);

/* The `count` records from the address's first sample on, which the epoch must have. */
void vl_order_records(const vl_index *index, const vl_address *address, int64_t count, uint32_t *records);
