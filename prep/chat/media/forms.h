/* The table of media forms. */
#pragma once

#include "prep/chat/sequence/writing.h"

extern const vl_media_form vl_qwen_media, vl_qwen_stamped_media, vl_qwen_bare_stamped_media,
    vl_mplug_owl_media, vl_tile_media;

vl_status vl_media_form_find(const char *name, const vl_media_form **out, vl_error *err);

/* The pieces of Qwen's media forms, for a template that cuts a clip into parts. The tokens that a medium of
 * this shape fills, with Qwen2-VL's or Qwen2.5-VL's step in time. */
vl_token_grid vl_qwen_grid(const vl_writing *writing, int32_t source, const vl_medium *shape);
/* <|vision_start|>, the grid's pads and <|vision_end|>. */
void vl_qwen_framed_grid(const vl_writing *writing, vl_sequence *sequence, bool is_video, vl_token_grid grid);
