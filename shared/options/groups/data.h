/* Options that decide what the samples are. The trainer hands them to its prep child. */
#pragma once

#include "shared/options/groups/recipes.h"

typedef enum { VL_OVERLENGTH_ERROR, VL_OVERLENGTH_SKIP, VL_OVERLENGTH_TRUNCATE } vl_on_overlength;
typedef enum { VL_BAD_RECORD_ERROR, VL_BAD_RECORD_SKIP } vl_on_bad_record;

/* A number that the model or the data decides unless the user does is 0 here. */
typedef struct {
    vl_strings data_path, data_weights, eval_path;
    int64_t max_samples;
    char *columns;
    double shuffle_window_mib;
    double val_size;
    int64_t split_seed;
    char *image_folder, *eval_image_folder;
    bool allow_http;
    char *data_format, *template, *pixel_rule;
    char *chat_template, *chat_template_kwargs, *system;
    bool mask_history;

    vl_olmocr_options olmocr;
    vl_streaming_vlm_options streaming_vlm;
    vl_llama_factory_options llama_factory;
    vl_ms_swift_options ms_swift;

    int task; /* a row of vl_tasks */
    vl_strings labels, default_labels;
    int64_t num_labels;
    char *default_prompt, *box_format;
    bool answers_optional, keep_media_paths;
    vl_strings additional_special_tokens;

    int64_t min_pixels, max_pixels;
    int64_t longest_edge;
    bool do_image_splitting; /* counts only if it is given */
    int64_t image_resized_width, image_resized_height, video_resized_width, video_resized_height;
    bool ignore_exif, drop_alpha, allow_cut_off_images;
    int64_t pdf_dpi;
    double random_crop;
    bool random_flip, rand_augment;
    double fps;
    int64_t min_frames, max_frames, nframes;
    int64_t video_min_pixels, video_max_pixels, video_total_pixels;

    int64_t model_max_length;
    vl_on_overlength on_overlength;
    vl_on_bad_record on_bad_record;
    int64_t max_bad_records;

    int64_t threads;
    char *index_dir;
} vl_data_options;

extern const vl_option_group vl_data_group;
