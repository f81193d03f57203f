#include "shared/options/groups/model.h"

#define FIELD(name) offsetof(vl_model_options, name)

// clang-format off
static const vl_option rows[] = {
    {"model_name_or_path", VL_PATH, FIELD(model_name_or_path), .help = "A Hugging Face folder, or a name on the hub"},
    {"model_revision", VL_TEXT, FIELD(model_revision), "main", .help = "The branch, tag or commit of a name on the hub"},
    {"cache_dir", VL_PATH, FIELD(cache_dir), .help = "Where models from the hub are kept; the usual Hugging Face cache by default"},
    {"adapter", VL_PATH, FIELD(adapter), .help = "A LoRA adapter in peft's format, to merge, to evaluate or to train further"},
};
// clang-format on

const vl_option_group vl_model_group = {rows, VL_COUNT(rows)};
