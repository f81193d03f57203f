/* ChartQA's accuracy: a number may be off by a share of the reference, and text may differ in case. */
#include "train/scores/score.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static const double TOLERANCE = 0.05;

/* Each script's digits stand in Unicode in a row, from zero to nine. */
static char plain_character(int32_t character)
{
    if (utf8proc_category(character) != UTF8PROC_CATEGORY_ND)
        return character > 0 && character < 128 && strchr("+-.e", character) ? (char)character : '?';
    int32_t first = character;
    while (utf8proc_category(first - 1) == UTF8PROC_CATEGORY_ND)
        first--;
    return (char)('0' + (character - first) % 10);
}

/* NaN unless all of the text is a decimal number or a percentage. */
static double number_in(const vl_symbols *text)
{
    size_t count = text->count;
    while (count && text->items[count - 1] == '%')
        count--;
    double divisor = count < text->count ? 100 : 1;
    while (count && vl_is_space((int32_t)text->items[count - 1]))
        count--;
    char *plain = vl_allocate(count + 1, 1), *end;
    for (size_t i = 0; i < count; i++)
        plain[i] = plain_character((int32_t)text->items[i]);
    double number = strtod(plain, &end) / divisor;
    bool is_whole = count && !*end;
    free(plain);
    return is_whole && isfinite(number) ? number : NAN;
}

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    vl_symbols given = vl_lower_characters(answer), wanted = vl_lower_characters(reference);
    double number = number_in(&given), target = number_in(&wanted);
    bool is_right =
        !isnan(number) && !isnan(target) && target != 0
            ? fabs(number - target) / fabs(target) <= TOLERANCE
            : given.count == wanted.count &&
                  (!given.count || memcmp(given.items, wanted.items, given.count * sizeof *given.items) == 0);
    free(given.items);
    free(wanted.items);
    return vl_graded(is_right);
}

const vl_score vl_relaxed_accuracy_score = {"relaxed_accuracy", compare};
