/* The members of vl_video_module. */
#pragma once

#include "prep/video/module.h"

vl_status vl_ffmpeg_scan(const vl_video_input *input, vl_timeline *timeline, vl_error *err);
vl_status vl_ffmpeg_decode(const vl_video_input *input, const vl_timeline *timeline, const vl_clip *clip,
                           vl_frame_taker *take, void *context, vl_error *err);
vl_status vl_ffmpeg_decode_picture(const char *codec, const uint8_t *bytes, size_t size, vl_extent extent,
                                   uint8_t *rgba, vl_error *err);
