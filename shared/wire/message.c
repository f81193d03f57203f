#include "shared/wire/message.h"

#include "proto/wire.pb-c.h"
#include "shared/data/media_digest.h"
#include "shared/wire/sample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

_Static_assert(VL_REFUSAL == (int)VL__KIND__KIND_REFUSAL && VL_STATE == (int)VL__KIND__KIND_STATE &&
                   VL_SUMMARY == (int)VL__KIND__KIND_SUMMARY && VL_PACK == (int)VL__KIND__KIND_PACK,
               "the kinds are the schema's");

static vl_status check_version(uint32_t version, const char *of_what, vl_error *err)
{
    if (version == VL_WIRE_VERSION)
        return VL_OK;
    return vl_fail(
        err, VL_FAILED,
        "the %s has wire version %u, but its reader has %d; run the same release of vltune on both sides",
        of_what, version, VL_WIRE_VERSION);
}

void vl_request_write(const vl_request *request, vl_buffer *out)
{
    const vl_address *from = &request->address;
    Vl__Address address = VL__ADDRESS__INIT;
    address.split = from->split;
    address.ordering = from->ordering;
    address.seed = from->seed;
    address.epoch = from->epoch;
    address.first_sample = from->first_sample;
    address.micro_batch = from->micro_batch;
    address.accumulation = from->accumulation;
    address.ranks = from->ranks;
    address.reduction = from->reduction;
    address.n_class_weights = (size_t)from->class_weight_count;
    address.class_weights = (double *)from->class_weights;
    address.max_samples = from->limits.samples;
    address.max_tokens = from->limits.tokens;
    address.max_labels = from->limits.labels;
    address.max_patches = from->limits.patches;
    address.rank = from->rank;
    address.pass = from->pass;

    Vl__Request proto = VL__REQUEST__INIT;
    proto.version = VL_WIRE_VERSION;
    proto.id = request->id;
    proto.kind = (Vl__Kind)request->kind;
    proto.data_id = request->data_id;
    proto.media_id = request->media_id;
    proto.address = request->kind == VL_PACK ? &address : NULL;
    vl_proto_append(&proto.base, out);
}

/* Whether the numbers make sense for the data is for the planner to say. */
static vl_status read_address(const Vl__Address *from, vl_address *address, vl_error *err)
{
    if (!from || from->split >= VL_SPLITS || from->ordering > VL_GROUPED_BY_LENGTH ||
        from->reduction > VL_BY_RANK)
        return vl_fail(err, VL_USAGE, "the request has no valid address");
    *address = (vl_address){
        .split = (vl_split)from->split,
        .ordering = (vl_ordering)from->ordering,
        .seed = from->seed,
        .epoch = from->epoch,
        .first_sample = from->first_sample,
        .micro_batch = from->micro_batch,
        .accumulation = from->accumulation,
        .ranks = from->ranks,
        .reduction = (vl_loss_reduction)from->reduction,
        .class_weight_count = (int32_t)from->n_class_weights,
        .limits = {from->max_samples, from->max_tokens, from->max_labels, from->max_patches},
        .rank = from->rank,
        .pass = from->pass,
    };
    if (from->n_class_weights > 0)
        address->class_weights = vl_duplicate(from->class_weights, from->n_class_weights * sizeof(double));
    return VL_OK;
}

static vl_status read_request(const Vl__Request *proto, vl_request *request, vl_error *err)
{
    request->id = proto->id;
    VL_TRY(check_version(proto->version, "trainer's request", err));
    if (proto->kind < VL__KIND__KIND_STATE || proto->kind > VL__KIND__KIND_PACK)
        return vl_fail(err, VL_USAGE, "the request is of an unknown kind");
    request->kind = (vl_message_kind)proto->kind;
    request->data_id = proto->data_id;
    request->media_id = proto->media_id;
    return request->kind == VL_PACK ? read_address(proto->address, &request->address, err) : VL_OK;
}

