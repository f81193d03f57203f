#include "shared/options/program/help.h"

#include <stdio.h>

static void print_flags(const vl_command *command)
{
    printf("    %s) words='--help", *command->name ? command->name : "*");
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        if (vl_command_uses(command, entry) && entry.row->type != VL_UNUSED)
            printf(" --%s", entry.row->name);
    printf("' ;;\n");
}

static void print_choices(void)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        if (entry.row->type == VL_CHOICE)
            printf("    --%s) words='%s' ;;\n", entry.row->name, entry.row->choices);
}

void vl_print_bash_completion(const vl_program *program)
{
    printf("_%s() {\n    local typed=${COMP_WORDS[COMP_CWORD]} words=\n", program->name);
    puts("    [[ $typed == -* ]] && case ${COMP_WORDS[1]} in");
    for (int named = 1; named >= 0;
         named--) /* the pattern for no command matches anything, so it goes last */
        for (size_t i = 0; i < program->count; i++)
            if ((*program->commands[i].name != '\0') == named)
                print_flags(&program->commands[i]);
    puts("    esac\n    case ${COMP_WORDS[COMP_CWORD - 1]} in");
    print_choices();
    printf("    esac\n    ((COMP_CWORD == 1)) && words+=' --version");
    for (size_t i = 0; i < program->count; i++)
        printf(" %s", program->commands[i].name);
    printf("'\n    mapfile -t COMPREPLY < <(compgen -W \"${words//|/ }\" -- \"$typed\")\n}\n");
    printf("complete -o default -F _%s %s\n", program->name, program->name);
}
