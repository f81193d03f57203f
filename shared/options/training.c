#include "shared/options/training.h"

#define FIELD(name) offsetof(vl_training_options, name)

// clang-format off
static const vl_option rows[] = {
    {"output_dir", VL_TEXT, FIELD(output_dir), .help = "The folder to write to"},
};
// clang-format on

const vl_option_group vl_training_group = {"Training", rows, VL_COUNT(rows)};
