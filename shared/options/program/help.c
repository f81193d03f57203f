#include "shared/options/program/help.h"

#include <stdio.h>
#include <string.h>

enum { TEXT_COLUMN = 36, LINE_WIDTH = 110 };

bool vl_command_uses(const vl_command *command, vl_catalog_entry entry)
{
    const char *name = entry.row->name;
    return (entry.home->bit & command->groups) ||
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
    return row->type == VL_CHOICE ? row->choices : hints[row->type];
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

static void print_option(const vl_option *row)
{
    vl_buffer text = {0};
    vl_buffer_append_text(&text, row->help ? row->help : "");
    if (row->fallback && *row->fallback)
        vl_buffer_printf(&text, " (%s)", row->fallback);
    print_wrapped(printf("  --%s %s", row->name, vl_value_hint(row)), text.data);
    vl_buffer_free(&text);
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

void vl_print_help(const vl_program *program, const vl_command *command)
{
    if (command)
        print_usage(program, command);
    else
        printf("Usage: %s COMMAND [options]\n\n%s\n", program->name, program->summary);
    if (!command || !*command->name) {
        printf("\nCommands, each with its own --help:\n");
        for (size_t i = 0; i < program->count; i++)
            if (*program->commands[i].name)
                print_wrapped(printf("  %s", program->commands[i].name), program->commands[i].summary);
    }
    const vl_catalog_group *shown = NULL;
    vl_catalog_entry entry;
    for (size_t i = 0; command && (entry = vl_catalog_at(i)).row; i++) {
        if (!vl_command_uses(command, entry) || entry.row->type == VL_UNUSED)
            continue;
        if (entry.home != shown)
            printf("\n%s:\n", entry.home->group->title);
        shown = entry.home;
        print_option(entry.row);
    }
}
