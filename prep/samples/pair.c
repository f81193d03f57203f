#include "prep/samples/pair.h"

vl_status vl_pair_join(vl_sequence *chosen, const vl_sequence *rejected, int32_t *rejected_tokens,
                       vl_error *err)
{
    int32_t shared = 0;
    while (chosen->roles.data[shared] != VL_TOKEN_LABEL && rejected->roles.data[shared] != VL_TOKEN_LABEL &&
           chosen->ids.items[shared] == rejected->ids.items[shared])
        shared++;
    size_t media = chosen->media.count;
    if (!shared || media != rejected->media.count ||
        (media && chosen->media.items[media - 1].end_token > shared))
        return vl_fail(err, VL_BAD_DATA, "the template writes the prompt differently for the two answers");
    chosen->prompt_tokens = shared;
    chosen->lost_labels += rejected->lost_labels;
    chosen->notices |= rejected->notices;
    *rejected_tokens = (int32_t)rejected->ids.count - shared;
    for (size_t i = (size_t)shared; i < rejected->ids.count; i++)
        VL_PUSH(&chosen->ids, rejected->ids.items[i]);
    vl_buffer_append(&chosen->roles, rejected->roles.data + shared, (size_t)*rejected_tokens);
    return VL_OK;
}

void vl_pair_mark_answers(vl_sample *sample, int32_t rejected_tokens)
{
    int32_t second = sample->tokens - rejected_tokens;
    int32_t lengths[] = {second - sample->prompt_tokens, rejected_tokens};
    sample->answer_count = 2;
    sample->answer_tokens = vl_duplicate(lengths, sizeof lengths);
    for (int64_t axis = 0; axis < 3; axis++) {
        float *positions = sample->positions + axis * sample->tokens;
        for (int32_t i = 0; i < rejected_tokens; i++)
            positions[second + i] = positions[sample->prompt_tokens] + (float)i;
    }
}
