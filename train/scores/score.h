/* Scores of a generated answer against a record's references. To add one, write its file here and list it in
 * scores.c. */
#pragma once

#include "train/scores/text.h"

#include <jansson.h>

/* Parts and wholes add up over answers: most scores are means, and give a whole of 1, while an error rate
 * gives its edits and the reference's length. Start a sum from {0}. */
typedef struct {
    int64_t answers; /* 0 if the score cannot judge by this reference */
    double part, whole;
} vl_grade;

typedef struct {
    const char *name;
    /* Both texts are UTF-8, without reasoning and without white space at their ends. */
    vl_grade (*compare)(vl_passage answer, vl_passage reference);
    bool is_error;     /* lower is better */
    bool reads_boxes;  /* so they are worth drawing */
    const char *needs; /* what a reference must hold, if not any will do */
} vl_score;

extern const vl_score vl_exact_match_score, vl_cer_score, vl_wer_score, vl_anls_score,
    vl_relaxed_accuracy_score, vl_rouge_l_score, vl_json_match_score, vl_iou_score, vl_point_in_box_score;
enum { VL_SCORES = 9 };
extern const vl_score *const vl_scores[VL_SCORES];

const vl_score *vl_score_find(const char *name); /* or NULL */

/* The best grade of a JSON string against an array of them. */
vl_grade vl_score_answer(const vl_score *score, const json_t *answer, const json_t *references);
/* What scores read of a JSON string: all after its last </think>, trimmed. */
vl_passage vl_scored_text(const json_t *text);

static inline vl_grade vl_graded(double value)
{
    return (vl_grade){1, value, 1};
}

double vl_grade_value(vl_grade grade); /* NaN without answers */
void vl_grade_add(vl_grade *sum, vl_grade grade);
