#include "prep/video/ffmpeg/decoder.h"

#include <string.h>

vl_status vl_video_decoder_open(vl_video_decoder *decoder, const AVCodecParameters *stream, vl_error *err)
{
    *decoder = (vl_video_decoder){0};
    if (stream->codec_id == AV_CODEC_ID_NONE)
        return vl_fail(err, VL_BAD_DATA, "the video's codec is unknown");
    const AVCodec *codec = avcodec_find_decoder(stream->codec_id);
    if (!codec)
        return vl_fail(err, VL_FAILED, "this host's FFmpeg has no decoder for %s",
                       avcodec_get_name(stream->codec_id));
    decoder->codec = avcodec_alloc_context3(codec);
    decoder->frame = av_frame_alloc();
    decoder->converted = av_frame_alloc();
    VL_ASSERT(decoder->codec && decoder->frame && decoder->converted);
    int result = avcodec_parameters_to_context(decoder->codec, stream);
    decoder->codec->thread_count = 1;
    decoder->codec->flags |= AV_CODEC_FLAG_BITEXACT; /* no shortcuts that depend on the CPU */
    decoder->codec->max_pixels = VL_IMAGE_MAX_PIXELS;
    if (result >= 0)
        result = avcodec_open2(decoder->codec, codec, NULL);
    if (result < 0)
        return vl_fail(err, VL_BAD_DATA, "cannot decode %s: %s", codec->name, av_err2str(result));
    return VL_OK;
}

void vl_video_decoder_close(vl_video_decoder *decoder)
{
    avcodec_free_context(&decoder->codec);
    av_frame_free(&decoder->frame);
    av_frame_free(&decoder->converted);
    sws_freeContext(decoder->converter);
}

int vl_video_decoder_send(vl_video_decoder *decoder, AVPacket *packet, int64_t number)
{
    if (packet) {
        packet->pts = number;
        packet->dts = AV_NOPTS_VALUE;
    }
    return avcodec_send_packet(decoder->codec, packet);
}

int vl_video_decoder_receive(vl_video_decoder *decoder)
{
    return avcodec_receive_frame(decoder->codec, decoder->frame);
}

/* Left alone, swscale takes every frame for BT.601, and knows full range only from some pixel formats. */
static void set_colours(struct SwsContext *converter, vl_frame_kind kind)
{
    int *from, *to, from_is_full, to_is_full, brightness, contrast, saturation;
    if (sws_getColorspaceDetails(converter, &from, &from_is_full, &to, &to_is_full, &brightness, &contrast,
                                 &saturation) < 0)
        return;
    const int *matrix = sws_getCoefficients(kind.colour_space);
    sws_setColorspaceDetails(converter, matrix, from_is_full || kind.colour_range == AVCOL_RANGE_JPEG, matrix,
                             to_is_full, brightness, contrast, saturation);
}

static vl_status prepare_converter(vl_video_decoder *self, vl_frame_kind kind, enum AVPixelFormat format,
                                   vl_error *err)
{
    enum { ROW_ALIGNMENT = 64 }; /* swscale's vector code writes past the last pixel of a row */
    sws_freeContext(self->converter);
    self->kind = kind;
    self->converter = sws_getContext(kind.width, kind.height, kind.format, kind.width, kind.height, format,
                                     SWS_BILINEAR, NULL, NULL, NULL);
    if (!self->converter)
        return vl_fail(err, VL_BAD_DATA, "cannot convert its pixel format to RGB");
    set_colours(self->converter, kind);
    av_frame_unref(self->converted);
    self->converted->width = kind.width;
    self->converted->height = kind.height;
    self->converted->format = format;
    if (av_frame_get_buffer(self->converted, ROW_ALIGNMENT) < 0)
        return vl_fail(err, VL_FAILED, "no memory for a frame of %dx%d", kind.width, kind.height);
    return VL_OK;
}

vl_status vl_video_decoder_convert(vl_video_decoder *decoder, enum AVPixelFormat format, vl_error *err)
{
    const AVFrame *from = decoder->frame;
    AVFrame *to = decoder->converted;
    vl_frame_kind kind = {from->width, from->height, from->format, from->colorspace, from->color_range};
    if (!decoder->converter || !to->data[0] || memcmp(&kind, &decoder->kind, sizeof kind) != 0)
        VL_TRY(prepare_converter(decoder, kind, format, err));
    if (sws_scale(decoder->converter, (const uint8_t *const *)from->data, from->linesize, 0, from->height,
                  to->data, to->linesize) < 0)
        return vl_fail(err, VL_BAD_DATA, "cannot convert a frame to RGB");
    return VL_OK;
}
