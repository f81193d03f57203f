#include "train/objectives/feedback.h"

#include "shared/base/log.h"
#include "shared/data/pack.h"

#include <math.h>
#include <stdlib.h>

vl_status vl_feedback_settle(vl_settings *settings, vl_feedback_options defaults, vl_error *err)
{
    vl_tuning_options *tuning = &settings->tuning;
    const char *refused = settings->training.loss_reduction != VL_BY_TOKENS        ? "--loss_reduction"
                          : settings->training.eval_loss_reduction != VL_BY_TOKENS ? "--eval_loss_reduction"
                          : tuning->label_smoothing_factor > 0 ? "--label_smoothing_factor"
                          : tuning->router_aux_loss_coef > 0   ? "--router_aux_loss_coef"
                                                               : NULL;
    if (refused)
        return vl_fail(
            err, VL_USAGE,
            "%s does not apply to preferences or rewards, whose --loss_type decides the whole loss", refused);
    if (!VL_GIVEN(settings, training.learning_rate))
        settings->training.learning_rate = 1e-6;
    if (!VL_GIVEN(settings, tuning.feedback.beta))
        tuning->feedback.beta = defaults.beta;
    if (!VL_GIVEN(settings, tuning.feedback.disable_dropout))
        tuning->feedback.disable_dropout = defaults.disable_dropout;
    if (tuning->feedback.disable_dropout && tuning->lora_dropout > 0) {
        vl_log("note: --lora_dropout counts only with --disable_dropout False");
        tuning->lora_dropout = 0;
    }
    return VL_OK;
}

vl_status vl_weights_read(const vl_strings *list, const char *flag, size_t count, double *weights,
                          vl_error *err)
{
    if (list->count && list->count != count)
        return vl_fail(err, VL_USAGE, "%s has %zu weight%s, but needs %zu", flag, list->count,
                       vl_plural((int64_t)list->count), count);
    for (size_t i = 0; i < count; i++) {
        const char *word = list->count ? list->items[i] : "1";
        char *end;
        weights[i] = strtod(word, &end);
        if (*end || end == word || !isfinite(weights[i]))
            return vl_fail(err, VL_USAGE, "%s: '%s' is not a number", flag, word);
    }
    return VL_OK;
}
