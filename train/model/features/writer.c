#include "train/model/features/writer.h"

#include "shared/base/thread.h"

#include <stdlib.h>
#include <string.h>

enum { JOBS = 4 }; /* two passes that are queued, and two on their way to the disk */

typedef struct {
    char *values; /* pinned: one set after another */
    vl_event *copied;
    int64_t sets, rows, row_bytes;
    int32_t *token_rows;
    vl_feature_run *runs;
    size_t run_count;
} job;

struct vl_feature_writer {
    const vl_kernels *k;
    vl_feature_files *files;
    char *pinned;
    job jobs[JOBS];
    pthread_t thread;
    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    int64_t added, written;
    bool stopping;
};

static void write_run(vl_feature_files *files, const job *work, vl_feature_run run)
{
    size_t size = (size_t)(run.count * work->sets * work->row_bytes);
    char *content = vl_allocate_raw(size, 1), *to = content;
    for (int64_t token = run.first; token < run.first + run.count; token++)
        for (int64_t set = 0; set < work->sets; set++, to += work->row_bytes)
            memcpy(to, work->values + (set * work->rows + work->token_rows[token]) * work->row_bytes,
                   (size_t)work->row_bytes);
    vl_feature_files_write(files, run.key, content, size);
    free(content);
}

/* A failure of the device stays for the trainer's next wait. */
static void do_job(const vl_feature_writer *writer, job *work)
{
    bool arrived = writer->k->host_wait(writer->k, work->copied, &(vl_error){0}) == VL_OK;
    for (size_t i = 0; arrived && i < work->run_count; i++)
        write_run(writer->files, work, work->runs[i]);
    free(work->token_rows);
    free(work->runs);
}

static void *write_jobs(void *context)
{
    vl_feature_writer *writer = context;
    pthread_mutex_lock(&writer->lock);
    while (writer->written < writer->added || !writer->stopping) {
        if (writer->written == writer->added) {
            pthread_cond_wait(&writer->changed, &writer->lock);
            continue;
        }
        job *work = &writer->jobs[writer->written % JOBS];
        pthread_mutex_unlock(&writer->lock);
        do_job(writer, work);
        pthread_mutex_lock(&writer->lock);
        writer->written++;
        pthread_cond_broadcast(&writer->changed);
    }
    pthread_mutex_unlock(&writer->lock);
    return NULL;
}

vl_status vl_feature_writer_start(const vl_kernels *k, vl_feature_files *files, int64_t most_bytes,
                                  vl_feature_writer **out, vl_error *err)
{
    void *pinned = NULL;
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, JOBS * most_bytes, &pinned, err));
    vl_feature_writer *writer = *out = vl_allocate(1, sizeof *writer);
    *writer = (vl_feature_writer){k, files, pinned, .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .changed = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < JOBS; i++)
        writer->jobs[i] = (job){writer->pinned + i * most_bytes, k->event_create(k)};
    writer->thread = vl_thread_start(write_jobs, writer);
    return VL_OK;
}

void vl_feature_writer_stop(vl_feature_writer *writer)
{
    if (!writer)
        return;
    pthread_mutex_lock(&writer->lock);
    writer->stopping = true;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
    pthread_join(writer->thread, NULL);
    for (int i = 0; i < JOBS; i++)
        writer->k->event_destroy(writer->k, writer->jobs[i].copied);
    writer->k->release(writer->k, VL_PINNED_MEMORY, writer->pinned);
    free(writer);
}

void vl_feature_writer_add(vl_feature_writer *writer, const vl_features *features, const int32_t *rows,
                           const vl_feature_run *runs, size_t count)
{
    pthread_mutex_lock(&writer->lock);
    job *work = writer->added - writer->written < JOBS ? &writer->jobs[writer->added % JOBS] : NULL;
    pthread_mutex_unlock(&writer->lock);
    if (!work || !count || vl_feature_files_full(writer->files))
        return;
    const vl_kernels *k = writer->k;
    vl_tensor first = features->sets[0];
    *work = (job){work->values,
                  work->copied,
                  features->count,
                  first.rows,
                  first.columns * (int64_t)vl_dtype_size(first.dtype),
                  vl_duplicate(rows, (size_t)first.rows * sizeof *rows),
                  vl_duplicate(runs, count * sizeof *runs),
                  count};
    int64_t set_bytes = work->rows * work->row_bytes;
    for (int set = 0; set < features->count; set++)
        k->copy(k, VL_COMPUTE_STREAM, work->values + set * set_bytes, features->sets[set].data, set_bytes);
    k->event_record(k, work->copied, VL_COMPUTE_STREAM);
    pthread_mutex_lock(&writer->lock);
    writer->added++;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
}

void vl_feature_writer_wait(vl_feature_writer *writer)
{
    pthread_mutex_lock(&writer->lock);
    while (writer->written < writer->added)
        pthread_cond_wait(&writer->changed, &writer->lock);
    pthread_mutex_unlock(&writer->lock);
}
