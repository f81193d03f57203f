#include "train/report/log/tensorboard.h"

#include "shared/files/protobuf.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

/* Field numbers of TensorFlow's event.proto and summary.proto. */
enum { EVENT_TIME = 1, EVENT_STEP = 2, EVENT_VERSION = 3, EVENT_SUMMARY = 5, EVENT_SESSION = 7 };
enum { SUMMARY_VALUE = 1, VALUE_TAG = 1, VALUE_NUMBER = 2, SESSION_STATUS = 1, SESSION_START = 1 };

/* The bytes, then their masked CRC-32C. */
static void append_checked(vl_buffer *out, const void *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
    }
    crc = ~crc;
    uint32_t masked = (crc >> 15 | crc << 17) + 0xa282ead8u;
    vl_buffer_append(out, bytes, size);
    vl_buffer_append(out, &masked, sizeof masked);
}

static struct timespec wall_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now;
}

static void append_event(vl_buffer *out, int64_t step, int field, const void *content, size_t content_size)
{
    struct timespec now = wall_clock();
    double seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    vl_buffer event = {0};
    vl_protobuf_append(&event, EVENT_TIME, VL_FIELD_FIXED_64, &seconds, sizeof seconds);
    vl_protobuf_append_whole(&event, EVENT_STEP, (uint64_t)step);
    vl_protobuf_append(&event, field, VL_FIELD_SIZED, content, content_size);
    uint64_t size = event.size;
    append_checked(out, &size, sizeof size);
    append_checked(out, event.data, event.size);
    vl_buffer_free(&event);
}

void vl_events_append_start(vl_buffer *out, int64_t first_step)
{
    const char *version = "brain.Event:2";
    append_event(out, 0, EVENT_VERSION, version, strlen(version));
    vl_buffer session = {0};
    vl_protobuf_append_whole(&session, SESSION_STATUS, SESSION_START);
    append_event(out, first_step, EVENT_SESSION, session.data, session.size);
    vl_buffer_free(&session);
}

void vl_events_append_scalar(vl_buffer *out, const char *tag, int64_t step, double value)
{
    float number = (float)value;
    vl_buffer tagged = {0}, summary = {0};
    vl_protobuf_append(&tagged, VALUE_TAG, VL_FIELD_SIZED, tag, strlen(tag));
    vl_protobuf_append(&tagged, VALUE_NUMBER, VL_FIELD_FIXED_32, &number, sizeof number);
    vl_protobuf_append(&summary, SUMMARY_VALUE, VL_FIELD_SIZED, tagged.data, tagged.size);
    append_event(out, step, EVENT_SUMMARY, summary.data, summary.size);
    vl_buffer_free(&summary);
    vl_buffer_free(&tagged);
}

char *vl_events_file_name(void)
{
    struct timespec now = wall_clock();
    return vl_format("events.out.tfevents.%010lld.%09ld.vltune.%d", (long long)now.tv_sec, now.tv_nsec,
                     (int)getpid());
}
