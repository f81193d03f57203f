/* A chat writer: one model's template and media form, with the ids of their framing tokens. */
#pragma once

#include "prep/chat/built_in/template.h"
#include "shared/data/summary.h"

typedef struct {
    const vl_data_options *options;
    const vl_model_config *config;
    const vl_tokenizer *tokenizer;

    const vl_template *template;
    const vl_media_form *media_form;
    vl_framing framing; /* the template's, and then the form's */
    size_t first_media_token;
} vl_chat_writer;

/* Set the first three fields, whose objects must outlast the writer, and zero the rest. `folder` holds the
 * tokenizer. Puts its fingerprint fields and warnings into the summary. Close the writer even if this fails.
 */
vl_status vl_chat_writer_open(vl_chat_writer *writer, const char *folder, vl_summary *summary, vl_error *err);
void vl_chat_writer_close(vl_chat_writer *writer);

/* Fills and finishes a zeroed sequence. `media` has one for each of the conversation's. Safe from any thread.
 */
vl_status vl_chat_write(const vl_chat_writer *writer, const vl_conversation *conversation,
                        const vl_fitted_medium *media, vl_sequence *sequence, vl_error *err);
