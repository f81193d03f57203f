/* Opens prep/image and prep/video to the tests and the benchmark. Each line of standard input is a JSON
 * request. Its answer is a line of JSON, and then as many bytes as that line's "bytes" says. */
#include "prep/image/augment.h"
#include "prep/image/fit.h"
#include "prep/image/formats/format.h"
#include "prep/image/source.h"
#include "prep/video/video.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct {
    json_t *request, *answer;
    vl_buffer bytes;
    vl_error err;
} call;

static double number(const call *self, const char *name)
{
    return json_number_value(json_object_get(self->request, name));
}

static bool flag(const call *self, const char *name)
{
    return json_is_true(json_object_get(self->request, name));
}

static const char *text(const call *self, const char *name)
{
    const char *value = json_string_value(json_object_get(self->request, name));
    return value ? value : "";
}

static int32_t item(const call *self, const char *name, size_t index)
{
    return (int32_t)json_integer_value(json_array_get(json_object_get(self->request, name), index));
}

static vl_extent extent(const call *self, const char *name)
{
    return (vl_extent){item(self, name, 0), item(self, name, 1)};
}

static vl_image_options image_options(const call *self)
{
    return (vl_image_options){flag(self, "ignore_exif"), flag(self, "drop_alpha"),
                              flag(self, "allow_cut_off"), flag(self, "allow_http"), number(self, "pdf_dpi")};
}

static void give_size(call *self, vl_extent size)
{
    json_object_set_new(self->answer, "size", json_pack("[ii]", size.height, size.width));
}

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void give_time(call *self, const char *name, double start)
{
    json_object_set_new(self->answer, name, json_real(cpu_seconds() - start));
}

static vl_status best_simd(call *self, vl_source source)
{
    (void)source;
    json_object_set_new(self->answer, "simd", json_integer(vl_simd_best()));
    return VL_OK;
}

static vl_status probe(call *self, vl_source source)
{
    vl_image_options options = image_options(self);
    vl_extent size;
    VL_TRY(vl_image_probe(source, &options, &size, &self->err));
    give_size(self, size);
    return VL_OK;
}

static vl_status fit(call *self, vl_source source)
{
    (void)source;
    vl_fit_rule rule = {(int32_t)number(self, "factor"), number(self, "min_pixels"),
                        number(self, "max_pixels"), flag(self, "round_up_thin_sides")};
    vl_extent size;
    VL_TRY(vl_fit(&rule, extent(self, "size"), &size, &self->err));
    give_size(self, size);
    return VL_OK;
}

static void resize_with(vl_image *image, vl_extent size, vl_filter filter, vl_simd simd)
{
    uint8_t *pixels = vl_allocate_raw(vl_extent_bytes(size), 1);
    vl_resizer *resizer = vl_resizer_create(image->size, size, filter, simd);
    vl_resizer_run(resizer, image->pixels, (size_t)image->size.width * 3, pixels);
    vl_resizer_destroy(resizer);
    free(image->pixels);
    *image = (vl_image){size, pixels};
}

static void augment(const call *self, vl_image *image, vl_extent size)
{
    vl_augment_rule rule = {number(self, "min_scale"), flag(self, "flip"), flag(self, "rand_augment")};
    uint64_t key = (uint64_t)number(self, "key");
    vl_image_crop_resize(image, vl_augment_crop(&rule, image->size, key), size, VL_FILTER_BICUBIC);
    vl_image_augment(image, &rule, key);
}

static void change(const call *self, vl_image *image)
{
    vl_extent size = extent(self, "size");
    vl_filter filter = (vl_filter)number(self, "filter");
    vl_box box = {item(self, "box", 0), item(self, "box", 1), {item(self, "box", 2), item(self, "box", 3)}};
    if (json_object_get(self->request, "key"))
        augment(self, image, size);
    else if (json_object_get(self->request, "simd"))
        resize_with(image, size, filter, (vl_simd)number(self, "simd"));
    else if (box.size.height > 0)
        vl_image_crop_resize(image, box, size, filter);
    else if (size.height > 0)
        vl_image_resize(image, size, filter);
}

