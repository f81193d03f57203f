#include "shared/options/program/help.h"

#include <stdio.h>
#include <stdlib.h>

/* A bar would end the table's cell. */
static void print_cell(const char *text, const char *quote)
{
    printf(" %s", *text ? quote : "");
    for (const char *at = text; *at; at++)
        printf(*at == '|' ? "\\%c" : "%c", *at);
    printf("%s |", *text ? quote : "");
}

static void print_row(const vl_option *row)
{
    const char *hint = vl_value_hint(row);
    char *flag = vl_format("--%s%s%s", row->name, *hint ? " " : "", hint);
    char *description = vl_option_description(row, "`");
    putchar('|');
    print_cell(flag, "`");
    print_cell(row->fallback ? row->fallback : "", "");
    print_cell(description, "");
    putchar('\n');
    free(description);
    free(flag);
}

void vl_print_flag_reference(void)
{
    puts("# Flags\n\n"
         "These are the flags of both programs, by topic. `COMMAND --help TOPIC` prints those that one "
         "command uses.\n"
         "`--a_b 1`, `--a-b=1`, `--flag` and `--flag False` all work, and so does the same key in the file "
         "of `--config`.\n"
         "`make flag-reference` writes this page from the rows in `shared/options/`.");
    for (const vl_topic *topic = vl_topics; topic->name; topic++) {
        printf("\n## %s\n\n%s. See [%s](%s).\n\n| Flag | Default | Meaning |\n|---|---|---|\n", topic->name,
               topic->title, topic->page, topic->page);
        vl_catalog_entry entry;
        for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
            if (vl_topic_of(entry) == topic)
                print_row(entry.row);
    }
}
