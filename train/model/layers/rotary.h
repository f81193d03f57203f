/* Rotary positions: which axis of the positions each pair of a head rotates with, and how fast. */
#pragma once

#include "shared/model/config.h"
#include "train/model/run/run.h"

typedef struct {
    int pairs; /* half a head */
    vl_staged axes, frequencies;
} vl_rotary;

void vl_rotary_reserve(vl_rotary *rotary, vl_staging *stage, int head_size);

/* Gives a pair the frequency base^(-step / steps). */
void vl_rotary_set(vl_rotary *rotary, int pair, int axis, double base, int step, int steps);

/* Slows the frequencies that have been set. */
void vl_rotary_scale(vl_rotary *rotary, const vl_rotary_scaling *scaling);

/* The kept angles of `positions`, which are float32, axes x rows. */
vl_tensor vl_rotary_angles(vl_runner *run, const vl_rotary *rotary, vl_staged positions, int axes,
                           int64_t rows);
