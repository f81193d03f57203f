#include "shared/options/model.h"

#define FIELD(name) offsetof(vl_model_options, name)

// clang-format off
static const vl_option rows[] = {
    {"model_name_or_path", VL_TEXT, FIELD(model_name_or_path), .help = "A Hugging Face folder, or a name on the hub"},
};
// clang-format on

const vl_option_group vl_model_group = {"Model", rows, VL_COUNT(rows)};
