/* Tells a lost file from a lost folder, such as a mount that has dropped. */
#pragma once

#include "prep/samples/draft.h"

/* For a draft that has failed with `err`. True if the folder of one of its media is gone or empty, and then
 * the message says so. */
bool vl_draft_misses_folder(const vl_draft *draft, vl_error *err);
