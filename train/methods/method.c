#include "train/methods/method.h"

#include <stdlib.h>

static vl_status run_as_fed(vl_method *method, const vl_method_step *step, vl_error *err)
{
    vl_pass_setup how = {{.training = step->training, .key = step->key}};
    return vl_passes_run(method->session, step->packs, how, step->end, step->results, err);
}

static const vl_method_kind plain_method = {sizeof(vl_method), .run = run_as_fed};

vl_status vl_method_open(vl_session *session, vl_method **out, vl_error *err)
{
    const vl_task *task = &vl_tasks[session->summary->task];
    const vl_method_kind *kind = task->has_pairs   ? &vl_pair_method
                                 : task->rolls_out ? &vl_reward_method
                                                   : &plain_method;
    const vl_training_options *options = &session->settings->training;
    *out = vl_allocate(1, kind->size);
    **out = (vl_method){kind, session, options->per_device_train_batch_size,
                        options->gradient_accumulation_steps, 1};
    return vl_session_agree(session, kind->open ? kind->open(*out, err) : VL_OK, err);
}

void vl_method_close(vl_method *method)
{
    if (method && method->kind->close)
        method->kind->close(method);
    free(method);
}

vl_status vl_method_begin(vl_method *method, const vl_method_start *start, vl_error *err)
{
    return method->kind->start ? method->kind->start(method, start, err) : VL_OK;
}

json_t *vl_method_keep(vl_method *method, int64_t step)
{
    return step % method->updates ? method->kind->keep(method) : NULL;
}
