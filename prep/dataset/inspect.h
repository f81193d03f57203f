/* What the commands that look at data need beyond dataset.h. */
#pragma once

#include "prep/dataset/dataset.h"
#include "prep/samples/draft.h"

/* As vl_dataset_open(), but bad and overlong records are only listed, whatever the settings say. */
vl_status vl_dataset_open_leniently(const vl_settings *settings, vl_dataset **out, vl_error *err);

const vl_processor *vl_dataset_processor(const vl_dataset *dataset);

/* As vl_dataset_prepare(), and also fills the draft, which the caller frees even on failure. */
vl_status vl_dataset_inspect(vl_dataset *dataset, int64_t record, vl_draw draw, vl_draft *draft,
                             vl_sample *sample, vl_error *err);
