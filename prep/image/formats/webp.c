/* WebP through libwebp. An animation gives its first frame. */
#include "prep/image/formats/format.h"

#include <webp/demux.h>

static bool matches(vl_bytes file)
{
    return vl_bytes_have(file, 0, "RIFF", 4) && vl_bytes_have(file, 8, "WEBP", 4);
}

static vl_bytes find_chunk(const WebPDemuxer *parts, const char *kind)
{
    WebPChunkIterator found;
    if (!WebPDemuxGetChunk(parts, kind, 1, &found))
        return (vl_bytes){0};
    vl_bytes content = {found.chunk.bytes, found.chunk.size};
    WebPDemuxReleaseChunkIterator(&found);
    return content;
}

static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    WebPDemuxer *parts = WebPDemux(&(WebPData){file.data, file.size});
    if (!parts)
        return vl_fail(err, VL_BAD_DATA, "the WebP is cut off or damaged");
    header->size = vl_header_extent(WebPDemuxGetI(parts, WEBP_FF_CANVAS_HEIGHT),
                                    WebPDemuxGetI(parts, WEBP_FF_CANVAS_WIDTH));
    header->orientation = vl_find_orientation(find_chunk(parts, "EXIF"), find_chunk(parts, "XMP "));
    WebPDemuxDelete(parts);
    return VL_OK;
}

static bool decode_first_frame(vl_bytes file, size_t pixel_count, vl_raster *raster)
{
    WebPAnimDecoder *decoder = WebPAnimDecoderNew(&(WebPData){file.data, file.size}, NULL);
    uint8_t *canvas;
    int end_ms;
    bool done = decoder && WebPAnimDecoderGetNext(decoder, &canvas, &end_ms);
    if (done)
        *raster = (vl_raster){.pixels = vl_duplicate(canvas, pixel_count * 4), .has_alpha = true};
    WebPAnimDecoderDelete(decoder);
    return done;
}

static bool decode_opaque(vl_bytes file, vl_extent size, vl_raster *raster)
{
    raster->pixels = vl_pixels_allocate(vl_extent_bytes(size));
    return WebPDecodeRGBInto(file.data, file.size, raster->pixels, vl_extent_bytes(size), size.width * 3) !=
           NULL;
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    WebPBitstreamFeatures features;
    bool done = WebPGetFeatures(file.data, file.size, &features) == VP8_STATUS_OK &&
                vl_extent_equal(header->size, (vl_extent){features.height, features.width});
    if (done && (features.has_alpha || features.has_animation))
        done = decode_first_frame(file, vl_extent_bytes(header->size) / 3, raster);
    else if (done)
        done = decode_opaque(file, header->size, raster);
    return done ? VL_OK : vl_fail(err, VL_BAD_DATA, "the WebP is damaged");
}

const vl_image_format vl_webp_format = {matches, read_header, NULL, decode};
