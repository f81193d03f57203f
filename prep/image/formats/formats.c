/* Tells formats apart by content, and names the files that people take for pictures and vltune cannot read.
 */
#include "prep/image/formats/format.h"
#include "prep/image/formats/module.h"

#include <ctype.h>

static const vl_image_format *const formats[] = {&vl_jpeg_format, &vl_png_format, &vl_webp_format,
                                                 &vl_gif_format,  &vl_bmp_format, &vl_tiff_format,
                                                 &vl_heif_format, &vl_pdf_format};

typedef struct {
    size_t offset, size;
    const char *mark, *name;
} signature;

#define AT(offset, mark) offset, sizeof(mark) - 1, mark

static const signature pictures[] = {
    {AT(4, "jP  \r\n"), "JPEG 2000"},
    {AT(0, "\xff\x4f\xff\x51"), "JPEG 2000"},
    {AT(4, "JXL \r\n"), "JPEG XL"},
    {AT(0, "\xff\x0a"), "JPEG XL"},
    {AT(0, "II\xbc"), "JPEG XR"},
    {AT(0, "qoif"), "QOI"},
    {AT(0, "8BPS"), "Photoshop (PSD)"},
    {AT(128, "DICM"), "DICOM"},
    {AT(0, "v/1\x01"), "OpenEXR"},
    {AT(0, "#?RADIANCE"), "Radiance HDR"},
    {AT(0, "DDS "), "DDS"},
    {AT(0, "icns"), "ICNS"},
    {AT(0, "\x0a\x05\x01"), "PCX"},
    {AT(0, "\x01\xda"), "SGI"},
    {AT(0, "SIMPLE  ="), "FITS"},
    {AT(0, "%!PS"), "PostScript (EPS)"},
    {AT(0, "AT&TFORM"), "DjVu"},
    {AT(0, "\x93NUMPY"), "NumPy"},
    {AT(4, "ftypcrx "), "Canon raw (CR3)"},
    {AT(0, "\0\0\1\0"), "ICO"},
};

static const signature others[] = {
    {AT(0, "version https://git-lfs"), "a Git LFS pointer; fetch the file with git lfs pull"},
    {AT(0, "\0\x05\x16\x07"), "the AppleDouble file that macOS puts beside one"},
    {AT(4, "ftyp"), "an MP4 or MOV video"},
    {AT(0, "\x1a\x45\xdf\xa3"), "an MKV or WebM video"},
    {AT(8, "AVI "), "an AVI video"},
    {AT(0, "PK\3\4"), "a ZIP archive or an office document"},
    {AT(0, "\x1f\x8b"), "a gzip file"},
};

static const char *name_among(const signature *list, size_t count, vl_bytes file)
{
    for (size_t i = 0; i < count; i++)
        if (vl_bytes_have(file, list[i].offset, list[i].mark, list[i].size))
            return list[i].name;
    return NULL;
}

static bool has_tag(vl_bytes file, const char *tag)
{
    char start[VL_KIB] = "";
    memcpy(start, file.data, VL_MIN(file.size, sizeof start - 1));
    return strcasestr(start, tag) != NULL;
}

static const char *name_picture(vl_bytes file)
{
    static const char *const netpbm[] = {"PBM", "PGM", "PPM"};
    static const char tga_end[] = "TRUEVISION-XFILE.";
    const uint8_t *start = file.data;
    if (file.size > 2 && start[0] == 'P' && start[1] >= '1' && start[1] <= '6' && isspace(start[2]))
        return netpbm[(start[1] - '1') % 3];
    if (file.size >= sizeof tga_end &&
        vl_bytes_have(file, file.size - sizeof tga_end, tga_end, sizeof tga_end))
        return "TGA";
    if (has_tag(file, "<svg") && !has_tag(file, "<html"))
        return "SVG";
    return name_among(pictures, VL_COUNT(pictures), file);
}

vl_status vl_image_format_find(vl_bytes file, const vl_image_format **format, vl_error *err)
{
    if (file.size == 0)
        return vl_fail(err, VL_BAD_DATA, "the file is empty");
    for (size_t i = 0; i < VL_COUNT(formats); i++) {
        *format = formats[i];
        if (formats[i]->matches(file))
            return VL_OK;
    }
    const char *picture = name_picture(file);
    if (picture)
        return vl_fail(err, VL_BAD_DATA, "vltune does not read %s files; convert it to PNG", picture);
    bool is_page = has_tag(file, "<html") || has_tag(file, "<!doctype html");
    const char *other = is_page ? "an HTML page" : name_among(others, VL_COUNT(others), file);
    if (other)
        return vl_fail(err, VL_BAD_DATA, "not an image but %s", other);
    return vl_fail(err, VL_BAD_DATA, "not a JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF image, nor a PDF");
}

/* Modules */

vl_status vl_module_read_header(vl_lazy_module *module, vl_bytes file, vl_image_header *header, vl_error *err)
{
    const vl_picture_module *entries;
    VL_TRY(vl_module_get(module, (const void **)&entries, err));
    return entries->read_header ? entries->read_header(file, header, err) : VL_OK;
}

vl_status vl_module_decode(vl_lazy_module *module, vl_bytes file, const vl_image_header *header,
                           vl_raster *raster, vl_error *err)
{
    const vl_picture_module *entries;
    VL_TRY(vl_module_get(module, (const void **)&entries, err));
    return entries->decode(file, header, raster, err);
}
