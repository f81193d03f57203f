/* scores = score(dropout(gelu(bridge(x)))), or score(x), of each sample's last row. */
#include "kernels/operations/dropout.h"
#include "kernels/operations/gather.h"
#include "train/model/heads/head.h"

#include <math.h>

void vl_classifier_declare(vl_head *head, vl_inventory *inventory, const vl_model_config *config,
                           const vl_tuning_options *tuning)
{
    int64_t width = config->decoder.width, hidden = config->classifier.hidden_width;
    head->layer = vl_inventory_add_layer(inventory, VL_HEAD, NULL, "score");
    head->classes = config->classifier.labels;
    head->label_smoothing = (float)tuning->label_smoothing_factor;
    head->focal_gamma = (float)tuning->focal_gamma;
    head->dropout = (float)config->classifier.dropout;
    if (hidden) {
        vl_linear_declare(
            &head->bridge, inventory,
            &(vl_linear_design){
                {"bridge.0"}, {hidden}, width, .bias = true, .pad_outputs = true, .unadaptable = true});
        head->bridge.weight->pieces[0].initial = (vl_initial){VL_UNIFORM, sqrtf(6 / (float)(width + hidden))};
        head->bridge.bias->pieces[0].initial = (vl_initial){VL_CONSTANT, 0};
    }
    vl_linear_declare(&head->score, inventory,
                      &(vl_linear_design){{"score"},
                                          {head->classes},
                                          hidden ? hidden : width,
                                          .pad_inputs = hidden > 0,
                                          .pad_outputs = true,
                                          .unadaptable = true});
    head->score.weight->pieces[0].initial = (vl_initial){VL_NORMAL, 0.001f};
}

/* The same mask serves both directions. */
static vl_tensor drop(vl_runner *run, const vl_head *head, const vl_batch *batch, vl_tensor x)
{
    if (!run->training || head->dropout == 0)
        return x;
    vl_tensor dropped = vl_take(run, x.rows, x.columns, VL_SCRATCH);
    vl_op_dropout(run->k, &(vl_dropout){head->dropout, 0, batch->outputs.keys.device}, vl_into(dropped), x);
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

void vl_classifier_loss(vl_runner *run, vl_head *head, const vl_batch *batch, vl_head_results results,
                        vl_tensor dx, vl_tensor x)
{
    vl_visit visit = vl_enter(run, head->layer, run->training ? VL_BACKWARD : VL_FORWARD);
    vl_tensor inner = VL_NONE, hidden = x;
    if (head->bridge.weight) {
        inner = vl_take(run, x.rows, head->bridge.outputs, vl_kept_until(run, VL_KEEP_INPUT));
        hidden = vl_take(run, x.rows, inner.columns, VL_SCRATCH);
        vl_linear_activate(run, &head->bridge, inner, x, VL_GELU, hidden);
        hidden = drop(run, head, batch, hidden);
    }
    vl_tensor logits = vl_take(run, x.rows, head->score.outputs, VL_SCRATCH);
    vl_tensor scores = vl_columns(logits, 0, head->classes);
    vl_linear_forward(run, &head->score, logits, hidden, VL_NONE);
    vl_copy(run, vl_matrix(results.scores, VL_F32, x.rows, head->classes), scores);
    if (head->classes > 1)
        vl_head_cross_entropy(run, head, batch, logits, 0, results.losses);
    else if (run->training)
        regression_gradient(run, batch, scores);

    if (run->training && head->bridge.weight) {
        vl_tensor d_hidden = vl_take(run, x.rows, inner.columns, VL_SCRATCH);
        vl_linear_backward(run, &head->score, d_hidden, logits, hidden);
        d_hidden = drop(run, head, batch, d_hidden);
        vl_op_activate_backward(run->k, VL_GELU, d_hidden, inner);
        vl_linear_backward(run, &head->bridge, dx, d_hidden, x);
    } else if (run->training) {
        vl_linear_backward(run, &head->score, dx, logits, x);
    }
    vl_leave(run, visit);
}
