#include "shared/options/program/help.h"

#include "shared/base/version.h"

#include <stdio.h>

/* A line of text, with nothing in it that roff would take for a request. */
static void print_line(const char *text)
{
    fputs("\\&", stdout);
    for (; *text; text++) {
        if (*text == '\\' || *text == '-')
            putchar('\\');
        putchar(*text == '\\' ? 'e' : *text);
    }
    putchar('\n');
}

static bool program_uses(const vl_program *program, vl_catalog_entry entry)
{
    for (size_t i = 0; i < program->count; i++)
        if (vl_command_uses(&program->commands[i], entry))
            return true;
    return false;
}

static void print_options(const vl_program *program)
{
    const vl_catalog_group *shown = NULL;
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        const vl_option *row = entry.row;
        if (!program_uses(program, entry) || row->type == VL_UNUSED)
            continue;
        if (entry.home != shown)
            printf(".SS %s\n", entry.home->group->title);
        shown = entry.home;
        printf(".TP\n\\fB\\-\\-%s\\fR \\fI%s\\fR\n", row->name, vl_value_hint(row));
        print_line(row->help ? row->help : "");
        if (row->fallback && *row->fallback)
            printf("(default: %s)\n", row->fallback);
    }
}

void vl_print_man_page(const vl_program *program)
{
    printf(".TH %s 1 \"\" \"vltune %s\"\n.SH NAME\n%s \\- %s\n", program->name, vl_version(), program->name,
           program->summary);
    printf(".SH SYNOPSIS\n.B %s\n[\\fIcommand\\fR] [\\fIoptions\\fR]\n.SH COMMANDS\n", program->name);
    for (size_t i = 0; i < program->count; i++) {
        printf(".TP\n.B %s %s\n", program->name, program->commands[i].name);
        print_line(program->commands[i].summary);
    }
    puts(".SH OPTIONS");
    print_line(
        "--a_b 1, --a-b=1, --flag and --flag False all work. A command's --help lists the options it uses.");
    print_options(program);
    puts(".SH EXIT STATUS\n0 done, 1 failed, 2 wrong usage, 75 saved and stopped early.");
}
