/* Builds a timeline. Mostly each packet holds one frame, and their timestamps give the order. Where that
 * cannot be trusted (H.264 with B-frames in AVI, packed MPEG-4, older codecs), one decode shows the order. */
#include "prep/video/ffmpeg/decoder.h"
#include "prep/video/ffmpeg/demuxer.h"
#include "prep/video/ffmpeg/entries.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_REORDER = 64 };             /* beyond any codec's: timestamps that jump further have restarted */
enum { EMPTY_MPEG4_FRAME_BYTES = 20 }; /* a packet so small may stand for a repeated or a packed frame */

typedef struct {
    int64_t pts, dts, duration, position;
    int32_t size;
    bool is_key, is_hidden;
} packet_facts;

typedef struct {
    int64_t stamp, packet;
} shown_frame;

typedef struct {
    vl_demuxer demuxer;
    AVCodecParserContext *parser;
    VL_LIST(packet_facts) packets;
    VL_LIST(shown_frame) frames;
    size_t first_key;
} scanner;

static bool is_hidden(const vl_demuxer *demuxer)
{
    enum { VP8_SHOW_FRAME = 0x10 };
    const AVPacket *packet = demuxer->packet;
    return packet->flags & AV_PKT_FLAG_DISCARD ||
           (demuxer->stream->codecpar->codec_id == AV_CODEC_ID_VP8 && !(packet->data[0] & VP8_SHOW_FRAME));
}

/* Absurd stamps count as absent, which keeps their differences in range. */
static int64_t checked_stamp(int64_t stamp)
{
    return stamp > -INT64_MAX / 4 && stamp < INT64_MAX / 4 ? stamp : AV_NOPTS_VALUE;
}

/* H.264 with intra refresh marks predicted frames as keys, and decoding from one gives other pixels. */
static bool is_true_key(const AVPacket *packet, AVCodecParserContext *parser, AVCodecContext *codec)
{
    if (!(packet->flags & AV_PKT_FLAG_KEY) || !parser)
        return packet->flags & AV_PKT_FLAG_KEY;
    uint8_t *frame;
    int size;
    parser->flags |= PARSER_FLAG_COMPLETE_FRAMES;
    av_parser_parse2(parser, codec, &frame, &size, packet->data, packet->size, AV_NOPTS_VALUE, AV_NOPTS_VALUE,
                     -1);
    return parser->pict_type == AV_PICTURE_TYPE_I;
}

static vl_status read_packets(scanner *self, AVCodecContext *codec, vl_error *err)
{
    if (codec->codec_id == AV_CODEC_ID_H264 || codec->codec_id == AV_CODEC_ID_HEVC)
        self->parser = av_parser_init((int)codec->codec_id);
    bool ends_cut_off = false;
    while (vl_demuxer_next(&self->demuxer)) {
        const AVPacket *packet = self->demuxer.packet;
        if (self->packets.count == VL_VIDEO_MAX_FRAMES)
            return vl_fail(err, VL_BAD_DATA, "the video is over the limit of %d frames", VL_VIDEO_MAX_FRAMES);
        VL_PUSH(&self->packets,
                (packet_facts){checked_stamp(packet->pts), checked_stamp(packet->dts),
                               checked_stamp(packet->duration), packet->pos, packet->size,
                               is_true_key(packet, self->parser, codec), is_hidden(&self->demuxer)});
        ends_cut_off = packet->flags & AV_PKT_FLAG_CORRUPT;
    }
    self->packets.count -= ends_cut_off;
    while (self->first_key < self->packets.count && !self->packets.items[self->first_key].is_key)
        self->first_key++;
    if (self->first_key == self->packets.count)
        return vl_fail(err, VL_BAD_DATA, "the video has no keyframe");
    return VL_OK;
}

static int compare_frames(const void *left, const void *right)
{
    const shown_frame *a = left, *b = right;
    return (a->stamp > b->stamp) - (a->stamp < b->stamp);
}

static bool has_frame_per_packet(enum AVCodecID codec)
{
    const AVCodecDescriptor *descriptor = avcodec_descriptor_get(codec);
    return codec == AV_CODEC_ID_H264 || codec == AV_CODEC_ID_HEVC || codec == AV_CODEC_ID_VP8 ||
           codec == AV_CODEC_ID_VP9 || codec == AV_CODEC_ID_AV1 || codec == AV_CODEC_ID_MPEG4 ||
           (descriptor && descriptor->props & AV_CODEC_PROP_INTRA_ONLY);
}

