#include "prep/chat/sequence/phrases.h"

#include <stdlib.h>
#include <string.h>

static void append_ids(vl_tokens *tokens, const int32_t *ids, size_t count)
{
    for (size_t i = 0; i < count; i++)
        VL_PUSH(tokens, ids[i]);
}

void vl_phrases_add(vl_phrases *phrases, const vl_buffer *text, const int32_t *ids, size_t count)
{
    vl_tokenized_phrase phrase = {0};
    vl_buffer_append(&phrase.text, text->data, text->size);
    append_ids(&phrase.ids, ids, count);
    VL_PUSH(phrases, phrase);
}

bool vl_phrases_encode(const vl_phrases *phrases, const vl_buffer *text, vl_tokens *ids)
{
    for (size_t i = 0; phrases && i < phrases->count; i++) {
        const vl_tokenized_phrase *phrase = &phrases->items[i];
        if (phrase->text.size == text->size && memcmp(phrase->text.data, text->data, text->size) == 0) {
            append_ids(ids, phrase->ids.items, phrase->ids.count);
            return true;
        }
    }
    return false;
}

void vl_phrases_free(vl_phrases *phrases)
{
    for (size_t i = 0; i < phrases->count; i++) {
        vl_buffer_free(&phrases->items[i].text);
        free(phrases->items[i].ids.items);
    }
    free(phrases->items);
}
