#include "prep/chat/built_in/jinja.h"

#include <ctype.h>
#include <string.h>

static bool is_letter(char byte)
{
    return isalpha((unsigned char)byte) || byte == '_' || (unsigned char)byte >= 0x80;
}

static size_t word_size(const char *text)
{
    size_t size = 0;
    while (is_letter(text[size]))
        size++;
    return size;
}

static bool has_word(const char *text, const char *word, size_t size)
{
    for (size_t length; *text; text += length ? length : 1) {
        length = word_size(text);
        if (length == size && memcmp(text, word, size) == 0)
            return true;
    }
    return false;
}

bool vl_jinja_uses_only(const char *jinja, const char *known)
{
    bool in_tag = false;
    char quote = 0;
    for (const char *at = jinja; *at; at++) {
        if (!in_tag && at[0] == '{' && at[1] == '#' && strstr(at, "#}")) {
            at = strstr(at, "#}") + 1;
        } else if (in_tag ? !quote && strchr("%}", at[0]) && at[1] == '}'
                          : at[0] == '{' && (at[1] == '%' || at[1] == '{')) {
            in_tag = !in_tag;
            at++;
        } else if (quote && at[0] == '\\' && at[1]) {
            at++;
        } else if (in_tag && (quote ? *at == quote : *at == '"' || *at == '\'')) {
            quote = quote ? '\0' : *at;
        } else if ((!in_tag || quote) && is_letter(*at)) {
            if (!has_word(known, at, word_size(at)))
                return false;
            at += word_size(at) - 1;
        }
    }
    return true;
}
