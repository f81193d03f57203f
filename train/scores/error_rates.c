/* The character error rate and the word error rate. */
#include "train/scores/score.h"

#include <stdlib.h>

/* Frees both. */
static vl_grade rate(vl_symbols given, vl_symbols wanted)
{
    vl_grade grade = {1, (double)vl_edit_distance(&given, &wanted), (double)wanted.count};
    free(given.items);
    free(wanted.items);
    return grade;
}

static vl_grade compare_characters(vl_passage answer, vl_passage reference)
{
    return rate(vl_characters(answer), vl_characters(reference));
}

const vl_score vl_cer_score = {"cer", compare_characters, .is_error = true};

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

static vl_grade compare_words(vl_passage answer, vl_passage reference)
{
    return rate(words_of(answer), words_of(reference));
}

const vl_score vl_wer_score = {"wer", compare_words, .is_error = true};
