#include "train/session/texts.h"

#include <stdlib.h>

json_t *vl_decode_text(const vl_session *session, const int32_t *ids, size_t count)
{
    vl_buffer text = {0};
    vl_tokenizer_decode_text(session->tokenizer, ids, count, true, &text);
    json_t *string = json_stringn(text.data ? text.data : "", text.size);
    vl_buffer_free(&text);
    return string;
}

/* As it would come back from the tokens, since that is all that the model can learn to write. */
static json_t *normalised(const vl_session *session, json_t *reference)
{
    size_t size = json_string_length(reference);
    char *text = vl_tokenizer_normalise(session->tokenizer, json_string_value(reference), &size);
    json_t *result = text ? json_stringn(text, size) : json_incref(reference);
    free(text);
    return result;
}

json_t *vl_references_of(const vl_session *session, const vl_sample *sample, const json_t *annotation)
{
    json_t *references = json_array(), *listed = json_object_get(annotation, "references");
    for (size_t i = 0; i < json_array_size(listed); i++)
        if (json_is_string(json_array_get(listed, i)))
            json_array_append_new(references, normalised(session, json_array_get(listed, i)));
    int32_t first = sample->prompt_tokens, end = first;
    int32_t last = sample->answer_count ? first + sample->answer_tokens[0] : sample->tokens;
    while (end < last && !vl_ends_answer(&session->config, sample->ids[end]))
        end++;
    if (!json_array_size(references) && first < sample->tokens)
        json_array_append_new(references,
                              vl_decode_text(session, sample->ids + first, (size_t)(end - first)));
    return references;
}
