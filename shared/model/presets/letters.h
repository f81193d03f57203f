/* Tokenizers for models with random weights. Beside a family's special tokens, they have the bytes and then
 * every run of small letters, shortest first. */
#pragma once

#include "shared/text/tokenizers/description.h"

/* The content of a tokenizer.json, whose `count` special tokens have the ids from `first` on. It takes the
 * normalizer, which may be NULL, and the pre-tokenizer. */
json_t *vl_letters_byte_level(const char *const *special, int count, int32_t first, json_t *normalizer,
                              json_t *pre_tokenizer);

/* Writes Llama's tokenizer.model and tokenizer_config.json. */
vl_status vl_letters_sentencepiece_write(int32_t vocabulary, const char *folder, vl_error *err);

/* Takes `content`. */
vl_status vl_tokenizer_file_write(const char *folder, const char *name, json_t *content, vl_error *err);
