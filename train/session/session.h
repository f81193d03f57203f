/* The set-up that train, eval and predict share: ranks, device, feed, model, memory plan and weights.
 *
 *     vl_session_open();  then look at the summary and the configuration;  vl_session_load();
 *     for each step: vl_passes_run() of passes.h, or generation
 *     vl_session_close();
 */
#pragma once

#include "shared/data/summary.h"
#include "shared/model/companions.h"
#include "train/model/plan.h"
#include "train/objectives/objective.h"
#include "train/ranks/feeding.h"
#include "train/report/usage.h"
#include "train/session/generation.h"
#include "train/state/store.h"
#include "train/weights/load.h"

/* Start from the first two members. The session owns everything here but the settings. */
typedef struct {
    vl_settings *settings;
    bool frozen; /* the model only runs, and nothing in it trains */
    vl_ranks *ranks;
    int rank, size;
    vl_feed *feed;
    const vl_summary *summary;
    char *model_folder;
    vl_model_config config;
    vl_companions companions; /* as they were when that was read */
    const vl_objective *objective;
    bool has_new_head; /* the files lack it, so it starts at random */
    vl_parameters *parameters;
    vl_model *model;
    vl_loader *loader;
    vl_kernels *k;
    vl_collectives *collectives;
    int64_t free_at_start;
    double *class_weights; /* NULL if all are equal */
    bool failure_is_shared;
    vl_memory_plan plan; /* from vl_session_plan() on */
    /* From vl_session_load() on. */
    vl_store *store;
    vl_tokenizer *tokenizer; /* these two only if the plan is for generation or for groups */
    vl_sampling sampling;
} vl_session;

/* Before a session: fills in the options that others imply, and refuses those that contradict each other. */
vl_status vl_session_settle(vl_settings *settings, bool frozen, vl_error *err);

/* Joins the other ranks, starts the feed and the device side by side, declares the model, and checks its
 * files. Takes no memory for it yet. Close the session after a failure too. */
vl_status vl_session_open(vl_session *session, vl_error *err);

/* The part of that which needs neither ranks, device nor weights: declares the model of `session->config`,
 * for the data of `session->summary` if there is one. */
vl_status vl_session_declare(vl_session *session, vl_error *err);

/* A request for forward passes over the session's data, which the caller may adjust. All ranks call it. */
vl_plan_request vl_session_request(const vl_session *session);
/* Sets the sizes of the samples in one. */
void vl_request_data(vl_plan_request *request, const vl_summary *summary);
/* Turns one into a request for training, as the flags ask for it. */
void vl_request_training(vl_plan_request *request, const vl_training_options *options);
/* Last: makes room for the objective's groups, if it has any. */
void vl_request_groups(vl_plan_request *request, const vl_session *session);
/* vl_plan_memory(), whose refusal also tells if training less of the model would fit. With --metrics, the
 * plan has room to generate. */
vl_status vl_session_plan(vl_session *session, const vl_plan_request *request, vl_error *err);

/* Plans memory, prints the plan, allocates, loads the weights and prepares the model. Without a
 * request, it follows the plan that vl_session_plan() has made. */
vl_status vl_session_load(vl_session *session, const vl_plan_request *request, vl_error *err);

/* What a frozen session runs on: the evaluation data if there is any, and else all data. */
static inline vl_split vl_inference_split(const vl_session *session)
{
    return session->summary->splits[VL_EVAL_SPLIT].samples ? VL_EVAL_SPLIT : VL_TRAIN_SPLIT;
}

/* One pass through a split in its order, by this rank, with the plan's limits. */
vl_route vl_session_route(const vl_session *session, vl_split split);

vl_memory_usage vl_session_usage(const vl_session *session);

/* vl_ranks_agree(). After a failure, return it to vl_session_report() without another exchange. */
vl_status vl_session_agree(vl_session *session, vl_status status, vl_error *err);
/* Has rank 0 print a failure that all ranks share, and empties the message on all. Returns `status`. */
vl_status vl_session_report(vl_session *session, vl_status status, vl_error *err);

void vl_session_close(vl_session *session);
vl_ranks *
vl_session_close_but_ranks(vl_session *session); /* which the caller then leaves; they may be NULL */
