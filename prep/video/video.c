/* Opens a video for the FFmpeg module, and turns the frames that it decodes into a clip's pixels. */
#include "prep/image/source.h"
#include "prep/video/module.h"
#include "shared/files/module.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static vl_lazy_module ffmpeg = {
    "libvltune-video.so", "vl_video_module_start", VL_VIDEO_MODULE_VERSION,
    "video needs the FFmpeg module; install libavformat-dev, libavcodec-dev and libswscale-dev"};

typedef struct {
    const char *location;
    const vl_video_module *module;
    vl_video_input input;
    vl_buffer content; /* of a source that is no file */
} opened;

static vl_status open_video(vl_source source, bool allow_http, opened *video, vl_error *err)
{
    *video = (opened){source.location, .input.fd = -1};
    if (vl_module_get(&ffmpeg, (const void **)&video->module, err) != VL_OK) {
        vl_error_locate(err, "%s", vl_source_name(source.location).text);
        return VL_FAILED;
    }
    if (vl_source_kind_of(source) == VL_SOURCE_FILE)
        return vl_source_open(source.location, &video->input.fd, &video->input.size, err);
    if (source.bytes) {
        video->input = (vl_video_input){-1, (const uint8_t *)source.bytes, (int64_t)source.size};
        return VL_OK;
    }
    vl_status status = vl_source_read(source, allow_http, &video->content, err);
    video->input.bytes = (const uint8_t *)video->content.data;
    video->input.size = (int64_t)video->content.size;
    if (status != VL_OK)
        vl_buffer_free(&video->content);
    return status;
}

/* Passes on the module's status, and names the video in its message. */
static vl_status close_video(opened *video, vl_status status, vl_error *err)
{
    if (video->input.fd >= 0)
        close(video->input.fd);
    vl_buffer_free(&video->content);
    if (status != VL_OK)
        vl_error_locate(err, "%s", vl_source_name(video->location).text);
    return status;
}

vl_status vl_video_scan(vl_source source, bool allow_http, vl_timeline *timeline, vl_error *err)
{
    opened video;
    *timeline = (vl_timeline){0};
    VL_TRY(open_video(source, allow_http, &video, err));
    vl_status status = close_video(&video, video.module->scan(&video.input, timeline, err), err);
    if (status != VL_OK)
        vl_timeline_free(timeline);
    return status;
}

/* Brings frames to a clip's size. */
typedef struct {
    const vl_clip *clip;
    uint8_t *pixels;
    vl_extent source; /* the upright size that the rest is made for */
    vl_resizer *first, *second;
    uint8_t *upright, *between;
} assembly;

static void release(assembly *self)
{
    vl_resizer_destroy(self->first);
    vl_resizer_destroy(self->second);
    free(self->upright);
    free(self->between);
}

static void prepare_for(assembly *self, vl_extent source)
{
    if (vl_extent_equal(self->source, source))
        return;
    release(self);
    const vl_clip *clip = self->clip;
    *self = (assembly){clip, self->pixels, source, .upright = vl_allocate_raw(vl_extent_bytes(source), 1)};
    if (!clip->lanczos_size.height) {
        self->first = vl_resizer_create(source, clip->size, VL_FILTER_BICUBIC_FLOAT, vl_simd_best());
        return;
    }
    self->first = vl_resizer_create(source, clip->lanczos_size, VL_FILTER_LANCZOS, vl_simd_best());
    self->second = vl_resizer_create(clip->lanczos_size, clip->size, VL_FILTER_LANCZOS, vl_simd_best());
    self->between = vl_pixels_allocate(vl_extent_bytes(clip->lanczos_size));
}

static void resize_frame(assembly *self, const vl_video_frame *frame, uint8_t *to)
{
    prepare_for(self, vl_orient_extent(frame->size, frame->orientation));
    const uint8_t *rows = frame->pixels;
    size_t stride = frame->stride;
    if (frame->orientation != VL_ORIENT_KEEP) {
        vl_orient_pixels(rows, stride, frame->size, frame->orientation, self->upright);
        rows = self->upright;
        stride = (size_t)self->source.width * 3;
    }
    vl_resizer_run(self->first, rows, stride, self->second ? self->between : to);
    if (self->second)
        vl_resizer_run(self->second, self->between, (size_t)self->clip->lanczos_size.width * 3, to);
}

static void take_frame(void *context, const vl_video_frame *frame)
{
    assembly *self = context;
    size_t size = vl_extent_bytes(self->clip->size);
    const uint8_t *made = NULL;
    for (int32_t i = 0; i < self->clip->count; i++) {
        if (self->clip->frames[i] != frame->number)
            continue;
        uint8_t *place = self->pixels + (size_t)i * size;
        if (made)
            memcpy(place, made, size);
        else
            resize_frame(self, frame, place);
        made = place;
    }
}

vl_status vl_video_decode(vl_source source, bool allow_http, const vl_timeline *timeline, const vl_clip *clip,
                          uint8_t **pixels, vl_error *err)
{
    for (int32_t i = 0; i < clip->count; i++)
        VL_ASSERT(clip->frames[i] >= (i ? clip->frames[i - 1] : 0) &&
                  clip->frames[i] < timeline->frame_count);
    opened video;
    VL_TRY(open_video(source, allow_http, &video, err));
    assembly self = {clip, vl_pixels_allocate((size_t)clip->count * vl_extent_bytes(clip->size))};
    vl_status status = video.module->decode(&video.input, timeline, clip, take_frame, &self, err);
    release(&self);
    if (status == VL_OK)
        *pixels = self.pixels;
    else
        free(self.pixels);
    return close_video(&video, status, err);
}

static vl_status read_frame(vl_source source, const vl_image_options *options, const vl_clip *clip,
                            vl_image *image, vl_error *err)
{
    if (!clip->lanczos_size.height)
        return vl_image_read(source, options, &clip->size, image, err);
    VL_TRY(vl_image_read(source, options, NULL, image, err));
    vl_image_resize(image, clip->lanczos_size, VL_FILTER_LANCZOS);
    vl_image_resize(image, clip->size, VL_FILTER_LANCZOS);
    return VL_OK;
}

vl_status vl_frame_list_decode(const vl_sources *sources, const vl_image_options *options,
                               const vl_clip *clip, uint8_t **pixels, vl_error *err)
{
    size_t size = vl_extent_bytes(clip->size);
    uint8_t *frames = vl_pixels_allocate((size_t)clip->count * size);
    for (int32_t i = 0; i < clip->count; i++) {
        vl_image image;
        vl_status status = read_frame(sources->items[clip->frames[i]], options, clip, &image, err);
        if (status != VL_OK) {
            free(frames);
            return status;
        }
        memcpy(frames + (size_t)i * size, image.pixels, size);
        free(image.pixels);
    }
    *pixels = frames;
    return VL_OK;
}
