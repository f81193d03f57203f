/* Video in three steps: scan a file once into a timeline, choose a clip's frames and size from the timeline
 * alone, and decode the chosen frames. Errors are as in prep/image/image.h. */
#pragma once

#include "prep/image/image.h"
#include "prep/image/resample/resize.h"

enum { VL_VIDEO_MAX_FRAMES = 1 << 24 }; /* in one file: 77 hours at 60 frames a second */

/* A packet at which decoding can start. */
typedef struct {
    int64_t packet;   /* its number in stored order */
    int64_t stamp;    /* what to seek to */
    int64_t position; /* in the file; this and the size tell the packet after a seek */
    int64_t size;
} vl_video_key;

/* Frames are numbered from 0, in the order in which a start-to-end decode shows them. */
typedef struct {
    vl_extent size; /* upright */
    double rate;    /* frames per second: the mean, if it varies */
    bool is_steady; /* every frame starts within half a frame of its number / rate */
    double tick_seconds;
    int64_t frame_count, packet_count, key_count;
    int64_t *ticks;         /* when each frame starts, from 0, and then when the last one ends */
    int64_t *packet_frames; /* the frame that each packet holds, or -1 */
    vl_video_key *keys;
} vl_timeline;

/* Reads every packet. Decodes only a stream whose packets do not tell the order of its frames. */
vl_status vl_video_scan(vl_source source, bool allow_http, vl_timeline *timeline, vl_error *err);
void vl_timeline_free(vl_timeline *timeline);

/* Appends a compressed, versioned form: about 150 bytes for a short clip. Loading checks it. */
void vl_timeline_store(const vl_timeline *timeline, vl_buffer *out);
vl_status vl_timeline_load(const void *bytes, size_t size, vl_timeline *timeline, vl_error *err);

/* When a frame starts. Frame `frame_count` gives the end of the video. */
static inline double vl_timeline_seconds(const vl_timeline *timeline, int64_t frame)
{
    return (double)timeline->ticks[frame] * timeline->tick_seconds;
}

/* Its length: at a steady rate, the frames over the rate, as Python's readers give it. */
double vl_video_seconds(const vl_timeline *timeline);

/* The settings of qwen-vl-utils. In every field but the first two, 0 asks for the default in brackets. */
typedef struct {
    int32_t factor;                    /* sides become multiples of this: patch size x merge size */
    int32_t frame_factor;              /* the count becomes a multiple of this: the temporal patch size */
    double fps;                        /* [2] */
    int32_t frames;                    /* an exact count, in place of fps and the next two */
    int32_t min_frames, max_frames;    /* [4, 768] */
    double min_pixels, max_pixels;     /* of a frame [128 and 768 tokens] */
    double total_pixels;               /* of a clip, frame_factor frames counting once [16,384 tokens] */
    vl_extent resized;                 /* a frame size to round, in place of the three pixel limits */
    double start_seconds, end_seconds; /* [the whole video] */
    bool keeps_cap;                    /* as in qwen-vl-utils, a max_pixels above its default has no effect */
    bool is_paced;                     /* asks for vl_clip_choose_paced() */
} vl_video_rule;

/* What to decode. A recipe with a rule of its own may fill this itself. */
typedef struct {
    int32_t count;
    int64_t *frames; /* ascending, and may repeat; release with free() */
    vl_extent size;
    double fps; /* as sampled: seconds per grid are frame_factor / fps */
    /* If set, frames go to this size and then to `size`, both with Lanczos. Else one bicubic resize does it.
     */
    vl_extent lanczos_size;
} vl_clip;

/* The five functions below open no file, and their messages name none. */

/* qwen-vl-utils' choice: frames spread evenly over the range; by time, where the rate varies. Where frames,
 * max_frames and total_pixels are all 0, a long clip also gives up frames to stay within the default total.
 */
vl_status vl_clip_choose(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                         vl_error *err);
/* StreamingVLM's choice: a frame every 1 / fps seconds, by the times at which frames end, until max_frames.
 */
vl_status vl_clip_choose_paced(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                               vl_error *err);
/* SmolVLM2's choice: frames spread evenly, without the first and last second of a long clip. Gives no size.
 */
vl_status vl_clip_choose_trimmed(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                                 vl_error *err);
vl_status vl_clip_check_size(int32_t count, vl_extent size, vl_error *err);
/* The frame size for a clip of `count` frames. */
vl_status vl_clip_fit(const vl_video_rule *rule, vl_extent source, int32_t count, vl_extent *size,
                      vl_error *err);

/* Gives count x height x width x RGB, which the caller frees. */
vl_status vl_video_decode(vl_source source, bool allow_http, const vl_timeline *timeline, const vl_clip *clip,
                          uint8_t **pixels, vl_error *err);

/* A video given as one image per frame. All are kept, at the size that suits the first, and the last is
 * repeated to fill the count; `fps` is the rule's. Choosing reads the first image's header. */
vl_status vl_frame_list_choose(const vl_sources *sources, const vl_image_options *options,
                               const vl_video_rule *rule, vl_clip *clip, vl_error *err);
vl_status vl_frame_list_decode(const vl_sources *sources, const vl_image_options *options,
                               const vl_clip *clip, uint8_t **pixels, vl_error *err);
