/* Learning from the rewards of the model's own answers. A batch of prompts is rolled out once. Each of the
 * next steps then learns from one part of it, through all parts as often as --num_iterations says. */
#include "shared/base/log.h"
#include "shared/base/random.h"
#include "train/methods/advantages.h"
#include "train/objectives/grpo.h"
#include "train/session/signals.h"

#include <string.h>

typedef struct {
    vl_method method;
    vl_rewards rewards;
    int64_t parts;
    vl_rollout rollout; /* of training; an evaluation between its steps has its own */
    json_t *kept;       /* the rollout of the checkpoint that was resumed, until its prompts are here */
} learner;

/* One run through some groups. */
typedef struct {
    const vl_settings *settings;
    vl_rolled_answer *const *next;
    double share;
    vl_policy_tally tally;
} weigher;

static vl_status check_reference(const vl_session *session, vl_error *err)
{
    const vl_settings *settings = session->settings;
    if (settings->tuning.feedback.beta == 0 || session->frozen)
        return VL_OK;
    if (settings->model.adapter)
        return vl_fail(
            err, VL_USAGE,
            "--beta needs the starting model as a reference, but training changes --adapter; fold it in "
            "with `vltune-train merge` and train a new one, or pass --beta 0");
    if (!vl_model_holds_reference(session->model))
        return vl_fail(
            err, VL_USAGE,
            "--beta needs the starting model as a reference, which is kept only if nothing but adapters "
            "trains; pass --lora_enable alone, or --beta 0");
    return VL_OK;
}

static vl_status open_learner(vl_method *method, vl_error *err)
{
    learner *self = (learner *)method;
    const vl_session *session = method->session;
    const vl_reward_options *options = &session->settings->tuning.rewards;
    vl_rollout_shape shape = {1, 1};
    if (!session->frozen)
        VL_TRY(vl_rollout_shape_read(session->settings, session->size, &shape, err));
    self->parts = shape.parts;
    method->micro_batch = shape.prompts;
    method->accumulation = 1;
    method->updates = shape.parts * options->num_iterations;
    VL_TRY(check_reference(session, err));
    return vl_rewards_open(options, vl_stop_flag(), &self->rewards, err);
}

static vl_status start_learner(vl_method *method, const vl_method_start *start, vl_error *err)
{
    (void)err;
    learner *self = (learner *)method;
    self->kept = json_deep_copy(start->kept);
    int64_t prompts = (int64_t)method->micro_batch * method->session->size;
    if (method->session->rank == 0)
        vl_log("Rollouts: %lld prompt%s with %lld answers each, for %lld step%s", (long long)prompts,
               vl_plural(prompts), (long long)method->session->settings->tuning.rewards.num_generations,
               (long long)method->updates, vl_plural(method->updates));
    return VL_OK;
}

/* Passes */

static vl_weighed weigh(void *context, const vl_pack_entry *entry, const vl_labels *labels)
{
    weigher *self = context;
    vl_weighed sum = {0};
    for (int32_t i = 0, first = 0; i < entry->sample.answer_count;
         first += entry->sample.answer_tokens[i++]) {
        vl_rolled_answer *answer = *self->next++;
        int32_t tokens = entry->sample.answer_tokens[i];
        if (!answer->seen)
            memcpy(answer->sampled, labels->log_probs + first, (size_t)tokens * sizeof *answer->sampled);
        answer->seen = true;
        vl_policy_answer policy = {tokens,
                                   answer->advantage,
                                   labels->log_probs + first,
                                   answer->sampled,
                                   labels->reference ? labels->reference + first : NULL,
                                   labels->weights + first};
        sum.loss += vl_policy_weigh(self->settings, &policy, &self->tally);
        sum.share += self->share;
    }
    return sum;
}

/* By its place in the batch alone, so that the number of ranks does not matter. */
static int64_t part_of(const learner *self, const vl_method_step *step, const vl_rolled_prompt *prompt)
{
    int64_t batch = self->method.micro_batch * self->method.session->size,
            place = prompt->entry->ordinal % batch;
    return step->training ? place * self->parts / VL_MIN(batch, step->end - (prompt->entry->ordinal - place))
                          : 0;
}

/* Runs the parts from `first` up to `end`. */
static vl_status run_parts(learner *self, const vl_rollout *rollout, const vl_method_step *step,
                           int64_t first, int64_t end, vl_pass pass, vl_step_results *results,
                           vl_policy_tally *tally, vl_error *err)
{
    vl_session *session = self->method.session;
    vl_group_packs groups = {0};
    for (size_t i = 0; i < rollout->count; i++) {
        int64_t part = part_of(self, step, &rollout->items[i]);
        if (part >= first && part < end)
            vl_group_packs_add(&groups, session, &rollout->items[i], rollout->copies);
    }
    weigher context = {session->settings, groups.answers.items,
                       vl_policy_share(session->settings, rollout->mean_tokens)};
    pass.temperature = (float)session->settings->command.temperature;
    vl_status status =
        vl_passes_run_list(session, &groups.packs, (vl_pass_setup){pass, weigh, &context}, results, err);
    *tally = context.tally;
    vl_group_packs_free(&groups);
    return status;
}

