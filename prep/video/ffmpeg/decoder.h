/* A decoder on the caller's thread, and the conversion of its frames to RGB. */
#pragma once

#include "prep/video/module.h"

#include <libavcodec/avcodec.h>
#include <libswscale/swscale.h>

typedef struct {
    int width, height, format, colour_space, colour_range;
} vl_frame_kind;

typedef struct {
    AVCodecContext *codec;
    AVFrame *frame;
    vl_frame_kind kind; /* the frames that the next two are made for */
    struct SwsContext *converter;
    AVFrame *converted;
} vl_video_decoder;

/* Close it also after a failure. */
vl_status vl_video_decoder_open(vl_video_decoder *decoder, const AVCodecParameters *stream, vl_error *err);
void vl_video_decoder_close(vl_video_decoder *decoder);

/* The packet's frame comes out with `number` as its pts. Both return FFmpeg's codes. */
int vl_video_decoder_send(vl_video_decoder *decoder, AVPacket *packet, int64_t number);
int vl_video_decoder_receive(vl_video_decoder *decoder); /* fills `frame` */

/* Fills `converted` from `frame`, by the frame's own colour matrix and range. */
vl_status vl_video_decoder_convert(vl_video_decoder *decoder, enum AVPixelFormat format, vl_error *err);
