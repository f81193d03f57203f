/* Framing tokens: those that frame turns and media. Only a template's own text can write one; inside a
 * record's text they stay plain text. */
#pragma once

#include "shared/text/tokenizer.h"

/* Start from {0}. */
typedef struct {
    vl_tokens ids;
    vl_strings texts; /* one for each id */
    bool starts[256]; /* whether a text starts with that byte */
} vl_framing;

/* Appends the token. Returns false if the tokenizer lacks it. */
bool vl_framing_add(vl_framing *framing, const vl_tokenizer *tokenizer, const char *text);

/* The first token in the text, and of those that start there the longest. */
typedef struct {
    size_t at, size; /* the text's size and 0 if there is none */
    int32_t id;
} vl_framing_match;

vl_framing_match vl_framing_search(const vl_framing *framing, const char *text, size_t size);
void vl_framing_free(vl_framing *framing);

/* Phrases: texts that stand between two breaks in every sample, such as a heading or the system turn. They
 * are tokenized once. */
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
