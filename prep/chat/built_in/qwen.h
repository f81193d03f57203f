/* The pieces of Qwen's chat format, for its own templates and for those that vary it. */
#pragma once

#include "prep/chat/built_in/template.h"
#include "shared/families/qwen_chat.h"

/* A template that uses these functions starts its framing tokens with VL_QWEN_FRAMING. */
#define VL_QWEN_FRAMING "<|im_start|>", "<|im_end|>"
enum { VL_TURN_START, VL_TURN_END, VL_QWEN_TOKENS };

void vl_qwen_begin_turn(const vl_writing *writing, vl_sequence *sequence, const char *role);
void vl_qwen_end_turn(const vl_writing *writing, vl_sequence *sequence);
enum { VL_QWEN_TURN_END_TOKENS = 2 };
/* Ends the sequence where an answer would start. */
void vl_qwen_open_prompt(const vl_writing *writing, vl_sequence *sequence);
