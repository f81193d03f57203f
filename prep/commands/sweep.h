/* Prepares many records on all threads, for the commands that go through the data. */
#pragma once

#include "prep/dataset/dataset.h"

#include <pthread.h>

/* Gets each sample, with or without a fault, on the thread that prepared it. `kind` is the fault's. A failure
 * ends the sweep. */
typedef vl_status vl_sample_visitor(void *context, const vl_sample *sample, vl_skip_kind kind, vl_error *err);

/* The draw of a training record in the first epoch. */
vl_draw vl_first_draw(const vl_settings *settings);

/* Visits the records from `first` up to `end`, but not those that the index skipped unless `skipped_too`. */
typedef struct {
    const char *what; /* for the progress line */
    int64_t first, end;
    bool skipped_too;
    vl_sample_visitor *visit;
    void *context;
} vl_sweep;

vl_status vl_sweep_run(const vl_sweep *sweep, vl_dataset *dataset, const vl_settings *settings,
                       vl_error *err);

/* Records that turned out bad, which any thread may add to. Start from {PTHREAD_MUTEX_INITIALIZER}. */
typedef struct {
    pthread_mutex_t lock;
    vl_skipped *items;
    size_t count, capacity;
} vl_faults;

size_t vl_faults_add(vl_faults *faults, const vl_sample *sample); /* returns their count */
void vl_faults_sort(vl_faults *faults);
void vl_faults_free(vl_faults *faults);