/* Frames from before the first keyframe's time lack what they refer to. False if the stamps do not tell. */
static bool order_by_stamps(scanner *self)
{
    const AVCodecParameters *stream = self->demuxer.stream->codecpar;
    bool is_interlaced = stream->field_order > AV_FIELD_PROGRESSIVE; /* a packet may hold half a frame */
    if (!has_frame_per_packet(stream->codec_id) || is_interlaced)
        return false;
    bool in_stored_order = stream->video_delay == 0;
    for (size_t i = self->first_key; i < self->packets.count; i++) {
        packet_facts *packet = &self->packets.items[i];
        if (packet->pts == AV_NOPTS_VALUE && in_stored_order)
            packet->pts = packet->dts;
        if (packet->pts == AV_NOPTS_VALUE ||
            (stream->codec_id == AV_CODEC_ID_MPEG4 && packet->size < EMPTY_MPEG4_FRAME_BYTES))
            return false;
        if (!packet->is_hidden && packet->pts >= self->packets.items[self->first_key].pts)
            VL_PUSH(&self->frames, (shown_frame){packet->pts, (int64_t)i});
    }
    if (self->frames.count == 0)
        return false;
    shown_frame *frames = self->frames.items;
    qsort(frames, self->frames.count, sizeof *frames, compare_frames);
    bool is_reordered = false;
    for (size_t i = 1; i < self->frames.count; i++) {
        if (frames[i].stamp == frames[i - 1].stamp || frames[i].packet < frames[i - 1].packet - MAX_REORDER)
            return false;
        is_reordered |= frames[i].packet < frames[i - 1].packet;
    }
    /* A stream that reorders, with stamps that never do, may have been stamped in stored order by a remuxer.
     */
    return is_reordered || in_stored_order;
}

static void collect_frames(scanner *self, vl_video_decoder *decoder, bool *seen)
{
    while (vl_video_decoder_receive(decoder) >= 0) {
        int64_t packet = decoder->frame->pts;
        if (packet < 0 || packet >= (int64_t)self->packets.count || seen[packet])
            continue;
        seen[packet] = true;
        VL_PUSH(&self->frames, (shown_frame){.packet = packet});
    }
}

/* The n-th frame shown takes the n-th smallest stamp. */
static vl_status stamp_in_order(scanner *self, vl_error *err)
{
    bool all_have_pts = true;
    for (size_t i = 0; i < self->frames.count; i++)
        all_have_pts &= self->packets.items[self->frames.items[i].packet].pts != AV_NOPTS_VALUE;
    shown_frame *sorted = vl_allocate(self->frames.count, sizeof *sorted);
    for (size_t i = 0; i < self->frames.count; i++) {
        const packet_facts *packet = &self->packets.items[self->frames.items[i].packet];
        sorted[i].stamp = all_have_pts || packet->dts == AV_NOPTS_VALUE ? packet->pts : packet->dts;
    }
    qsort(sorted, self->frames.count, sizeof *sorted, compare_frames);
    bool all_stamped = sorted[0].stamp != AV_NOPTS_VALUE;
    double period =
        av_q2d(av_inv_q(av_mul_q(self->demuxer.stream->r_frame_rate, self->demuxer.stream->time_base)));
    bool has_period = period > 0 && period < INT32_MAX;
    for (size_t i = 0; i < self->frames.count && (all_stamped || has_period); i++)
        self->frames.items[i].stamp = all_stamped ? sorted[i].stamp : llround((double)i * period);
    free(sorted);
    return all_stamped || has_period ? VL_OK
                                     : vl_fail(err, VL_BAD_DATA, "the video has no timestamps or rate");
}

static vl_status order_by_decoding(scanner *self, vl_video_decoder *decoder, vl_error *err)
{
    self->frames.count = 0;
    VL_TRY(vl_demuxer_rewind(&self->demuxer, err));
    decoder->codec->skip_loop_filter = AVDISCARD_ALL; /* only the order counts */
    bool *seen = vl_allocate(self->packets.count, sizeof *seen);
    for (size_t i = 0; i < self->packets.count && vl_demuxer_next(&self->demuxer); i++) {
        if (i >= self->first_key)
            vl_video_decoder_send(decoder, self->demuxer.packet, (int64_t)i);
        collect_frames(self, decoder, seen);
    }
    vl_video_decoder_send(decoder, NULL, 0);
    collect_frames(self, decoder, seen);
    free(seen);
    if (self->frames.count == 0)
        return vl_fail(err, VL_BAD_DATA, "no frame of the video decodes");
    return stamp_in_order(self, err);
}

