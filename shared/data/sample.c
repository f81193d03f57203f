#include "shared/data/sample.h"

#include <stdlib.h>

int32_t vl_sample_count_role(const vl_sample *sample, vl_token_role role)
{
    int32_t count = 0;
    for (int32_t i = 0; i < sample->tokens; i++)
        count += sample->roles[i] == role;
    return count;
}

json_t *vl_sample_annotation(const vl_sample *sample)
{
    return sample->annotation ? json_loads(sample->annotation, JSON_ALLOW_NUL, NULL) : NULL;
}

void vl_sample_free(vl_sample *sample)
{
    for (int32_t i = 0; i < sample->media_count; i++)
        free(sample->media[i].pixels);
    free(sample->media);
    free(sample->positions);
    free(sample->roles);
    free(sample->ids);
    free(sample->answer_tokens);
    free(sample->annotation);
    free(sample->fault);
    free(sample->place);
    *sample = (vl_sample){0};
}
