/* The word error rate. */
#include "train/scores/score.h"

#include <stdlib.h>

/* As in jiwer, a space or a run of white space parts two words, and a lone line break or tab does not. */
static vl_symbols words_of(vl_passage passage)
{
    vl_symbols text = vl_characters(passage), words = {0};
    size_t first = 0;
    for (size_t at = 0; at < text.count;) {
        size_t end = at;
        while (end < text.count && vl_is_space((int32_t)text.items[end]))
            end++;
        if (end - at > 1 || text.items[at] == ' ') {
            vl_add_word(&words, &text, first, at);
            first = end;
        }
        at = VL_MAX(end, at + 1);
    }
    vl_add_word(&words, &text, first, text.count);
    free(text.items);
    return words;
}

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    vl_symbols given = words_of(answer), wanted = words_of(reference);
    vl_grade grade = {1, (double)vl_edit_distance(&given, &wanted), (double)wanted.count};
    free(given.items);
    free(wanted.items);
    return grade;
}

const vl_score vl_wer_score = {"wer", compare, .is_error = true};
