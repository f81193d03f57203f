/* The sums of an evaluation, and the metrics that follow from them, as scikit-learn defines them. */
#pragma once

#include "shared/data/summary.h"
#include "train/model/model.h"

/* Every sum adds up across ranks. */
typedef struct {
    int task;
    int64_t classes; /* 0 for a regression */
    double *sums;
    size_t count;
} vl_tally;

vl_tally vl_tally_create(const vl_summary *summary);
void vl_tally_free(vl_tally *tally);

void vl_tally_add(vl_tally *tally, const vl_pack_entry *entry, const vl_outcome *outcome);
int64_t vl_tally_samples(const vl_tally *tally);

/* An object with eval_loss and the task's metrics. Precision, recall and F1 are weighted by each class's
 * samples, and come again as plain means with the ending _macro. */
json_t *vl_tally_metrics(const vl_tally *tally);
