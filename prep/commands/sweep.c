#include "prep/commands/sweep.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"

#include <stdlib.h>

vl_draw vl_first_draw(const vl_settings *settings)
{
    return (vl_draw){VL_TRAIN_SPLIT, (uint64_t)settings->training.seed, 0};
}

typedef struct {
    const vl_sweep *sweep;
    vl_dataset *dataset;
    vl_draw draw;
    vl_progress *progress;
} sweeping;

static vl_status sweep_record(void *context, int64_t item, int worker, vl_error *err)
{
    (void)worker;
    sweeping *work = context;
    int64_t record = work->sweep->first + item;
    const vl_index *index = vl_dataset_index(work->dataset);
    vl_status status = VL_OK;
    if (work->sweep->skipped_too || index->sizes[record].tokens) {
        vl_draft draft;
        vl_sample sample;
        status = vl_dataset_inspect(work->dataset, record, work->draw, &draft, &sample, err);
        const vl_skipped *listed = vl_summary_find_skipped(&index->summary, record);
        vl_skip_kind kind = listed ? listed->kind : draft.refusal; /* only the first skips are listed */
        vl_draft_free(&draft);
        if (status == VL_OK)
            status = work->sweep->visit(work->sweep->context, &sample, kind, err);
        vl_sample_free(&sample);
    }
    vl_progress_add(work->progress, 1);
    return status;
}

vl_status vl_sweep_run(const vl_sweep *sweep, vl_dataset *dataset, const vl_settings *settings, vl_error *err)
{
    int64_t count = sweep->end - sweep->first;
    sweeping work = {sweep, dataset, vl_first_draw(settings),
                     vl_progress_start(sweep->what, "records", count)};
    vl_pool *pool = vl_pool_create((int)settings->data.threads);
    vl_status status = vl_pool_try(pool, count, sweep_record, &work, err);
    vl_pool_destroy(pool);
    vl_progress_finish(work.progress);
    return status;
}

size_t vl_faults_add(vl_faults *faults, const vl_sample *sample)
{
    pthread_mutex_lock(&faults->lock);
    VL_PUSH(faults, (vl_skipped){sample->record, vl_copy_text(sample->place), vl_copy_text(sample->fault)});
    size_t count = faults->count;
    pthread_mutex_unlock(&faults->lock);
    return count;
}

void vl_faults_sort(vl_faults *faults)
{
    if (faults->count)
        qsort(faults->items, faults->count, sizeof *faults->items, vl_skipped_compare);
}

void vl_faults_free(vl_faults *faults)
{
    for (size_t i = 0; i < faults->count; i++) {
        free(faults->items[i].place);
        free(faults->items[i].cause);
    }
    free(faults->items);
}
