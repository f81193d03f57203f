/* Phrases: texts that stand between two breaks in every sample, such as a heading or the system turn. They
 * are tokenized once. */
#pragma once

#include "shared/text/tokenizer.h"

typedef struct {
    vl_buffer text;
    vl_tokens ids;
} vl_tokenized_phrase;

/* Start from {0}. */
typedef VL_LIST(vl_tokenized_phrase) vl_phrases;

void vl_phrases_add(vl_phrases *phrases, const vl_buffer *text, const int32_t *ids, size_t count);
/* If the text is one of them, appends its ids and returns true. `phrases` may be NULL. */
bool vl_phrases_encode(const vl_phrases *phrases, const vl_buffer *text, vl_tokens *ids);
void vl_phrases_free(vl_phrases *phrases);
