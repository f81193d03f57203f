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
