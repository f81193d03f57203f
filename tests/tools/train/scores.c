/* scores NAME: reads a JSON list of [answer, references] from standard input. Prints the score of each, and
 * then that of all together. */
#include "shared/files/json.h"
#include "train/scores/score.h"

int main(int argc, char **argv)
{
    VL_ASSERT(argc == 2);
    const vl_score *score = vl_score_find(argv[1]);
    json_t *cases = json_loadf(stdin, JSON_ALLOW_NUL, NULL), *values = json_array();
    VL_ASSERT(score && cases);
    vl_grade sum = {0};
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *pair = json_array_get(cases, i);
        vl_grade grade = vl_score_answer(score, json_array_get(pair, 0), json_array_get(pair, 1));
        json_array_append_new(values, vl_json_number(vl_grade_value(grade)));
        vl_grade_add(&sum, grade);
    }
    json_array_append_new(values, vl_json_number(vl_grade_value(sum)));
    json_dumpf(values, stdout, 0);
    json_decref(values);
    json_decref(cases);
    return 0;
}
