/* What a program says about itself on standard output, all from its tables. */
#pragma once

#include "shared/options/program/program.h"
#include "shared/options/program/topics.h"

/* `subject` is a topic, a flag, "all", or NULL for the short form. Without a command, it lists the commands.
 */
vl_status vl_print_help(const vl_program *program, const vl_command *command, const char *subject,
                        vl_error *err);
void vl_print_man_page(const vl_program *program);
void vl_print_bash_completion(const vl_program *program);
void vl_print_flag_reference(void); /* docs/flags.md */

bool vl_command_uses(const vl_command *command, vl_catalog_entry entry);
bool vl_program_uses(const vl_program *program, vl_catalog_entry entry);
const char *vl_value_hint(const vl_option *row); /* "N", "error|skip" */
/* The row's help, and then its other names, each between two `quote`s. The caller frees it. */
char *vl_option_description(const vl_option *row, const char *quote);
