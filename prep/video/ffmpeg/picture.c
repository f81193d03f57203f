/* A GIF or BMP picture goes straight to its decoder as one packet, with no container. */
#include "prep/video/ffmpeg/decoder.h"
#include "prep/video/ffmpeg/entries.h"

#include <libavutil/imgutils.h>
#include <string.h>

static int decode_file(vl_video_decoder *decoder, const uint8_t *bytes, size_t size)
{
    AVPacket *packet = av_packet_alloc();
    VL_ASSERT(packet && av_new_packet(packet, (int)size) == 0);
    memcpy(packet->data, bytes, size);
    decoder->codec->err_recognition |= AV_EF_EXPLODE;
    int result = vl_video_decoder_send(decoder, packet, 0);
    av_packet_free(&packet);
    return result < 0 ? result : vl_video_decoder_receive(decoder);
}

static vl_status decode_to_rgba(vl_video_decoder *decoder, const uint8_t *bytes, size_t size,
                                vl_extent extent, uint8_t *rgba, vl_error *err)
{
    int result = decode_file(decoder, bytes, size);
    if (result < 0)
        return vl_fail(err, VL_BAD_DATA, "the %s image is cut off, damaged or of an unsupported kind (%s)",
                       decoder->codec->codec->name, av_err2str(result));
    if (!vl_extent_equal(extent, (vl_extent){decoder->frame->height, decoder->frame->width}))
        return vl_fail(err, VL_BAD_DATA, "the image has two sizes");
    VL_TRY(vl_video_decoder_convert(decoder, AV_PIX_FMT_RGBA, err));
    av_image_copy_plane(rgba, extent.width * 4, decoder->converted->data[0], decoder->converted->linesize[0],
                        extent.width * 4, extent.height);
    return VL_OK;
}

vl_status vl_ffmpeg_decode_picture(vl_bytes file, const vl_image_header *header, vl_raster *raster,
                                   vl_error *err)
{
    *raster =
        (vl_raster){.pixels = vl_pixels_allocate(vl_extent_bytes(header->size) / 3 * 4), .has_alpha = true};
    AVCodecParameters *stream = avcodec_parameters_alloc();
    VL_ASSERT(stream);
    stream->codec_type = AVMEDIA_TYPE_VIDEO;
    stream->codec_id = vl_bytes_have(file, 0, "GIF", 3) ? AV_CODEC_ID_GIF : AV_CODEC_ID_BMP;
    vl_video_decoder decoder;
    vl_status status = vl_video_decoder_open(&decoder, stream, err);
    if (status == VL_OK)
        status = decode_to_rgba(&decoder, file.data, file.size, header->size, raster->pixels, err);
    vl_video_decoder_close(&decoder);
    avcodec_parameters_free(&stream);
    return status;
}
