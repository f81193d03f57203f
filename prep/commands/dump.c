/* `dump`: writes each record's tensors to a file of its own. */
#include "prep/commands/commands.h"
#include "prep/commands/sweep.h"
#include "prep/dataset/dataset.h"
#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/inputs.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef struct {
    const char *folder;
    const vl_summary *summary;
    const vl_model_config *config;
    bool may_skip;
    vl_faults faults;
    atomic_int_fast64_t written;
} dumping;

static vl_status note_fault(dumping *dump, const vl_sample *sample, vl_error *err)
{
    vl_error_set(err, VL_BAD_DATA, "%s: %s", sample->place, sample->fault);
    if (!dump->may_skip)
        return vl_error_advise(err, "fix the record or pass --on_bad_record skip");
    if (dump->summary->bad_count + (int64_t)vl_faults_add(&dump->faults, sample) >
        dump->summary->max_bad_records)
        return vl_error_advise(err, "that is more bad records than --max_bad_records %" PRId64,
                               dump->summary->max_bad_records);
    vl_warn("skipping %s", err->message);
    return VL_OK;
}

static vl_status write_sample(dumping *dump, const vl_sample *sample, const char *suffix, vl_error *err)
{
    char *path = vl_format("%s/%" PRId64 "%s.safetensors", dump->folder, sample->record, suffix);
    vl_model_inputs inputs =
        vl_model_inputs_of(sample, dump->config, vl_tasks[dump->summary->task].has_targets);
    vl_model_inputs_normalize(&inputs, &dump->config->processor);
    vl_status status = vl_safetensors_save(path, inputs.tensors, (const void *const *)inputs.values,
                                           inputs.count, NULL, err);
    vl_model_inputs_free(&inputs);
    free(path);
    dump->written++;
    return status;
}

/* A pair's prompt with the `count` tokens from `first` on. */
static vl_status write_answer(dumping *dump, const vl_sample *pair, int32_t first, int32_t count,
                              const char *suffix, vl_error *err)
{
    size_t tokens = (size_t)pair->prompt_tokens + (size_t)count;
    vl_sample alone = {.record = pair->record,
                       .tokens = (int32_t)tokens,
                       .ids = vl_allocate(tokens, sizeof(int32_t)),
                       .roles = vl_allocate(tokens, 1),
                       .positions = vl_allocate(3 * tokens, sizeof(float)),
                       .media_count = pair->media_count,
                       .media = pair->media};
    for (int32_t i = 0; i < alone.tokens; i++) {
        int32_t from = i < pair->prompt_tokens ? i : i - pair->prompt_tokens + first;
        alone.ids[i] = pair->ids[from];
        alone.roles[i] = pair->roles[from];
        for (int64_t axis = 0; axis < 3; axis++)
            alone.positions[axis * alone.tokens + i] = pair->positions[axis * pair->tokens + from];
    }
    vl_status status = write_sample(dump, &alone, suffix, err);
    free(alone.ids);
    free(alone.roles);
    free(alone.positions);
    return status;
}

static vl_status dump_sample(void *context, const vl_sample *sample, vl_skip_kind kind, vl_error *err)
{
    (void)kind;
    dumping *dump = context;
    if (sample->fault)
        return note_fault(dump, sample, err);
    if (!sample->answer_count)
        return write_sample(dump, sample, "", err);
    const int32_t *lengths = sample->answer_tokens;
    VL_TRY(write_answer(dump, sample, sample->prompt_tokens, lengths[0], "-chosen", err));
    return write_answer(dump, sample, sample->prompt_tokens + lengths[0], lengths[1], "-rejected", err);
}

static vl_status list_skipped(dumping *dump, vl_error *err)
{
    vl_buffer lines = {0};
    for (size_t i = 0; i < dump->summary->skipped.count; i++)
        vl_skipped_append_line(&dump->summary->skipped.items[i], &lines);
    vl_faults_sort(&dump->faults);
    for (size_t i = 0; i < dump->faults.count; i++)
        vl_skipped_append_line(&dump->faults.items[i], &lines);
    vl_status status =
        lines.size ? vl_file_write_in(dump->folder, "skipped.jsonl", lines.data, lines.size, err) : VL_OK;
    vl_buffer_free(&lines);
    return status;
}

static vl_status dump_records(vl_dataset *dataset, const vl_settings *settings, dumping *dump, vl_error *err)
{
    vl_sweep sweep = {"Writing", 0, dump->summary->records, false, dump_sample, dump};
    if (VL_GIVEN(settings, command.record)) {
        sweep.first = VL_MIN(settings->command.record, INT32_MAX);
        sweep.end = sweep.first + 1;
        sweep.skipped_too = true;
    }
    VL_TRY(vl_folder_make(dump->folder, err));
    VL_TRY(vl_sweep_run(&sweep, dataset, settings, err));
    VL_TRY(list_skipped(dump, err));
    if (!dump->written)
        return vl_fail(err, VL_BAD_DATA, "no usable record is left");
    vl_log("Wrote %" PRId64 " samples to %s", (int64_t)dump->written, dump->folder);
    return VL_OK;
}

vl_status vl_dump_command(vl_settings *settings, vl_error *err)
{
    vl_dataset *dataset;
    VL_TRY(vl_dataset_open(settings, &dataset, err));
    const vl_summary *summary = &vl_dataset_index(dataset)->summary;
    dumping dump = {settings->training.output_dir,
                    summary,
                    &vl_dataset_processor(dataset)->config,
                    summary->skip_bad_records,
                    {PTHREAD_MUTEX_INITIALIZER}};
    vl_summary_log(summary);
    vl_status status = dump_records(dataset, settings, &dump, err);
    vl_faults_free(&dump.faults);
    vl_dataset_close(dataset);
    return status;
}
