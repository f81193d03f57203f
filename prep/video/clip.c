/* Which frames of a video are shown to the model, and at what size. */
#include "prep/image/fit.h"
#include "prep/video/video.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

enum { DEFAULT_FPS = 2, DEFAULT_MIN_FRAMES = 4, DEFAULT_MAX_FRAMES = 768 };
enum { FRAME_MIN_TOKENS = 128, FRAME_MAX_TOKENS = 768, CLIP_TOKENS = 16384 };
enum { RESIZED_MIN_TOKENS = 4, RESIZED_MAX_TOKENS = 16384 };

static const double CLIP_MAX_PIXELS = 0x1p32;
static const double TIME_SLACK_SECONDS = 1e-6;

static double or_default(double value, double fallback)
{
    return value > 0 ? value : fallback;
}

static double token_pixels(const vl_video_rule *rule)
{
    return (double)rule->factor * rule->factor;
}

static vl_fit_rule frame_limits(const vl_video_rule *rule, int32_t count)
{
    double token = token_pixels(rule), asked = or_default(rule->max_pixels, INFINITY);
    double least = or_default(rule->min_pixels, fmin(FRAME_MIN_TOKENS * token, asked));
    double share = or_default(rule->total_pixels, CLIP_TOKENS * token) / count * rule->frame_factor;
    double cap = fmax(FRAME_MAX_TOKENS * token, rule->keeps_cap ? 0 : rule->max_pixels);
    double most = fmax(fmin(cap, share), floor(least * 1.05));
    return (vl_fit_rule){rule->factor, least, fmin(most, asked), .round_up_thin_sides = true};
}

vl_status vl_clip_check_size(int32_t count, vl_extent size, vl_error *err)
{
    if ((double)count * size.height * size.width > CLIP_MAX_PIXELS)
        return vl_fail(err, VL_BAD_DATA, "%d frames of %dx%d are over the limit of %.0f pixels in a clip",
                       count, size.width, size.height, CLIP_MAX_PIXELS);
    return VL_OK;
}

vl_status vl_clip_fit(const vl_video_rule *rule, vl_extent source, int32_t count, vl_extent *size,
                      vl_error *err)
{
    vl_fit_rule limits = frame_limits(rule, count);
    if (rule->resized.height > 0 && rule->resized.width > 0) {
        source = rule->resized;
        limits.min_pixels = RESIZED_MIN_TOKENS * token_pixels(rule);
        limits.max_pixels = RESIZED_MAX_TOKENS * token_pixels(rule);
    }
    VL_TRY(vl_fit(&limits, source, size, err));
    return vl_clip_check_size(count, *size, err);
}

/* The part of a video that a rule asks for. */
typedef struct {
    int64_t first, last;
    double start_seconds, seconds;
} span;

static double end_seconds(const vl_timeline *timeline)
{
    return vl_timeline_seconds(timeline, timeline->frame_count);
}

double vl_video_seconds(const vl_timeline *timeline)
{
    return timeline->is_steady ? (double)timeline->frame_count / timeline->rate : end_seconds(timeline);
}

