/* The pixel rule of Idefics3 and SmolVLM, as in transformers' Pillow processor. A picture is brought to a
 * longest edge, and then stretched to whole tiles. Each resize rounds to 8 bits, so none may be left out. */
#include "prep/samples/pixels/rule.h"
#include "shared/model/family.h"
#include "shared/text/json_text.h"

#include <stdlib.h>
#include <string.h>

enum { EDGE_CAP = 4096 }; /* transformers lets no first resize exceed this */

static const char *pixel_flag(const vl_settings *settings)
{
    static const vl_option_id flags[] = {
        VL_OPTION(data.min_pixels),          VL_OPTION(data.max_pixels),
        VL_OPTION(data.image_resized_width), VL_OPTION(data.video_resized_width),
        VL_OPTION(data.video_min_pixels),    VL_OPTION(data.video_max_pixels),
        VL_OPTION(data.video_total_pixels),
    };
    for (size_t i = 0; i < VL_COUNT(flags); i++)
        if (vl_settings_origin(settings, flags[i]) == VL_BY_USER)
            return vl_option_name(flags[i]);
    return NULL;
}

static vl_status adjust(const vl_settings *settings, vl_sizing *sizing, vl_error *err)
{
    const vl_data_options *options = sizing->options;
    vl_tiling_config *tiling = &sizing->tiling;
    *tiling = sizing->config->processor.tiling;
    if (!tiling->longest_edge)
        return vl_fail(err, VL_USAGE, "the tiles pixel rule does not suit a %s model",
                       sizing->config->family->name);
    if (pixel_flag(settings))
        return vl_fail(err, VL_USAGE,
                       "--%s does not apply to a model that sees tiles of one size; limit its pictures with "
                       "--longest_edge or --do_image_splitting false, and its clips with --max_frames",
                       pixel_flag(settings));
    if (options->longest_edge) {
        tiling->longest_edge = (int32_t)options->longest_edge;
        tiling->keeps_size = false;
    }
    if (VL_GIVEN(settings, data.do_image_splitting))
        tiling->splits_images = options->do_image_splitting;
    if (tiling->max_frames) {
        tiling->fps = sizing->fps = VL_GIVEN(settings, data.fps) ? options->fps : tiling->fps;
        tiling->max_frames = sizing->max_frames =
            sizing->max_frames ? sizing->max_frames : tiling->max_frames;
        sizing->min_frames = VL_GIVEN(settings, data.min_frames) ? sizing->min_frames : 1;
    }
    int64_t side = sizing->config->tower.image_size;
    sizing->image_pixels = sizing->video_pixels = (vl_pixel_range){side * side, side * side};
    sizing->inherits_max_pixels = false;
    return VL_OK;
}

/* The flags' own fields get the values in force, so that a flag which repeats the files changes nothing. */
static void describe(const vl_sizing *sizing, vl_summary *summary)
{
    const vl_tiling_config *tiling = &sizing->tiling;
    summary->tiling = *tiling;
    free(summary->pixel_source);
    summary->pixel_source = vl_copy_text(sizing->options->longest_edge ? "--longest_edge" : "the checkpoint");

    vl_fingerprint *fingerprint = &summary->fingerprint;
    vl_fingerprint_set(fingerprint, "longest_edge", "%d", tiling->keeps_size ? 0 : tiling->longest_edge);
    vl_fingerprint_set(fingerprint, "do_image_splitting", "%s", tiling->splits_images ? "true" : "false");
    if (!tiling->max_frames)
        return;
    json_t *number = json_real(tiling->fps);
    vl_buffer fps = {0};
    vl_json_append(&fps, number);
    vl_fingerprint_set(fingerprint, "fps", "%s", fps.data);
    vl_fingerprint_set(fingerprint, "min_frames", "%d", sizing->min_frames);
    vl_fingerprint_set(fingerprint, "max_frames", "%d", tiling->max_frames);
    vl_fingerprint_set(fingerprint, "the longest edge of video", "%d", tiling->video_longest_edge);
    vl_buffer_free(&fps);
    json_decref(number);
}

/* Sizes */

/* The order of operations is transformers', since the other side is then rounded down. It may become 0. */
static vl_extent with_longer_side(vl_extent size, int32_t length)
{
    double aspect = (double)size.width / size.height;
    return size.width >= size.height ? (vl_extent){(int32_t)(length / aspect), length}
                                     : (vl_extent){length, (int32_t)(length * aspect)};
}

static vl_extent at_least_a_pixel(vl_extent size)
{
    return (vl_extent){VL_MAX(size.height, 1), VL_MAX(size.width, 1)};
}

