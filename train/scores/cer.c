/* The character error rate. */
#include "train/scores/score.h"

#include <stdlib.h>

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    vl_symbols given = vl_characters(answer), wanted = vl_characters(reference);
    vl_grade grade = {1, (double)vl_edit_distance(&given, &wanted), (double)wanted.count};
    free(given.items);
    free(wanted.items);
    return grade;
}

const vl_score vl_cer_score = {"cer", compare, .is_error = true};
