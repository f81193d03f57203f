/* A data set: the user's files, indexed, from which any record can be made a sample. */
#pragma once

#include "prep/index/index.h"
#include "prep/samples/draft.h"

typedef struct vl_dataset vl_dataset;

/* The occasion on which a record is prepared. Only random augmentation depends on it. */
typedef struct {
    vl_split split;
    uint64_t seed;
    int64_t epoch;
} vl_draw;

/* Reads the model's tokenizer and settings, and loads the index or builds it. Fails on a bad record,
 * unless the settings say to skip it. `settings` must outlive the data set. */
vl_status vl_dataset_open(const vl_settings *settings, vl_dataset **out, vl_error *err);
void vl_dataset_close(vl_dataset *dataset); /* NULL is fine */

const vl_index *vl_dataset_index(const vl_dataset *dataset); /* with the summary; the data set's own */

/* Fills `sample`, which the caller frees. Safe from any thread. A record that turns out to be bad is no
 * failure: its sample has a `fault` and no tokens. Otherwise the sample has the size that the index gives, or
 * fewer tokens if it has boxes that move. VL_IO is worth a retry; VL_FAILED means that a file has changed, or
 * a folder is lost, since it was indexed.
 */
vl_status vl_dataset_prepare(vl_dataset *dataset, int64_t record, vl_draw draw, vl_sample *sample,
                             vl_error *err);

/* For the cache. */

/* What the record's sample would have as its `media_hash` now. Decodes nothing. */
vl_status vl_dataset_media_hash(vl_dataset *dataset, int64_t record, uint32_t *hash, vl_error *err);
/* The media files' stamps, which are kept only if the settings name a cache. */
const vl_buffer *vl_dataset_stamps(const vl_dataset *dataset);
/* The bytes of pixels in all usable records, each counted once. */
int64_t vl_dataset_pixel_bytes(const vl_dataset *dataset);

/* For the commands that look at data. */

/* As vl_dataset_open(), but bad and overlong records are only listed, whatever the settings say. */
vl_status vl_dataset_open_leniently(const vl_settings *settings, vl_dataset **out, vl_error *err);

const vl_processor *vl_dataset_processor(const vl_dataset *dataset);

/* As vl_dataset_prepare(), and also fills the draft, which the caller frees even on failure. */
vl_status vl_dataset_inspect(vl_dataset *dataset, int64_t record, vl_draw draw, vl_draft *draft,
                             vl_sample *sample, vl_error *err);
