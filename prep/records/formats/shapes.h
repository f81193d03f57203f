/* The shapes in which data sets hold a chat, and the way from each to a list of messages. */
#pragma once

#include "prep/records/reader.h"

/* A record that is being read. */
typedef struct {
    const vl_data_options *options;
    vl_conversation *conversation;
    json_t *unread;   /* the record's fields that nothing has taken yet */
    bool is_exchange; /* it has a question, and no list of messages */
    bool is_pair;     /* other fields hold its answers */
} vl_shaping;

/* Marks the field as used, and gives its value, or NULL. */
json_t *vl_take_field(vl_shaping *shaping, const char *name);

/* Parses the fields that need structure but hold it as JSON text, as tables often do. */
void vl_parse_nested_fields(json_t *record);

/* Gives the record's messages, which the conversation holds, and sets its references. */
vl_status vl_shape_messages(vl_shaping *shaping, json_t **messages, vl_error *err);
