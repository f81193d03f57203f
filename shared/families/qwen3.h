/* What Qwen3-VL, Qwen3.5 and their mixtures of experts have in common. */
#pragma once

#include "shared/families/qwen.h"

/* Qwen3-VL's tower, its DeepStack layers, and the files of its processor. */
void vl_qwen3_read_tower(vl_fields root, vl_tower_config *tower);
void vl_qwen3_read_deepstack(vl_fields root, vl_model_config *config);
extern const vl_qwen_processor vl_qwen3_processor;

/* A preset's files. Each takes `more`, further entries for text_config, which may be NULL. */
vl_status vl_qwen3_vl_describe(const vl_family *family, const vl_preset *preset, const char *architecture,
                               json_t *more, vl_model_documents *documents, vl_error *err);
json_t *vl_qwen3_tower_entries(const vl_preset *preset);

#define VL_QWEN3_FAMILY                                                                          \
    VL_QWEN_FAMILY, .tower = "qwen3-vl", .pixel_rule = "qwen3-vl", .media_form = "qwen-stamped", \
                    .coordinates = VL_QWEN_THOUSANDTHS, .details = &vl_qwen3_processor

/* What Qwen3.5's two model types have in common. `config->decoder` comes with the type's default sizes. */
void vl_qwen3_5_read(vl_fields root, vl_fields text, vl_model_config *config);
vl_status vl_qwen3_5_describe(const vl_family *family, const vl_preset *preset, const char *architecture,
                              int value_heads, json_t *more, vl_model_documents *documents, vl_error *err);
extern const char vl_qwen3_5_chat_template[];

#define VL_QWEN3_5_FAMILY VL_QWEN3_FAMILY, .chat_template = vl_qwen3_5_chat_template, .unused_prefix = "mtp."
