#include "train/model/head.h"

#include "shared/model/family.h"

/* Each chunk reads and writes the whole matrix's gradient, so chunks are small only when memory is short. */
enum { CHUNK_ROWS = 2048, SMALL_CHUNK_ROWS = 512 };

static vl_head *declare(vl_inventory *inventory, const vl_model_config *model, const vl_decoder *decoder,
                        const vl_tuning_options *tuning)
{
    const vl_decoder_config *config = decoder->config;
    const char *name = model->family->head_name;
    vl_head *head = vl_inventory_allocate(inventory, 1, sizeof *head);
    head->layer = vl_inventory_add_layer(inventory, VL_DECODER, config->tied_head ? decoder->embedding : NULL,
                                         "%s", name);
    head->classes = config->vocabulary;
    head->label_smoothing = (float)tuning->label_smoothing_factor;
    if (config->tied_head)
        vl_linear_declare_tied(&head->score, inventory, name, decoder->tokens.weight);
    else
        vl_linear_declare(
            &head->score, inventory,
            &(vl_linear_design){{name}, {config->vocabulary}, config->width, .pad_outputs = true});
    return head;
}

/* The padding's logits are zero, and the loss leaves them so: that is their gradient too. */
static void run_chunks(vl_runner *run, vl_head *head, const vl_batch *batch, float *losses,
                       vl_direction direction, vl_tensor dx, vl_tensor x)
{
    vl_visit visit = vl_enter(run, head->layer, direction);
    int64_t chunk_rows = run->recomputation >= VL_KEEP_ATTENTION ? SMALL_CHUNK_ROWS : CHUNK_ROWS;
    int64_t first = 0;
    do { /* once even without rows, so that the gradients are written */
        int64_t rows = VL_MIN(chunk_rows, x.rows - first);
        vl_mark mark = vl_mark_arena(run);
        vl_tensor logits = vl_take(run, rows, head->score.outputs, VL_SCRATCH);
        run->row_keys = (const uint64_t *)batch->outputs.keys.device + first;
        vl_linear_forward(run, &head->score, logits, vl_rows(x, first, rows), VL_NONE);
        vl_head_cross_entropy(run, head, batch, logits, first, losses, direction == VL_BACKWARD);
        if (direction == VL_BACKWARD)
            vl_linear_backward(run, &head->score, vl_rows(dx, first, rows), logits, vl_rows(x, first, rows));
        vl_drop_scratch(run, mark);
        first += rows;
    } while (first < x.rows);
    vl_leave(run, visit);
    run->kept = visit.mark.kept;
}

static void loss(vl_runner *run, vl_head *head, const vl_batch *batch, vl_head_results results, vl_tensor dx,
                 vl_tensor x)
{
    run_chunks(run, head, batch, results.losses, run->training ? VL_BACKWARD : VL_FORWARD, dx, x);
}

void vl_language_head_losses(vl_runner *run, vl_head *head, const vl_batch *batch, float *losses, vl_tensor x)
{
    run_chunks(run, head, batch, losses, VL_FORWARD, VL_NONE, x);
}

static vl_outcome outcome(const vl_head *head, vl_head_results results, int64_t count, double target)
{
    (void)head, (void)target;
    vl_outcome sum = {0};
    for (int64_t i = 0; i < count; i++)
        sum.loss += results.losses[i];
    return sum;
}

const vl_head_kind vl_language_head = {VL_ROWS_BEFORE_LABELS, declare, loss, outcome};

void vl_language_head_logits(vl_runner *run, vl_head *head, vl_tensor logits, vl_tensor x)
{
    vl_visit visit = vl_enter(run, head->layer, VL_FORWARD);
    vl_linear_forward(run, &head->score, logits, x, VL_NONE);
    vl_leave(run, visit);
}
