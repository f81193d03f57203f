/* What comes before BPE in tokenizer.json: normalisation, and the pre-tokenizer, whose steps cut a text into
 * the words within which BPE merges. Each step cuts the pieces that the one before it left. */
#pragma once

#include "shared/base/memory.h"
#include "shared/files/json.h"

typedef struct vl_pre_tokenizer vl_pre_tokenizer;

/* Appends the steps' patterns to `rules`. */
vl_status vl_pre_tokenizer_open(const json_t *description, vl_buffer *rules, vl_pre_tokenizer **out,
                                vl_error *err);
void vl_pre_tokenizer_close(vl_pre_tokenizer *self); /* NULL is fine */

typedef void vl_word_taker(void *context, const char *word, size_t size);

/* Hands over the words of a valid UTF-8 text in their order. None is empty, and no byte is left out. */
vl_status vl_pre_tokenize(const vl_pre_tokenizer *self, const char *text, size_t size, vl_word_taker *take,
                          void *context, vl_error *err);

/* Unicode's normalisation form C. Takes valid UTF-8, and returns a copy to free, whose size it stores. */
char *vl_nfc(const char *text, size_t *size);
