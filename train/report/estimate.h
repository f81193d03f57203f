/* How long a card takes for some work, from its data sheet and the shares of that which an H100 reaches. */
#pragma once

#include "kernels/work.h"

typedef struct {
    const char *name;   /* for --gpu */
    const char *driver; /* a part of the name that the driver gives it */
    double teraflops;   /* dense bf16, with float32 sums */
    double terabytes;   /* that its memory moves in a second */
    double free_gib;    /* what a plan may take */
    bool has_fp8;
    bool is_hopper; /* and so has the faster attention kernels */
} vl_card;

const vl_card *vl_measured_card(void); /* the one that the estimate was checked on */
vl_status vl_card_named(const char *name, const vl_card **card, vl_error *err);
const vl_card *vl_card_of_device(const char *driver_name); /* or NULL */

double vl_work_seconds(const vl_card *card, const vl_work *work);
/* Of one update by a rank that has so much state on its device and in host memory. */
double vl_update_seconds(const vl_card *card, double gradient_bytes, double state_bytes, double host_bytes);
