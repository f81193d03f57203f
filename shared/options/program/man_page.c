#include "shared/options/program/help.h"

#include "shared/base/version.h"

#include <stdio.h>
#include <stdlib.h>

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

static void print_topic(const vl_program *program, const vl_topic *topic)
{
    bool has_title = false;
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        const vl_option *row = entry.row;
        if (vl_topic_of(entry) != topic || !vl_program_uses(program, entry))
            continue;
        if (!has_title)
            printf(".SS %s\n", topic->title);
        has_title = true;
        printf(".TP\n\\fB\\-\\-%s\\fR \\fI%s\\fR\n", row->name, vl_value_hint(row));
        char *description = vl_option_description(row, "");
        print_line(description);
        free(description);
        if (row->fallback)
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
    print_line("--a_b 1, --a-b=1, --flag and --flag False all work. A command's --help all lists the options "
               "it uses.");
    for (const vl_topic *topic = vl_topics; topic->name; topic++)
        print_topic(program, topic);
    puts(".SH EXIT STATUS\n0 done, 1 failed, 2 wrong usage, 75 saved and stopped early.");
}
