/* Every group of options, and where its fields lie in vl_settings. Only what reads flags, or stands in for
 * them, goes by the options' names. */
#pragma once

#include "shared/options/assignments.h"
#include "shared/options/settings.h"

typedef struct {
    const vl_option_group *group;
    vl_option_groups bit;
    size_t offset;
} vl_catalog_group;

typedef struct {
    const vl_option *row; /* NULL if there is none */
    const vl_catalog_group *home;
    size_t index;
} vl_catalog_entry;

/* All options in order, until `row` is NULL. */
vl_catalog_entry vl_catalog_at(size_t index);
vl_catalog_entry vl_catalog_of(vl_option_id option);
vl_catalog_entry vl_catalog_find(const char *name); /* by its name or an alias */
void *vl_catalog_field(const vl_settings *settings, vl_catalog_entry entry);

/* Sets an option as its flag would. A preset leaves alone what the user has set. */
vl_status vl_settings_set(vl_settings *settings, const char *name, const char *value, vl_error *err);
vl_status vl_settings_presume(vl_settings *settings, const char *name, const char *value, vl_error *err);
/* The name must be known; see unknown.h. */
vl_status vl_settings_apply(vl_settings *settings, const vl_assignment *assignment, vl_error *err);
bool vl_settings_chosen(const vl_settings *settings, const char *name);

/* The place of `word` in "a|b|c", in any letter case, or -1. `list` may be NULL. */
int vl_alternative_index(const char *list, const char *word);