static void fill_frames(const scanner *self, vl_timeline *timeline)
{
    const shown_frame *frames = self->frames.items;
    int64_t count = timeline->frame_count = (int64_t)self->frames.count;
    timeline->packet_count = (int64_t)self->packets.count;
    timeline->ticks = vl_allocate(self->frames.count + 1, sizeof *timeline->ticks);
    timeline->packet_frames = vl_allocate(self->packets.count, sizeof *timeline->packet_frames);
    for (int64_t packet = 0; packet < timeline->packet_count; packet++)
        timeline->packet_frames[packet] = -1;
    for (int64_t frame = 0; frame < count; frame++) {
        timeline->ticks[frame] = frames[frame].stamp - frames[0].stamp;
        timeline->packet_frames[frames[frame].packet] = frame;
    }
    int64_t last_duration = self->packets.items[frames[count - 1].packet].duration;
    if (last_duration <= 0 && count > 1)
        last_duration = frames[count - 1].stamp - frames[count - 2].stamp;
    timeline->ticks[count] = timeline->ticks[count - 1] + VL_MAX(last_duration, 1);
}

/* After the first, a key must hold a later frame than the one before it, and be recognisable after a seek. */
static void fill_keys(const scanner *self, vl_timeline *timeline)
{
    VL_LIST(vl_video_key) keys = {0};
    bool paints_over = self->demuxer.stream->codecpar->codec_id == AV_CODEC_ID_GIF;
    int64_t last_frame = -1, last_position = -1;
    for (size_t i = self->first_key; i < self->packets.count; i++) {
        const packet_facts *packet = &self->packets.items[i];
        int64_t stamp = packet->dts != AV_NOPTS_VALUE ? packet->dts : packet->pts;
        bool usable = packet->is_key && !paints_over && stamp != AV_NOPTS_VALUE &&
                      timeline->packet_frames[i] > last_frame && packet->position > last_position;
        if (usable || i == self->first_key) {
            VL_PUSH(&keys, (vl_video_key){(int64_t)i, stamp, packet->position, packet->size});
            last_frame = timeline->packet_frames[i];
            last_position = packet->position;
        }
    }
    timeline->keys = keys.items;
    timeline->key_count = (int64_t)keys.count;
}

static bool keeps_rate(const vl_timeline *timeline, double rate)
{
    for (int64_t frame = 0; frame < timeline->frame_count; frame++)
        if (!(fabs(vl_timeline_seconds(timeline, frame) * rate - (double)frame) < 0.5))
            return false;
    return rate > 0;
}

/* The header's rate is exact where timestamps are rounded, so it stands unless they contradict it. */
static void fill_rate(const AVStream *stream, vl_timeline *timeline)
{
    timeline->tick_seconds = av_q2d(stream->time_base);
    timeline->rate = av_q2d(stream->avg_frame_rate);
    if (!keeps_rate(timeline, timeline->rate))
        timeline->rate = (double)timeline->frame_count / vl_timeline_seconds(timeline, timeline->frame_count);
    timeline->is_steady = keeps_rate(timeline, timeline->rate);
}

static vl_status fill_size(const vl_demuxer *demuxer, vl_timeline *timeline, vl_error *err)
{
    int32_t height = demuxer->stream->codecpar->height, width = demuxer->stream->codecpar->width;
    if (height < 1 || width < 1 || (int64_t)height * width > VL_IMAGE_MAX_PIXELS)
        return vl_fail(err, VL_BAD_DATA, "frames of %dx%d are empty or over the limit of %d pixels", width,
                       height, VL_IMAGE_MAX_PIXELS);
    timeline->size = vl_orient_extent((vl_extent){height, width}, vl_demuxer_orientation(demuxer));
    return VL_OK;
}

static vl_status scan(scanner *self, vl_video_decoder *decoder, vl_timeline *timeline, vl_error *err)
{
    /* The decoder is opened even if unused, so that a missing one shows before training starts. */
    VL_TRY(vl_video_decoder_open(decoder, self->demuxer.stream->codecpar, err));
    VL_TRY(fill_size(&self->demuxer, timeline, err));
    VL_TRY(read_packets(self, decoder->codec, err));
    if (!order_by_stamps(self))
        VL_TRY(order_by_decoding(self, decoder, err));
    fill_frames(self, timeline);
    fill_keys(self, timeline);
    fill_rate(self->demuxer.stream, timeline);
    return VL_OK;
}

vl_status vl_ffmpeg_scan(const vl_video_input *input, vl_timeline *timeline, vl_error *err)
{
    scanner self = {0};
    vl_video_decoder decoder = {0};
    vl_status status = vl_demuxer_open(&self.demuxer, input, err);
    if (status == VL_OK)
        status = scan(&self, &decoder, timeline, err);
    status = vl_demuxer_verdict(&self.demuxer, status, err);
    av_parser_close(self.parser);
    vl_video_decoder_close(&decoder);
    vl_demuxer_close(&self.demuxer);
    free(self.packets.items);
    free(self.frames.items);
    return status;
}
