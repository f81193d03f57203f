/* What a model's folder says about chats: its Jinja template, and the special tokens that a template may
 * name. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>

/* The template that transformers' processor takes: that of processor_config.json, chat_template.json or
 * chat_template.jinja, in this order; or else the tokenizer's. It is the caller's, and NULL if there is none.
 */
vl_status vl_chat_template_read(const char *folder, char **text, vl_error *err);
/* Of one file: its text, or the "chat_template" of a file whose name ends in ".json". */
vl_status vl_chat_template_file_read(const char *path, char **text, vl_error *err);
/* Warns if chat_template.json hides a chat_template.jinja that differs. */
void vl_chat_templates_compare(const char *folder, vl_strings *warnings);

/* A new object such as {"eos_token": "<|im_end|>"}, even on failure. */
vl_status vl_special_tokens_read(const char *folder, json_t **out, vl_error *err);
