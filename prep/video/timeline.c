/* The stored form of a timeline: a version byte, and a checksummed zstd frame of 64-bit little-endian
 * numbers. Lists are stored as differences, which repeat and so compress to almost nothing. */
#include "prep/video/video.h"

#include <endian.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

enum { FORMAT_VERSION = 1, KEY_FIELDS = 4 };
enum { HEIGHT, WIDTH, RATE, IS_STEADY, TICK_SECONDS, FRAME_COUNT, PACKET_COUNT, KEY_COUNT, HEAD_FIELDS };

_Static_assert(sizeof(vl_video_key) == KEY_FIELDS * sizeof(int64_t), "keys are stored as plain numbers");

void vl_timeline_free(vl_timeline *timeline)
{
    free(timeline->ticks);
    free(timeline->packet_frames);
    free(timeline->keys);
    *timeline = (vl_timeline){0};
}

/* Each number is stored less the one `lag` places before it. */
static void append_list(vl_buffer *out, const void *list, int64_t count, int64_t lag)
{
    const uint64_t *numbers = list;
    for (int64_t i = 0; i < count; i++) {
        uint64_t difference = htole64(numbers[i] - (i >= lag ? numbers[i - lag] : 0));
        vl_buffer_append(out, &difference, sizeof difference);
    }
}

static void *take_list(const uint64_t **next, int64_t count, int64_t lag)
{
    uint64_t *numbers = vl_allocate((size_t)count, sizeof *numbers);
    for (int64_t i = 0; i < count; i++)
        numbers[i] = le64toh(*(*next)++) + (i >= lag ? numbers[i - lag] : 0);
    return numbers;
}

void vl_timeline_store(const vl_timeline *timeline, vl_buffer *out)
{
    int64_t head[HEAD_FIELDS] = {
        [HEIGHT] = timeline->size.height,        [WIDTH] = timeline->size.width,
        [IS_STEADY] = timeline->is_steady,       [FRAME_COUNT] = timeline->frame_count,
        [PACKET_COUNT] = timeline->packet_count, [KEY_COUNT] = timeline->key_count};
    memcpy(&head[RATE], &timeline->rate, sizeof(double));
    memcpy(&head[TICK_SECONDS], &timeline->tick_seconds, sizeof(double));
    vl_buffer plain = {0};
    append_list(&plain, head, HEAD_FIELDS, HEAD_FIELDS);
    append_list(&plain, timeline->ticks, timeline->frame_count + 1, 1);
    append_list(&plain, timeline->packet_frames, timeline->packet_count, 1);
    append_list(&plain, timeline->keys, timeline->key_count * KEY_FIELDS, KEY_FIELDS);

    vl_buffer_append(out, &(uint8_t){FORMAT_VERSION}, 1);
    size_t start = out->size, room = ZSTD_compressBound(plain.size);
    ZSTD_CCtx *packer = ZSTD_createCCtx();
    VL_ASSERT(packer);
    ZSTD_CCtx_setParameter(packer, ZSTD_c_checksumFlag, 1);
    size_t size = ZSTD_compress2(packer, vl_buffer_extend(out, room), room, plain.data, plain.size);
    VL_ASSERT(!ZSTD_isError(size));
    vl_buffer_truncate(out, start + size);
    ZSTD_freeCCtx(packer);
    vl_buffer_free(&plain);
}

static bool within(int64_t value, int64_t least, int64_t most)
{
    return value >= least && value <= most;
}

static bool head_is_sound(const int64_t *head, size_t number_count)
{
    return within(head[HEIGHT], 1, VL_IMAGE_MAX_PIXELS) &&
           within(head[WIDTH], 1, VL_IMAGE_MAX_PIXELS / head[HEIGHT]) &&
           within(head[PACKET_COUNT], 1, VL_VIDEO_MAX_FRAMES) &&
           within(head[FRAME_COUNT], 1, head[PACKET_COUNT]) &&
           within(head[KEY_COUNT], 1, head[PACKET_COUNT]) &&
           (int64_t)number_count ==
               HEAD_FIELDS + head[FRAME_COUNT] + 1 + head[PACKET_COUNT] + head[KEY_COUNT] * KEY_FIELDS;
}

static bool lists_are_sound(const vl_timeline *timeline)
{
    bool sound = isfinite(timeline->rate) && timeline->rate > 0 && isfinite(timeline->tick_seconds) &&
                 timeline->tick_seconds > 0 && timeline->ticks[0] == 0;
    for (int64_t i = 0; i < timeline->frame_count; i++)
        sound = sound && timeline->ticks[i] <= timeline->ticks[i + 1];
    for (int64_t i = 0; i < timeline->packet_count; i++)
        sound = sound && within(timeline->packet_frames[i], -1, timeline->frame_count - 1);
    for (int64_t i = 0; i < timeline->key_count; i++)
        sound = sound && within(timeline->keys[i].packet, i ? timeline->keys[i - 1].packet + 1 : 0,
                                timeline->packet_count - 1);
    return sound;
}

static bool parse(const uint64_t *next, size_t number_count, vl_timeline *timeline)
{
    int64_t *head = take_list(&next, HEAD_FIELDS, HEAD_FIELDS);
    bool sound = head_is_sound(head, number_count);
    if (sound) {
        *timeline = (vl_timeline){.size = {(int32_t)head[HEIGHT], (int32_t)head[WIDTH]},
                                  .is_steady = head[IS_STEADY] != 0,
                                  .frame_count = head[FRAME_COUNT],
                                  .packet_count = head[PACKET_COUNT],
                                  .key_count = head[KEY_COUNT]};
        memcpy(&timeline->rate, &head[RATE], sizeof(double));
        memcpy(&timeline->tick_seconds, &head[TICK_SECONDS], sizeof(double));
        timeline->ticks = take_list(&next, timeline->frame_count + 1, 1);
        timeline->packet_frames = take_list(&next, timeline->packet_count, 1);
        timeline->keys = take_list(&next, timeline->key_count * KEY_FIELDS, KEY_FIELDS);
    }
    free(head);
    return sound && lists_are_sound(timeline);
}

static bool unpack(const uint8_t *packed, size_t packed_size, vl_timeline *timeline)
{
    size_t size = ZSTD_getFrameContentSize(packed, packed_size), count = size / sizeof(uint64_t);
    if (count < HEAD_FIELDS || count > HEAD_FIELDS + 1 + (size_t)VL_VIDEO_MAX_FRAMES * (2 + KEY_FIELDS))
        return false;
    uint64_t *numbers = vl_allocate_raw(size, 1);
    bool sound =
        ZSTD_decompress(numbers, size, packed, packed_size) == size && parse(numbers, count, timeline);
    free(numbers);
    return sound;
}

vl_status vl_timeline_load(const void *bytes, size_t size, vl_timeline *timeline, vl_error *err)
{
    const uint8_t *stored = bytes;
    *timeline = (vl_timeline){0};
    if (size > 0 && stored[0] == FORMAT_VERSION && unpack(stored + 1, size - 1, timeline))
        return VL_OK;
    vl_timeline_free(timeline);
    return vl_fail(err, VL_FAILED,
                   "a stored video timeline is damaged or of another version; delete the index");
}
