#include "shared/text/tokenizers/spaces.h"

#include <utf8proc.h>

bool vl_is_space(int32_t character)
{
    const utf8proc_property_t *property = utf8proc_get_property(character);
    return property->category == UTF8PROC_CATEGORY_ZS || property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_B || property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

/* Steps over one character, or over one byte that starts none. */
static bool passes_space(const char **at, const char *end)
{
    utf8proc_int32_t point;
    utf8proc_ssize_t size = utf8proc_iterate((const utf8proc_uint8_t *)*at, end - *at, &point);
    *at += size > 0 ? size : 1;
    return vl_is_space(point);
}

void vl_trim_spaces(const char **start, const char **end)
{
    const char *first = NULL, *last = *end;
    for (const char *at = *start; at < *end;) {
        const char *character = at;
        if (!passes_space(&at, *end)) {
            first = first ? first : character;
            last = at;
        }
    }
    *start = first ? first : last;
    *end = last;
}

size_t vl_count_words(const char *text, size_t size)
{
    size_t words = 0;
    bool in_word = false;
    for (const char *at = text; size && at < text + size;) {
        bool is_space = passes_space(&at, text + size);
        words += !is_space && !in_word;
        in_word = !is_space;
    }
    return words;
}
