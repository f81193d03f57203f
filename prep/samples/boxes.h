/* Boxes and points. Those of a record's "objects" are written in the family's frame and syntax, and follow
 * what is done to their picture. Those that its text spells out are never changed, so their pictures are not
 * moved. */
#pragma once

#include "prep/samples/draft.h"

vl_status vl_boxes_check_options(const vl_data_options *options, vl_error *err);

/* For a draft whose media are fitted, and whose tokens are not yet written. Fills the marks, lists the
 * draft's `regions`, and narrows each picture's augmentation. `notices` gets a bit for each vl_notice. */
vl_status vl_boxes_write(const vl_processor *processor, vl_draft *draft, uint32_t *notices, vl_error *err);