static vl_status read_image(call *self, vl_source source)
{
    vl_image_options options = image_options(self);
    vl_image image;
    double start = cpu_seconds();
    vl_extent wanted = extent(self, "read_size");
    VL_TRY(vl_image_read(source, &options, wanted.height ? &wanted : NULL, &image, &self->err));
    give_time(self, "decode_seconds", start);
    start = cpu_seconds();
    change(self, &image);
    give_time(self, "resize_seconds", start);
    give_size(self, image.size);

    vl_status status = VL_OK;
    if (strcmp(text(self, "encode"), "jpeg") == 0)
        status = vl_image_encode_jpeg(&image, (int)number(self, "quality"), &self->bytes, &self->err);
    else if (strcmp(text(self, "encode"), "png") == 0)
        status = vl_image_encode_png(&image, &self->bytes, &self->err);
    else
        vl_buffer_append(&self->bytes, image.pixels, vl_extent_bytes(image.size));
    free(image.pixels);
    return status;
}

static vl_video_rule video_rule(const call *self)
{
    return (vl_video_rule){
        .factor = 28,
        .frame_factor = 2,
        .fps = number(self, "fps"),
        .frames = (int32_t)number(self, "nframes"),
        .min_frames = (int32_t)number(self, "min_frames"),
        .max_frames = (int32_t)number(self, "max_frames"),
        .min_pixels = number(self, "min_pixels"),
        .max_pixels = number(self, "max_pixels"),
        .total_pixels = number(self, "total_pixels"),
        .resized = {(int32_t)number(self, "resized_height"), (int32_t)number(self, "resized_width")},
        .start_seconds = number(self, "video_start"),
        .end_seconds = number(self, "video_end")};
}

static void give_clip(call *self, const vl_clip *clip, uint8_t *pixels)
{
    json_t *frames = json_array();
    for (int32_t i = 0; i < clip->count; i++)
        json_array_append_new(frames, json_integer(clip->frames[i]));
    json_object_set_new(self->answer, "frames", frames);
    json_object_set_new(self->answer, "fps", json_real(clip->fps));
    give_size(self, clip->size);
    if (pixels)
        vl_buffer_append(&self->bytes, pixels, vl_extent_bytes(clip->size) * (size_t)clip->count);
    free(pixels);
}

/* Through the stored form, as an index keeps it. "timeline" names a stored one to use in place of a scan. */
static vl_status get_timeline(call *self, vl_source source, vl_timeline *timeline, vl_buffer *stored)
{
    if (*text(self, "timeline")) {
        VL_TRY(vl_source_read((vl_source){text(self, "timeline")}, false, stored, &self->err));
    } else {
        double start = cpu_seconds();
        VL_TRY(vl_video_scan(source, flag(self, "allow_http"), timeline, &self->err));
        give_time(self, "scan_seconds", start);
        vl_timeline_store(timeline, stored);
        vl_timeline_free(timeline);
    }
    return vl_timeline_load(stored->data, stored->size, timeline, &self->err);
}

static vl_status scan(call *self, vl_source source)
{
    vl_timeline timeline;
    VL_TRY(get_timeline(self, source, &timeline, &self->bytes));
    json_t *seconds = json_array();
    for (int64_t frame = 0; frame <= timeline.frame_count; frame++)
        json_array_append_new(seconds, json_real(vl_timeline_seconds(&timeline, frame)));
    json_object_set_new(self->answer, "seconds", seconds);
    json_object_set_new(self->answer, "rate", json_real(timeline.rate));
    give_size(self, timeline.size);
    vl_timeline_free(&timeline);
    return VL_OK;
}

