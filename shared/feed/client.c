#include "shared/feed/client.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/feed/feed.h"
#include "shared/feed/order.h"
#include "shared/model/adapted.h"
#include "shared/model/family.h"
#include "shared/model/folder.h"
#include "shared/model/inputs.h"
#include "shared/options/catalog.h"
#include "shared/options/program/program.h"
#include "shared/wire/message.h"

#include <inttypes.h>
#include <stdlib.h>

struct vl_client {
    vl_client_setup setup;
    vl_settings settings;
    vl_model_config config;
    vl_feed *feed;
    const vl_summary *summary;
    vl_route route;
    char *description;

    vl_packs *packs;
    int64_t batches_left;
    json_t *skipped; /* the places of the records that arrived with a fault, as keys */
    VL_LIST(vl_model_inputs) samples;
    vl_named_arrays arrays;
};

static vl_status read_settings(vl_client *client, int count, char *const *flags, vl_error *err)
{
    vl_settings *settings = &client->settings;
    VL_TRY(vl_settings_parse(settings, count, flags, err));
    if (!settings->model.model_name_or_path)
        return vl_fail(err, VL_USAGE, "--model_name_or_path is required");
    VL_TRY(vl_settle_order(settings, err));
    char *threads = vl_format("%d", VL_MAX(vl_cpu_count() / client->setup.ranks_on_node, 1));
    vl_status status = vl_settings_presume(settings, "threads", threads, err);
    free(threads);
    return status;
}

static vl_status read_config(vl_client *client, vl_error *err)
{
    char *folder;
    VL_TRY(vl_model_folder(&client->settings.model, VL_WITHOUT_WEIGHTS, &folder, err));
    vl_status status = vl_adapted_config_read(folder, client->settings.model.adapter, &client->config, err);
    free(folder);
    return status;
}

/* Each batch is asked for as a step of its own, so that no rank gets more samples than the batch size. */
static vl_status plan_route(vl_client *client, vl_error *err)
{
    const vl_training_options *options = &client->settings.training;
    bool evaluates = client->setup.evaluates;
    int32_t batch =
        (int32_t)(evaluates ? options->per_device_eval_batch_size : options->per_device_train_batch_size);
    vl_route *route = &client->route;
    route->first = (vl_address){
        .split = evaluates ? VL_EVAL_SPLIT : VL_TRAIN_SPLIT,
        .ordering = evaluates ? VL_IN_ORDER : vl_training_ordering(options),
        .seed =
            (uint64_t)(VL_GIVEN(&client->settings, training.data_seed) ? options->data_seed : options->seed),
        .micro_batch = batch,
        .accumulation = 1,
        .ranks = 1,
        .limits = {batch, INT32_MAX, INT32_MAX, INT32_MAX},
    };
    route->config = &client->config;
    route->stride = (int64_t)batch * client->setup.ranks;
    route->epoch_samples = client->summary->splits[route->first.split].samples;
    if (!route->epoch_samples)
        return vl_fail(err, VL_USAGE, "there is no evaluation data; pass --eval_path or --val_size");
    if (options->dataloader_drop_last && !evaluates)
        route->epoch_samples -= route->epoch_samples % route->stride;
    if (!route->epoch_samples)
        return vl_fail(err, VL_USAGE, "--dataloader_drop_last leaves no batch; lower the batch size");
    return VL_OK;
}

static char *describe(const vl_client *client)
{
    const vl_address *first = &client->route.first;
    const vl_model_config *config = &client->config;
    const float *mean = config->processor.mean, *deviation = config->processor.deviation;
    json_t *order = json_sprintf("%016" PRIx64 "-%d-%d-%" PRIu64 "-%d", vl_data_id(client->summary),
                                 first->split, first->ordering, first->seed,
                                 first->ordering == VL_GROUPED_BY_LENGTH ? first->micro_batch : 0);
    json_t *facts = json_pack(
        "{ss sI si so si sb s[fff] s[fff]}", "task", vl_tasks[client->summary->task].name, "samples",
        (json_int_t)client->route.epoch_samples, "batch_size", first->micro_batch, "order", order, "padding",
        VL_MAX(config->tokens.padding, 0), "has_frames", config->family->pixel_layout == VL_PIXELS_AS_FRAMES,
        "mean", mean[0], mean[1], mean[2], "deviation", deviation[0], deviation[1], deviation[2]);
    char *text = json_dumps(facts, 0);
    json_decref(facts);
    return text;
}

