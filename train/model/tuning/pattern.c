#include "train/model/tuning/targets.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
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

/* Experts also answer to the names of the layers that they stand for, as in EXPERTS.up_proj. NULL if there is
 * no such name; else it is the caller's. */
static char *other_name(const vl_module *module, int which)
{
    const char *const *parts = module->weight->pieces[module->piece].expert_parts;
    if (!parts || !parts[which])
        return NULL;
    return vl_format("%.*s.%s", (int)(strrchr(module->name, '.') - module->name), module->name, parts[which]);
}

/* By words if there is no `code`. */
typedef struct {
    const char *words;
    const pcre2_code *code;
    pcre2_match_data *data;
    bool from_any_word;
} matcher;

static bool matches_name(const matcher *m, const char *name)
{
    return name &&
           (m->code ? fits(m->code, m->data, name, m->from_any_word) : ends_with_words(name, m->words));
}

static bool match_all(const vl_inventory *inventory, matcher m, bool *matches)
{
    bool any = false;
    for (size_t i = 0; i < inventory->modules.count; i++) {
        matches[i] = matches_name(&m, inventory->modules.items[i].name);
        for (int which = 0; which < 2; which++) {
            char *name = other_name(&inventory->modules.items[i], which);
            matches[i] |= matches_name(&m, name);
            free(name);
        }
        any |= matches[i];
    }
    return any;
}

vl_status vl_match_modules(const vl_inventory *inventory, const char *flag, const char *pattern,
                           bool *matches, vl_error *err)
{
    if (!strpbrk(pattern, "*+?|()[]{}^$\\")) {
        match_all(inventory, (matcher){pattern}, matches);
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
    if (!match_all(inventory, (matcher){pattern, code, data}, matches))
        match_all(inventory, (matcher){pattern, code, data, .from_any_word = true}, matches);
    pcre2_match_data_free(data);
    pcre2_code_free(code);
    return VL_OK;
}
