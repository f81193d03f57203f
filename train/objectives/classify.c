/* Classification, and with one output regression, from each sample's last row. */
#include "kernels/operations/dropout.h"
#include "kernels/operations/gather.h"
#include "shared/files/json.h"
#include "shared/text/json_text.h"
#include "train/model/head.h"
#include "train/objectives/objective.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* The head: scores = score(dropout(gelu(bridge(x)))), or score(x) */

typedef struct {
    vl_head head;
    vl_linear bridge; /* the hidden layer, if it has one */
    float dropout;
} classifier;

static bool regresses(const vl_head *head)
{
    return head->classes == 1;
}

static vl_head *declare(vl_inventory *inventory, const vl_model_config *config, const vl_decoder *decoder,
                        const vl_tuning_options *tuning)
{
    classifier *self = vl_inventory_allocate(inventory, 1, sizeof *self);
    vl_head *head = &self->head;
    int64_t width = decoder->config->width, hidden = config->score_head.hidden_width;
    head->layer = vl_inventory_add_layer(inventory, VL_HEAD, NULL, "score");
    head->classes = config->score_head.outputs;
    head->label_smoothing = (float)tuning->label_smoothing_factor;
    head->focal_gamma = (float)tuning->focal_gamma;
    self->dropout = (float)config->score_head.dropout;
    if (hidden) {
        vl_linear_declare(
            &self->bridge, inventory,
            &(vl_linear_design){
                {"bridge.0"}, {hidden}, width, .bias = true, .pad_outputs = true, .unadaptable = true});
        self->bridge.weight->pieces[0].initial = (vl_initial){VL_UNIFORM, sqrtf(6 / (float)(width + hidden))};
        self->bridge.bias->pieces[0].initial = (vl_initial){VL_CONSTANT, 0};
    }
    vl_linear_declare(&head->score, inventory,
                      &(vl_linear_design){{"score"},
                                          {head->classes},
                                          hidden ? hidden : width,
                                          .pad_inputs = hidden > 0,
                                          .pad_outputs = true,
                                          .unadaptable = true});
    head->score.weight->pieces[0].initial = (vl_initial){VL_NORMAL, 0.001f};
    return head;
}

/* The same mask serves both directions. */
static vl_tensor drop(vl_runner *run, const classifier *self, const vl_batch *batch, vl_tensor x)
{
    if (!run->training || self->dropout == 0)
        return x;
    vl_tensor dropped = vl_take(run, x.rows, x.columns, VL_SCRATCH);
    vl_op_dropout(run->k, &(vl_dropout){self->dropout, 0, batch->outputs.keys.device}, vl_into(dropped), x);
    return dropped;
}

/* Overwrites the scores with 2 * weight * (score - target). */
static void regression_gradient(vl_runner *run, const vl_batch *batch, vl_tensor scores)
{
    const vl_kernels *k = run->k;
    vl_tensor errors = vl_take_as(run, VL_F32, scores.rows, 1, VL_SCRATCH);
    vl_op_add(k, vl_into(errors), scores, 2);
    vl_op_add(k, vl_onto(errors), vl_matrix(batch->targets.device, VL_F32, scores.rows, 1), -2);
    vl_op_gather_rows(k, vl_into(scores), errors, batch->output_numbers.device, batch->weights.device);
}

/* A regression writes no losses: the host squares its errors. */
static void loss(vl_runner *run, vl_head *head, const vl_batch *batch, vl_head_results results, vl_tensor dx,
                 vl_tensor x)
{
    classifier *self = (classifier *)head;
    vl_visit visit = vl_enter(run, head->layer, run->training ? VL_BACKWARD : VL_FORWARD);
    vl_tensor inner = VL_NONE, hidden = x;
    if (self->bridge.weight) {
        inner = vl_take(run, x.rows, self->bridge.outputs, vl_kept_until(run, VL_KEEP_INPUT));
        hidden = vl_take(run, x.rows, inner.columns, VL_SCRATCH);
        vl_linear_activate(run, &self->bridge, inner, x, VL_GELU, hidden);
        hidden = drop(run, self, batch, hidden);
    }
    vl_tensor logits = vl_take(run, x.rows, head->score.outputs, VL_SCRATCH);
    vl_tensor scores = vl_columns(logits, 0, head->classes);
    vl_linear_forward(run, &head->score, logits, hidden, VL_NONE);
    vl_copy(run, vl_matrix(results.scores, VL_F32, x.rows, head->classes), scores);
    if (!regresses(head))
        vl_head_cross_entropy(run, head, batch, logits, 0, results.losses, run->training);
    else if (run->training)
        regression_gradient(run, batch, scores);

    if (run->training && self->bridge.weight) {
        vl_tensor d_hidden = vl_take(run, x.rows, inner.columns, VL_SCRATCH);
        vl_linear_backward(run, &head->score, d_hidden, logits, hidden);
        d_hidden = drop(run, self, batch, d_hidden);
        vl_op_activate_backward(run->k, VL_GELU, d_hidden, inner);
        vl_linear_backward(run, &self->bridge, dx, d_hidden, x);
    } else if (run->training) {
        vl_linear_backward(run, &head->score, dx, logits, x);
    }
    vl_leave(run, visit);
}

