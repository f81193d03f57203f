#include "train/scores/score.h"

#include <math.h>
#include <string.h>

const vl_score *const vl_scores[VL_SCORES] = {
    &vl_exact_match_score,      &vl_cer_score,     &vl_wer_score,        &vl_anls_score,
    &vl_relaxed_accuracy_score, &vl_rouge_l_score, &vl_json_match_score, &vl_iou_score,
    &vl_point_in_box_score,
};

const vl_score *vl_score_find(const char *name)
{
    for (size_t i = 0; i < VL_SCORES; i++)
        if (strcmp(vl_scores[i]->name, name) == 0)
            return vl_scores[i];
    return NULL;
}

vl_passage vl_scored_text(const json_t *text)
{
    static const char end[] = "</think>";
    vl_passage rest = {json_string_value(text), json_string_length(text)};
    for (const char *at; (at = memmem(rest.text, rest.size, end, strlen(end)));)
        rest = vl_passage_from(rest, (size_t)(at - rest.text) + strlen(end));
    const char *last = rest.text + rest.size;
    vl_trim_spaces(&rest.text, &last);
    return (vl_passage){rest.text, (size_t)(last - rest.text)};
}

vl_grade vl_score_answer(const vl_score *score, const json_t *answer, const json_t *references)
{
    vl_grade best = {0};
    for (size_t i = 0; i < json_array_size(references); i++) {
        vl_grade grade =
            score->compare(vl_scored_text(answer), vl_scored_text(json_array_get(references, i)));
        double gain = vl_grade_value(grade) - vl_grade_value(best);
        if (!best.answers || (score->is_error ? gain < 0 : gain > 0))
            best = grade;
    }
    return best;
}

/* Against references that are all empty, an error rate is the number of edits, as in jiwer. */
double vl_grade_value(vl_grade grade)
{
    return grade.answers ? grade.part / fmax(grade.whole, 1) : NAN;
}

void vl_grade_add(vl_grade *sum, vl_grade grade)
{
    *sum = (vl_grade){sum->answers + grade.answers, sum->part + grade.part, sum->whole + grade.whole};
}
