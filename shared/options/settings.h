/* All that the user set, for either program. Every command reads every group, so that one file can serve
 * both programs; --help shows the groups that a command uses. */
#pragma once

#include "shared/options/groups/command.h"
#include "shared/options/groups/data.h"
#include "shared/options/groups/model.h"
#include "shared/options/groups/service.h"
#include "shared/options/groups/training.h"
#include "shared/options/groups/tuning.h"
#include "shared/options/reading/assignments.h"

#include <jansson.h>

typedef enum {
    VL_MODEL_OPTIONS = 1 << 0,
    VL_DATA_OPTIONS = 1 << 1,
    VL_SERVICE_OPTIONS = 1 << 2,
    VL_TUNING_OPTIONS = 1 << 3,
    VL_TRAINING_OPTIONS = 1 << 4,
    VL_ALL_OPTIONS = (1 << 5) - 1,
} vl_option_groups;

typedef struct {
    vl_model_options model;
    vl_data_options data;
    vl_service_options service;
    vl_tuning_options tuning;
    vl_training_options training;
    vl_command_options command;
    vl_strings given;  /* the names of what was set */
    vl_strings chosen; /* those of them that are not a recipe's defaults */
    char *merged;      /* the file and the flags as they were written: YAML, without secrets */
} vl_settings;

void vl_settings_init(vl_settings *settings); /* to the defaults */
void vl_settings_free(vl_settings *settings);

/* Reads flags, on top of the file that --config names. `arguments` holds no program or command name. */
vl_status vl_settings_parse(vl_settings *settings, int count, char *const *arguments, vl_error *err);
/* Sets one option, as the flag with that value would. */
vl_status vl_settings_set(vl_settings *settings, const char *name, const char *value, vl_error *err);
bool vl_settings_given(const vl_settings *settings, const char *name);  /* by the user or a recipe */
bool vl_settings_chosen(const vl_settings *settings, const char *name); /* by the user */

/* These two are for recipes. The first sets an option unless the user has. */
vl_status vl_settings_presume(vl_settings *settings, const char *name, const char *value, vl_error *err);
vl_status vl_settings_apply(vl_settings *settings, const vl_assignment *assignment, vl_error *err);

/* Appends flags that would set the given options of `groups` again, for a child process. */
void vl_settings_to_flags(const vl_settings *settings, vl_option_groups groups, vl_strings *flags);

typedef enum { VL_EVERY_OPTION, VL_CHANGING_RESULTS, VL_PACING_RANKS } vl_option_filter;

/* The values of `groups` by name, without secrets. */
json_t *vl_settings_to_json(const vl_settings *settings, vl_option_groups groups, vl_option_filter filter);
