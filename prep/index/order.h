/* The order of an epoch's samples. Any stretch of it is worked out without the rest. Resumed runs rely on
 * these exact orders. */
#pragma once

#include "prep/index/index.h"

/* What a shuffle of `count` things puts at `place`, and where it puts `thing`. */
int64_t vl_shuffle_at(uint64_t key, int64_t count, int64_t place);
int64_t vl_shuffle_place_of(uint64_t key, int64_t count, int64_t thing);

/* One epoch's shuffle of a split's members. If the index has blocks, those are shuffled and dealt to windows
 * of even bytes. Members outside blocks are shuffled and spread over all windows. Then each window is
 * shuffled. */
typedef struct vl_member_shuffle vl_member_shuffle;

vl_member_shuffle *vl_member_shuffle_create(const vl_index *index, vl_split split, uint64_t key);
void vl_member_shuffle_destroy(vl_member_shuffle *shuffle);

/* Both `member` and the result of the first are places in the split's members. */
int64_t vl_member_at(const vl_member_shuffle *shuffle, int64_t place);
int64_t vl_member_place_of(const vl_member_shuffle *shuffle, int64_t member);

/* The `count` records from the address's first sample on, which the epoch must have. */
void vl_order_records(const vl_index *index, const vl_address *address, int64_t count, uint32_t *records);