static vl_outcome outcome(const vl_head *head, vl_head_results results, int64_t count, double target)
{
    (void)count;
    const float *scores = results.scores;
    if (regresses(head))
        return (vl_outcome){(scores[0] - target) * (scores[0] - target), scores[0]};
    int64_t best = 0;
    for (int64_t i = 1; i < head->classes; i++)
        if (scores[i] > scores[best])
            best = i;
    return (vl_outcome){results.losses[0], (double)best};
}

static vl_status check_target(const vl_head *head, double target, vl_error *err)
{
    if (regresses(head) && !isfinite((float)target))
        return vl_fail(err, VL_FAILED, "the target %g is too large for float32", target);
    if (!regresses(head) && !(target >= 0 && target < (double)head->classes && target == floor(target)))
        return vl_fail(err, VL_FAILED, "class %g is not among the head's %" PRId64, target, head->classes);
    return VL_OK;
}

static void stage_target(const vl_head *head, double target, const vl_batch *batch, int64_t output)
{
    if (regresses(head))
        ((float *)batch->targets.host)[output] = (float)target;
    else
        ((int32_t *)batch->targets.host)[output] = isnan(target) ? -1 : (int32_t)target;
}

static const vl_head_kind score_head = {VL_LAST_ROWS, declare, loss, outcome, check_target, stage_target};

/* Fitting it to the data */

static vl_status adopt(vl_model_config *config, const vl_tuning_options *tuning, const vl_summary *summary,
                       vl_error *err)
{
    vl_score_head_config *head = &config->score_head;
    int32_t labels = VL_MAX((int32_t)summary->classes.count, 1);
    if (summary->classes.count == 1)
        return vl_fail(
            err, VL_USAGE,
            "the data has only the class '%s'; list all with --labels, or pass --num_labels 1 to regress",
            summary->classes.items[0]);
    if (labels == 1 && (tuning->loss_type != VL_CROSS_ENTROPY || tuning->label_smoothing_factor > 0))
        return vl_fail(err, VL_USAGE,
                       "--num_labels 1 is a regression on the squared error, and takes no --loss_type or "
                       "--label_smoothing_factor");
    if (head->outputs && head->outputs != labels)
        return vl_fail(err, VL_USAGE,
                       "the model's head has %d outputs, but the data has %d; see --labels and --num_labels",
                       head->outputs, labels);
    if (head->outputs && tuning->mlp_head_dim && tuning->mlp_head_dim != head->hidden_width)
        return vl_fail(err, VL_USAGE, "--mlp_head_dim is %" PRId64 ", but the model's head has %d",
                       tuning->mlp_head_dim, head->hidden_width);
    if (!head->outputs)
        *head = (vl_score_head_config){labels, (int32_t)tuning->mlp_head_dim};
    if (tuning->mlp_head_dropout > 0 && !head->hidden_width)
        return vl_fail(err, VL_USAGE, "--mlp_head_dropout needs --mlp_head_dim");
    if (tuning->mlp_head_dropout > 0)
        head->dropout = tuning->mlp_head_dropout;
    return VL_OK;
}

static vl_status read_alphas(const vl_strings *alphas, size_t classes, double *weights, vl_error *err)
{
    if (alphas->count != classes)
        return vl_fail(err, VL_USAGE, "--focal_alpha has %zu weights, but there are %zu classes",
                       alphas->count, classes);
    for (size_t i = 0; i < classes; i++) {
        char *end;
        weights[i] = strtod(alphas->items[i], &end);
        if (*end || end == alphas->items[i] || !isfinite(weights[i]) || weights[i] < 0)
            return vl_fail(err, VL_USAGE, "--focal_alpha: '%s' is not a weight of 0 or more",
                           alphas->items[i]);
    }
    return VL_OK;
}

