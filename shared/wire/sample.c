#include "shared/wire/sample.h"

#include <math.h>

Vl__Sample *vl_sample_to_proto(const vl_sample *sample)
{
    size_t count = (size_t)sample->media_count, tokens = (size_t)sample->tokens;
    Vl__Sample *proto = vl_allocate(1, sizeof *proto + count * (sizeof(Vl__Medium) + sizeof(Vl__Medium *)));
    vl__sample__init(proto);
    proto->record = sample->record;
    proto->place = sample->place;
    proto->fault = sample->fault;
    proto->annotation = sample->annotation;
    proto->n_ids = tokens;
    proto->ids = sample->ids;
    proto->roles = (ProtobufCBinaryData){tokens, sample->roles};
    proto->n_positions = 3 * tokens;
    proto->positions = sample->positions;
    proto->target = sample->target;
    proto->prompt_tokens = sample->prompt_tokens;
    proto->n_answer_tokens = (size_t)sample->answer_count;
    proto->answer_tokens = sample->answer_tokens;

    Vl__Medium *media = (Vl__Medium *)(proto + 1);
    proto->n_media = count;
    proto->media = (Vl__Medium **)(media + count);
    for (size_t i = 0; i < count; i++) {
        vl__medium__init(&media[i]);
        media[i].is_video = sample->media[i].is_video;
        media[i].frames = sample->media[i].frames;
        media[i].height = sample->media[i].height;
        media[i].width = sample->media[i].width;
        media[i].seconds_per_grid = sample->media[i].seconds_per_grid;
        proto->media[i] = &media[i];
    }
    return proto;
}

static bool is_side(int32_t length)
{
    return length >= 1 && length <= VL_MAX_MEDIUM_SIDE;
}

static bool is_medium(const Vl__Medium *medium)
{
    return is_side(medium->frames) && is_side(medium->height) && is_side(medium->width) &&
           (int64_t)medium->frames * medium->height * medium->width * 3 <= VL_MAX_MEDIUM_BYTES &&
           isfinite(medium->seconds_per_grid);
}

static bool answers_add_up(const Vl__Sample *proto)
{
    int64_t tokens = proto->prompt_tokens;
    for (size_t i = 0; i < proto->n_answer_tokens; i++) {
        if (proto->answer_tokens[i] < 1)
            return false;
        tokens += proto->answer_tokens[i];
    }
    return !proto->n_answer_tokens || (proto->prompt_tokens > 0 && tokens == (int64_t)proto->n_ids);
}

/* What is wrong with it, or NULL. */
static const char *find_flaw(const Vl__Sample *proto)
{
    size_t tokens = proto->n_ids;
    if (proto->record < 0)
        return "a negative record number";
    if (tokens > VL_MAX_SAMPLE_TOKENS || (tokens == 0) != (proto->fault[0] != '\0'))
        return "a number of tokens that it cannot have";
    if (proto->roles.len != tokens || proto->n_positions != 3 * tokens || proto->n_media > tokens ||
        proto->prompt_tokens < 0 || (size_t)proto->prompt_tokens > tokens || !answers_add_up(proto))
        return "lengths that disagree";
    for (size_t i = 0; i < tokens; i++)
        if (proto->roles.data[i] > VL_TOKEN_MEDIA || (i == 0 && proto->roles.data[i] == VL_TOKEN_LABEL))
            return "a token with an impossible role";
    for (size_t i = 0; i < proto->n_positions; i++)
        if (!isfinite(proto->positions[i]))
            return "a position that is not finite";
    for (size_t i = 0; i < proto->n_media; i++)
        if (!is_medium(proto->media[i]))
            return "a picture or clip of an impossible size";
    return NULL;
}

vl_status vl_sample_from_proto(const Vl__Sample *proto, vl_sample *sample, vl_error *err)
{
    const char *flaw = find_flaw(proto);
    if (flaw)
        return vl_fail(err, VL_FAILED, "a sample has %s", flaw);
    *sample = (vl_sample){.record = proto->record,
                          .place = vl_copy_text(proto->place),
                          .tokens = (int32_t)proto->n_ids,
                          .prompt_tokens = proto->prompt_tokens,
                          .media_count = (int32_t)proto->n_media,
                          .target = proto->target,
                          .annotation = proto->annotation[0] ? vl_copy_text(proto->annotation) : NULL};
    if (proto->fault[0]) {
        sample->fault = vl_copy_text(proto->fault);
        return VL_OK;
    }
    sample->answer_count = (int32_t)proto->n_answer_tokens;
    if (sample->answer_count)
        sample->answer_tokens = vl_duplicate(proto->answer_tokens, proto->n_answer_tokens * sizeof(int32_t));
    sample->ids = vl_duplicate(proto->ids, proto->n_ids * sizeof *proto->ids);
    sample->roles = vl_duplicate(proto->roles.data, proto->roles.len);
    sample->positions = vl_duplicate(proto->positions, proto->n_positions * sizeof *proto->positions);
    sample->media = vl_allocate(proto->n_media, sizeof *sample->media);
    for (size_t i = 0; i < proto->n_media; i++) {
        const Vl__Medium *medium = proto->media[i];
        sample->media[i] = (vl_medium){.is_video = medium->is_video,
                                       .frames = medium->frames,
                                       .height = medium->height,
                                       .width = medium->width,
                                       .seconds_per_grid = medium->seconds_per_grid};
    }
    return VL_OK;
}

void vl_proto_append(const ProtobufCMessage *message, vl_buffer *out)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    VL_ASSERT(protobuf_c_message_pack(message, (uint8_t *)vl_buffer_extend(out, size)) == size);
}
