/* The published models' sizes, and a tiny model of each family, without their files. */
#pragma once

#include "shared/model/family.h"
#include "shared/text/tokenizers/description.h"

/* `name` is such as "qwen2-vl-2b" or "qwen3-vl-tiny"; the error for any other lists them all. */
vl_status vl_preset_config(const char *name, vl_model_config *config, vl_error *err);

/* The preset's files in the published layout, and what they say. A layer count of 0 keeps the preset's. */
vl_status vl_preset_documents(const char *name, int32_t decoder_layers, int32_t tower_layers,
                              vl_model_documents *documents, vl_model_config *config, vl_error *err);

/* The rest is for families, to make those files. */

enum { VL_TINY_VOCABULARY = 1024 };

static inline bool vl_preset_is_tiny(const vl_preset *preset)
{
    return preset->vocabulary == VL_TINY_VOCABULARY;
}

/* Adds the entries of `more`, which it takes, and returns `object`. */
json_t *vl_with_entries(json_t *object, json_t *more);

json_t *vl_stack_entries(const vl_stack_sizes *sizes);
json_t *vl_decoder_entries(const vl_preset *preset, int max_positions, int begin, int end);
/* `architecture` is transformers' class without "ForConditionalGeneration". */
json_t *vl_root_entries(const vl_preset *preset, const char *model_type, const char *architecture);

/* Tokenizers for models with random weights. Beside a family's special tokens, they have the bytes and then
 * every run of small letters, shortest first. */

/* The content of a tokenizer.json, whose `count` special tokens have the ids from `first` on. It takes the
 * normalizer, which may be NULL, and the pre-tokenizer. */
json_t *vl_letters_byte_level(const char *const *special, int count, int32_t first, json_t *normalizer,
                              json_t *pre_tokenizer);

/* Writes Llama's tokenizer.model and tokenizer_config.json. */
vl_status vl_letters_sentencepiece_write(int32_t vocabulary, const char *folder, vl_error *err);

/* Takes `content`. */
vl_status vl_tokenizer_file_write(const char *folder, const char *name, json_t *content, vl_error *err);
