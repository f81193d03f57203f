#include "prep/cache/entry.h"

#include "prep/image/formats/format.h"
#include "prep/image/image.h"
#include "proto/cache.pb-c.h"
#include "shared/files/files.h"
#include "shared/wire/message.h"
#include "shared/wire/sample.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#include <zstd.h>

enum { ZSTD_LEVEL = 1, JPEG_QUALITY = 95 };
/* Screenshots and pages pass this. Photos shrink less, and take much longer to decompress than to read. */
static const double worthwhile_share = 0.35;

typedef struct {
    uint64_t checksum, size; /* of the compressed message */
} prefix;

static size_t append_compressed(const void *bytes, size_t size, vl_buffer *out)
{
    size_t start = out->size, room = ZSTD_compressBound(size);
    size_t used = ZSTD_compress(vl_buffer_extend(out, room), room, bytes, size, ZSTD_LEVEL);
    VL_ASSERT(!ZSTD_isError(used));
    vl_buffer_truncate(out, start + used);
    return used;
}

static vl_status append_piece(vl_image frame, vl_cache_pixels pixels, Vl__Piece *piece, vl_buffer *out,
                              vl_error *err)
{
    size_t start = out->size, size = vl_extent_bytes(frame.size);
    vl__piece__init(piece);
    if (pixels == VL_JPEG_PIXELS) {
        vl_buffer jpeg = {0};
        vl_status status = vl_image_encode_jpeg(&frame, JPEG_QUALITY, &jpeg, err);
        if (status == VL_OK)
            vl_buffer_append(out, jpeg.data, jpeg.size);
        vl_buffer_free(&jpeg);
        VL_TRY(status);
        piece->codec = VL__CODEC__CODEC_JPEG;
    } else if ((double)append_compressed(frame.pixels, size, out) <= worthwhile_share * (double)size) {
        piece->codec = VL__CODEC__CODEC_ZSTD;
    } else {
        vl_buffer_truncate(out, start);
        vl_buffer_append(out, frame.pixels, size);
    }
    piece->size = (uint32_t)(out->size - start);
    piece->checksum = XXH3_64bits(out->data + start, piece->size);
    return VL_OK;
}

static size_t count_frames(const vl_sample *sample)
{
    size_t frames = 0;
    for (int32_t i = 0; i < sample->media_count; i++)
        frames += (size_t)sample->media[i].frames;
    return frames;
}

static vl_image frame_of(const vl_medium *medium, int32_t frame)
{
    vl_extent size = {medium->height, medium->width};
    return (vl_image){size, medium->pixels + (size_t)frame * vl_extent_bytes(size)};
}

static void append_message(const Vl__CachedSample *proto, vl_buffer *out)
{
    vl_buffer message = {0};
    vl_proto_append(&proto->base, &message);
    size_t start = out->size;
    vl_buffer_extend(out, sizeof(prefix));
    prefix head = {.size = append_compressed(message.data, message.size, out)};
    head.checksum = XXH3_64bits(out->data + start + sizeof head, head.size);
    memcpy(out->data + start, &head, sizeof head);
    vl_buffer_free(&message);
}

vl_status vl_entry_write(const vl_sample *sample, vl_cache_pixels pixels, vl_buffer *out, vl_error *err)
{
    Vl__CachedSample proto = VL__CACHED_SAMPLE__INIT;
    proto.sample = vl_sample_to_proto(sample);
    proto.media_hash = sample->media_hash;
    proto.pieces = vl_allocate(count_frames(sample), sizeof *proto.pieces);
    Vl__Piece *pieces = vl_allocate(count_frames(sample), sizeof *pieces);
    vl_buffer stored = {0};
    vl_status status = VL_OK;
    for (int32_t i = 0; i < sample->media_count; i++)
        for (int32_t frame = 0; frame < sample->media[i].frames && status == VL_OK; frame++) {
            Vl__Piece *piece = &pieces[proto.n_pieces];
            proto.pieces[proto.n_pieces++] = piece;
            status = append_piece(frame_of(&sample->media[i], frame), pixels, piece, &stored, err);
        }
    if (status == VL_OK)
        append_message(&proto, out);
    if (status == VL_OK && stored.size > 0)
        vl_buffer_append(out, stored.data, stored.size);
    vl_buffer_free(&stored);
    free(pieces);
    free(proto.pieces);
    free(proto.sample);
    return status;
}

static vl_status damaged(vl_error *err)
{
    return vl_fail(err, VL_BAD_DATA, "damaged");
}