/* How many of the timeline's ticks, the video's end included, lie before `seconds`. */
static int64_t count_before(const vl_timeline *timeline, double seconds)
{
    int64_t low = 0, high = timeline->frame_count + 1;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (vl_timeline_seconds(timeline, middle) < seconds)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Past the end, this is frame_count. */
static int64_t frame_on_screen(const vl_timeline *timeline, double seconds)
{
    return count_before(timeline, seconds + TIME_SLACK_SECONDS) - 1;
}

static span find_span(const vl_timeline *timeline, const vl_video_rule *rule)
{
    double length = vl_video_seconds(timeline);
    double start = fmin(fmax(rule->start_seconds, 0), length);
    double end = fmin(or_default(rule->end_seconds, length), length);
    if (!timeline->is_steady) {
        int64_t last = VL_MIN(frame_on_screen(timeline, end), timeline->frame_count - 1);
        return (span){frame_on_screen(timeline, start), last, start, end - start};
    }
    int64_t first = (int64_t)ceil(start * timeline->rate);
    int64_t last = VL_MIN((int64_t)floor(end * timeline->rate), timeline->frame_count - 1);
    return (span){first, last, start, (double)(last - first + 1) / timeline->rate};
}

static vl_status fail_empty(const vl_timeline *timeline, const vl_video_rule *rule, vl_error *err)
{
    return vl_fail(err, VL_BAD_DATA, "no frame lies between %g s and %g s; the video lasts %g s",
                   rule->start_seconds, or_default(rule->end_seconds, INFINITY), end_seconds(timeline));
}

static vl_status count_frames(const vl_video_rule *rule, span part, int32_t *count, vl_error *err)
{
    double step = rule->frame_factor, available = (double)(part.last - part.first + 1);
    double least = ceil(or_default(rule->min_frames, DEFAULT_MIN_FRAMES) / step) * step;
    double most = fmin(or_default(rule->max_frames, DEFAULT_MAX_FRAMES), available);
    double wanted = fmin(fmax(part.seconds * or_default(rule->fps, DEFAULT_FPS), least), most);
    double steps = rule->frames > 0 ? rint(rule->frames / step) : floor(wanted / step);
    if (steps > 1 && steps * step > available)
        return vl_fail(err, VL_BAD_DATA, "%d frames are asked for, but the clip has %.0f", rule->frames,
                       available);
    *count = (int32_t)(fmax(steps, 1) * step);
    return VL_OK;
}

/* Frames do not shrink below min_pixels, so a long clip can only keep to the default total with fewer. */
static vl_status fit_within_default(const vl_video_rule *rule, vl_extent source, vl_clip *clip, vl_error *err)
{
    bool may_drop = rule->frames <= 0 && rule->max_frames <= 0 && rule->total_pixels <= 0;
    for (;; clip->count -= rule->frame_factor) {
        VL_TRY(vl_clip_fit(rule, source, clip->count, &clip->size, err));
        double pixels = (double)clip->count / rule->frame_factor * clip->size.height * clip->size.width;
        if (!may_drop || pixels <= CLIP_TOKENS * token_pixels(rule) ||
            clip->count - rule->frame_factor < VL_MAX(rule->min_frames, 1))
            return VL_OK;
    }
}

/* torch.linspace works in float32, from the nearer end, with a fused multiply-add. That decides the ties. */
static int64_t spread_by_number(span part, int32_t index, int32_t count)
{
    float step = (float)(part.last - part.first) / (float)VL_MAX(count - 1, 1);
    float place = index < count / 2 ? fmaf(step, (float)index, (float)part.first)
                                    : fmaf(-step, (float)(count - 1 - index), (float)part.last);
    return (int64_t)rintf(place);
}

static int64_t spread_by_time(const vl_timeline *timeline, span part, int32_t index, int32_t count)
{
    double last_start = vl_timeline_seconds(timeline, part.last);
    double seconds = part.start_seconds + (last_start - part.start_seconds) * index / VL_MAX(count - 1, 1);
    return VL_MIN(VL_MAX(frame_on_screen(timeline, seconds), part.first), part.last);
}

vl_status vl_clip_choose(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip, vl_error *err)
{
    *clip = (vl_clip){0};
    span part = find_span(timeline, rule);
    if (part.first > part.last || part.seconds <= 0)
        return fail_empty(timeline, rule, err);
    VL_TRY(count_frames(rule, part, &clip->count, err));
    VL_TRY(fit_within_default(rule, timeline->size, clip, err));
    double available = (double)(part.last - part.first + 1);
    clip->fps = timeline->is_steady ? clip->count / available * timeline->rate : clip->count / part.seconds;
    clip->frames = vl_allocate((size_t)clip->count, sizeof *clip->frames);
    for (int32_t i = 0; i < clip->count; i++)
        clip->frames[i] = timeline->is_steady ? spread_by_number(part, i, clip->count)
                                              : spread_by_time(timeline, part, i, clip->count);
    return VL_OK;
}

/* The product is transformers' test of a long clip, although a quotient would be the seconds that it covers.
 */
static span without_ends(const vl_timeline *timeline, span part, double max_frames, double fps)
{
    if (part.seconds - 2 <= max_frames * fps)
        return part;
    span inner = {.start_seconds = part.start_seconds + 1};
    if (timeline->is_steady) {
        inner.first = part.first + (int64_t)timeline->rate;
        inner.last = part.first + (int64_t)((double)(part.last - part.first + 1) - timeline->rate);
    } else {
        inner.first = frame_on_screen(timeline, inner.start_seconds);
        inner.last = frame_on_screen(timeline, part.start_seconds + part.seconds - 1);
    }
    inner.last = VL_MIN(inner.last, part.last);
    return inner.first < inner.last ? inner : part;
}

/* As NumPy's linspace() gives whole numbers. */
static int64_t spread_rounding_down(span part, int32_t index, int32_t count)
{
    double step = (double)(part.last - part.first) / VL_MAX(count - 1, 1), offset = index * step;
    return index > 0 && index == count - 1 ? part.last : (int64_t)(offset + (double)part.first);
}

vl_status vl_clip_choose_trimmed(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                                 vl_error *err)
{
    *clip = (vl_clip){0};
    span part = find_span(timeline, rule);
    if (part.first > part.last || part.seconds <= 0)
        return fail_empty(timeline, rule, err);
    double seconds = part.seconds, fps = or_default(rule->fps, DEFAULT_FPS);
    double most = or_default(rule->max_frames, DEFAULT_MAX_FRAMES);
    if (rule->frames > 0) {
        VL_TRY(count_frames(rule, part, &clip->count, err));
    } else {
        part = without_ends(timeline, part, most, fps);
        most = fmin(most, (double)(part.last - part.first + 1));
        clip->count = (int32_t)fmin(fmax(rint(fps * seconds), or_default(rule->min_frames, 1)), most);
    }
    clip->fps = clip->count / seconds;
    clip->frames = vl_allocate((size_t)clip->count, sizeof *clip->frames);
    for (int32_t i = 0; i < clip->count; i++)
        clip->frames[i] = timeline->is_steady ? spread_rounding_down(part, i, clip->count)
                                              : spread_by_time(timeline, part, i, clip->count);
    return VL_OK;
}

/* At a whole frame rate every target falls on the end of a frame, so rounding decides which is taken. Times
 * are therefore float32, as in decord, and the targets are worked out as NumPy 2's arange() does for them. */
static float frame_end(const vl_timeline *timeline, int64_t frame)
{
    return (float)vl_timeline_seconds(timeline, frame + 1);
}

/* The first frame that ends at `seconds` or later; past the end, frame_count. */
static int64_t frame_ending_by(const vl_timeline *timeline, double seconds)
{
    int64_t frame = VL_MAX(count_before(timeline, seconds * (1 - 2 * (double)FLT_EPSILON)) - 1, 0);
    while (frame < timeline->frame_count && frame_end(timeline, frame) < seconds)
        frame++;
    return frame;
}

vl_status vl_clip_choose_paced(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                               vl_error *err)
{
    *clip = (vl_clip){.fps = or_default(rule->fps, DEFAULT_FPS)};
    int64_t first = frame_ending_by(timeline, (float)rule->start_seconds);
    int64_t last =
        frame_ending_by(timeline, nextafterf((float)or_default(rule->end_seconds, INFINITY), INFINITY)) - 1;
    if (first > last)
        return fail_empty(timeline, rule, err);
    float start = frame_end(timeline, first), stop = frame_end(timeline, last) + (float)TIME_SLACK_SECONDS;
    float step = (float)(1 / clip->fps), second = start + step;
    double most = fmin(or_default(rule->max_frames, DEFAULT_MAX_FRAMES), VL_VIDEO_MAX_FRAMES);
    int32_t paced = (int32_t)fmin(fmaxf(ceilf((stop - start) / step), 1), most);
    clip->count = (int32_t)vl_round_up(paced, rule->frame_factor);
    VL_TRY(vl_clip_fit(rule, timeline->size, clip->count, &clip->size, err));
    clip->frames = vl_allocate((size_t)clip->count, sizeof *clip->frames);
    for (int32_t i = 0; i < clip->count; i++) {
        int64_t frame = frame_ending_by(timeline, start + VL_MIN(i, paced - 1) * ((double)second - start));
        clip->frames[i] = VL_MIN(frame, last);
    }
    return VL_OK;
}

vl_status vl_frame_list_choose(const vl_sources *sources, const vl_image_options *options,
                               const vl_video_rule *rule, vl_clip *clip, vl_error *err)
{
    *clip = (vl_clip){.fps = or_default(rule->fps, DEFAULT_FPS)};
    int64_t given = (int64_t)sources->count;
    if (given < 1 || given > VL_VIDEO_MAX_FRAMES)
        return vl_fail(err, VL_BAD_DATA, "a list of %" PRId64 " frames is no video", given);
    vl_extent source;
    VL_TRY(vl_image_probe(sources->items[0], options, &source, err));
    clip->count = (int32_t)vl_round_up(given, rule->frame_factor);
    VL_TRY(vl_clip_fit(rule, source, clip->count, &clip->size, err));
    clip->frames = vl_allocate((size_t)clip->count, sizeof *clip->frames);
    for (int32_t i = 0; i < clip->count; i++)
        clip->frames[i] = VL_MIN(i, given - 1);
    return VL_OK;
}
