#include "prep/image/image.h"

#include "prep/image/formats/format.h"
#include "prep/image/source.h"
#include "shared/base/log.h"
#include "shared/files/files.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Most headers are short. The longer start holds a camera's largest EXIF block, and the tables after it. */
enum { PROBE_USUAL_BYTES = 8 * VL_KIB, PROBE_START_BYTES = 72 * VL_KIB, PROBE_END_BYTES = 16 };
enum { DEFAULT_PDF_DPI = 144 };

typedef struct {
    const vl_image_format *format;
    vl_image_header header;
} identity;

static vl_status identify(vl_bytes file, int32_t page, const vl_image_options *options, identity *found,
                          vl_error *err)
{
    double dots_per_inch = options->pdf_dpi > 0 ? options->pdf_dpi : DEFAULT_PDF_DPI;
    *found = (identity){.header = {page, dots_per_inch, .orientation = VL_ORIENT_KEEP}};
    VL_TRY(vl_image_format_find(file, &found->format, err));
    if (page > 1 && !found->format->has_pages)
        return vl_fail(err, VL_BAD_DATA, "page %d is asked for, but only a PDF's pages can be chosen", page);
    VL_TRY(found->format->read_header(file, &found->header, err));
    if (options->ignore_exif && !found->format->always_upright)
        found->header.orientation = VL_ORIENT_KEEP;

    vl_extent size = found->header.size;
    if (size.height < 1 || size.width < 1)
        return vl_fail(err, VL_BAD_DATA, "the header gives a size of %dx%d", size.width, size.height);
    if ((int64_t)size.height * size.width > VL_IMAGE_MAX_PIXELS)
        return vl_fail(err, VL_BAD_DATA, "%dx%d is over the limit of %d pixels", size.width, size.height,
                       VL_IMAGE_MAX_PIXELS);
    return VL_OK;
}

static void divide_by_alpha(uint8_t *pixels, size_t count)
{
    for (uint8_t *pixel = pixels; pixel < pixels + 4 * count; pixel += 4)
        for (int channel = 0; channel < 3 && pixel[3]; channel++)
            pixel[channel] = (uint8_t)VL_MIN(pixel[channel] * 255 / pixel[3], 255);
}

