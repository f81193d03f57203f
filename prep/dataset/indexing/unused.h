/* Counts the fields that the reader passed over, so that none is ignored without a word. */
#pragma once

#include "prep/records/records.h"
#include "shared/data/summary.h"

/* `counts` is an object from a field's name to its records. */
void vl_unused_add(json_t *counts, const vl_strings *names);

/* Notes them in the summary, and warns of the names in --columns that no record has. */
void vl_unused_describe(json_t *counts, const vl_records *records, vl_summary *summary);
