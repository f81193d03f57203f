#include "shared/options/tuning.h"

#define FIELD(name) offsetof(vl_tuning_options, name)

// clang-format off
static const vl_option rows[] = {
    {"freeze_llm", VL_SWITCH, FIELD(freeze_llm), "false", .help = "Keep the decoder as it is", .changes_results = true},
};
// clang-format on

const vl_option_group vl_tuning_group = {"What trains", rows, VL_COUNT(rows)};
