/* Decodes chosen frames, in runs that each start at a keyframe and end with the last packet they need.
 * Packets are known by their number in the timeline, never by their timestamps. */
#include "prep/video/ffmpeg/decoder.h"
#include "prep/video/ffmpeg/demuxer.h"
#include "prep/video/ffmpeg/entries.h"

#include <inttypes.h>
#include <stdlib.h>

enum { NEAR_PACKETS = 32 }; /* reading past so few is no slower than a seek */
enum { MAX_LEAD_KEYS = 16 };

typedef struct {
    int64_t frame, packet, key;
    bool is_done;
} target;

typedef struct {
    const vl_timeline *timeline;
    vl_frame_taker *take;
    void *context;
    target *targets; /* by frame, each once */
    size_t target_count;
    vl_demuxer demuxer;
    int64_t current; /* the number of the demuxer's packet; -1 before the first, and INT64_MAX if unknown */
    vl_video_decoder decoder;
    bool may_skip;
} job;

static int compare_targets(const void *left, const void *right)
{
    const target *a = left, *b = right;
    return (a->frame > b->frame) - (a->frame < b->frame);
}

/* The target that a packet holds, unless it is done. */
static target *open_target(const job *self, int64_t packet)
{
    if (packet < 0 || packet >= self->timeline->packet_count)
        return NULL;
    target sought = {.frame = self->timeline->packet_frames[packet]};
    target *found = bsearch(&sought, self->targets, self->target_count, sizeof sought, compare_targets);
    return found && !found->is_done ? found : NULL;
}

static int64_t key_frame(const vl_timeline *timeline, int64_t key)
{
    return timeline->packet_frames[timeline->keys[key].packet];
}

/* A frame's key is the last one shown no later than it: a frame stored after a key but shown before it still
 * refers to the pictures before that key. */
static void list_targets(job *self, const vl_clip *clip)
{
    const vl_timeline *timeline = self->timeline;
    self->targets = vl_allocate((size_t)clip->count, sizeof *self->targets);
    int64_t key = 0;
    for (int32_t i = 0; i < clip->count; i++) {
        while (key + 1 < timeline->key_count && key_frame(timeline, key + 1) <= clip->frames[i])
            key++;
        if (i == 0 || clip->frames[i] != clip->frames[i - 1])
            self->targets[self->target_count++] = (target){.frame = clip->frames[i], .key = key};
    }
    for (int64_t packet = 0; packet < timeline->packet_count; packet++) {
        target *held = open_target(self, packet);
        if (held)
            held->packet = packet;
    }
}

/* Whether nothing refers to what the decoder calls a non-reference frame. In HEVC a higher temporal layer
 * may. */
static bool may_skip_frames(const AVCodecParameters *stream)
{
    enum { HVCC_LAYERS_BYTE = 21 };
    if (stream->codec_id == AV_CODEC_ID_HEVC)
        return stream->extradata_size > HVCC_LAYERS_BYTE && stream->extradata[0] == 1 &&
               (stream->extradata[HVCC_LAYERS_BYTE] >> 3 & 7) == 1;
    return stream->codec_id == AV_CODEC_ID_H264 && stream->field_order <= AV_FIELD_PROGRESSIVE;
}

static bool is_key_packet(const AVPacket *packet, const vl_video_key *key)
{
    return packet->pos == key->position && packet->size == key->size;
}

static bool advance(job *self)
{
    bool found = vl_demuxer_next(&self->demuxer);
    self->current = found ? self->current + 1 : INT64_MAX;
    return found;
}

/* A seek lands only near its aim. This one succeeds if it then meets `key`, or an earlier one. */
static bool seek_to_or_before(job *self, int64_t aim, int64_t key)
{
    const vl_video_key *keys = self->timeline->keys;
    vl_demuxer *demuxer = &self->demuxer;
    self->current = INT64_MAX;
    if (av_seek_frame(demuxer->container, demuxer->stream->index, keys[aim].stamp, AVSEEK_FLAG_BACKWARD) < 0)
        return false;
    while (vl_demuxer_next(demuxer) && demuxer->packet->pos <= keys[key].position)
        for (int64_t met = key; met >= 0 && keys[met].position >= demuxer->packet->pos; met--)
            if (is_key_packet(demuxer->packet, &keys[met])) {
                self->current = keys[met].packet;
                return true;
            }
    return false;
}

static vl_status seek(job *self, int64_t key, vl_error *err)
{
    for (int64_t back = 0; back < key; back = back * 2 + 1)
        if (seek_to_or_before(self, key - back, key))
            return VL_OK;
    self->current = -1;
    return vl_demuxer_rewind(&self->demuxer, err);
}

/* Makes the key's packet the demuxer's. */
static vl_status go_to_key(job *self, int64_t key, vl_error *err)
{
    const vl_video_key *wanted = &self->timeline->keys[key];
    if (self->current >= wanted->packet || (key > 0 && wanted->packet - self->current > NEAR_PACKETS))
        VL_TRY(seek(self, key, err));
    while (self->current < wanted->packet)
        advance(self);
    if (self->current != wanted->packet || !is_key_packet(self->demuxer.packet, wanted))
        return vl_fail(err, VL_BAD_DATA, "the video has changed since it was indexed");
    return VL_OK;
}

