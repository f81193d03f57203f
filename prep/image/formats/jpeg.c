/* JPEG through libjpeg-turbo, with the settings that Pillow uses. */
#include "prep/image/formats/format.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

enum { MAX_SCANS = 1000, ROWS_AT_ONCE = 16, OUTPUT_STEP = 64 * VL_KIB };
enum { MARKER_SOF0 = 0xc0, MARKER_DHT = 0xc4, MARKER_DAC = 0xcc, MARKER_SOS = 0xda, MARKER_APP1 = 0xe1 };

static bool matches(vl_bytes file)
{
    return vl_bytes_have(file, 0, "\xff\xd8\xff", 3);
}

static bool starts_frame(int marker)
{
    return (marker & 0xf0) == MARKER_SOF0 && marker != MARKER_DHT && marker != MARKER_DAC;
}

static bool has_length(int marker)
{
    return marker > 1 && marker != 0xff && (marker < JPEG_RST0 || marker > JPEG_EOI);
}

static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    static const char xmp_mark[] = "http://ns.adobe.com/xap/1.0/";
    vl_bytes exif = {0}, xmp = {0};
    for (size_t at = 2; at + 4 <= file.size;) {
        int marker = file.data[at + 1];
        if (file.data[at] != 0xff || !has_length(marker)) {
            at++;
            continue;
        }
        vl_bytes segment = {file.data + at + 4, VL_MAX(vl_big_endian(file.data + at + 2, 2), 2) - 2};
        at += 4 + segment.size;
        if (at > file.size)
            break;
        if (marker == MARKER_SOS) {
            header->data_offset = at;
            header->orientation = vl_find_orientation(exif, xmp);
            return VL_OK;
        }
        if (starts_frame(marker) && segment.size >= 5)
            header->size =
                vl_header_extent(vl_big_endian(segment.data + 1, 2), vl_big_endian(segment.data + 3, 2));
        if (marker == MARKER_APP1 && !exif.data && vl_bytes_have(segment, 0, "Exif\0\0", 6))
            exif = segment;
        if (marker == MARKER_APP1 && vl_bytes_have(segment, 0, xmp_mark, sizeof xmp_mark))
            xmp = segment;
    }
    return vl_fail(err, VL_BAD_DATA, "the JPEG is cut off in its header");
}

static bool shows_end(vl_bytes end)
{
    return memmem(end.data, end.size, "\xff\xd9", 2) != NULL;
}

/* libjpeg reports by calling back, and a fatal report must not return. */
typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
    char message[JMSG_LENGTH_MAX];
    bool file_ended, data_ended;
} reports;

static void on_error(j_common_ptr codec)
{
    reports *self = (reports *)codec->err;
    self->manager.format_message(codec, self->message);
    longjmp(self->escape, 1);
}

/* Damage that loses pixels is only a warning to libjpeg. Other warnings, such as stray bytes, are harmless.
 */
static void on_message(j_common_ptr codec, int level)
{
    reports *self = (reports *)codec->err;
    int code = self->manager.msg_code;
    if (level >= 0)
        return;
    if (code == JWRN_JPEG_EOF)
        self->file_ended = true;
    else if (code == JWRN_HIT_MARKER || (code == JWRN_MUST_RESYNC && self->file_ended))
        self->data_ended = true;
    else if (code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)
        on_error(codec);
}

static struct jpeg_error_mgr *start_reports(reports *self)
{
    jpeg_std_error(&self->manager);
    self->manager.error_exit = on_error;
    self->manager.emit_message = on_message;
    return &self->manager;
}

/* Each scan costs a pass over the picture, and takes only a few bytes of the file. */
static void limit_scans(j_common_ptr codec)
{
    reports *self = (reports *)codec->err;
    if (((j_decompress_ptr)codec)->input_scan_number <= MAX_SCANS)
        return;
    snprintf(self->message, sizeof self->message, "more than %d scans", MAX_SCANS);
    longjmp(self->escape, 1);
}

/* Files hold inverted ink, so 255 is none. */
static void cmyk_to_rgb(uint8_t *pixels, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        unsigned light = pixels[i * 4 + 3];
        for (size_t channel = 0; channel < 3; channel++)
            pixels[i * 3 + channel] =
                (uint8_t)(light - ((255 - pixels[i * 4 + channel]) * light + 127) / 255);
    }
}

static void resize_rows(struct jpeg_decompress_struct *codec, vl_resizer *resizer)
{
    while (codec->output_scanline < codec->output_height)
        if (jpeg_read_scanlines(codec, &(JSAMPROW){vl_resizer_room(resizer)}, 1))
            vl_resizer_take(resizer);
}

