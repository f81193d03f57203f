/* All that the user set, for either program. Every command reads every group, so that one file can serve
 * both programs; --help shows the options that a command uses. */
#pragma once

#include "shared/options/groups/command.h"
#include "shared/options/groups/data.h"
#include "shared/options/groups/model.h"
#include "shared/options/groups/service.h"
#include "shared/options/groups/training.h"
#include "shared/options/groups/tuning.h"

#include <jansson.h>

typedef enum {
    VL_MODEL_OPTIONS = 1 << 0,
    VL_DATA_OPTIONS = 1 << 1,
    VL_SERVICE_OPTIONS = 1 << 2,
    VL_TUNING_OPTIONS = 1 << 3,
    VL_TRAINING_OPTIONS = 1 << 4,
    VL_COMMAND_OPTIONS = 1 << 5,
    VL_ALL_OPTIONS = (1 << 6) - 1,
} vl_option_groups;

/* Who set an option. A preset is a recipe's or a command's own default. */
typedef enum { VL_UNSET, VL_PRESET, VL_BY_USER } vl_option_origin;

enum { VL_MAX_OPTIONS = 512 };

/* A command settles these at its start, by filling in what follows from other options and from the model's
 * files. From then on they are constant. */
typedef struct {
    vl_model_options model;
    vl_data_options data;
    vl_service_options service;
    vl_tuning_options tuning;
    vl_training_options training;
    vl_command_options command;
    uint8_t origins[VL_MAX_OPTIONS]; /* a vl_option_origin for each row */
    bool typed[VL_MAX_OPTIONS];      /* it stands on the command line, and not only in a file */
    char *merged;                    /* the file and the flags as they were written: YAML, without secrets */
} vl_settings;

void vl_settings_init(vl_settings *settings); /* to the defaults */
void vl_settings_free(vl_settings *settings);

/* Code names an option by its field, as in VL_OPTION(training.seed), so the compiler checks the name. */
typedef size_t vl_option_id;
#define VL_OPTION(field) offsetof(vl_settings, field)
#define VL_GIVEN(settings, field) (vl_settings_origin(settings, VL_OPTION(field)) != VL_UNSET)
#define VL_CHOSEN(settings, field) (vl_settings_origin(settings, VL_OPTION(field)) == VL_BY_USER)

const char *vl_option_name(vl_option_id option);
vl_option_origin vl_settings_origin(const vl_settings *settings, vl_option_id option);
bool vl_settings_typed(const vl_settings *settings, vl_option_id option);
const char *vl_settings_first_given(const vl_settings *settings, const vl_option_group *group); /* or NULL */
/* Fills a field from text that a file holds, with the checks of its flag. */
vl_status vl_settings_fill(vl_settings *settings, vl_option_id option, const char *value, vl_error *err);

static inline vl_status vl_contradiction(const char *first, const char *second, vl_error *err)
{
    return vl_fail(err, VL_USAGE, "%s contradicts %s; leave one out", first, second);
}

/* Takes an option back to its default, as if nobody had set it. */
void vl_settings_unset(vl_settings *settings, vl_option_id option);
/* Refuses an option of a format or template that is not in use. */
vl_status vl_settings_check_needs(const vl_settings *settings, vl_error *err);

/* Appends flags that would set the options of `groups` again, for a child process: all from `least` on. */
void vl_settings_to_flags(const vl_settings *settings, vl_option_groups groups, vl_option_origin least,
                          vl_strings *flags);

typedef enum { VL_EVERY_OPTION, VL_CHANGING_RESULTS, VL_PACING_RANKS } vl_option_filter;

/* The values of `groups` by name, without secrets. */
json_t *vl_settings_to_json(const vl_settings *settings, vl_option_groups groups, vl_option_filter filter);
