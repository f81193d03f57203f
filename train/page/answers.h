/* The part of a page that shows an evaluation's scores and its worst answers. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>

#define VL_REVIEW_FILE "eval_answers.json"
#define VL_TRAINED_ANSWERS_FILE "train_answers.json"

extern const char VL_ANSWERS_STYLE[];

/* `review` is what vl_score_split() gave, or what a file holds of it; nothing in it is trusted. */
void vl_answers_append(vl_buffer *page, json_t *review);
/* The same for some of a training step's prompts, each with two of its answers. */
void vl_trained_answers_append(vl_buffer *page, json_t *review);
/* A page with nothing else. */
vl_status vl_answers_write_page(const char *path, const char *model, json_t *review, vl_error *err);
