/* A folder's byte-level tokenizer as transformers 5.17 builds it, in the form of tokenizer.json. */
#pragma once

#include "shared/files/json.h"

/* Reads tokenizer.json, or else vocab.json, merges.txt and the lists of added tokens. `settings` is the
 * content of tokenizer_config.json, or NULL. The description is the caller's; `source` names its files. */
vl_status vl_tokenizer_describe(const char *folder, const json_t *settings, json_t **description,
                                const char **source, vl_error *err);

/* Parts of such a description, which are the caller's. */
json_t *vl_qwen_pre_tokenizer(void);
json_t *vl_byte_level_step(bool cuts);
