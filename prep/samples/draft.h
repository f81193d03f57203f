/* A draft: a sample with everything but its pixels. The index measures drafts, and preparing a record
 * finishes one, so the two cannot disagree. */
#pragma once

#include "prep/index/index.h"
#include "prep/records/records.h"
#include "prep/samples/objects.h"
#include "prep/samples/processor.h"
#include "prep/samples/timelines.h"
#include "shared/base/random.h"

/* Where a medium's pixels will come from. */
typedef struct {
    vl_sources sources;
    vl_timeline timeline;       /* of a video file */
    vl_buffer file;             /* of a picture, if the draft will be finished or has boxes on it */
    vl_augment_rule augmenting; /* the flags', as far as the picture's boxes allow */
} vl_medium_origin;

/* Start from {0}, and read the record into `conversation`. */
typedef struct {
    vl_conversation conversation;
    vl_fitted_medium *media; /* these two: one for each of the conversation's media */
    vl_medium_origin *origins;
    vl_sequence sequence;
    int32_t rejected_tokens; /* at its end, if it is of a pair; see pair.h */
    bool will_be_finished;   /* set it before writing, so that each picture's file is read only once */
    bool is_augmented;       /* likewise, with the key of its random choices */
    uint64_t key;
    vl_marked_regions
        regions; /* its boxes and points, in shares of the sides of the pictures as they are seen */
    /* Its boxes move with the draw. Unless it will be finished, it has the most tokens that any draw gives.
     */
    bool length_varies;
    bool was_truncated;
    vl_skip_kind refusal; /* of which kind the error is, if writing gave VL_BAD_DATA */
} vl_draft;

static inline uint64_t vl_draft_key_of(const vl_draft *draft, int32_t medium)
{
    return vl_random(draft->key, (uint64_t)medium);
}

/* What drafts are made with. Shared by all threads. */
typedef struct {
    vl_records records;
    vl_processor processor;
    vl_timelines *timelines;
    bool stops_at_bad_records; /* so an index of nothing else need not be finished */
} vl_workshop;

/* Sizes the media from their headers, writes the tokens, and applies the length limit. */
vl_status vl_draft_write(const vl_workshop *workshop, int64_t record, vl_draft *draft, vl_error *err);

/* All but the class number. */
vl_record_size vl_draft_size(const vl_processor *processor, const vl_draft *draft);

/* Decodes the media and fills the sample's tokens, positions and media; on failure it fills nothing. */
vl_status vl_draft_finish(const vl_processor *processor, const vl_draft *draft, vl_sample *sample,
                          vl_error *err);
void vl_draft_free(vl_draft *draft);

/* Tells a lost file from a lost folder, such as a mount that has dropped. For a draft that has failed with
 * `err`. True if the folder of one of its media is gone or empty, and then the message says so. */
bool vl_draft_misses_folder(const vl_draft *draft, vl_error *err);
