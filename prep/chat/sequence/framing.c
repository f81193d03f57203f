#include "prep/chat/sequence/framing.h"

#include <stdlib.h>
#include <string.h>

bool vl_framing_add(vl_framing *framing, const vl_tokenizer *tokenizer, const char *text)
{
    int32_t id = vl_tokenizer_find(tokenizer, text);
    if (id < 0)
        return false;
    VL_PUSH(&framing->ids, id);
    vl_strings_add(&framing->texts, text);
    framing->starts[(uint8_t)text[0]] = true;
    return true;
}

vl_framing_match vl_framing_search(const vl_framing *framing, const char *text, size_t size)
{
    vl_framing_match match = {0};
    for (; match.at < size; match.at++) {
        for (size_t i = 0; framing->starts[(uint8_t)text[match.at]] && i < framing->texts.count; i++) {
            const char *token = framing->texts.items[i];
            size_t length = strlen(token);
            if (length > match.size && length <= size - match.at && !memcmp(token, text + match.at, length))
                match = (vl_framing_match){match.at, length, framing->ids.items[i]};
        }
        if (match.size)
            break;
    }
    return match;
}

void vl_framing_free(vl_framing *framing)
{
    free(framing->ids.items);
    vl_strings_free(&framing->texts);
}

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
