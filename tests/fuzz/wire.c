/* Requests and replies, as a host and a trainer read them. tests/fixtures/wire-1 holds the seeds. */
#include "shared/wire/message.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum { MOST_FRAMES = 4 };

static const uint8_t pixels[48]; /* as many as the fixture's clip has */

static void read_request(vl_frame frame)
{
    vl_request request;
    vl_error err;
    if (vl_request_read(frame, &request, &err) != VL_OK)
        return;
    vl_buffer again = {0};
    vl_request_write(&request, &again);
    vl_request_free(&request);
    VL_ASSERT(vl_request_read((vl_frame){again.data, again.size}, &request, &err) == VL_OK);
    vl_request_free(&request);
    vl_buffer_free(&again);
}

/* What was accepted must be whole: writing it reads every array to its stated end. */
static void read_reply(vl_frame *frames, size_t count)
{
    vl_reply reply;
    vl_error err;
    if (vl_reply_read(frames, count, &reply, &err) != VL_OK)
        return;
    vl_summary summary = {0};
    if (reply.kind == VL_SUMMARY &&
        vl_summary_read(reply.summary.data, reply.summary.size, &summary, &err) == VL_OK)
        vl_summary_free(&summary);
    vl_buffer again = {0};
    vl_reply_write(&reply, &again);
    int64_t bytes = vl_pack_bytes(&reply.pack);
    vl_reply_free(&reply);

    vl_frame first = frames[0];
    frames[0] = (vl_frame){again.data, again.size};
    VL_ASSERT(vl_reply_read(frames, count, &reply, &err) == VL_OK && vl_pack_bytes(&reply.pack) == bytes);
    frames[0] = first;
    vl_reply_free(&reply);
    vl_buffer_free(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    vl_frame frames[MOST_FRAMES] = {{data, size}, {pixels, sizeof pixels}, {pixels, 3}, {pixels, 0}};
    read_request(frames[0]);
    for (size_t count = 1; count <= MOST_FRAMES; count++)
        read_reply(frames, count);
    return 0;
}
