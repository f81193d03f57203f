#include "train/methods/reference.h"

#include "shared/base/log.h"
#include "shared/files/files.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define FILE_NAME "reference_log_probs"
enum { FILE_VERSION = 1, SAVE_EVERY_SECONDS = 120 };

/* As it lies in the file. */
typedef struct {
    uint64_t checksum;      /* of the rest, seeded by the version and the run's identity */
    double done[VL_SPLITS]; /* samples */
    double values[];
} table;

typedef struct {
    int64_t record;
    double values[2];
} row;

typedef struct {
    vl_session *session;
    char *path;
    uint64_t seed;
    table *table;
    size_t bytes;
    vl_buffer rows; /* this rank's, of the step under way */
    vl_step_results results;
    json_t *skipped;
} builder;

int vl_pair_next_part(vl_pair_cursor *at)
{
    const vl_sample *pair = at->pair;
    while (pair->roles[at->token] != VL_TOKEN_LABEL)
        at->token++;
    int32_t place = at->token++ - pair->prompt_tokens;
    return place < 0                                              ? VL_SHARED_PROMPT
           : pair->answer_count && place < pair->answer_tokens[0] ? VL_CHOSEN_ANSWER
                                                                  : VL_REJECTED_ANSWER;
}

vl_pair_scores vl_pair_scores_of(const vl_sample *pair, const vl_labels *labels)
{
    vl_pair_scores scores = {0};
    vl_pair_cursor at = {pair};
    for (int64_t i = 0; i < labels->count; i++) {
        int part = vl_pair_next_part(&at);
        scores.labels[part]++;
        scores.log_probs[part] += labels->log_probs[i];
        scores.reference[part] += labels->reference ? labels->reference[i] : NAN;
    }
    return scores;
}

static uint64_t checksum_of(const builder *self, const void *bytes)
{
    return XXH3_64bits_withSeed((const char *)bytes + sizeof(uint64_t), self->bytes - sizeof(uint64_t),
                                self->seed);
}

/* A file that is damaged, or of another model or other data, only costs the time to make it again. */
static void read_table(builder *self)
{
    vl_buffer file = {0};
    if (vl_file_read(self->path, self->bytes, &file, &(vl_error){0}) == VL_OK && file.size == self->bytes &&
        ((const table *)file.data)->checksum == checksum_of(self, file.data))
        memcpy(self->table, file.data, file.size);
    vl_buffer_free(&file);
    vl_ranks_reduce(self->session->ranks, VL_SMALLEST, self->table->done, VL_SPLITS);
}

static void write_table(const builder *self)
{
    if (self->session->rank != 0)
        return;
    vl_error err;
    self->table->checksum = checksum_of(self, self->table);
    if (vl_file_write(self->path, self->table, self->bytes, &err) != VL_OK)
        vl_warn("%s; a restart will compute the reference again", err.message);
}

static vl_weighed note(void *context, const vl_pack_entry *entry, const vl_labels *labels)
{
    builder *self = context;
    vl_pair_scores scores = vl_pair_scores_of(&entry->sample, labels);
    row found = {entry->sample.record, {scores.log_probs[0], scores.log_probs[1]}};
    vl_buffer_append(&self->rows, &found, sizeof found);
    return (vl_weighed){0};
}

static vl_status run_step(builder *self, vl_packs *packs, vl_error *err)
{
    vl_session *session = self->session;
    vl_step_results *results = &self->results;
    vl_buffer_truncate(&self->rows, 0);
    VL_TRY(vl_passes_run(session, packs, (vl_pass_setup){.weigh = note, .context = self}, INT64_MAX, results,
                         err));
    VL_TRY(vl_model_collect(session->model, err));
    *err = results->err;
    VL_TRY(vl_session_agree(session, results->status, err));
    vl_buffer all = {0};
    vl_ranks_concatenate(session->ranks, &all, self->rows.data, self->rows.size);
    for (size_t i = 0; i < all.size / sizeof(row); i++) {
        const row *found = (const row *)all.data + i;
        memcpy(&self->table->values[2 * found->record], found->values, sizeof found->values);
    }
    vl_buffer_free(&all);
    return vl_passes_admit_faults(session, results, self->skipped, err);
}

static vl_status complete_split(builder *self, vl_split split, vl_error *err)
{
    vl_route route = vl_session_route(self->session, split);
    int64_t batch = (int64_t)route.first.micro_batch * route.first.accumulation * route.first.ranks;
    int64_t done = route.first.first_sample = (int64_t)self->table->done[split];
    if (done >= route.epoch_samples)
        return VL_OK;
    route.steps = vl_divide_up(route.epoch_samples - done, batch);
    vl_packs *packs = vl_feed_start(self->session->feed, &route);
    vl_progress *progress = NULL;
    if (self->session->rank == 0) {
        vl_log("Computing the reference's log-probabilities of %lld pairs",
               (long long)(route.epoch_samples - done));
        progress = vl_progress_start("Reference", "batches", route.steps);
    }
    vl_status status = VL_OK;
    for (double saved_at = vl_seconds();
         done < route.epoch_samples && (status = run_step(self, packs, err)) == VL_OK;) {
        self->table->done[split] = (double)(done += batch);
        vl_progress_add(progress, 1);
        if (vl_seconds() - saved_at > SAVE_EVERY_SECONDS) {
            write_table(self);
            saved_at = vl_seconds();
        }
    }
    vl_progress_finish(progress);
    vl_packs_close(packs);
    write_table(self);
    return status;
}

vl_status vl_reference_obtain(vl_session *session, const vl_method_start *start, double **values,
                              vl_error *err)
{
    size_t count = 2 * (size_t)session->summary->records;
    builder self = {session, vl_path_join(start->folder, FILE_NAME), start->identity + FILE_VERSION,
                    .bytes = sizeof(table) + count * sizeof(double), .skipped = json_array()};
    self.table = vl_allocate(1, self.bytes);
    for (size_t i = 0; i < count; i++)
        self.table->values[i] = NAN;
    read_table(&self);
    vl_status status = VL_OK;
    for (vl_split split = 0; status == VL_OK && split < VL_SPLITS; split++)
        status = complete_split(&self, split, err);
    vl_ranks_be_patient(session->ranks, true);
    *values = vl_duplicate(self.table->values, count * sizeof(double));
    json_decref(self.skipped);
    vl_step_results_free(&self.results);
    vl_buffer_free(&self.rows);
    free(self.table);
    free(self.path);
    return status;
}
