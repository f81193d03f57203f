/* From a list of messages to a conversation's turns. */
#pragma once

#include "prep/records/formats/media.h"

/* The queues hold the pictures and the clips that the record lists beside its messages. The caller finishes
 * them. */
vl_status vl_messages_read(json_t *messages, vl_media_queue queues[2], vl_conversation *conversation,
                           vl_error *err);

bool vl_message_is_answer(const json_t *message); /* or a tool call */
bool vl_messages_open_with_system(const json_t *messages);