/* RGBA to RGB, in place. */
static void remove_alpha(uint8_t *pixels, size_t count, bool drop)
{
    for (size_t i = 0; i < count; i++) {
        uint8_t pixel[4];
        memcpy(pixel, pixels + i * 4, sizeof pixel);
        unsigned alpha = pixel[3];
        if (alpha == 255 || drop) {
            memcpy(pixels + i * 3, pixel, 3);
            continue;
        }
        for (size_t channel = 0; channel < 3; channel++)
            pixels[i * 3 + channel] =
                (uint8_t)((pixels[i * 4 + channel] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

static vl_status decode_raster(vl_bytes file, const identity *found, const vl_image_options *options,
                               vl_raster *raster, vl_error *err)
{
    vl_status status = found->format->decode(file, &found->header, raster, err);
    if (status == VL_OK && raster->is_cut_off && !options->allow_cut_off)
        status = vl_fail(err, VL_BAD_DATA, "the image is cut off: its data ends before its last pixel");
    if (status != VL_OK)
        free(raster->pixels);
    return status;
}

static vl_status name_failure(vl_status status, const char *name, vl_error *err)
{
    if (status != VL_OK)
        vl_error_locate(err, "%s", name);
    return status;
}

static vl_bytes bytes_of(vl_source loaded)
{
    return (vl_bytes){(const uint8_t *)loaded.bytes, loaded.size};
}

vl_status vl_image_measure(vl_source loaded, const vl_image_options *options, vl_extent *extent,
                           vl_error *err)
{
    identity found;
    VL_TRY(name_failure(identify(bytes_of(loaded), loaded.page, options, &found, err),
                        vl_source_name(loaded.location).text, err));
    *extent = vl_orient_extent(found.header.size, found.header.orientation);
    return VL_OK;
}

vl_status vl_image_orientation(vl_source loaded, const vl_image_options *options, vl_orientation *orientation,
                               vl_error *err)
{
    identity found;
    VL_TRY(name_failure(identify(bytes_of(loaded), loaded.page, options, &found, err),
                        vl_source_name(loaded.location).text, err));
    *orientation = found.format->always_upright ? VL_ORIENT_KEEP : found.header.orientation;
    return VL_OK;
}

/* `raster` may bring a resizer. If the format fed it, the image gets no pixels. */
static vl_status decode_upright(vl_bytes file, const identity *found, const char *name,
                                const vl_image_options *options, vl_raster raster, vl_image *image,
                                vl_error *err)
{
    VL_TRY(name_failure(decode_raster(file, found, options, &raster, err), name, err));
    if (raster.is_cut_off)
        vl_warn("%s: the image is cut off; its missing part is filled in", name);
    if (raster.has_alpha && raster.is_multiplied)
        divide_by_alpha(raster.pixels, vl_extent_bytes(found->header.size) / 3);
    if (raster.has_alpha)
        remove_alpha(raster.pixels, vl_extent_bytes(found->header.size) / 3, options->drop_alpha);
    *image = (vl_image){found->header.size, raster.pixels};
    vl_image_orient(image, found->header.orientation);
    return VL_OK;
}

/* Spares the trip through memory, and for a camera's photo the fresh pages too. */
static vl_status resize_while_decoding(vl_bytes file, const identity *found, const char *name,
                                       const vl_image_options *options, vl_extent wanted, vl_image *image,
                                       vl_error *err)
{
    uint8_t *pixels = vl_pixels_allocate(vl_extent_bytes(wanted));
    vl_resizer *resizer = vl_resizer_create(found->header.size, wanted, VL_FILTER_BICUBIC, vl_simd_best());
    vl_resizer_start(resizer, pixels);
    vl_status status =
        decode_upright(file, found, name, options, (vl_raster){.resizer = resizer}, image, err);
    vl_resizer_destroy(resizer);
    if (status == VL_OK && !image->pixels)
        *image = (vl_image){wanted, pixels};
    else
        free(pixels);
    return status;
}

vl_status vl_image_decode(vl_source loaded, const vl_image_options *options, const vl_extent *wanted,
                          vl_image *image, vl_error *err)
{
    vl_bytes file = bytes_of(loaded);
    vl_source_label label = vl_source_name(loaded.location);
    const char *name = label.text;
    identity found;
    VL_TRY(name_failure(identify(file, loaded.page, options, &found, err), name, err));
    if (wanted && found.format->feeds_resizer && found.header.orientation == VL_ORIENT_KEEP &&
        !vl_extent_equal(*wanted, found.header.size))
        VL_TRY(resize_while_decoding(file, &found, name, options, *wanted, image, err));
    else
        VL_TRY(decode_upright(file, &found, name, options, (vl_raster){0}, image, err));
    if (wanted)
        vl_image_resize(image, *wanted, VL_FILTER_BICUBIC);
    return VL_OK;
}

vl_status vl_image_read(vl_source source, const vl_image_options *options, const vl_extent *wanted,
                        vl_image *image, vl_error *err)
{
    vl_buffer file = {0};
    vl_status status = vl_source_read(source, options->allow_http, &file, err);
    if (status == VL_OK)
        status = vl_image_decode(vl_source_loaded(source, &file), options, wanted, image, err);
    vl_buffer_free(&file);
    return status;
}

static bool probe_start(int fd, const char *path, uint8_t *start, int64_t size,
                        const vl_image_options *options, identity *found)
{
    vl_error ignored;
    return vl_read_at(fd, path, start, (size_t)size, 0, &ignored) == VL_OK &&
           identify((vl_bytes){start, (size_t)size}, 0, options, found, &ignored) == VL_OK;
}

/* Settles the usual file from its two ends. Whatever fails here is left to probe_whole, which says why. */
static bool probe_ends(const char *path, const vl_image_options *options, identity *found)
{
    vl_error ignored;
    int fd;
    int64_t size;
    if (vl_source_open(path, &fd, &size, &ignored) != VL_OK)
        return false;
    uint8_t start[PROBE_START_BYTES], end[PROBE_END_BYTES];
    bool settled =
        size >= PROBE_END_BYTES && size <= VL_SOURCE_MAX_BYTES &&
        vl_read_at(fd, path, end, sizeof end, size - PROBE_END_BYTES, &ignored) == VL_OK &&
        (probe_start(fd, path, start, VL_MIN(size, PROBE_USUAL_BYTES), options, found) ||
         probe_start(fd, path, start, VL_MIN(size, PROBE_START_BYTES), options, found)) &&
        found->format->shows_end && found->format->shows_end((vl_bytes){end, sizeof end}) &&
        (!found->format->ends_plainly || found->format->ends_plainly(fd, (size_t)size, &found->header));
    close(fd);
    return settled;
}

static vl_status probe_whole(vl_source loaded, const vl_image_options *options, identity *found,
                             vl_error *err)
{
    vl_bytes file = bytes_of(loaded);
    VL_TRY(identify(file, loaded.page, options, found, err));
    size_t rest = file.size - found->header.data_offset, usual = VL_MIN(rest, PROBE_END_BYTES);
    const uint8_t *end = file.data + file.size;
    if (!found->format->shows_end || found->format->shows_end((vl_bytes){end - usual, usual}) ||
        found->format->shows_end((vl_bytes){end - rest, rest}))
        return VL_OK;
    vl_raster raster = {0}; /* only decoding tells whether more than the end mark is lost */
    VL_TRY(decode_raster(file, found, options, &raster, err));
    free(raster.pixels);
    return VL_OK;
}

vl_status vl_image_probe(vl_source source, const vl_image_options *options, vl_extent *size, vl_error *err)
{
    identity found;
    if (vl_source_kind_of(source) != VL_SOURCE_FILE || source.page ||
        !probe_ends(source.location, options, &found)) {
        vl_buffer file = {0};
        vl_status status = vl_source_read(source, options->allow_http, &file, err);
        if (status == VL_OK)
            status = name_failure(probe_whole(vl_source_loaded(source, &file), options, &found, err),
                                  vl_source_name(source.location).text, err);
        vl_buffer_free(&file);
        VL_TRY(status);
    }
    *size = vl_orient_extent(found.header.size, found.header.orientation);
    return VL_OK;
}
