/* The speed of the steps, for the log's entries and for the progress line. */
#pragma once

#include "shared/files/json.h"

/* Of all ranks together, but the wait is the longest of any. */
typedef struct {
    double steps, seconds, tokens, flops, waited_seconds;
} vl_effort;

typedef struct {
    double peak_flops; /* of all ranks; 0 if unknown */
    vl_effort unlogged;
    vl_effort recent; /* older steps fade */
    int64_t steps;
    double shown_at;
} vl_meter;

void vl_meter_add(vl_meter *meter, vl_effort step);
/* Adds the speed since the last call to a log entry. */
void vl_meter_log(vl_meter *meter, json_t *entry);

typedef struct {
    int64_t step, total_steps;
    double epochs, loss;
    const json_t *entry; /* the latest in the log, for its rewards; or NULL */
} vl_standing;

/* The progress line: after any step on a terminal, and elsewhere after a logged step or a silent minute. */
void vl_meter_show(vl_meter *meter, vl_standing now, bool logged);
