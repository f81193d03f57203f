/* What a sample says of its record beside its tokens; shared/data/sample.h has the form. */
#pragma once

#include "prep/samples/draft.h"

/* The caller frees the text. A draft that failed is not `whole`, and gives only its id. */
char *vl_draft_annotate(const vl_data_options *options, const vl_draft *draft, bool whole);
