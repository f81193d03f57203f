/* The border to libvltune-video.so, which holds all code that calls FFmpeg. Its messages do not name the
 * file. */
#pragma once

#include "prep/video/video.h"

enum { VL_VIDEO_MODULE_VERSION = 2 }; /* raise it with any change to the types below or in video.h */

/* All that FFmpeg may read: an open file, or else bytes. */
typedef struct {
    int fd; /* or -1 */
    const uint8_t *bytes;
    int64_t size;
} vl_video_input;

/* A frame as RGB, lent for the length of a call. */
typedef struct {
    int64_t number;
    vl_extent size; /* as stored, which may change within a stream */
    vl_orientation orientation;
    const uint8_t *pixels;
    size_t stride;
} vl_video_frame;

typedef void vl_frame_taker(void *context, const vl_video_frame *frame);

typedef struct {
    int version;
    /* The caller frees the timeline, also after a failure. */
    vl_status (*scan)(const vl_video_input *input, vl_timeline *timeline, vl_error *err);
    /* Hands over each of the clip's frames once. */
    vl_status (*decode)(const vl_video_input *input, const vl_timeline *timeline, const vl_clip *clip,
                        vl_frame_taker *take, void *context, vl_error *err);
} vl_video_module;

/* The module's symbol for video. It is also a picture module, for GIF and BMP. */
const vl_video_module *vl_video_module_start(void);
