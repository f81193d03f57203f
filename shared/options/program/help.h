/* What a program says about itself on standard output, all from its tables. */
#pragma once

#include "shared/options/catalog.h"
#include "shared/options/program/program.h"

void vl_print_help(const vl_program *program, const vl_command *command); /* NULL lists the commands alone */
void vl_print_man_page(const vl_program *program);
void vl_print_bash_completion(const vl_program *program);

bool vl_command_uses(const vl_command *command, vl_catalog_entry entry);
const char *vl_value_hint(const vl_option *row); /* "N", "error|skip" */
