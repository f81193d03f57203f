/* Module names as peft matches them: a plain name is the end of a module's, in whole words, and anything else
 * is a regular expression for all of it. An expression in which peft would find nothing is tried on the ends
 * too. */
#pragma once

#include "train/model/run/inventory.h"

/* Sets `matches`, one for each module of the inventory. `flag` is for the message. */
vl_status vl_match_modules(const vl_inventory *inventory, const char *flag, const char *pattern,
                           bool *matches, vl_error *err);
