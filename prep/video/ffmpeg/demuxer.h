/* The packets of a file's video stream. FFmpeg sees nothing but the input's bytes: it gets no file name, may
 * use only containers that hold their own data, and is refused whatever else it asks to open. */
#pragma once

#include "prep/video/module.h"

#include <libavformat/avformat.h>

/* Must not move while open. */
typedef struct {
    const vl_video_input *input;
    int64_t offset;
    int read_errno; /* not 0 once the host has failed a read */
    AVIOContext *io;
    AVFormatContext *container;
    AVStream *stream;
    AVPacket *packet;
} vl_demuxer;

/* Close it also after a failure. */
vl_status vl_demuxer_open(vl_demuxer *demuxer, const vl_video_input *input, vl_error *err);
void vl_demuxer_close(vl_demuxer *demuxer);
vl_status vl_demuxer_rewind(vl_demuxer *demuxer, vl_error *err);

/* Fills `packet`. False where the data ends, whatever the header promised. */
bool vl_demuxer_next(vl_demuxer *demuxer);
/* `status`, unless a read failed: then VL_IO, since any other outcome may be a consequence. */
vl_status vl_demuxer_verdict(const vl_demuxer *demuxer, vl_status status, vl_error *err);

vl_orientation vl_demuxer_orientation(const vl_demuxer *demuxer);