/* The other side is made even. */
static vl_extent at_edge(vl_extent source, int32_t edge)
{
    vl_extent size = with_longer_side(source, edge);
    int32_t *other = source.width >= source.height ? &size.height : &size.width;
    *other += *other % 2;
    return at_least_a_pixel(size);
}

static vl_extent first_size(const vl_tiling_config *tiling, vl_extent source)
{
    if (tiling->keeps_size)
        return source;
    vl_extent size = at_edge(source, tiling->longest_edge);
    return VL_MAX(size.height, size.width) > EDGE_CAP ? at_least_a_pixel(with_longer_side(size, EDGE_CAP))
                                                      : size;
}

static vl_extent in_whole_tiles(vl_extent size, int32_t side)
{
    size = with_longer_side(size, (int32_t)vl_round_up(VL_MAX(size.height, size.width), side));
    size = at_least_a_pixel(size);
    return (vl_extent){(int32_t)vl_round_up(size.height, side), (int32_t)vl_round_up(size.width, side)};
}

static vl_status refuse_sizes(const vl_video_rule *wishes, vl_error *err)
{
    if (vl_limits_size(wishes) || wishes->total_pixels > 0)
        return vl_fail(err, VL_BAD_DATA,
                       "the model sees tiles of one size, so it takes no sizes from a record");
    return VL_OK;
}

static vl_status fit_image(const vl_sizing *sizing, const vl_video_rule *wishes, vl_extent source,
                           vl_extent *size, vl_error *err)
{
    VL_TRY(refuse_sizes(wishes, err));
    int32_t side = sizing->config->tower.image_size;
    *size = sizing->tiling.splits_images ? in_whole_tiles(first_size(&sizing->tiling, source), side)
                                         : (vl_extent){side, side};
    if ((int64_t)size->height * size->width > VL_IMAGE_MAX_PIXELS)
        return vl_fail(err, VL_BAD_DATA, "a resize to %dx%d is over the limit of %d pixels", size->width,
                       size->height, VL_IMAGE_MAX_PIXELS);
    return VL_OK;
}

/* Pixels */

static void shape_image(const vl_sizing *sizing, vl_image *image, vl_extent size)
{
    vl_image_resize(image, first_size(&sizing->tiling, image->size), VL_FILTER_LANCZOS);
    vl_image_resize(image, size, VL_FILTER_LANCZOS);
}

/* The tiles row by row, and then the whole picture as one more. */
static int32_t count_tiles(const vl_sizing *sizing, vl_extent size)
{
    int32_t side = sizing->config->tower.image_size, tiles = size.height / side * (size.width / side);
    return tiles > 1 ? tiles + 1 : 1;
}

static void cut_tiles(const vl_sizing *sizing, const vl_image *image, uint8_t *to)
{
    int32_t side = sizing->config->tower.image_size;
    size_t stride = (size_t)image->size.width * 3, row_bytes = (size_t)side * 3;
    for (int32_t top = 0; top < image->size.height; top += side)
        for (size_t left = 0; left < stride; left += row_bytes)
            for (int32_t y = top; y < top + side; y++, to += row_bytes)
                memcpy(to, image->pixels + (size_t)y * stride + left, row_bytes);
    vl_resizer *resizer =
        vl_resizer_create(image->size, (vl_extent){side, side}, VL_FILTER_LANCZOS, vl_simd_best());
    vl_resizer_run(resizer, image->pixels, stride, to);
    vl_resizer_destroy(resizer);
}

/* Video */

static vl_status refit_clip(const vl_sizing *sizing, const vl_video_rule *rule, vl_extent source,
                            int32_t frames, vl_clip *clip, vl_error *err)
{
    if (!sizing->tiling.max_frames)
        return vl_fail(err, VL_BAD_DATA, "an %s model takes no video; SmolVLM2 does",
                       sizing->config->family->name);
    VL_TRY(refuse_sizes(rule, err));
    int32_t side = sizing->config->tower.image_size;
    clip->lanczos_size = at_edge(source, VL_MIN(sizing->tiling.video_longest_edge, EDGE_CAP));
    clip->size = (vl_extent){side, side};
    return vl_clip_check_size(frames, clip->size, err);
}

const vl_pixel_rule vl_tile_pixels = {
    .name = "tiles",
    .has_one_size = true,
    .is_family_rule = true,
    .shapes_crops = true,
    .adjust = adjust,
    .describe = describe,
    .fit_image = fit_image,
    .shape_image = shape_image,
    .count_tiles = count_tiles,
    .cut_tiles = cut_tiles,
    .choose_clip = vl_clip_choose_trimmed,
    .refit_clip = refit_clip,
};
