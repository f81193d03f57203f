/* The tokens of a preference pair: what its two chats share, then the rest of the chosen one, and then the
 * rest of the rejected one. */
#pragma once

#include "prep/chat/sequence/sequence.h"
#include "shared/data/sample.h"

/* Both are whole chats with labels. Adds the rejected answer to `chosen`, and gives the tokens that it has.
 */
vl_status vl_pair_join(vl_sequence *chosen, const vl_sequence *rejected, int32_t *rejected_tokens,
                       vl_error *err);
/* Makes a group of the sample of such a sequence. */
void vl_pair_mark_answers(vl_sample *sample, int32_t rejected_tokens);
