/* A chat writer: one model's template and media form, with the ids of their framing tokens. */
#pragma once

#include "prep/chat/built_in/template.h"
#include "prep/chat/jinja/habits.h"
#include "shared/data/summary.h"

typedef struct {
    const vl_data_options *options;
    const vl_model_config *config;
    const vl_tokenizer *tokenizer;

    const vl_template *template; /* the built-in one that is named or is the family's, or NULL */
    const vl_media_form *media_form;
    vl_framing framing; /* the built-in template's, then the form's, then all others */
    size_t first_media_token;
    vl_phrases phrases;

    char *jinja; /* the Jinja template in force; if NULL, the rest is zero */
    vl_chat_template own;
    vl_chat_habits habits;
    bool is_standard, uses_built_in; /* see opening.c */
} vl_chat_writer;

/* Set the first three fields, whose objects must outlast the writer, and zero the rest. `adapter` may be
 * NULL. Puts its fingerprint fields and warnings into the summary. Close the writer even if this fails. */
vl_status vl_chat_writer_open(vl_chat_writer *writer, const char *folder, const char *adapter,
                              vl_summary *summary, vl_error *err);
void vl_chat_writer_close(vl_chat_writer *writer);

/* What else an index depends on, beside the fingerprint. */
void vl_chat_append_key(const vl_chat_writer *writer, vl_buffer *key);

/* For an index: warns that `records` records have the notice, of which the first is at `place`. */
void vl_chat_report(const vl_chat_writer *writer, vl_notice notice, int64_t records, const char *place,
                    vl_summary *summary);
/* Gives the summary its template, once the index is there: chats that are written alike share an index. */
void vl_chat_complete_summary(const vl_chat_writer *writer, vl_summary *summary);

/* Fills and finishes a zeroed sequence. `media` has one for each of the conversation's. Safe from any thread.
 */
vl_status vl_chat_write(const vl_chat_writer *writer, const vl_conversation *conversation,
                        const vl_fitted_medium *media, vl_sequence *sequence, vl_error *err);

static inline vl_writing vl_chat_writing(const vl_chat_writer *writer, const vl_conversation *conversation,
                                         const vl_fitted_medium *media)
{
    return (vl_writing){.template = writer->template,
                        .media_form = writer->media_form,
                        .options = writer->options,
                        .config = writer->config,
                        .framing = writer->framing.ids.items,
                        .media_framing = writer->framing.ids.items + writer->first_media_token,
                        .conversation = conversation,
                        .media = media};
}
