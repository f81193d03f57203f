/* The index: the size of every record, and the records of each split. It is all that the planner reads, so
 * a cache that stores it plans the same packs without the source files. */
#pragma once

#include "shared/data/summary.h"

typedef struct {
    int32_t tokens;  /* 0 for a skipped record */
    int32_t labels;  /* 1 for a record with a class */
    int32_t patches; /* that the tower reads */
    int32_t length;  /* what VL_GROUPED_BY_LENGTH sorts by */
    int32_t class_number;
    float cost; /* FLOPs of a forward pass */
} vl_record_size;

/* Consecutive training members that are decoded together, such as those of one Parquet row group. */
typedef struct {
    int64_t count;
    int64_t bytes; /* once decoded; 0 for members that can each be read alone */
} vl_member_block;

/* Owns everything it points to. */
typedef struct {
    vl_summary summary;
    vl_record_size *sizes;        /* summary.records of them */
    uint32_t *members[VL_SPLITS]; /* summary.splits[split].samples record numbers, in the files' order */
    int64_t longest[VL_SPLITS];   /* the place in `members` of the greatest `length` */
    /* They cover the training members in their order, and are shuffled in windows of about `window_bytes`.
     * There are none if all members are shuffled at once. */
    VL_LIST(vl_member_block) blocks;
    int64_t window_bytes;
} vl_index;

uint64_t vl_index_plan_hash(const vl_index *index); /* for the summary */

/* Appends the index with a version and a checksum. The reader refuses other versions and any damage. */
void vl_index_write(const vl_index *index, vl_buffer *out);
vl_status vl_index_read(const void *bytes, size_t size, vl_index *out, vl_error *err);
void vl_index_free(vl_index *index); /* and zeroes it */
