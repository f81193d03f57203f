/* A tokenizer for a model with random weights. It has the family's format, size and special tokens, and its
 * other tokens are the bytes and then every run of small letters, shortest first. */
#pragma once

#include "shared/model/config.h"

/* Writes the tokenizer's files, and the chat template if the family has one. */
vl_status vl_letters_tokenizer_write(const vl_model_config *config, const char *folder, vl_error *err);

const char *vl_family_chat_template(vl_family_id family); /* in Jinja, without tools; NULL if it has none */
