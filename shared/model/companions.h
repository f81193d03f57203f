/* The files that go with a model's weights: configuration, processor, tokenizer and chat template. A run
 * keeps them in memory from its start, so that what it writes does not depend on what becomes of their
 * folders. */
#pragma once

#include "shared/base/memory.h"
#include "shared/model/documents.h"

typedef struct {
    const char *name; /* one of vl_text_files */
    vl_buffer content;
} vl_text_file;

/* Owns everything. Start from {0}. */
typedef struct {
    vl_model_documents documents;
    VL_LIST(vl_text_file) texts;
    /* With the adapter and without it. NULL where there is none. */
    char *chat_template, *base_template;
    bool hold_template; /* the texts as they are give `chat_template` to transformers */
} vl_companions;

/* An adapter's files go first, and the model's supply what it lacks. `adapter` may be NULL. Free the result
 * after a failure too. */
vl_status vl_companions_read(const char *folder, const char *adapter, vl_companions *out, vl_error *err);
void vl_companions_free(vl_companions *companions);
