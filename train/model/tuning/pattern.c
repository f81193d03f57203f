#include "train/model/tuning/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

static bool ends_with_words(const char *name, const char *end)
{
    size_t before = strlen(name) - strlen(end);
    return vl_ends_with(name, end) && (before == 0 || name[before - 1] == '.');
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
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    for (size_t i = 0; i < inventory->modules.count; i++)
        matches[i] = pcre2_match(code, (PCRE2_SPTR)inventory->modules.items[i].name, PCRE2_ZERO_TERMINATED, 0,
                                 0, data, NULL) >= 0;
    pcre2_match_data_free(data);
    pcre2_code_free(code);
    return VL_OK;
}
