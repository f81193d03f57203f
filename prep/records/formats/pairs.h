/* Preference pairs, as TRL, LLaMA-Factory and ms-swift write them. */
#pragma once

#include "prep/records/formats/shapes.h"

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
