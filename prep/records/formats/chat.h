/* The parts of the chat reader, each in a file of its own. */
#pragma once

#include "prep/records/formats/media.h"
#include "prep/records/reader.h"

/* From a list of messages to a conversation's turns. The queues hold the pictures and the clips that the
 * record lists beside its messages. The caller finishes them. */
vl_status vl_messages_read(json_t *messages, vl_media_queue queues[2], vl_conversation *conversation,
                           vl_error *err);

/* With 0 or false, each keeps an answer from being trained. */
#define VL_LOSS_KEYS "weight", "loss", "loss_scale", "train"

bool vl_message_is_question(const json_t *message);
bool vl_message_is_answer(const json_t *message); /* or a tool call */
bool vl_messages_open_with_system(const json_t *messages);

/* The shapes in which data sets hold a chat, and the way from each to a list of messages. */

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

/* Tool declarations and calls, as OpenAI's and ShareGPT's records hold them. Each takes one object, a list of
 * them, JSON text that holds either, or NULL. They append to the array, and make it if it is NULL and there
 * is something to append. */
vl_status vl_tools_read(json_t *value, json_t **declarations, vl_error *err);
vl_status vl_tool_calls_read(json_t *value, json_t **calls, vl_error *err);

/* Preference pairs, as TRL, LLaMA-Factory and ms-swift write them. */

/* Lists of messages, which the conversation holds. */
typedef struct {
    json_t *prompt, *chosen, *rejected;
} vl_pair_messages;

/* Takes the fields that hold the two answers, as far as the record has them, and says so in `is_pair`. */
vl_status vl_pair_take_answers(vl_shaping *shaping, vl_pair_messages *pair, vl_error *err);
/* Finds the prompt, within the answers or in the record's other fields, and leaves it out of the answers. */
vl_status vl_pair_find_prompt(vl_shaping *shaping, vl_pair_messages *pair, vl_error *err);
/* Adds both answers to a conversation that holds the prompt, whose own answers become context. */
vl_status vl_pair_read_answers(const vl_pair_messages *pair, vl_conversation *conversation, vl_error *err);

/* The errors for a record that fits no shape. They list its fields, and propose flags under which it would.
 * `question` and `answer` name the fields that were found for these, or are NULL. Both give VL_BAD_DATA. */
vl_status vl_propose_columns(const vl_shaping *shaping, const char *question, const char *answer,
                             vl_error *err);
vl_status vl_propose_media_columns(const vl_shaping *shaping, vl_error *err);
