#include "prep/image/formats/format.h"

#include <ctype.h>

enum { HEADER_BYTES = 8, COUNT_BYTES = 2, ENTRY_BYTES = 12, TYPE_BYTE = 1, TYPE_SHORT = 3, TYPE_LONG = 4 };
enum { TAG_ORIENTATION = 274 };

bool vl_is_tiff(vl_bytes bytes)
{
    return vl_bytes_have(bytes, 0, "II*\0", 4) || vl_bytes_have(bytes, 0, "MM\0*", 4);
}

static uint32_t number(vl_bytes tiff, size_t offset, int size)
{
    const uint8_t *bytes = tiff.data + offset;
    return tiff.data[0] == 'I' ? vl_little_endian(bytes, size) : vl_big_endian(bytes, size);
}

static int64_t entry_value(vl_bytes tiff, size_t entry)
{
    uint32_t type = number(tiff, entry + 2, 2), count = number(tiff, entry + 4, 4);
    if (count != 1 || (type != TYPE_BYTE && type != TYPE_SHORT && type != TYPE_LONG))
        return -1;
    return number(tiff, entry + 8, type == TYPE_BYTE ? 1 : type == TYPE_SHORT ? 2 : 4);
}

/* How many whole entries there are, from `first` on. */
static size_t find_entries(vl_bytes tiff, size_t *first)
{
    *first = 0;
    if (tiff.size < HEADER_BYTES || !vl_is_tiff(tiff) || number(tiff, 4, 4) > tiff.size - COUNT_BYTES)
        return 0;
    *first = (size_t)number(tiff, 4, 4) + COUNT_BYTES;
    return VL_MIN(number(tiff, *first - COUNT_BYTES, COUNT_BYTES), (tiff.size - *first) / ENTRY_BYTES);
}

/* The value of a tag that holds one integer, or -1. */
static int64_t find_tag(vl_bytes tiff, uint32_t tag)
{
    size_t first, count = find_entries(tiff, &first);
    for (size_t entry = first; entry < first + count * ENTRY_BYTES; entry += ENTRY_BYTES)
        if (number(tiff, entry, 2) == tag)
            return entry_value(tiff, entry);
    return -1;
}

/* As an attribute or as an element; or -1. */
static int64_t find_in_xmp(vl_bytes xmp)
{
    static const char name[] = "tiff:Orientation";
    for (const uint8_t *found; xmp.size && (found = memmem(xmp.data, xmp.size, name, strlen(name)));) {
        size_t end = (size_t)(found - xmp.data) + strlen(name);
        xmp = (vl_bytes){xmp.data + end, xmp.size - end};
        size_t at = vl_bytes_have(xmp, 0, "=\"", 2) ? 2 : vl_bytes_have(xmp, 0, ">", 1);
        if (at && at < xmp.size && isdigit(xmp.data[at]))
            return xmp.data[at] - '0';
    }
    return -1;
}

vl_orientation vl_find_orientation(vl_bytes exif, vl_bytes xmp)
{
    while (vl_bytes_have(exif, 0, "Exif\0\0", 6))
        exif = (vl_bytes){exif.data + 6, exif.size - 6};
    int64_t value = find_tag(exif, TAG_ORIENTATION);
    if (value < 0)
        value = find_in_xmp(xmp);
    return value >= VL_ORIENT_KEEP && value <= VL_ORIENT_TURN_LEFT ? (vl_orientation)value : VL_ORIENT_KEEP;
}
