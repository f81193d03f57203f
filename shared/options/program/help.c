#include "shared/options/program/help.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TEXT_COLUMN = 36, LINE_WIDTH = 110 };

bool vl_command_uses(const vl_command *command, vl_catalog_entry entry)
{
    const char *name = entry.row->name;
    const vl_topic *topic = vl_topic_of(entry);
    return (topic && vl_alternative_index(command->topics, topic->name) >= 0) ||
           vl_alternative_index("config|recipe|print_config", name) >= 0 ||
           vl_alternative_index(command->options, name) >= 0 ||
           vl_alternative_index(command->required, name) >= 0 ||
           vl_alternative_index(command->operand, name) >= 0;
}

const char *vl_value_hint(const vl_option *row)
{
    static const char *const hints[VL_UNUSED + 1] = {
        [VL_SWITCH] = "[BOOL]", [VL_INT] = "N",         [VL_FLOAT] = "X",   [VL_TEXT] = "TEXT",
        [VL_LIST] = "A,B",      [VL_PATHS] = "PATH...", [VL_PATH] = "PATH", [VL_JSON] = "JSON",
        [VL_PATTERNS] = "A,B",  [VL_UNUSED] = "",
    };
    return row->choices ? row->choices : hints[row->type];
}

char *vl_option_description(const vl_option *row, const char *quote)
{
    vl_strings names = {0};
    vl_strings_split(&names, row->aliases ? row->aliases : "", "|");
    vl_buffer text = {0};
    vl_buffer_append_text(&text, row->help);
    for (size_t i = 0; i < names.count; i++)
        vl_buffer_printf(&text, "%s%s%s%s%s", i ? ", " : ". Also ", quote, names.items[i][1] ? "--" : "-",
                         names.items[i], quote);
    vl_strings_free(&names);
    return text.data;
}

bool vl_program_uses(const vl_program *program, vl_catalog_entry entry)
{
    for (size_t i = 0; i < program->count; i++)
        if (vl_command_uses(&program->commands[i], entry))
            return true;
    return false;
}

/* Prints `text` from TEXT_COLUMN on, wrapped at spaces, with the cursor now at `column`. */
static void print_wrapped(int column, const char *text)
{
    if (column >= TEXT_COLUMN) {
        putchar('\n');
        column = 0;
    }
    while (*text) {
        int size = (int)strcspn(text, " ");
        if (column > TEXT_COLUMN && column + 1 + size > LINE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += printf("%*s%.*s", VL_MAX(TEXT_COLUMN - column, 1), "", size, text);
        text += size + (text[size] == ' ');
    }
    putchar('\n');
}

static void print_option(const vl_option *row, bool in_full)
{
    char *description = in_full ? vl_option_description(row, "") : vl_copy_text(row->help);
    char *text = row->fallback ? vl_format("%s (%s)", description, row->fallback) : vl_copy_text(description);
    print_wrapped(printf("  --%s %s", row->name, vl_value_hint(row)), text);
    free(text);
    free(description);
}

static void print_usage(const vl_program *program, const vl_command *command)
{
    vl_strings required = {0};
    vl_strings_split(&required, command->required ? command->required : "", "|");
    printf("Usage: %s%s%s", program->name, *command->name ? " " : "", command->name);
    for (size_t i = 0; i < required.count; i++)
        printf(" --%s %s", required.items[i], vl_value_hint(vl_catalog_find(required.items[i]).row));
    printf(" [options]\n\n%s\n", command->summary);
    vl_strings_free(&required);
}

static void print_examples(const vl_program *program, const vl_command *command)
{
    vl_strings lines = {0};
    vl_strings_split(&lines, command->example, "\n");
    putchar('\n');
    for (size_t i = 0; i < lines.count; i++)
        printf("    %s%s%s %s\n", program->name, *command->name ? " " : "", command->name, lines.items[i]);
    vl_strings_free(&lines);
}

static void print_commands(const vl_program *program)
{
    printf("\nCommands, each with its own --help:\n");
    for (size_t i = 0; i < program->count; i++)
        if (*program->commands[i].name)
            print_wrapped(printf("  %s", program->commands[i].name), program->commands[i].summary);
}

/* Whose options to show: one command's, or those of all. */
typedef struct {
    const vl_program *program;
    const vl_command *command; /* may be NULL */
} scope;

static bool shows(scope of, vl_catalog_entry entry)
{
    return of.command ? vl_command_uses(of.command, entry) : vl_program_uses(of.program, entry);
}

static bool has_topic(scope of, const vl_topic *topic)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        if (vl_topic_of(entry) == topic && shows(of, entry))
            return true;
    return false;
}

static char *topic_names(scope of)
{
    vl_buffer names = {0};
    for (const vl_topic *topic = vl_topics; topic->name; topic++)
        if (has_topic(of, topic))
            vl_buffer_printf(&names, "%s%s", names.size ? ", " : "", topic->name);
    return names.data;
}

static void print_topic(scope of, const vl_topic *topic)
{
    printf("%s (--help %s; docs/%s):\n", topic->title, topic->name, topic->page);
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        if (vl_topic_of(entry) == topic && shows(of, entry))
            print_option(entry.row, true);
}

static void print_common(scope of)
{
    vl_strings names = {0};
    vl_strings_split(&names, of.command->common, "|");
    printf("\nThe flags that most runs need:\n");
    for (size_t i = 0; i < names.count; i++)
        print_option(vl_catalog_find(names.items[i]).row, false);
    vl_strings_free(&names);
    char *topics = topic_names(of);
    putchar('\n');
    print_wrapped(printf("  --help TOPIC"), topics);
    print_wrapped(printf("  --help FLAG, --help all"),
                  "One flag, or all. docs/tutorial.md walks through a job");
    free(topics);
}

static void print_overview(scope of, bool in_full)
{
    const vl_command *command = of.command;
    if (command)
        print_usage(of.program, command);
    else
        printf("Usage: %s COMMAND [options]\n\n%s\n", of.program->name, of.program->summary);
    print_examples(of.program, command ? command : of.program->commands);
    if (!command || !*command->name)
        print_commands(of.program);
    if (command && command->common && !in_full)
        print_common(of);
    for (const vl_topic *topic = vl_topics; topic->name; topic++) {
        if ((in_full || (command && !command->common)) && has_topic(of, topic)) {
            putchar('\n');
            print_topic(of, topic);
        }
    }
}

vl_status vl_print_help(const vl_program *program, const vl_command *command, const char *subject,
                        vl_error *err)
{
    scope of = {program, command};
    if (!subject || strcmp(subject, "all") == 0) {
        print_overview(of, subject);
        return VL_OK;
    }
    for (const vl_topic *topic = vl_topics; topic->name; topic++) {
        if (strcmp(subject, topic->name) == 0 && has_topic(of, topic)) {
            print_topic(of, topic);
            return VL_OK;
        }
    }
    for (size_t i = 0; !(command && *command->name) && i < program->count; i++)
        if (strcmp(subject, program->commands[i].name) == 0)
            return vl_print_help(program, &program->commands[i], NULL, err);
    vl_catalog_entry entry = vl_catalog_find(subject);
    if (entry.row && shows(of, entry)) {
        print_option(entry.row, true);
        return VL_OK;
    }
    char *topics = topic_names(of);
    vl_error_set(err, VL_USAGE, "--help: '%s' is neither a flag nor a topic here; the topics are %s", subject,
                 topics);
    free(topics);
    return VL_USAGE;
}
