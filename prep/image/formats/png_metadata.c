/* A PNG's orientation. It may lie in three kinds of chunk, before or after the pixels. */
#include "prep/image/formats/format.h"
#include "prep/image/formats/png.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

enum { TEXT_MAX_BYTES = VL_MIB }; /* as in Pillow */

static const char profile_key[] = "Raw profile type exif", xmp_key[] = "XML:com.adobe.xmp";

/* A chunk is its bytes from its length on, without its checksum. */
static bool is_kind(vl_bytes chunk, const char *kind)
{
    return vl_bytes_have(chunk, 4, kind, 4);
}

static bool is_text(vl_bytes chunk, const char *key)
{
    return (is_kind(chunk, "tEXt") || is_kind(chunk, "zTXt") || is_kind(chunk, "iTXt")) &&
           vl_bytes_have(chunk, VL_PNG_CHUNK_HEAD_BYTES, key, strlen(key) + 1);
}

static vl_bytes without(vl_bytes bytes, size_t count)
{
    count = VL_MIN(count, bytes.size);
    return count ? (vl_bytes){bytes.data + count, bytes.size - count} : bytes;
}

static vl_bytes after_first(vl_bytes bytes, char mark)
{
    const uint8_t *found = bytes.size ? memchr(bytes.data, mark, bytes.size) : NULL;
    return without(bytes, found ? (size_t)(found - bytes.data) + 1 : bytes.size);
}

/* The text may come to lie in `room`, which the caller frees. */
static vl_bytes text_of(vl_bytes chunk, uint8_t **room)
{
    vl_bytes text = after_first(without(chunk, VL_PNG_CHUNK_HEAD_BYTES), '\0');
    bool is_packed = is_kind(chunk, "zTXt") || (is_kind(chunk, "iTXt") && text.size && text.data[0]);
    if (is_kind(chunk, "zTXt"))
        text = without(text, 1);
    if (is_kind(chunk, "iTXt")) /* two flags, a language and a translated key */
        text = after_first(after_first(without(text, 2), '\0'), '\0');
    if (!is_packed)
        return text;
    uLongf size = TEXT_MAX_BYTES;
    *room = vl_allocate_raw(size, 1);
    return uncompress(*room, &size, text.data, text.size) == Z_OK ? (vl_bytes){*room, size} : (vl_bytes){0};
}

/* ImageMagick's form: three lines, and then the block in hexadecimal. */
static void unpack_profile(vl_bytes text, vl_buffer *exif)
{
    text = after_first(after_first(after_first(text, '\n'), '\n'), '\n');
    for (size_t i = 0; i + 1 < text.size; i++) {
        if (!isxdigit(text.data[i]))
            continue;
        char digits[] = {(char)text.data[i], (char)text.data[i + 1], '\0'};
        vl_buffer_append(exif, &(uint8_t){(uint8_t)strtol(digits, NULL, 16)}, 1);
        i++;
    }
}

vl_orientation vl_png_orientation(vl_bytes file)
{
    vl_bytes exif = {0}, profile = {0}, xmp = {0};
    for (size_t at = VL_PNG_SIGNATURE_BYTES; at + VL_PNG_CHUNK_FRAME_BYTES <= file.size;) {
        vl_bytes chunk = {file.data + at, VL_PNG_CHUNK_HEAD_BYTES + (size_t)vl_big_endian(file.data + at, 4)};
        at += chunk.size + VL_PNG_CHUNK_FRAME_BYTES - VL_PNG_CHUNK_HEAD_BYTES;
        if (at > file.size || is_kind(chunk, "IEND"))
            break;
        exif = is_kind(chunk, "eXIf") ? without(chunk, VL_PNG_CHUNK_HEAD_BYTES) : exif;
        profile = is_text(chunk, profile_key) ? chunk : profile;
        xmp = is_text(chunk, xmp_key) ? chunk : xmp;
    }
    uint8_t *profile_room = NULL, *xmp_room = NULL;
    vl_buffer unpacked = {0};
    if (!exif.data) {
        unpack_profile(text_of(profile, &profile_room), &unpacked);
        exif = (vl_bytes){(const uint8_t *)unpacked.data, unpacked.size};
    }
    vl_orientation orientation = vl_find_orientation(exif, text_of(xmp, &xmp_room));
    vl_buffer_free(&unpacked);
    free(profile_room);
    free(xmp_room);
    return orientation;
}

/* Encoders give all chunks of pixels but the last one size, so the walk can start near the end. */
bool vl_png_ends_plainly(int fd, size_t size, const vl_image_header *header)
{
    enum { MAX_CHUNKS = 16 };
    uint8_t start[VL_PNG_CHUNK_HEAD_BYTES + sizeof profile_key];
    size_t at = header->data_offset;
    for (int i = 0; i < MAX_CHUNKS; i++) {
        vl_bytes chunk = {start, (size_t)VL_MAX(pread(fd, start, sizeof start, (off_t)at), 0)};
        if (chunk.size < VL_PNG_CHUNK_HEAD_BYTES || is_kind(chunk, "eXIf") || is_text(chunk, profile_key) ||
            is_text(chunk, xmp_key))
            return false;
        if (is_kind(chunk, "IEND"))
            return true;
        size_t step = VL_PNG_CHUNK_FRAME_BYTES + (size_t)vl_big_endian(start, 4);
        at += i == 0 && (size - at) / step > 2 ? ((size - at) / step - 1) * step : step;
    }
    return false;
}
