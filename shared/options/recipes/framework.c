#include "shared/options/recipes/framework.h"

#include "shared/base/log.h"
#include "shared/files/files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static vl_status read_count(const char *variable, int64_t *count, vl_error *err)
{
    char *end;
    *count = strtoll(vl_environment(variable, "1"), &end, 10);
    if (*end || *count < 1 || *count > VL_MAX_RANKS)
        return vl_fail(err, VL_USAGE, "$%s must be a number from 1 to %d", variable, VL_MAX_RANKS);
    return VL_OK;
}

vl_status vl_framework_batch(vl_settings *settings, int64_t least_batch, vl_error *err)
{
    const vl_training_options *options = &settings->training;
    int64_t processes, nodes;
    VL_TRY(read_count("NPROC_PER_NODE", &processes, err));
    VL_TRY(read_count("NNODES", &nodes, err));
    int64_t ranks = processes * nodes, across = ranks * options->per_device_train_batch_size;
    bool accumulates = VL_GIVEN(settings, training.gradient_accumulation_steps) || !least_batch;
    if (VL_GIVEN(settings, training.global_batch_size) || (accumulates && ranks == 1))
        return VL_OK;
    int64_t batch = accumulates ? across * options->gradient_accumulation_steps
                    : ranks > 1 ? vl_round_up(least_batch, across)
                                : least_batch;
    if (ranks > 1 && !getenv("LOCAL_RANK"))
        vl_log(
            "note: $NPROC_PER_NODE starts no ranks here; torchrun, mpirun or srun does. With any number of "
            "ranks, a step keeps the batch of %" PRId64 " that %" PRId64 " ranks would have",
            batch, ranks);
    vl_settings_unset(settings, VL_OPTION(training.gradient_accumulation_steps));
    return vl_recipe_derive(settings, "global_batch_size", err, "%" PRId64, batch);
}

vl_status vl_framework_sharding(vl_settings *settings, const char *before, const char *after, vl_error *err)
{
    const char *path = settings->training.deepspeed, *name = path ? vl_path_name(path) : "";
    if (!vl_starts_with(name, before) || vl_is_file(path))
        return VL_OK;
    const char *stage = name + strlen(before);
    if (*stage < '0' || *stage > '3')
        return VL_OK;
    bool offloads = vl_starts_with(stage + 1, "_offload");
    if (strcmp(stage + 1 + (offloads ? strlen("_offload") : 0), after) != 0)
        return VL_OK;
    VL_TRY(vl_recipe_derive(settings, "zero_stage", err, "%c", *stage));
    vl_settings_unset(settings, VL_OPTION(training.deepspeed));
    return offloads ? vl_recipe_derive(settings, "offload_optimizer", err, "true") : VL_OK;
}

vl_status vl_framework_adapters(vl_settings *settings, vl_strings *excluded, vl_error *err)
{
    vl_strings_add(excluded, "mlp.experts"); /* they are no linear layers in transformers */
    char *list = vl_list_literal(excluded);
    vl_status status = vl_recipe_derive(settings, "lora_exclude_modules", err, "%s", list);
    free(list);
    vl_strings_free(excluded);
    VL_TRY(status);
    VL_TRY(vl_recipe_derive(settings, "lora_anywhere", err, "true"));
    return vl_recipe_derive(settings, "lora_enable", err, "true");
}

vl_status vl_framework_add_sft_loss(vl_settings *settings, const vl_assignments *written,
                                    const char *weight_key, vl_error *err)
{
    double weight = 0;
    VL_TRY(vl_recipe_read(written, weight_key, VL_FLOAT, &weight, err));
    if (weight == 0)
        return VL_OK;
    VL_TRY(vl_settings_presume(settings, "loss_type", "sigmoid", err));
    vl_strings *names = &settings->tuning.loss_names, *weights = &settings->tuning.preferences.loss_weights;
    VL_TRY(vl_settings_presume(settings, "loss_weights", "1", err));
    while (weights->count < names->count)
        vl_strings_add(weights, "1");
    vl_strings_add(names, "sft");
    vl_strings_take(weights, vl_format("%.15g", weight));
    return VL_OK;
}