static vl_status open_parts(vl_client *client, int count, char *const *flags, vl_error *err)
{
    VL_TRY(read_settings(client, count, flags, err));
    VL_TRY(read_config(client, err));
    vl_feed_setup setup = {.prep_program = client->setup.prep_program, .stop = client->setup.stop};
    VL_TRY(vl_feed_open(&client->settings, &setup, &client->feed, err));
    VL_TRY(vl_feed_summary(client->feed, &client->summary, err));
    int32_t added = (int32_t)client->summary->added_tokens.count;
    if (added)
        vl_model_config_add_tokens(&client->config, client->summary->vocabulary - added, added, false);
    VL_TRY(plan_route(client, err));
    if (client->setup.rank == 0)
        vl_summary_log(client->summary);
    client->description = describe(client);
    return VL_OK;
}

vl_status vl_client_open(int count, char *const *flags, const vl_client_setup *setup, vl_client **out,
                         vl_error *err)
{
    vl_tune_allocator();
    vl_client *client = vl_allocate(1, sizeof *client);
    client->setup = *setup;
    client->skipped = json_object();
    vl_settings_init(&client->settings);
    vl_status status = open_parts(client, count, flags, err);
    if (status == VL_OK)
        *out = client;
    else
        vl_client_close(client);
    return status;
}

static void drop_batch(vl_client *client)
{
    while (client->samples.count)
        vl_model_inputs_free(&client->samples.items[--client->samples.count]);
    client->arrays.count = 0;
}

void vl_client_close(vl_client *client)
{
    drop_batch(client);
    free(client->samples.items);
    free(client->arrays.items);
    vl_packs_close(client->packs);
    vl_feed_close(client->feed);
    json_decref(client->skipped);
    free(client->description);
    vl_settings_free(&client->settings);
    free(client);
}

const char *vl_client_describe(const vl_client *client)
{
    return client->description;
}

vl_status vl_client_seek(vl_client *client, int64_t epoch, int64_t sample, vl_error *err)
{
    if (epoch < 0 || sample < 0 || sample >= client->route.epoch_samples)
        return vl_fail(err, VL_USAGE,
                       "there is no sample %" PRId64 " of epoch %" PRId64 "; an epoch has %" PRId64, sample,
                       epoch, client->route.epoch_samples);
    vl_route route = client->route;
    route.first.epoch = epoch;
    route.first.first_sample = sample + (int64_t)client->setup.rank * route.first.micro_batch;
    route.steps = vl_divide_up(VL_MAX(route.epoch_samples - route.first.first_sample, 0), route.stride);
    vl_packs_close(client->packs);
    client->packs = vl_feed_start(client->feed, &route);
    client->batches_left = route.steps;
    return VL_OK;
}

static vl_status admit_fault(vl_client *client, const vl_sample *sample, vl_error *err)
{
    const vl_summary *summary = client->summary;
    if (json_object_get(client->skipped, sample->place))
        return VL_OK;
    VL_TRY(vl_summary_admit_fault(summary, sample->place, sample->fault,
                                  (int64_t)json_object_size(client->skipped), err));
    vl_warn("skipping %s: %s", sample->place, sample->fault);
    json_object_set_new_nocheck(client->skipped, sample->place, json_null());
    return VL_OK;
}

static vl_status take_samples(vl_client *client, const vl_pack *pack, vl_error *err)
{
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_sample *sample = &pack->entries[i].sample;
        if (sample->fault)
            VL_TRY(admit_fault(client, sample, err));
        else
            VL_PUSH(&client->samples, vl_model_inputs_of(sample, &client->config, false));
    }
    return VL_OK;
}

vl_status vl_client_next(vl_client *client, vl_named_arrays *out, vl_error *err)
{
    drop_batch(client);
    if (client->batches_left > 0) {
        vl_pack pack;
        VL_TRY(vl_packs_next(client->packs, &pack, NULL, err));
        client->batches_left--;
        vl_status status = take_samples(client, &pack, err);
        vl_pack_free(&pack);
        VL_TRY(status);
    }
    for (size_t sample = 0; sample < client->samples.count; sample++) {
        const vl_model_inputs *inputs = &client->samples.items[sample];
        for (size_t i = 0; i < inputs->count; i++) {
            const vl_stored_tensor *tensor = &inputs->tensors[i];
            VL_PUSH(&client->arrays, (vl_named_array){tensor->name, vl_dtype_name(tensor->dtype),
                                                      tensor->axes, tensor->shape, inputs->values[i]});
        }
    }
    *out = client->arrays;
    return VL_OK;
}
