#include "train/report/log/tensorboard.h"

#include "proto/tensorboard.pb-c.h"

#include <time.h>
#include <unistd.h>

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

static void append_event(vl_buffer *out, Tb__Event event)
{
    struct timespec now = wall_clock();
    event.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&tb__event__descriptor);
    event.seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    uint64_t size = tb__event__get_packed_size(&event);
    vl_buffer packed = {0};
    tb__event__pack(&event, (uint8_t *)vl_buffer_extend(&packed, size));
    append_checked(out, &size, sizeof size);
    append_checked(out, packed.data, size);
    vl_buffer_free(&packed);
}

void vl_events_append_start(vl_buffer *out, int64_t first_step)
{
    append_event(out, (Tb__Event){.file_version = "brain.Event:2"});
    append_event(out, (Tb__Event){.step = first_step, .session = &(Tb__Session)TB__SESSION__INIT});
}

void vl_events_append_scalar(vl_buffer *out, const char *tag, int64_t step, double value)
{
    Tb__Scalar scalar = {PROTOBUF_C_MESSAGE_INIT(&tb__scalar__descriptor), (char *)tag, (float)value};
    Tb__Scalars scalars = {PROTOBUF_C_MESSAGE_INIT(&tb__scalars__descriptor), &scalar};
    append_event(out, (Tb__Event){.step = step, .scalars = &scalars});
}

char *vl_events_file_name(void)
{
    struct timespec now = wall_clock();
    return vl_format("events.out.tfevents.%010lld.%09ld.vltune.%d", (long long)now.tv_sec, now.tv_nsec,
                     (int)getpid());
}
