#include "prep/video/ffmpeg/demuxer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { IO_BUFFER_BYTES = 64 * VL_KIB };

/* Not among them: playlists and scripts (HLS, DASH, concat), whose purpose is to name other files. */
static const char CONTAINERS[] = "mov,matroska,avi,flv,mpegts,mpeg,asf,gif,ogg,mxf,nut,yuv4mpegpipe,apng";

static int read_input(void *context, uint8_t *bytes, int wanted)
{
    vl_demuxer *self = context;
    int64_t count = VL_MIN(wanted, self->input->size - self->offset);
    if (count <= 0)
        return AVERROR_EOF;
    if (self->input->fd < 0)
        memcpy(bytes, self->input->bytes + self->offset, (size_t)count);
    else
        count = TEMP_FAILURE_RETRY(pread(self->input->fd, bytes, (size_t)count, self->offset));
    if (count < 0)
        self->read_errno = errno;
    if (count <= 0)
        return AVERROR_EOF;
    self->offset += count;
    return (int)count;
}

/* libavformat turns relative seeks into absolute ones. */
static int64_t seek_input(void *context, int64_t offset, int whence)
{
    vl_demuxer *self = context;
    if (whence & AVSEEK_SIZE)
        return self->input->size;
    if ((whence & ~AVSEEK_FORCE) != SEEK_SET || offset < 0)
        return AVERROR(EINVAL);
    self->offset = offset;
    return offset;
}

static int refuse_to_open(AVFormatContext *container, AVIOContext **io, const char *address, int flags,
                          AVDictionary **options)
{
    (void)container;
    (void)io;
    (void)address;
    (void)flags;
    (void)options;
    return AVERROR(EPERM);
}

static vl_status open_container(vl_demuxer *self, vl_error *err)
{
    uint8_t *buffer = av_malloc(IO_BUFFER_BYTES);
    self->io = avio_alloc_context(buffer, IO_BUFFER_BYTES, 0, self, read_input, NULL, seek_input);
    self->container = avformat_alloc_context();
    self->packet = av_packet_alloc();
    VL_ASSERT(buffer && self->io && self->container && self->packet);
    self->container->pb = self->io;
    self->container->flags |= AVFMT_FLAG_CUSTOM_IO;
    self->container->io_open = refuse_to_open;
    self->container->format_whitelist = av_strdup(CONTAINERS);
    self->container->protocol_whitelist = av_strdup("none");
    VL_ASSERT(self->container->format_whitelist && self->container->protocol_whitelist);
    if (self->input->size == 0)
        return vl_fail(err, VL_BAD_DATA, "the file is empty");
    if (avformat_open_input(&self->container, "", NULL, NULL) < 0 ||
        avformat_find_stream_info(self->container, NULL) < 0)
        return vl_fail(err, VL_BAD_DATA,
                       "cut off, damaged, or not an MP4, MOV, MKV, WebM, AVI, FLV, MPEG, WMV, Ogg, MXF, NUT, "
                       "Y4M, GIF or APNG video");
    return VL_OK;
}

static vl_status choose_stream(vl_demuxer *self, vl_error *err)
{
    for (unsigned i = 0; i < self->container->nb_streams; i++) {
        AVStream *stream = self->container->streams[i];
        bool is_cover = stream->disposition & AV_DISPOSITION_ATTACHED_PIC;
        if (!self->stream && stream->codecpar->codec_type == AVMEDIA_TYPE_VIDEO && !is_cover)
            self->stream = stream;
        else
            stream->discard = AVDISCARD_ALL;
    }
    return self->stream ? VL_OK : vl_fail(err, VL_BAD_DATA, "the file has no video stream");
}

vl_status vl_demuxer_open(vl_demuxer *demuxer, const vl_video_input *input, vl_error *err)
{
    *demuxer = (vl_demuxer){input};
    VL_TRY(open_container(demuxer, err));
    return choose_stream(demuxer, err);
}

void vl_demuxer_close(vl_demuxer *demuxer)
{
    av_packet_free(&demuxer->packet);
    avformat_close_input(&demuxer->container);
    if (demuxer->io)
        av_freep(&demuxer->io->buffer);
    avio_context_free(&demuxer->io);
}

vl_status vl_demuxer_rewind(vl_demuxer *demuxer, vl_error *err)
{
    VL_TRY(vl_demuxer_verdict(demuxer, VL_OK, err));
    vl_demuxer_close(demuxer);
    return vl_demuxer_open(demuxer, demuxer->input, err);
}

bool vl_demuxer_next(vl_demuxer *demuxer)
{
    for (;;) {
        av_packet_unref(demuxer->packet);
        if (av_read_frame(demuxer->container, demuxer->packet) < 0)
            return false;
        if (demuxer->packet->stream_index == demuxer->stream->index && demuxer->packet->size > 0)
            return true;
    }
}

vl_status vl_demuxer_verdict(const vl_demuxer *demuxer, vl_status status, vl_error *err)
{
    return demuxer->read_errno ? vl_fail(err, VL_IO, "cannot read: %s", strerror(demuxer->read_errno))
                               : status;
}

static const int32_t *display_matrix(const AVStream *stream)
{
#if LIBAVFORMAT_VERSION_INT >= AV_VERSION_INT(60, 15, 100)
    const AVPacketSideData *found = av_packet_side_data_get(
        stream->codecpar->coded_side_data, stream->codecpar->nb_coded_side_data, AV_PKT_DATA_DISPLAYMATRIX);
    size_t size = found ? found->size : 0;
    const uint8_t *matrix = found ? found->data : NULL;
#else
    size_t size = 0;
    const uint8_t *matrix = av_stream_get_side_data(stream, AV_PKT_DATA_DISPLAYMATRIX, &size);
#endif
    return size >= 9 * sizeof(int32_t) ? (const int32_t *)matrix : NULL;
}

/* The matrix shows the pixel (x, y) at (a x + c y, b x + d y). Other angles go to the nearest quarter turn.
 */
vl_orientation vl_demuxer_orientation(const vl_demuxer *demuxer)
{
    const int32_t *matrix = display_matrix(demuxer->stream);
    if (!matrix)
        return VL_ORIENT_KEEP;
    int64_t a = matrix[0], b = matrix[1], c = matrix[3], d = matrix[4];
    if (llabs(a) >= llabs(b))
        return a >= 0 ? (d >= 0 ? VL_ORIENT_KEEP : VL_ORIENT_MIRROR_DOWN)
                      : (d >= 0 ? VL_ORIENT_MIRROR : VL_ORIENT_TURN_HALF);
    return b >= 0 ? (c >= 0 ? VL_ORIENT_TRANSPOSE : VL_ORIENT_TURN_RIGHT)
                  : (c >= 0 ? VL_ORIENT_TURN_LEFT : VL_ORIENT_TRANSVERSE);
}
