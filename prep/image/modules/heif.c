/* AVIF and HEIC through libheif: a file's primary picture, which the library crops, turns and mirrors. */
#include "prep/image/formats/module.h"

#include <libheif/heif.h>

typedef struct {
    struct heif_context *context;
    struct heif_image_handle *handle;
    struct heif_image *image;
} reader;

static vl_status check(struct heif_error result, vl_error *err)
{
    if (result.code == heif_error_Ok)
        return VL_OK;
    if (result.subcode == heif_suberror_Unsupported_codec)
        return vl_fail(err, VL_FAILED, "this host's libheif has no decoder for it (%s)", result.message);
    return vl_fail(err, VL_BAD_DATA, "the AVIF or HEIC is damaged or of an unsupported kind (%s)",
                   result.message);
}

static vl_status open_reader(reader *self, vl_bytes file, vl_error *err)
{
    *self = (reader){heif_context_alloc()};
    heif_context_set_max_decoding_threads(self->context, 0); /* the caller's threads are busy already */
    VL_TRY(check(heif_context_read_from_memory_without_copy(self->context, file.data, file.size, NULL), err));
    return check(heif_context_get_primary_image_handle(self->context, &self->handle), err);
}

static vl_status close_reader(reader *self, vl_status status)
{
    heif_image_release(self->image);
    heif_image_handle_release(self->handle);
    heif_context_free(self->context);
    return status;
}

static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    reader self;
    vl_status status = open_reader(&self, file, err);
    if (status == VL_OK)
        header->size =
            (vl_extent){heif_image_handle_get_height(self.handle), heif_image_handle_get_width(self.handle)};
    return close_reader(&self, status);
}

static vl_status read_pixels(reader *self, vl_extent size, vl_raster *raster, vl_error *err)
{
    raster->has_alpha = heif_image_handle_has_alpha_channel(self->handle);
    raster->is_multiplied = heif_image_handle_is_premultiplied_alpha(self->handle);
    enum heif_chroma layout = raster->has_alpha ? heif_chroma_interleaved_RGBA : heif_chroma_interleaved_RGB;
    struct heif_decoding_options *options = heif_decoding_options_alloc();
    options->convert_hdr_to_8bit = true;
    struct heif_error result =
        heif_decode_image(self->handle, &self->image, heif_colorspace_RGB, layout, options);
    heif_decoding_options_free(options);
    VL_TRY(check(result, err));
    if (size.height != heif_image_get_height(self->image, heif_channel_interleaved) ||
        size.width != heif_image_get_width(self->image, heif_channel_interleaved))
        return vl_fail(err, VL_BAD_DATA, "the image has two sizes");

    int stride;
    const uint8_t *rows = heif_image_get_plane_readonly(self->image, heif_channel_interleaved, &stride);
    size_t row_bytes = (size_t)size.width * (raster->has_alpha ? 4 : 3);
    raster->pixels = vl_pixels_allocate((size_t)size.height * row_bytes);
    for (size_t y = 0; y < (size_t)size.height; y++)
        memcpy(raster->pixels + y * row_bytes, rows + y * (size_t)stride, row_bytes);
    return VL_OK;
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    reader self;
    vl_status status = open_reader(&self, file, err);
    if (status == VL_OK)
        status = read_pixels(&self, header->size, raster, err);
    return close_reader(&self, status);
}

const vl_picture_module *vl_picture_module_start(void)
{
    static const vl_picture_module module = {VL_PICTURE_MODULE_VERSION, read_header, decode};
    heif_init(NULL); /* loads the decoders, where they are plug-ins */
    return &module;
}
