/* Decides which records an epoch of each split holds, and sums them up. */
#pragma once

#include "prep/index/index.h"
#include "prep/records/records.h"
#include "prep/samples/map.h"

/* Records that share a media file, directly or through others. --val_size keeps each group on one side. */
typedef struct {
    uint32_t *parents;
    vl_map first_users;
} vl_groups;

void vl_groups_start(vl_groups *groups, int64_t records);
void vl_groups_add_use(vl_groups *groups, int64_t record, uint64_t identity);
void vl_groups_free(vl_groups *groups);

/* From the index's sizes, fills its members and its summary's splits and class counts. `groups` is needed
 * only with --val_size. */
vl_status vl_splits_make(const vl_records *records, vl_groups *groups, vl_index *index, vl_error *err);
