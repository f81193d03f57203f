/* The fields of the options that only one recipe's format, template or pixel rule reads. Their rows are in
 * its file. */
#pragma once

#include "shared/options/groups/option.h"

typedef struct {
    vl_strings results_path, eval_results_path, source_sizes, eval_source_sizes;
    bool short_page_prompt;
} vl_olmocr_options;

typedef struct {
    int64_t initial_fps_frames, streaming_fps_frames, text_sink, text_sliding_window;
} vl_streaming_vlm_options;

typedef struct {
    vl_strings dataset_names, eval_dataset_names;
} vl_llama_factory_options;

typedef struct {
    int64_t image_min_token_num, image_max_token_num, video_min_token_num, video_max_token_num;
    int64_t shrink_to_pixels;
} vl_ms_swift_options;

extern const vl_option_group vl_olmocr_group, vl_streaming_vlm_group, vl_llama_factory_group,
    vl_ms_swift_group;
