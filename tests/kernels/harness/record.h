/* What one run of a case leaves behind for the harness to judge. */
#pragma once

#include "tests/kernels/trial.h"

typedef enum { INPUT, OUTPUT, SCRATCH } block_role;

/* One allocation on the device: a tensor between margins. */
typedef struct {
    const char *name;
    block_role role;
    double tolerance;
    vl_tensor tensor;
    uint8_t *device, *image; /* the allocation, and a host copy of how it started */
    int64_t bytes;
    float *before, *after; /* the tensor's values, row after row */
} block;

typedef struct {
    size_t first, second; /* blocks */
} block_pair;

typedef struct {
    block_pair *items;
    size_t count, capacity;
} block_pairs;

/* Moves one input along a fixed direction, for finite differences. */
typedef struct {
    size_t block;
    uint64_t direction;
    float step;
} nudge;

struct trial {
    const vl_kernels *k;
    const kernel_case *test;
    trial_layout layout;
    nudge nudge;
    double timing_seconds; /* for each operation; 0 in a check */

    struct {
        block *items;
        size_t count, capacity;
    } blocks;
    struct {
        void **items;
        size_t count, capacity;
    } host;
    block_pairs objectives, gradients;
    vl_buffer failures; /* a line each */

    struct {
        int64_t calls, warm_calls, last_call;
        double began;
        vl_event *start, *end;
    } repeat;
};

/* Runs the case as the first group of fields says, and checks its margins, inputs and NaNs. */
void trial_run(trial *t);
void trial_free(trial *t);
bool trial_wait(trial *t);
float nudge_direction(nudge n, int64_t element); /* 1 or -1 */

/* Each adds to the failures of `t`. The first returns the largest share of a tolerance that was used. */
double judge_close(trial *t, const trial *reference);
void judge_identical(trial *t, const trial *reference);
void judge_gradients(trial *t);