static vl_status balance(const vl_summary *summary, double beta, double *weights, vl_error *err)
{
    size_t classes = summary->classes.count;
    double sum = 0;
    for (size_t i = 0; i < classes; i++) {
        if (summary->class_counts[i] == 0)
            return vl_fail(err, VL_USAGE,
                           "class '%s' has no training record, so a class-balanced loss cannot weigh it",
                           summary->classes.items[i]);
        weights[i] = (1 - beta) / (1 - pow(beta, (double)summary->class_counts[i]));
        sum += weights[i];
    }
    for (size_t i = 0; i < classes; i++)
        weights[i] *= (double)classes / sum;
    return VL_OK;
}

static vl_status weigh_classes(const vl_tuning_options *tuning, const vl_summary *summary, double **weights,
                               vl_error *err)
{
    bool balanced =
        tuning->loss_type == VL_BALANCED_CROSS_ENTROPY || tuning->loss_type == VL_BALANCED_FOCAL_LOSS;
    *weights = NULL;
    if (summary->classes.count == 0 || (!balanced && tuning->focal_alpha.count == 0))
        return VL_OK;
    double *values = vl_allocate(summary->classes.count, sizeof *values);
    vl_status status = balanced ? balance(summary, tuning->class_balanced_beta, values, err)
                                : read_alphas(&tuning->focal_alpha, summary->classes.count, values, err);
    if (status == VL_OK)
        *weights = values;
    else
        free(values);
    return status;
}

/* Metrics, as scikit-learn defines them */

enum { SQUARED_ERROR, ABSOLUTE_ERROR, ERROR_SUMS }; /* of a regression */
enum { ACTUAL, PREDICTED, CORRECT, CLASS_SUMS };    /* or else these, for each class */

static size_t count_sums(const vl_summary *summary)
{
    return summary->classes.count ? CLASS_SUMS * summary->classes.count : ERROR_SUMS;
}

static void tally(const vl_summary *summary, double target, const vl_outcome *result, double *sums)
{
    double error = result->prediction - target;
    if (!summary->classes.count) {
        sums[SQUARED_ERROR] += error * error;
        sums[ABSOLUTE_ERROR] += fabs(error);
        return;
    }
    if (!isnan(target))
        sums[CLASS_SUMS * (size_t)target + ACTUAL]++;
    sums[CLASS_SUMS * (size_t)result->prediction + PREDICTED]++;
    sums[CLASS_SUMS * (size_t)result->prediction + CORRECT] += error == 0;
}

static void set_metric(json_t *metrics, const char *key, double value)
{
    json_object_set_new(metrics, key, vl_json_number(value));
}

/* Weighted by each class's samples, or plain. A class that is neither present nor predicted is left out, and
 * a ratio of nothing counts as 0. */
static void add_class_means(const double *sums, size_t classes, bool weighted, json_t *metrics)
{
    double precision = 0, recall = 0, f1 = 0, weights = 0;
    for (const double *row = sums; row < sums + CLASS_SUMS * classes; row += CLASS_SUMS) {
        if (row[ACTUAL] + row[PREDICTED] == 0)
            continue;
        double weight = weighted ? row[ACTUAL] : 1;
        precision += weight * row[CORRECT] / fmax(row[PREDICTED], 1);
        recall += weight * row[CORRECT] / fmax(row[ACTUAL], 1);
        f1 += weight * 2 * row[CORRECT] / (row[ACTUAL] + row[PREDICTED]);
        weights += weight;
    }
    set_metric(metrics, weighted ? "eval_precision" : "eval_precision_macro", precision / weights);
    set_metric(metrics, weighted ? "eval_recall" : "eval_recall_macro", recall / weights);
    set_metric(metrics, weighted ? "eval_f1" : "eval_f1_macro", f1 / weights);
}

static void add_metrics(const vl_summary *summary, const double *sums, double samples, json_t *metrics)
{
    size_t classes = summary->classes.count;
    if (!classes) {
        set_metric(metrics, "eval_mse", sums[SQUARED_ERROR] / samples);
        set_metric(metrics, "eval_mae", sums[ABSOLUTE_ERROR] / samples);
        return;
    }
    double correct = 0;
    for (size_t number = 0; number < classes; number++)
        correct += sums[CLASS_SUMS * number + CORRECT];
    set_metric(metrics, "eval_accuracy", correct / samples);
    add_class_means(sums, classes, true, metrics);
    add_class_means(sums, classes, false, metrics);
}

static json_t *show(const vl_summary *summary, double value)
{
    return summary->classes.count ? vl_json_text(summary->classes.items[(size_t)value])
                                  : vl_json_number(value);
}

const vl_objective vl_classify_objective = {
    .name = "classify",
    .head = &score_head,
    .losses = VL_LOSS_TYPES,
    .adopt = adopt,
    .weigh_classes = weigh_classes,
    .count_sums = count_sums,
    .tally = tally,
    .add_metrics = add_metrics,
    .show = show,
    .head_name = "classification head",
};
