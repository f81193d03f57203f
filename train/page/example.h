/* What a page shows of one sample, as JSON. */
#pragma once

#include "shared/data/sample.h"
#include "shared/model/family.h"

/* A new object of its place, id and question, and small copies of its pictures. */
json_t *vl_example_of(const vl_family *family, const vl_sample *sample, const json_t *annotation);
/* One of several answers that are shown side by side. Takes `text` over. */
void vl_example_add_answer(json_t *example, const char *title, json_t *text, double reward);