/* The first part's log-probabilities at sampling are those of its first step. The others need a pass before
 * that. */
static vl_status see_later_parts(learner *self, const vl_method_step *step, vl_error *err)
{
    vl_session *session = self->method.session;
    vl_step_results results = {0};
    vl_status status = run_parts(self, &self->rollout, step, 1, self->parts, (vl_pass){0}, &results,
                                 &(vl_policy_tally){0}, err);
    if (status == VL_OK)
        status = vl_model_collect(session->model, err);
    if (status == VL_OK) {
        *err = results.err;
        status = vl_session_agree(session, results.status, err);
    }
    vl_step_results_free(&results);
    return status;
}

static vl_status learn(learner *self, const vl_rollout *rollout, const vl_method_step *step, vl_error *err)
{
    const vl_session *session = self->method.session;
    int64_t part = step->training ? step->step % self->parts : 0;
    vl_pass pass = {step->training, step->key, .with_reference = session->settings->tuning.feedback.beta > 0};
    vl_policy_tally tally;
    VL_TRY(run_parts(self, rollout, step, part, part + 1, pass, step->results, &tally, err));
    vl_ranks_reduce(session->ranks, VL_SUM, (double *)&tally.sums, sizeof tally.sums / sizeof(double));
    vl_ranks_reduce(session->ranks, VL_LARGEST, (double *)&tally.most, sizeof tally.most / sizeof(double));
    vl_policy_add_values(session->settings, &tally, step->values);
    return VL_OK;
}

/* Steps */

typedef struct {
    double prompts, decoding, rewards;
} timing;

static vl_status roll_out(learner *self, vl_rollout *rollout, const vl_method_step *step, timing *seconds,
                          vl_error *err)
{
    vl_session *session = self->method.session;
    double started = vl_seconds();
    vl_status status =
        vl_rollout_generate(rollout, session, vl_random(step->key, UINT64_MAX - 2), &seconds->prompts, err);
    vl_ranks_be_patient(session->ranks, true); /* another rank's answers may be much longer */
    VL_TRY(vl_session_agree(session, status, err));
    seconds->decoding = vl_seconds() - started - seconds->prompts;
    VL_TRY(vl_rollout_reward(rollout, session, &self->rewards, step, err));
    seconds->rewards = vl_seconds() - started - seconds->prompts - seconds->decoding;
    return VL_OK;
}

static vl_status evaluate(learner *self, const vl_method_step *step, vl_error *err)
{
    vl_session *session = self->method.session;
    vl_rollout rollout = {.copies = (int32_t)session->settings->tuning.rewards.num_generations_eval};
    vl_status status = vl_passes_take(session, step->packs, step->end, step->results, &rollout.packs, err);
    if (status == VL_OK)
        status = roll_out(self, &rollout, step, &(timing){0}, err);
    if (status == VL_OK)
        status = learn(self, &rollout, step, err);
    vl_rollout_free(&rollout);
    return status;
}

static vl_status take_batch(learner *self, const vl_method_step *step, timing *seconds, vl_error *err)
{
    vl_session *session = self->method.session;
    vl_rollout *rollout = &self->rollout;
    vl_rollout_free(rollout);
    rollout->copies = (int32_t)session->settings->tuning.rewards.num_generations;
    VL_TRY(vl_passes_take(session, step->packs, step->end, step->results, &rollout->packs, err));
    if (step->step % self->method.updates == 0 ||
        !vl_rollout_restore(rollout, self->kept, session->plan.model.cache.new_tokens)) {
        VL_TRY(roll_out(self, rollout, step, seconds, err));
        if (self->parts > 1)
            VL_TRY(see_later_parts(self, step, err));
    }
    json_decref(self->kept);
    self->kept = NULL;
    return VL_OK;
}

static vl_status run_learner(vl_method *method, const vl_method_step *step, vl_error *err)
{
    learner *self = (learner *)method;
    if (!step->training)
        return evaluate(self, step, err);
    timing seconds = {0};
    vl_step_results_clear(step->results);
    if (step->step % method->updates == 0 || !self->rollout.copies)
        VL_TRY(take_batch(self, step, &seconds, err));
    method->rollout_seconds = seconds.prompts + seconds.decoding + seconds.rewards;
    json_object_update_new(step->values,
                           json_pack("{s:f, s:f, s:f}", "prompt_seconds", seconds.prompts, "decoding_seconds",
                                     seconds.decoding, "reward_seconds", seconds.rewards));
    return learn(self, &self->rollout, step, err);
}

static void name_values(const vl_method *method, json_t *values)
{
    vl_rollout_name_values(&((const learner *)method)->rewards, values);
    vl_policy_add_values(method->session->settings, &(vl_policy_tally){0}, values);
}

static json_t *keep(vl_method *method)
{
    learner *self = (learner *)method;
    return self->kept ? json_incref(self->kept) : vl_rollout_keep(&self->rollout, method->session->ranks);
}

static void close_learner(vl_method *method)
{
    learner *self = (learner *)method;
    vl_rewards_close(&self->rewards);
    vl_rollout_free(&self->rollout);
    json_decref(self->kept);
}

const vl_method_kind vl_reward_method = {sizeof(learner), open_learner, start_learner, run_learner,
                                         name_values,     keep,         close_learner};
