#include "train/model/tuning/targets.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

static bool ends_with_words(const char *name, const char *end)
{
    size_t before = strlen(name) - strlen(end);
    return vl_ends_with(name, end) && (before == 0 || name[before - 1] == '.');
}

/* Whether the expression matches all of `name`, or with `from_any_word` all that follows one of its dots. */
static bool fits(const pcre2_code *code, pcre2_match_data *data, const char *name, bool from_any_word)
{
    for (size_t start = 0; name[start] && (start == 0 || from_any_word); start++)
        if ((start == 0 || name[start - 1] == '.') &&
            pcre2_match(code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, start, 0, data, NULL) >= 0)
            return true;
    return false;
}

static bool match_all(const vl_inventory *inventory, const pcre2_code *code, bool from_any_word,
                      bool *matches)
{
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    bool any = false;
    for (size_t i = 0; i < inventory->modules.count; i++) {
        matches[i] = fits(code, data, inventory->modules.items[i].name, from_any_word);
        any |= matches[i];
    }
    pcre2_match_data_free(data);
    return any;
}

vl_status vl_match_modules(const vl_inventory *inventory, const char *flag, const char *pattern,
                           bool *matches, vl_error *err)
{
    if (!strpbrk(pattern, "*+?|()[]{}^$\\")) {
        for (size_t i = 0; i < inventory->modules.count; i++)
            matches[i] = ends_with_words(inventory->modules.items[i].name, pattern);
        return VL_OK;
    }
    int cause;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                     PCRE2_ANCHORED | PCRE2_ENDANCHORED, &cause, &offset, NULL);
    if (!code) {
        PCRE2_UCHAR message[256];
        pcre2_get_error_message(cause, message, sizeof message);
        return vl_fail(err, VL_USAGE, "--%s: '%s' is not a regular expression: %s", flag, pattern,
                       (const char *)message);
    }
    if (!match_all(inventory, code, false, matches))
        match_all(inventory, code, true, matches);
    pcre2_code_free(code);
    return VL_OK;
}