/* "frames" asks for those frames at their own size; else the rule chooses. */
static vl_status choose(call *self, const vl_timeline *timeline, vl_clip *clip)
{
    vl_video_rule rule = video_rule(self);
    size_t count = json_array_size(json_object_get(self->request, "frames"));
    if (count == 0)
        return (flag(self, "paced") ? vl_clip_choose_paced : vl_clip_choose)(timeline, &rule, clip,
                                                                             &self->err);
    *clip = (vl_clip){(int32_t)count, vl_allocate(count, sizeof *clip->frames), timeline->size};
    for (size_t i = 0; i < count; i++)
        clip->frames[i] = item(self, "frames", i);
    return VL_OK;
}

static vl_status read_video(call *self, vl_source source)
{
    vl_timeline timeline = {0};
    vl_buffer stored = {0};
    vl_clip clip = {0};
    uint8_t *pixels = NULL;
    vl_status status = get_timeline(self, source, &timeline, &stored);
    if (status == VL_OK)
        status = choose(self, &timeline, &clip);
    double start = cpu_seconds();
    if (status == VL_OK && !flag(self, "choose_only"))
        status = vl_video_decode(source, flag(self, "allow_http"), &timeline, &clip, &pixels, &self->err);
    give_time(self, "decode_seconds", start);
    if (status == VL_OK)
        give_clip(self, &clip, pixels);
    free(clip.frames);
    vl_timeline_free(&timeline);
    vl_buffer_free(&stored);
    return status;
}

static vl_status read_frame_list(call *self, vl_source source)
{
    (void)source;
    vl_strings locations = {0};
    vl_strings_split(&locations, text(self, "locations"), "\n");
    vl_sources frames = {0};
    for (size_t i = 0; i < locations.count; i++)
        VL_PUSH(&frames, (vl_source){vl_copy_text(locations.items[i])});
    vl_image_options options = image_options(self);
    vl_video_rule rule = video_rule(self);
    vl_clip clip = {0};
    uint8_t *pixels = NULL;
    vl_status status = vl_frame_list_choose(&frames, &options, &rule, &clip, &self->err);
    if (status == VL_OK)
        status = vl_frame_list_decode(&frames, &options, &clip, &pixels, &self->err);
    if (status == VL_OK)
        give_clip(self, &clip, pixels);
    free(clip.frames);
    vl_sources_free(&frames);
    vl_strings_free(&locations);
    return status;
}

static vl_status dispatch(call *self, vl_source source)
{
    static const struct {
        const char *name;
        vl_status (*run)(call *self, vl_source source);
    } actions[] = {{"simd", best_simd},
                   {"probe", probe},
                   {"fit", fit},
                   {"image", read_image},
                   {"scan", scan},
                   {"video", read_video},
                   {"frame_list", read_frame_list}};
    for (size_t i = 0; i < VL_COUNT(actions); i++)
        if (strcmp(actions[i].name, text(self, "action")) == 0)
            return actions[i].run(self, source);
    return vl_fail(&self->err, VL_USAGE, "no such action");
}

static void serve(const char *line)
{
    call self = {json_loads(line, 0, NULL), json_object()};
    vl_source source = vl_source_locate(text(&self, "folder"), text(&self, "source"));
    vl_status status = dispatch(&self, source);
    if (status != VL_OK) {
        VL_ASSERT(status == self.err.status);
        json_object_set_new(self.answer, "error", json_string(self.err.message));
        json_object_set_new(self.answer, "status", json_integer(status));
    }
    if (flag(&self, "no_bytes"))
        vl_buffer_truncate(&self.bytes, 0);
    json_object_set_new(self.answer, "bytes", json_integer((json_int_t)self.bytes.size));
    json_dumpf(self.answer, stdout, JSON_COMPACT);
    putchar('\n');
    if (self.bytes.size > 0)
        fwrite(self.bytes.data, 1, self.bytes.size, stdout);
    fflush(stdout);
    free((void *)source.location);
    vl_buffer_free(&self.bytes);
    json_decref(self.request);
    json_decref(self.answer);
}

int main(void)
{
    vl_tune_allocator();
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0)
        serve(line);
    free(line);
    return 0;
}
