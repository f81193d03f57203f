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
} vl_reader;

/* Close it also after a failure. */
vl_status vl_reader_open(vl_reader *reader, const vl_video_input *input, vl_error *err);
void vl_reader_close(vl_reader *reader);
vl_status vl_reader_rewind(vl_reader *reader, vl_error *err);

/* Fills `packet`. False where the data ends, whatever the header promised. */
bool vl_reader_next(vl_reader *reader);
/* `status`, unless a read failed: then VL_IO, since any other outcome may be a consequence. */
vl_status vl_reader_verdict(const vl_reader *reader, vl_status status, vl_error *err);

vl_orientation vl_reader_orientation(const vl_reader *reader);