vl_status vl_request_read(vl_frame frame, vl_request *request, vl_error *err)
{
    *request = (vl_request){0};
    bool fits = frame.size > 0 && frame.size <= VL_MAX_REQUEST_BYTES;
    Vl__Request *proto = fits ? vl__request__unpack(NULL, frame.size, frame.data) : NULL;
    if (!proto)
        return vl_fail(err, VL_USAGE, "the message is not a vltune request");
    vl_status status = read_request(proto, request, err);
    vl__request__free_unpacked(proto, NULL);
    return status;
}

void vl_request_free(vl_request *request)
{
    free((double *)request->address.class_weights);
    *request = (vl_request){0};
}

void vl_reply_write(const vl_reply *reply, vl_buffer *out)
{
    Vl__Reply proto = VL__REPLY__INIT;
    proto.version = VL_WIRE_VERSION;
    proto.id = reply->id;
    proto.kind = (Vl__Kind)reply->kind;
    if (reply->kind == VL_REFUSAL) {
        proto.status = reply->refusal.status;
        proto.cause = (char *)reply->refusal.message;
    }
    proto.data_id = reply->state.data_id;
    proto.media_id = reply->state.media_id;
    proto.threads = reply->state.threads;
    proto.unanswered = reply->state.unanswered;
    proto.summary = (ProtobufCBinaryData){reply->summary.size, (uint8_t *)reply->summary.data};
    proto.passes = reply->pack.passes;
    proto.n_entries = (size_t)reply->pack.count;
    proto.entries = vl_allocate(proto.n_entries, sizeof *proto.entries);
    Vl__Entry *entries = vl_allocate(proto.n_entries, sizeof *entries);
    for (size_t i = 0; i < proto.n_entries; i++) {
        const vl_pack_entry *from = &reply->pack.entries[i];
        vl__entry__init(&entries[i]);
        entries[i].sample = vl_sample_to_proto(&from->sample);
        entries[i].ordinal = from->ordinal;
        entries[i].loss_weight = from->loss_weight;
        entries[i].loss_share = from->loss_share;
        proto.entries[i] = &entries[i];
    }
    vl_proto_append(&proto.base, out);
    for (size_t i = 0; i < proto.n_entries; i++)
        free(entries[i].sample);
    free(entries);
    free(proto.entries);
}

static bool is_weight(double value)
{
    return isfinite(value) && value >= 0;
}

static vl_status read_entries(const Vl__Reply *proto, vl_pack *pack, vl_error *err)
{
    if (proto->passes < 1)
        return vl_fail(err, VL_FAILED, "a step has no pass");
    pack->passes = proto->passes;
    pack->entries = vl_allocate(proto->n_entries, sizeof *pack->entries);
    for (; (size_t)pack->count < proto->n_entries; pack->count++) {
        const Vl__Entry *from = proto->entries[pack->count];
        if (!from->sample || from->ordinal < 0 || !is_weight(from->loss_weight) ||
            !is_weight(from->loss_share))
            return vl_fail(err, VL_FAILED, "an entry of a pack lacks its sample, its place or its weight");
        vl_pack_entry *entry = &pack->entries[pack->count];
        VL_TRY(vl_sample_from_proto(from->sample, &entry->sample, err));
        entry->ordinal = from->ordinal;
        entry->loss_weight = from->loss_weight;
        entry->loss_share = from->loss_share;
    }
    return VL_OK;
}

static vl_status read_pixels(const vl_frame *frames, size_t count, vl_pack *pack, vl_error *err)
{
    size_t used = 0;
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_sample *sample = &pack->entries[i].sample;
        for (int32_t m = 0; m < sample->media_count; m++, used++) {
            if (used == count || frames[used].size != (size_t)vl_medium_bytes(&sample->media[m]))
                return vl_fail(err, VL_FAILED, "a picture or clip lacks pixels, or has too many");
            sample->media[m].pixels = vl_duplicate(frames[used].data, frames[used].size);
        }
    }
    return used == count ? VL_OK : vl_fail(err, VL_FAILED, "a reply has frames left over");
}