static void read_pixels(struct jpeg_decompress_struct *codec, vl_raster *raster)
{
    codec->out_color_space = codec->num_components == 4 ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(codec);
    if (raster->resizer && codec->out_color_space == JCS_RGB) {
        resize_rows(codec, raster->resizer);
        return;
    }
    size_t stride = (size_t)codec->output_width * (size_t)codec->output_components;
    raster->pixels = vl_pixels_allocate(codec->output_height * stride);
    while (codec->output_scanline < codec->output_height) {
        JSAMPROW rows[ROWS_AT_ONCE];
        JDIMENSION count = VL_MIN(ROWS_AT_ONCE, codec->output_height - codec->output_scanline);
        for (JDIMENSION i = 0; i < count; i++)
            rows[i] = raster->pixels + (codec->output_scanline + i) * stride;
        jpeg_read_scanlines(codec, rows, count);
    }
    if (codec->out_color_space == JCS_CMYK)
        cmyk_to_rgb(raster->pixels, (size_t)codec->output_width * codec->output_height);
}

static vl_status decompress(struct jpeg_decompress_struct *codec, vl_bytes file, vl_extent size,
                            vl_raster *raster, vl_error *err)
{
    reports *seen = (reports *)codec->err;
    struct jpeg_progress_mgr progress = {.progress_monitor = limit_scans};
    if (setjmp(seen->escape))
        return vl_fail(err, VL_BAD_DATA, "the JPEG is %s (%s)", seen->file_ended ? "cut off" : "unreadable",
                       seen->message);
    jpeg_create_decompress(codec);
    codec->progress = &progress;
    jpeg_mem_src(codec, file.data, file.size);
    jpeg_read_header(codec, TRUE);
    if (!vl_extent_equal(size, vl_header_extent(codec->image_height, codec->image_width)))
        return vl_fail(err, VL_BAD_DATA, "the JPEG has two sizes");
    /* A single Huffman scan says when it lacks data, so only there is a lost end marker known to be harmless.
     */
    bool needs_end_marker = jpeg_has_multiple_scans(codec) || codec->arith_code;
    read_pixels(codec, raster);
    raster->is_cut_off = seen->data_ended || (seen->file_ended && needs_end_marker);
    return VL_OK;
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    reports seen = {0};
    struct jpeg_decompress_struct codec = {.err = start_reports(&seen)};
    vl_status status = decompress(&codec, file, header->size, raster, err);
    jpeg_destroy_decompress(&codec);
    return status;
}

const vl_image_format vl_jpeg_format = {matches, read_header, shows_end, decode, .feeds_resizer = true};

static boolean extend_output(j_compress_ptr codec)
{
    codec->dest->next_output_byte = (JOCTET *)vl_buffer_extend(codec->client_data, OUTPUT_STEP);
    codec->dest->free_in_buffer = OUTPUT_STEP;
    return TRUE;
}

static void start_output(j_compress_ptr codec)
{
    vl_buffer_truncate(codec->client_data, 0);
    extend_output(codec);
}

static void end_output(j_compress_ptr codec)
{
    vl_buffer *out = codec->client_data;
    vl_buffer_truncate(out, out->size - codec->dest->free_in_buffer);
}

static vl_status compress(struct jpeg_compress_struct *codec, const vl_image *image, int quality,
                          vl_error *err)
{
    reports *seen = (reports *)codec->err;
    struct jpeg_destination_mgr output = {.init_destination = start_output,
                                          .empty_output_buffer = extend_output,
                                          .term_destination = end_output};
    if (setjmp(seen->escape))
        return vl_fail(err, VL_BAD_DATA, "cannot encode a JPEG: %s", seen->message);
    jpeg_create_compress(codec);
    codec->dest = &output;
    codec->image_height = (JDIMENSION)image->size.height;
    codec->image_width = (JDIMENSION)image->size.width;
    codec->input_components = 3;
    codec->in_color_space = JCS_RGB;
    jpeg_set_defaults(codec);
    jpeg_set_quality(codec, quality, TRUE);
    codec->comp_info[0].h_samp_factor = codec->comp_info[0].v_samp_factor = 1;
    jpeg_start_compress(codec, TRUE);
    while (codec->next_scanline < codec->image_height) {
        JSAMPROW row = image->pixels + (size_t)codec->next_scanline * codec->image_width * 3;
        jpeg_write_scanlines(codec, &row, 1);
    }
    jpeg_finish_compress(codec);
    return VL_OK;
}

vl_status vl_image_encode_jpeg(const vl_image *image, int quality, vl_buffer *out, vl_error *err)
{
    reports seen = {0};
    struct jpeg_compress_struct codec = {.err = start_reports(&seen), .client_data = out};
    vl_status status = compress(&codec, image, quality, err);
    jpeg_destroy_compress(&codec);
    return status;
}
