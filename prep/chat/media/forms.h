/* The table of media forms. */
#pragma once

#include "prep/chat/sequence/writing.h"

extern const vl_media_form vl_qwen_media, vl_qwen_stamped_media, vl_qwen_bare_stamped_media,
    vl_mplug_owl_media, vl_tile_media;

vl_status vl_media_form_find(const char *name, const vl_media_form **out, vl_error *err);
