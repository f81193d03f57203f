/* ROUGE-L's F-measure, from the longest subsequence of words that two texts share. Words are rouge-score's on
 * ASCII. That package drops all other letters, and would give a perfect Russian answer 0; here they count. */
#include "train/scores/score.h"

#include <stdlib.h>
#include <utf8proc.h>

static bool is_in_word(uint64_t character)
{
    utf8proc_category_t category = utf8proc_category((int32_t)character);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NO; /* letters, marks, numbers */
}

/* Of a script that puts no spaces between words. */
static bool stands_alone(uint64_t character)
{
    static const uint64_t blocks[][2] = {
        {0xe00, 0xeff},   /* Thai, Lao */
        {0x1000, 0x109f}, /* Myanmar */
        {0x1780, 0x17ff}, /* Khmer */
        {0x3040, 0x30ff}, /* kana */
        {0x3400, 0x9fff}, /* Han, as are the next two */
        {0xf900, 0xfaff}, {0x20000, 0x3ffff},
    };
    for (size_t i = 0; i < VL_COUNT(blocks); i++)
        if (character >= blocks[i][0] && character <= blocks[i][1])
            return true;
    return false;
}

static vl_symbols words_of(vl_passage passage)
{
    vl_symbols text = vl_lower_characters(passage), words = {0};
    size_t first = 0;
    for (size_t at = 0; at < text.count; at++) {
        if (is_in_word(text.items[at]) && !stands_alone(text.items[at]))
            continue;
        vl_add_word(&words, &text, first, at);
        if (is_in_word(text.items[at]))
            vl_add_word(&words, &text, at, at + 1);
        first = at + 1;
    }
    vl_add_word(&words, &text, first, text.count);
    free(text.items);
    return words;
}

static size_t longest_common_subsequence(const vl_symbols *first, const vl_symbols *second)
{
    size_t *row = vl_allocate(second->count + 1, sizeof *row);
    for (size_t i = 0; i < first->count; i++) {
        for (size_t j = 0, diagonal = 0; j < second->count; j++) {
            size_t above = row[j + 1];
            row[j + 1] = first->items[i] == second->items[j] ? diagonal + 1 : VL_MAX(above, row[j]);
            diagonal = above;
        }
    }
    size_t longest = row[second->count];
    free(row);
    return longest;
}

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    vl_symbols given = words_of(answer), wanted = words_of(reference);
    size_t shared = longest_common_subsequence(&given, &wanted);
    free(given.items);
    free(wanted.items);
    return vl_graded(shared ? 2 * (double)shared / (double)(given.count + wanted.count) : 0);
}

const vl_score vl_rouge_l_score = {"rouge_l", compare};
