/* DocVQA's average normalised Levenshtein similarity. */
#include "train/scores/score.h"

#include <stdlib.h>

static const double THRESHOLD = 0.5;

/* In lower case, with one space for each run of white space. */
static vl_symbols normalised(vl_passage passage)
{
    vl_symbols text = vl_lower_characters(passage);
    size_t kept = 0;
    for (size_t i = 0; i < text.count; i++) {
        if (!vl_is_space((int32_t)text.items[i]))
            text.items[kept++] = text.items[i];
        else if (kept && text.items[kept - 1] != ' ')
            text.items[kept++] = ' ';
    }
    text.count = kept;
    return text;
}

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    vl_symbols given = normalised(answer), wanted = normalised(reference);
    size_t longer = VL_MAX(given.count, wanted.count);
    double similarity = longer ? 1 - (double)vl_edit_distance(&given, &wanted) / (double)longer : 1;
    free(given.items);
    free(wanted.items);
    return vl_graded(similarity < THRESHOLD ? 0 : similarity);
}

const vl_score vl_anls_score = {"anls", compare};
