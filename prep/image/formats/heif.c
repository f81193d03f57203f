/* AVIF and HEIC: the outer boxes are read here, and the HEIF module does the rest. */
#include "prep/image/formats/module.h"

enum { BOX_HEAD_BYTES = 8, LONG_SIZE_BYTES = 8 };

static vl_lazy_module libheif = {"libvltune-heif.so", "vl_picture_module_start", VL_PICTURE_MODULE_VERSION,
                                 "AVIF and HEIC need the HEIF module; install libheif-dev"};

static bool matches(vl_bytes file)
{
    static const char brands[][5] = {"avif", "avis", "heic", "heix", "heim",
                                     "heis", "hevc", "hevx", "mif1", "msf1"};
    for (size_t i = 0; vl_bytes_have(file, 4, "ftyp", 4) && i < VL_COUNT(brands); i++)
        if (vl_bytes_have(file, BOX_HEAD_BYTES, brands[i], 4))
            return true;
    return false;
}

/* libheif would miss the pixels only when it decodes them. A size of 0 is the rest of the file. */
static bool has_whole_data(vl_bytes file)
{
    for (size_t at = 0; at + BOX_HEAD_BYTES + LONG_SIZE_BYTES <= file.size;) {
        const uint8_t *box = file.data + at;
        uint64_t size = vl_big_endian(box, 4);
        if (size == 1)
            size = (uint64_t)vl_big_endian(box + 8, 4) << 32 | vl_big_endian(box + 12, 4);
        if (size > file.size - at)
            return false;
        if (size < BOX_HEAD_BYTES || size == file.size - at || vl_bytes_have(file, at + 4, "mdat", 4))
            return true;
        at += size;
    }
    return false;
}

static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    if (!has_whole_data(file))
        return vl_fail(err, VL_BAD_DATA, "the AVIF or HEIC is cut off");
    return vl_module_read_header(&libheif, file, header, err);
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    return vl_module_decode(&libheif, file, header, raster, err);
}

const vl_image_format vl_heif_format = {matches, read_header, NULL, decode};
