/* The messages of proto/wire.proto, to and from bytes. A reader takes any bytes: it checks every length and
 * range that can be checked without the model, and after a failure there is nothing to free. */
#pragma once

#include "shared/data/summary.h"

enum {
    VL_WIRE_VERSION = 1,
    VL_MAX_REQUEST_BYTES = VL_MIB,
    VL_MAX_HEADER_BYTES = 256 * VL_MIB, /* a reply's first frame */
    VL_MAX_PACK_TOKENS = 1 << 22,
    VL_MAX_PACK_PATCHES = 1 << 22,
    VL_MAX_UNANSWERED = 64, /* packs that one connection may wait for */
};

typedef enum { VL_REFUSAL, VL_STATE, VL_SUMMARY, VL_PACK } vl_message_kind;

typedef struct {
    const void *data;
    size_t size;
} vl_frame;

typedef struct {
    vl_message_kind kind;
    uint64_t id;
    uint64_t data_id;   /* VL_PACK */
    vl_address address; /* VL_PACK */
    uint64_t media_id;  /* VL_PACK */
} vl_request;

void vl_request_write(const vl_request *request, vl_buffer *out);
/* Sets `id` even if it fails, where it can. The request owns its class weights. */
vl_status vl_request_read(vl_frame frame, vl_request *request, vl_error *err);
void vl_request_free(vl_request *request); /* one that was read */

typedef struct {
    vl_message_kind kind;
    uint64_t id;
    vl_error refusal;
    struct {
        uint64_t data_id;
        int32_t threads, unanswered;
        uint64_t media_id;
    } state;
    vl_buffer summary; /* as vl_summary_write gives it */
    vl_pack pack;
} vl_reply;

/* Appends the first frame. The pixels of each of the pack's media follow it, as frames of their own. */
void vl_reply_write(const vl_reply *reply, vl_buffer *out);
vl_status vl_reply_read(const vl_frame *frames, size_t count, vl_reply *reply, vl_error *err);
void vl_reply_free(vl_reply *reply);

/* Two sources with the same id, and the same vl_media_id(), serve the same packs. */
uint64_t vl_data_id(const vl_summary *summary);
/* Fails with what differs. The phrases are as for vl_fingerprint_compare. */
vl_status vl_same_data(const vl_summary *first, const char *first_where, const vl_summary *second,
                       const char *second_where, vl_error *err);

int64_t vl_pack_bytes(const vl_pack *pack); /* of memory, roughly */
