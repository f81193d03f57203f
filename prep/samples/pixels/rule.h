/* A pixel rule decides how pictures are read and sized, and which frames a clip gets. To add one, write its
 * file here and list it in rule.c. */
#pragma once

#include "prep/image/augment.h"
#include "prep/video/video.h"
#include "shared/data/summary.h"
#include "shared/model/config.h"

typedef struct vl_pixel_rule vl_pixel_rule;

/* A rule with the limits in force. */
typedef struct {
    const vl_pixel_rule *rule;
    const vl_data_options *options;
    const vl_model_config *config;
    vl_image_options reading;
    vl_pixel_range image_pixels, video_pixels;
    vl_pixel_range frame_limits; /* what the flags ask of a frame; 0 where they ask nothing */
    vl_tiling_config tiling;
    double fps;
    int32_t min_frames, max_frames;
    bool inherits_max_pixels;
    /* Of the processor's files, what no flag overrides. */
    const char *images_unresized_by;
    vl_unmet_key unmet[VL_MEDIA_ASPECTS];
    bool is_random; /* training pictures are augmented */
    vl_augment_rule augmenting;
} vl_sizing;

/* The functions are called from any thread, and their messages name no file. */
struct vl_pixel_rule {
    const char *name;
    bool has_one_size;   /* for a tower that takes no other, and only for such a tower */
    bool caps_frames;    /* at the default area, as its script does */
    bool is_family_rule; /* and not a script's, which chooses and sizes frames before the processor */
    bool shapes_crops;   /* a random crop goes through `shape_image` too, in place of one bicubic resize */
    /* These two change what the flags and the checkpoint gave, and what the summary says. May be NULL. */
    vl_status (*adjust)(const vl_settings *settings, vl_sizing *sizing, vl_error *err);
    void (*describe)(const vl_sizing *sizing, vl_summary *summary);
    /* Gives the size of the whole picture, before any cut. `wishes` are the record's own. */
    vl_status (*fit_image)(const vl_sizing *sizing, const vl_video_rule *wishes, vl_extent source,
                           vl_extent *size, vl_error *err);
    /* Brings the image to that size. NULL for one bicubic resize. */
    void (*shape_image)(const vl_sizing *sizing, vl_image *image, vl_extent size);
    /* A picture of that size becomes so many frames of the tower's side, and is cut if they are several. Both
     * may be NULL. */
    int32_t (*count_tiles)(const vl_sizing *sizing, vl_extent size);
    void (*cut_tiles)(const vl_sizing *sizing, const vl_image *image, uint8_t *to);
    /* `rule` holds the record's wishes on top of the flags. NULL if the model takes no video. */
    vl_status (*choose_clip)(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                             vl_error *err);
    /* Replaces the size of a clip, or of a list, with `frames` different frames. May be NULL. */
    vl_status (*refit_clip)(const vl_sizing *sizing, const vl_video_rule *rule, vl_extent source,
                            int32_t frames, vl_clip *clip, vl_error *err);
    const void *details; /* for its functions */
};

extern const vl_pixel_rule vl_qwen2_pixels, vl_qwen3_pixels, vl_mplug_owl_pixels, vl_tile_pixels,
    vl_qwen_vl_utils_pixels, vl_qwen_vl_cls_pixels, vl_aguvis_pixels, vl_olmocr_pixels,
    vl_llama_factory_pixels, vl_ms_swift_pixels;

/* Qwen's own step, for rules that change only others. */
vl_status vl_qwen_fit_image(const vl_sizing *sizing, const vl_video_rule *wishes, vl_extent source,
                            vl_extent *size, vl_error *err);

/* For media that the processor's `file` does not resize: their sides must fit the patches as they are. */
vl_status vl_keep_size(const vl_sizing *sizing, const char *file, vl_extent source, vl_extent *size,
                       vl_error *err);
/* Limits on a frame or a picture. They ask for qwen-vl-utils' resize, whatever the processor's files say. */
bool vl_limits_size(const vl_video_rule *rule);

/* `settings` and `config` must outlive the result. */
vl_status vl_sizing_settle(const vl_settings *settings, const vl_model_config *config, vl_sizing *sizing,
                           vl_error *err);
/* What the tower gets of a picture that `fit_image` gave this size. */
vl_medium vl_sizing_image_shape(const vl_sizing *sizing, vl_extent size);
vl_video_rule vl_sizing_video_rule(const vl_sizing *sizing, const vl_video_rule *wishes);
/* Fails if the processor's files would give a clip with these wishes other frames or pixels. */
vl_status vl_sizing_admit_clip(const vl_sizing *sizing, const vl_video_rule *wishes, bool is_frame_list,
                               vl_error *err);
/* Appends what the processor's files decide beyond the fingerprint. By default, that is nothing. */
void vl_sizing_append_key(const vl_sizing *sizing, vl_buffer *text);
/* Sets the summary's limits, their source, and their fields in the fingerprint. */
void vl_sizing_describe(const vl_sizing *sizing, vl_summary *summary);
