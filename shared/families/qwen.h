/* What the Qwen families have in common. */
#pragma once

#include "shared/families/qwen_chat.h"
#include "shared/model/presets/presets.h"
#include "shared/model/processor.h"
#include "shared/model/sections.h"

#define VL_QWEN_THOUSANDTHS_AS(format) \
    (&(const vl_coordinates){"from 0 to 1000 across the upright image, from the top left", 1000, format})
#define VL_QWEN_THOUSANDTHS VL_QWEN_THOUSANDTHS_AS("list")

extern const vl_rename vl_qwen_renames[];

/* config.json. The tower comes with its default layers, width, patch size and activation. */
void vl_qwen_read_tower(vl_fields vision, const char *width_key, vl_tower_config *tower);
/* `first_added` is the id of <|endoftext|> in the published vocabulary, which gives the defaults. */
void vl_qwen_read_tokens(vl_fields root, int32_t first_added, vl_model_config *config);
enum { VL_QWEN_FIRST_ADDED = 151643, VL_QWEN3_5_FIRST_ADDED = 248044, VL_QWEN3_5_VOCABULARY = 248320 };

/* What sets a generation's processor apart. It is the `details` of its family. */
typedef struct {
    const char *class_name, *video_class_name;
    const vl_colours *colours;
    int64_t image_limits[2], video_limits[2]; /* by default */
    /* Its video processor samples frames unless told not to, and `size` alone limits a whole clip. */
    bool budgets_clips;
} vl_qwen_processor;

vl_status vl_qwen_read_processor(const vl_model_documents *documents, vl_model_config *config, vl_error *err);
void vl_qwen_record_media(vl_model_documents *documents, const vl_model_config *config,
                          const vl_media_settings *settings);
vl_vllm_media vl_qwen_tell_vllm(const vl_model_config *config, const vl_media_settings *settings);

/* Parts of a preset's config.json. The tower's takes `widths`, where NULL stands for the usual keys. */
json_t *vl_qwen_root_entries(const vl_preset *preset, const char *model_type, const char *architecture);
json_t *vl_qwen_decoder_entries(const vl_preset *preset, int max_positions);
json_t *vl_qwen_tower_entries(const vl_preset *preset, int patch_size, json_t *widths);
/* Makes the other files once that one is there. */
vl_status vl_qwen_add_preset_files(const vl_preset *preset, vl_model_documents *documents, vl_error *err);
vl_status vl_qwen_write_tokenizer(const vl_model_config *config, const char *folder, vl_error *err);

/* The fields that every Qwen family sets alike. */
#define VL_QWEN_FAMILY                                                                                      \
    .read_processor = vl_qwen_read_processor, .record_media = vl_qwen_record_media,                         \
    .pixel_layout = VL_PIXELS_AS_PATCHES, .decoder_prefix = "model.language_model", .head_name = "lm_head", \
    .renames = vl_qwen_renames, .write_preset_tokenizer = vl_qwen_write_tokenizer,                          \
    .tell_vllm = vl_qwen_tell_vllm

/* What Qwen2.5-VL keeps of Qwen2-VL. */
#define VL_QWEN2_FAMILY                                                                     \
    VL_QWEN_FAMILY, .pixel_rule = "qwen2-vl", .media_form = "qwen", .template = "qwen2-vl", \
                    .chat_template = VL_QWEN_JINJA(VL_QWEN_SYSTEM), .publishes_stored_names = true
#define VL_QWEN2_PROCESSOR(class_name)                                                    \
    {                                                                                     \
        class_name, "Qwen2VLVideoProcessor", &vl_clip_colours, {56 * 56, 1280 * 28 * 28}, \
        {                                                                                 \
            128 * 28 * 28, 768 * 28 * 28                                                  \
        }                                                                                 \
    }
extern const vl_decoder_config vl_qwen2_decoder;
/* Its config.json has the decoder's keys at the top. Takes `root` and `tower`. */
json_t *vl_qwen2_config(const vl_preset *preset, json_t *root, int max_positions, json_t *tower);

/* What Qwen3.5 keeps of Qwen3-VL: the tower, and the files of the processor. */
void vl_qwen3_read_tower(vl_fields root, vl_tower_config *tower);
extern const vl_qwen_processor vl_qwen3_processor;
json_t *vl_qwen3_tower_entries(const vl_preset *preset);

#define VL_QWEN3_FAMILY                                                                          \
    VL_QWEN_FAMILY, .tower = "qwen3-vl", .pixel_rule = "qwen3-vl", .media_form = "qwen-stamped", \
                    .coordinates = VL_QWEN_THOUSANDTHS, .details = &vl_qwen3_processor
