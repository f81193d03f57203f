#include "shared/options/service.h"

#define FIELD(name) offsetof(vl_service_options, name)

// clang-format off
static const vl_option rows[] = {
    {"prep", VL_LIST, FIELD(prep), .help = "Addresses of running prep hosts; without them the trainer starts its own"},
};
// clang-format on

const vl_option_group vl_service_group = {"Prep hosts", rows, VL_COUNT(rows)};