static vl_status read_reply(const Vl__Reply *proto, vl_reply *reply, vl_error *err)
{
    VL_TRY(check_version(proto->version, "host's reply", err));
    reply->id = proto->id;
    reply->kind = (vl_message_kind)proto->kind;
    switch (proto->kind) {
    case VL__KIND__KIND_REFUSAL: {
        bool kept = proto->status == VL_USAGE || proto->status == VL_IO;
        vl_error_set(&reply->refusal, kept ? (vl_status)proto->status : VL_FAILED, "%s", proto->cause);
        return VL_OK;
    }
    case VL__KIND__KIND_STATE:
        reply->state.data_id = proto->data_id;
        reply->state.media_id = proto->media_id;
        reply->state.threads = proto->threads;
        reply->state.unanswered = proto->unanswered;
        return VL_OK;
    case VL__KIND__KIND_SUMMARY:
        if (proto->summary.len == 0)
            return vl_fail(err, VL_FAILED, "the summary is empty");
        vl_buffer_append(&reply->summary, proto->summary.data, proto->summary.len);
        return VL_OK;
    case VL__KIND__KIND_PACK:
        return read_entries(proto, &reply->pack, err);
    default:
        return vl_fail(err, VL_FAILED, "the reply is of an unknown kind");
    }
}

vl_status vl_reply_read(const vl_frame *frames, size_t count, vl_reply *reply, vl_error *err)
{
    *reply = (vl_reply){0};
    bool fits = count > 0 && frames[0].size > 0 && frames[0].size <= VL_MAX_HEADER_BYTES;
    Vl__Reply *proto = fits ? vl__reply__unpack(NULL, frames[0].size, frames[0].data) : NULL;
    if (!proto)
        return vl_fail(err, VL_FAILED, "the message is not a vltune reply");
    vl_status status = read_reply(proto, reply, err);
    vl__reply__free_unpacked(proto, NULL);
    if (status == VL_OK)
        status = read_pixels(frames + 1, count - 1, &reply->pack, err);
    if (status != VL_OK)
        vl_reply_free(reply);
    return status;
}

void vl_reply_free(vl_reply *reply)
{
    vl_buffer_free(&reply->summary);
    vl_pack_free(&reply->pack);
}

uint64_t vl_data_id(const vl_summary *summary)
{
    /* A sum, since the fields' order means nothing. */
    uint64_t id = summary->plan_hash;
    for (size_t i = 0; i < summary->fingerprint.count; i++) {
        const vl_fingerprint_field *field = &summary->fingerprint.items[i];
        id += XXH3_64bits_withSeed(field->value, strlen(field->value),
                                   XXH3_64bits(field->name, strlen(field->name)));
    }
    return id;
}

vl_status vl_same_data(const vl_summary *first, const char *first_where, const vl_summary *second,
                       const char *second_where, vl_error *err)
{
    VL_TRY(vl_fingerprint_compare(&first->fingerprint, first_where, &second->fingerprint, second_where, err));
    vl_error media;
    bool same_media =
        vl_media_digest_compare(first->media_digest, second->media_digest, first->records, &media) == VL_OK;
    if (first->plan_hash != second->plan_hash)
        return vl_fail(err, VL_FAILED, "the records have other sizes %s than %s; %s", first_where,
                       second_where,
                       same_media ? "a picture or clip differs, or is missing on one side" : media.message);
    return same_media ? VL_OK
                      : vl_fail(err, VL_FAILED, "%s %s and %s", media.message, first_where, second_where);
}

int64_t vl_pack_bytes(const vl_pack *pack)
{
    int64_t bytes = sizeof *pack;
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_sample *sample = &pack->entries[i].sample;
        bytes += (int64_t)(sizeof(vl_pack_entry) +
                           (size_t)sample->tokens * (sizeof(int32_t) + 1 + 3 * sizeof(float)));
        for (int32_t m = 0; m < sample->media_count; m++)
            bytes += vl_medium_bytes(&sample->media[m]);
    }
    return bytes;
}
