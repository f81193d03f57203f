#include "shared/options/program/program.h"

#include "shared/base/log.h"
#include "shared/base/version.h"
#include "shared/options/merged.h"
#include "shared/options/program/help.h"
#include "shared/options/recipes/recipe.h"
#include "shared/options/unknown.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static vl_status check_names(const vl_assignments *list, vl_error *err)
{
    vl_assignments unknown = {0};
    for (size_t i = 0; i < list->count; i++)
        if (!vl_is_known(&list->items[i]))
            VL_PUSH(&unknown, list->items[i]);
    vl_status status = unknown.count ? vl_refuse_unknown(&unknown, err) : VL_OK;
    const char *recipe = unknown.count > 1 ? vl_recipe_taking(&unknown) : NULL;
    if (recipe)
        vl_error_advise(err, "these look like the options of --recipe %s", recipe);
    free(unknown.items);
    return status;
}

static vl_status apply_all(vl_settings *settings, const vl_assignments *list, vl_error *err)
{
    VL_TRY(check_names(list, err));
    for (size_t i = 0; i < list->count; i++)
        VL_TRY(vl_settings_apply(settings, &list->items[i], err));
    return VL_OK;
}

/* The file's assignments, and then the flags'. */
static vl_status read_written(vl_assignments *written, int count, char *const *arguments, vl_error *err)
{
    vl_assignments flags = {0};
    vl_status status = vl_assignments_from_flags(&flags, count, arguments, err);
    vl_recipe_spread_words(&flags);
    const vl_assignment *config = vl_assignments_last(&flags, "config");
    config = config ? config : vl_assignments_last(&flags, "c");
    if (status == VL_OK && config && config->words.count == 1)
        status = vl_assignments_from_file(written, config->words.items[0], err);
    size_t from_file = written->count;
    for (size_t i = 0; i < flags.count; i++)
        VL_PUSH(written, flags.items[i]);
    free(flags.items);
    return status == VL_OK ? vl_merged_resolve(written, from_file, err) : status;
}

vl_status vl_settings_parse(vl_settings *settings, int count, char *const *arguments, vl_error *err)
{
    vl_assignments written = {0};
    vl_status status = read_written(&written, count, arguments, err);
    const vl_assignment *recipe = vl_assignments_last(&written, "recipe");
    if (status == VL_OK)
        status = recipe && recipe->words.count == 1
                     ? vl_recipe_apply(recipe->words.items[0], &written, settings, err)
                     : apply_all(settings, &written, err);
    free(settings->merged);
    settings->merged = vl_merged_yaml(&written);
    vl_assignments_free(&written);
    return status;
}

static const vl_command *find_command(const vl_program *program, const char *name)
{
    for (size_t i = 0; i < program->count; i++)
        if (strcmp(program->commands[i].name, name) == 0)
            return &program->commands[i];
    return NULL;
}

/* Its place among the words, or -1. */
static int find_flag(int count, char **words, const char *flag)
{
    for (int i = 0; i < count; i++)
        if (strcmp(words[i], flag) == 0 || (vl_starts_with(words[i], flag) && words[i][strlen(flag)] == '='))
            return i;
    return -1;
}

/* Answers the flags that ask about the program itself. False if there is none. */
static bool describe(const vl_program *program, const vl_command *command, int count, char **words,
                     vl_status *status, vl_error *err)
{
    int help = VL_MAX(find_flag(count, words, "--help"), find_flag(count, words, "-h"));
    const char *joined = help < 0 ? NULL : strchr(words[help], '=');
    const char *next = help + 1 < count && words[help + 1][0] != '-' ? words[help + 1] : NULL;
    if (help >= 0)
        *status = vl_print_help(program, command, joined ? joined + 1 : next, err);
    else if (find_flag(count, words, "--version") >= 0)
        printf("%s %s\nback ends: %s\n", program->name, vl_version(), program->back_ends);
    else if (find_flag(count, words, "--man-page") >= 0)
        vl_print_man_page(program);
    else if (find_flag(count, words, "--bash-completion") >= 0)
        vl_print_bash_completion(program);
    else if (find_flag(count, words, "--flag-reference") >= 0)
        vl_print_flag_reference();
    else
        return false;
    return true;
}

static vl_status check_options(const vl_program *program, const vl_command *command,
                               const vl_settings *settings, vl_error *err)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        const char *name = entry.row->name;
        bool given = settings->origins[i] != VL_UNSET;
        if (!given && vl_alternative_index(command->required, name) >= 0)
            return vl_fail(err, VL_USAGE, "--%s is required; see %s%s%s --help", name, program->name,
                           *command->name ? " " : "", command->name);
        if (given && entry.home->bit == VL_COMMAND_OPTIONS && !vl_command_uses(command, entry))
            vl_log("note: --%s has no effect on this command", name);
    }
    return VL_OK;
}

static void print_config(vl_settings *settings)
{
    /* These have done their work, and the flags stand without them. */
    vl_settings_unset(settings, VL_OPTION(command.config));
    vl_settings_unset(settings, VL_OPTION(command.recipe));
    vl_settings_unset(settings, VL_OPTION(command.print_config));
    vl_strings flags = {0};
    vl_settings_to_flags(settings, VL_ALL_OPTIONS, VL_PRESET, &flags);
    printf("%s\n# This comes to these flags:\n", settings->merged);
    for (size_t i = 0; i < flags.count; i++) {
        for (char *line_end; (line_end = strchr(flags.items[i], '\n'));)
            *line_end = ' ';
        printf("#   %s\n", flags.items[i]);
    }
    vl_strings_free(&flags);
}

static vl_status run(const vl_program *program, const vl_command *command, int count, char **words,
                     vl_error *err)
{
    /* A closed pipe or socket, or a file over its size limit, is an error to report where it happens. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    vl_settings settings;
    vl_settings_init(&settings);
    int operands = command->operand && count > 0 && words[0][0] != '-';
    vl_status status = vl_settings_parse(&settings, count - operands, words + operands, err);
    if (status == VL_OK && operands)
        status = vl_settings_set(&settings, command->operand, words[0], err);
    if (status == VL_OK && command->implies)
        status = vl_settings_presume(&settings, command->implies, "true", err);
    if (status == VL_OK && settings.command.print_config) {
        print_config(&settings);
    } else if (status == VL_OK) {
        status = command->find_model ? command->find_model(&settings, err) : VL_OK;
        status = status == VL_OK ? check_options(program, command, &settings, err) : status;
        status = status == VL_OK ? command->run(&settings, err) : status;
    }
    vl_settings_free(&settings);
    return status;
}

int vl_program_main(const vl_program *program, int argc, char **argv)
{
    bool named = argc > 1 && argv[1][0] != '-';
    const vl_command *command = find_command(program, named ? argv[1] : "");
    int count = argc - 1 - named;
    char **words = argv + 1 + named;
    vl_error err = {0};
    vl_status status = VL_OK;
    if (named && !command)
        status = vl_fail(&err, VL_USAGE, "'%s' is not a command; see %s --help", argv[1], program->name);
    else if (!describe(program, command, count, words, &status, &err))
        status = command ? run(program, command, count, words, &err)
                         : vl_fail(&err, VL_USAGE, "name a command; see %s --help", program->name);
    if (status == VL_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = vl_fail(&err, VL_IO, "cannot write to standard output");

    if (status != VL_OK && err.message[0])
        vl_log_error(&err);
    return vl_exit_code(status);
}
