/* The pieces of Qwen's chat format, for its own templates and for those that vary it. */
#pragma once

#include "prep/chat/template.h"

/* A template that uses these functions starts its framing tokens with VL_QWEN_FRAMING. */
#define VL_QWEN_FRAMING \
    "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
enum {
    VL_TURN_START,
    VL_TURN_END,
    VL_VISION_START,
    VL_VISION_END,
    VL_IMAGE_PAD,
    VL_VIDEO_PAD,
    VL_QWEN_TOKENS
};

#define VL_QWEN_SYSTEM "You are a helpful assistant."

void vl_qwen_begin_turn(const vl_writing *writing, vl_sequence *sequence, const char *role);
void vl_qwen_end_turn(const vl_writing *writing, vl_sequence *sequence);
enum { VL_QWEN_TURN_END_TOKENS = 2 };
/* Ends the sequence where an answer would start. */
void vl_qwen_open_prompt(const vl_writing *writing, vl_sequence *sequence);

/* The tokens that a medium of this shape fills, with Qwen2-VL's or Qwen2.5-VL's step in time. */
vl_token_grid vl_qwen_grid(const vl_writing *writing, int32_t source, const vl_medium *shape);
/* <|vision_start|>, the grid's pads and <|vision_end|>. */
void vl_qwen_framed_grid(const vl_writing *writing, vl_sequence *sequence, bool is_video, vl_token_grid grid);
/* All of one of the conversation's media, as a single grid. */
void vl_qwen_medium(const vl_writing *writing, vl_sequence *sequence, int32_t source);