/* Reads the entry's next bytes, and moves `place` past them. */
static vl_status take(vl_entry_place *place, void *bytes, size_t size, vl_error *err)
{
    VL_TRY(vl_read_at(place->fd, place->path, bytes, size, place->offset, err));
    place->offset += (int64_t)size;
    place->size -= (int64_t)size;
    return VL_OK;
}

static vl_status take_checked(vl_entry_place *place, void *bytes, size_t size, uint64_t checksum,
                              vl_error *err)
{
    VL_TRY(take(place, bytes, size, err));
    return XXH3_64bits(bytes, size) == checksum ? VL_OK : damaged(err);
}

/* The same into new memory, which is the caller's whatever happens. */
static vl_status take_copy(vl_entry_place *place, void **bytes, uint64_t size, uint64_t checksum,
                           vl_error *err)
{
    if (place->size < 0 || size > (uint64_t)place->size)
        return damaged(err);
    *bytes = vl_allocate_raw(size, 1);
    return take_checked(place, *bytes, size, checksum, err);
}

static Vl__CachedSample *unpack(const void *compressed, size_t size)
{
    unsigned long long full = ZSTD_getFrameContentSize(compressed, size);
    if (full > VL_MAX_HEADER_BYTES)
        return NULL;
    uint8_t *message = vl_allocate_raw(full, 1);
    bool whole = ZSTD_decompress(message, full, compressed, size) == full;
    Vl__CachedSample *proto = whole ? vl__cached_sample__unpack(NULL, full, message) : NULL;
    free(message);
    return proto;
}

static bool expand(const Vl__Piece *piece, const void *stored, vl_image frame)
{
    size_t size = vl_extent_bytes(frame.size);
    if (piece->codec == VL__CODEC__CODEC_ZSTD)
        return ZSTD_decompress(frame.pixels, size, stored, piece->size) == size;
    vl_image image;
    vl_error ignored;
    if (piece->codec != VL__CODEC__CODEC_JPEG ||
        vl_image_decode((vl_source){"", (const char *)stored, piece->size}, &(vl_image_options){0}, NULL,
                        &image, &ignored) != VL_OK)
        return false;
    bool fits = vl_extent_equal(image.size, frame.size);
    if (fits)
        memcpy(frame.pixels, image.pixels, size);
    free(image.pixels);
    return fits;
}

static vl_status read_piece(vl_entry_place *place, const Vl__Piece *piece, vl_image frame, vl_error *err)
{
    if (piece->codec == VL__CODEC__CODEC_RAW) {
        bool fits = piece->size == vl_extent_bytes(frame.size);
        return fits ? take_checked(place, frame.pixels, piece->size, piece->checksum, err) : damaged(err);
    }
    void *stored = NULL;
    vl_status status = take_copy(place, &stored, piece->size, piece->checksum, err);
    if (status == VL_OK && !expand(piece, stored, frame))
        status = damaged(err);
    free(stored);
    return status;
}

static vl_status read_sample(vl_entry_place *place, const Vl__CachedSample *proto, vl_sample *sample,
                             vl_error *err)
{
    if (!proto || !proto->sample || vl_sample_from_proto(proto->sample, sample, err) != VL_OK ||
        count_frames(sample) != proto->n_pieces)
        return damaged(err);
    sample->media_hash = proto->media_hash;
    Vl__Piece *const *piece = proto->pieces;
    for (int32_t i = 0; i < sample->media_count; i++) {
        vl_medium *medium = &sample->media[i];
        medium->pixels = vl_pixels_allocate((size_t)vl_medium_bytes(medium));
        for (int32_t frame = 0; frame < medium->frames; frame++)
            VL_TRY(read_piece(place, *piece++, frame_of(medium, frame), err));
    }
    return VL_OK;
}

vl_status vl_entry_read(vl_entry_place place, int64_t record, vl_sample *sample, vl_error *err)
{
    *sample = (vl_sample){0};
    prefix head;
    void *compressed = NULL;
    vl_status status = take(&place, &head, sizeof head, err);
    if (status == VL_OK)
        status = take_copy(&place, &compressed, head.size, head.checksum, err);
    if (status == VL_OK) {
        Vl__CachedSample *proto = unpack(compressed, head.size);
        status = read_sample(&place, proto, sample, err);
        if (proto)
            vl__cached_sample__free_unpacked(proto, NULL);
    }
    free(compressed);
    if (status == VL_OK && sample->record == record)
        return VL_OK;
    vl_sample_free(sample);
    /* Never VL_BAD_DATA, for which the record could be skipped. */
    return status == VL_IO
               ? VL_IO
               : vl_fail(err, VL_FAILED, "%s: record %" PRId64 " is damaged or cut off", place.path, record);
}
