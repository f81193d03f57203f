/* The members of vl_video_module and vl_picture_module. */
#pragma once

#include "prep/image/formats/module.h"
#include "prep/video/module.h"

vl_status vl_ffmpeg_scan(const vl_video_input *input, vl_timeline *timeline, vl_error *err);
vl_status vl_ffmpeg_decode(const vl_video_input *input, const vl_timeline *timeline, const vl_clip *clip,
                           vl_frame_taker *take, void *context, vl_error *err);
vl_status vl_ffmpeg_decode_picture(vl_bytes file, const vl_image_header *header, vl_raster *raster,
                                   vl_error *err);
