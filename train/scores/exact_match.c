#include "train/scores/score.h"

#include <string.h>

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    return vl_graded(answer.size == reference.size && memcmp(answer.text, reference.text, answer.size) == 0);
}

const vl_score vl_exact_match_score = {"exact_match", compare};
