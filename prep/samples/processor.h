/* A processor: all that is fixed about turning conversations into samples for one model. */
#pragma once

#include "prep/chat/writer.h"
#include "prep/samples/pixels/rule.h"

/* Points into itself, so it must not be moved. */
typedef struct {
    const vl_data_options *options;
    vl_model_config config;
    vl_tokenizer *tokenizer;
    int32_t embedded_tokens; /* how many of the tokenizer's the model has a row for */
    vl_chat_writer chat;
    vl_sizing sizing;
    vl_strings head_labels; /* the names of the classes that the checkpoint was trained on, if it has any */
} vl_processor;

/* Also puts what it knows into the summary: fingerprint fields, added tokens, limits and warnings. Call
 * vl_processor_close() even if it fails. */
vl_status vl_processor_open(const vl_settings *settings, vl_processor *processor, vl_summary *summary,
                            vl_error *err);
void vl_processor_close(vl_processor *processor);
