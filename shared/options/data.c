#include "shared/options/data.h"

#define FIELD(name) offsetof(vl_data_options, name)

// clang-format off
static const vl_option rows[] = {
    {"data_path", VL_PATHS, FIELD(data_path), .help = "Training data: JSON or JSON lines files"},
};
// clang-format on

const vl_option_group vl_data_group = {"Data", rows, VL_COUNT(rows)};