static vl_status deliver(job *self, target *wanted, vl_error *err)
{
    VL_TRY(vl_video_decoder_convert(&self->decoder, AV_PIX_FMT_RGB24, err));
    const AVFrame *rgb = self->decoder.converted;
    vl_video_frame frame = {wanted->frame,
                            {rgb->height, rgb->width},
                            vl_demuxer_orientation(&self->demuxer),
                            rgb->data[0],
                            (size_t)rgb->linesize[0]};
    self->take(self->context, &frame);
    wanted->is_done = true;
    return VL_OK;
}

static vl_status fail_damaged(const job *self, int64_t frame, vl_error *err)
{
    return vl_fail(err, VL_BAD_DATA, "the video is damaged near %.2f s (frame %" PRId64 ")",
                   vl_timeline_seconds(self->timeline, frame), frame);
}

/* Frames shown before the run's key may lack their references, and nothing after the key depends on them. */
static bool matters(const job *self, int64_t packet, int64_t key)
{
    return packet >= 0 && packet < self->timeline->packet_count &&
           self->timeline->packet_frames[packet] >= VL_MAX(key_frame(self->timeline, key), 0);
}

static vl_status receive_frames(job *self, int64_t key, vl_error *err)
{
    const AVFrame *frame = self->decoder.frame;
    while (vl_video_decoder_receive(&self->decoder) >= 0) {
        if (!matters(self, frame->pts, key))
            continue;
        if (frame->decode_error_flags || frame->flags & AV_FRAME_FLAG_CORRUPT)
            return fail_damaged(self, self->timeline->packet_frames[frame->pts], err);
        target *wanted = open_target(self, frame->pts);
        if (wanted)
            VL_TRY(deliver(self, wanted, err));
    }
    return VL_OK;
}

static vl_status decode_packets(job *self, int64_t key, int64_t last_packet, vl_error *err)
{
    VL_TRY(go_to_key(self, key, err));
    avcodec_flush_buffers(self->decoder.codec);
    do {
        bool skip = self->may_skip && !open_target(self, self->current);
        self->decoder.codec->skip_frame = skip ? AVDISCARD_NONREF : AVDISCARD_DEFAULT;
        int result = vl_video_decoder_send(&self->decoder, self->demuxer.packet, self->current);
        if (result < 0 && matters(self, self->current, key))
            return fail_damaged(self, self->timeline->packet_frames[self->current], err);
        VL_TRY(receive_frames(self, key, err));
    } while (self->current < last_packet && advance(self));
    vl_video_decoder_send(&self->decoder, NULL, 0);
    return receive_frames(self, key, err);
}

/* Decodes the target `first`, from `lead` keys before its own, and all that follow without a gap. */
static vl_status decode_run(job *self, size_t first, int64_t lead, vl_error *err)
{
    int64_t last_packet = self->targets[first].packet;
    size_t end = first + 1;
    for (; end < self->target_count && self->timeline->keys[self->targets[end].key].packet <= last_packet + 1;
         end++)
        last_packet = VL_MAX(last_packet, self->targets[end].packet);
    VL_TRY(decode_packets(self, VL_MAX(self->targets[first].key - lead, 0), last_packet, err));
    for (size_t i = first; i < end; i++)
        if (!self->targets[i].is_done)
            return fail_damaged(self, self->targets[i].frame, err);
    return VL_OK;
}

/* Frames after some keys of broadcast streams still refer to earlier ones, so a failed run starts earlier. */
static vl_status decode_target(job *self, size_t index, vl_error *err)
{
    for (int64_t lead = 0;; lead = VL_MAX(lead * 4, 1)) {
        vl_status status = decode_run(self, index, lead, err);
        if (status == VL_OK || self->targets[index].is_done)
            return VL_OK; /* a later target that failed gets its own turn */
        bool can_retry = status == VL_BAD_DATA && self->demuxer.stream && !self->demuxer.read_errno;
        if (!can_retry || lead >= VL_MIN(self->targets[index].key, MAX_LEAD_KEYS))
            return status;
    }
}

static vl_status decode_targets(job *self, vl_error *err)
{
    VL_TRY(vl_video_decoder_open(&self->decoder, self->demuxer.stream->codecpar, err));
    self->may_skip = may_skip_frames(self->demuxer.stream->codecpar);
    for (size_t i = 0; i < self->target_count; i++)
        if (!self->targets[i].is_done)
            VL_TRY(decode_target(self, i, err));
    return VL_OK;
}

vl_status vl_ffmpeg_decode(const vl_video_input *input, const vl_timeline *timeline, const vl_clip *clip,
                           vl_frame_taker *take, void *context, vl_error *err)
{
    job self = {timeline, take, context, .current = -1};
    list_targets(&self, clip);
    vl_status status = vl_demuxer_open(&self.demuxer, input, err);
    if (status == VL_OK)
        status = decode_targets(&self, err);
    status = vl_demuxer_verdict(&self.demuxer, status, err);
    vl_video_decoder_close(&self.decoder);
    vl_demuxer_close(&self.demuxer);
    free(self.targets);
    return status;
}
