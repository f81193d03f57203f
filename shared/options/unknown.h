/* What to tell a user about names that are no option. */
#pragma once

#include "shared/options/assignments.h"

bool vl_is_known(const vl_assignment *assignment); /* as an option, an alias, or a switch with "no_" */

/* Fails with all of these in one message. The list borrows its items. */
vl_status vl_refuse_unknown(const vl_assignments *unknown, vl_error *err);
