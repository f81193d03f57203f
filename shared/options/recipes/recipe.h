/* A recipe lets another project's launch line work here. It only sets options, so all that it does can also
 * be had by flags. To add one, see docs/recipes.md. */
#pragma once

#include "shared/options/catalog.h"

/* Names have '_' for '-'. Only the first three fields are required. */
typedef struct {
    const char *name;
    const char *data_format;  /* unlike the defaults, a prep host or a cache must have it too */
    const vl_pair *defaults;  /* option, value */
    const vl_pair *variables; /* environment variable, option; files and flags override these */
    const vl_pair *aliases;   /* the project's flag, option */
    const vl_pair *exports;   /* the project's flag, the environment variable that it sets */
    const vl_pair *limited;   /* "a|b": the project's flags; "x|y": the only values that vltune can honour */
    const char *unused;       /* "a|b": flags that have no meaning here, and get a note */
    bool tolerates_unknown;   /* flags, as the project's own parser does; they join the note */
    const char *own;          /* "a|b": flags that `derive` reads */
    const char *verbs;        /* "a|b": the project's commands, which may follow the recipe's name */
    /* Runs last, for what no table can say. `written` is all that the user wrote. */
    vl_status (*derive)(vl_settings *settings, const vl_assignments *written, vl_error *err);
} vl_recipe;

extern const vl_recipe vl_aguvis_recipe, vl_streaming_vlm_recipe, vl_qwen_vl_finetune_recipe,
    vl_qwen_vl_cls_recipe, vl_olmocr_recipe, vl_mplug_owl_recipe, vl_llama_factory_recipe, vl_ms_swift_recipe;

#define VL_VERB "recipe_verb" /* the key under which `derive` finds one of `verbs` */

/* Makes assignments of the words after a recipe's name, as the project's own command line has them: a verb, a
 * file of options, and KEY=VALUE. */
void vl_recipe_spread_words(vl_assignments *flags);

/* The recipe that takes most of these unknown names, if that is at least half of them; or NULL. */
const char *vl_recipe_taking(const vl_assignments *unknown);

/* Applies what the user wrote under the recipe called `name`. */
vl_status vl_recipe_apply(const char *name, const vl_assignments *written, vl_settings *settings,
                          vl_error *err);

/* Sets an option to what follows from other flags, unless the user set it too. */
vl_status vl_recipe_derive(vl_settings *settings, const char *name, vl_error *err, const char *format, ...)
    VL_PRINTF(4);

/* Reads the last value of one of the recipe's own flags as a `type`; without one, `field` stays. */
vl_status vl_recipe_read(const vl_assignments *written, const char *name, vl_option_type type, void *field,
                         vl_error *err);

const char *vl_recipe_word(const vl_assignments *written, const char *name); /* the last one given, or NULL */
bool vl_recipe_says(const vl_assignments *written, const char *name, const char *words); /* one of "a|b" */
