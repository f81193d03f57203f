/* Runs a parsed template. */
#pragma once

#include "shared/text/jinja/text.h"
#include "shared/text/jinja/tree.h"

/* `variables` is a dict. */
void jinja_interpret(const jinja_node *statements, jinja_value variables, jinja_text *out);
