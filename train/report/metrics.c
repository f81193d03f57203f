#include "train/report/metrics.h"

#include "train/checkpoint/record.h"

#include <math.h>
#include <stdlib.h>

/* These sums are followed by a row of CLASS_SUMS for each class. */
enum { LOSS, SHARE, SAMPLES, SQUARED_ERROR, ABSOLUTE_ERROR, COMMON_SUMS };
enum { ACTUAL, PREDICTED, CORRECT, CLASS_SUMS };

vl_tally vl_tally_create(const vl_summary *summary)
{
    size_t count = COMMON_SUMS + CLASS_SUMS * summary->classes.count;
    return (vl_tally){summary->task, (int64_t)summary->classes.count, vl_allocate(count, sizeof(double)),
                      count};
}

void vl_tally_free(vl_tally *tally)
{
    free(tally->sums);
    *tally = (vl_tally){0};
}

static double *class_sums(const vl_tally *tally, int64_t number)
{
    return tally->sums + COMMON_SUMS + CLASS_SUMS * number;
}

static void count_class(vl_tally *tally, double number, int sum)
{
    if (number >= 0 && number < (double)tally->classes)
        class_sums(tally, (int64_t)number)[sum]++;
}

void vl_tally_add(vl_tally *tally, const vl_pack_entry *entry, const vl_outcome *outcome)
{
    double error = outcome->prediction - entry->sample.target;
    tally->sums[LOSS] += entry->loss_weight * outcome->loss;
    tally->sums[SHARE] += entry->loss_share;
    tally->sums[SAMPLES]++;
    tally->sums[SQUARED_ERROR] += error * error;
    tally->sums[ABSOLUTE_ERROR] += fabs(error);
    count_class(tally, entry->sample.target, ACTUAL);
    count_class(tally, outcome->prediction, PREDICTED);
    if (error == 0)
        count_class(tally, outcome->prediction, CORRECT);
}

int64_t vl_tally_samples(const vl_tally *tally)
{
    return (int64_t)tally->sums[SAMPLES];
}

static void set_metric(json_t *metrics, const char *name, const char *ending, double value)
{
    char *key = vl_format("eval_%s%s", name, ending);
    json_object_set_new(metrics, key, vl_json_number(value));
    free(key);
}

/* A class that is neither present nor predicted is left out, and a ratio of nothing counts as 0. */
static void add_class_means(json_t *metrics, const vl_tally *tally, bool by_samples)
{
    double precision = 0, recall = 0, f1 = 0, weights = 0;
    for (int64_t number = 0; number < tally->classes; number++) {
        const double *sums = class_sums(tally, number);
        if (sums[ACTUAL] + sums[PREDICTED] == 0)
            continue;
        double weight = by_samples ? sums[ACTUAL] : 1;
        precision += weight * sums[CORRECT] / fmax(sums[PREDICTED], 1);
        recall += weight * sums[CORRECT] / fmax(sums[ACTUAL], 1);
        f1 += weight * 2 * sums[CORRECT] / (sums[ACTUAL] + sums[PREDICTED]);
        weights += weight;
    }
    const char *ending = by_samples ? "" : "_macro";
    set_metric(metrics, "precision", ending, precision / weights);
    set_metric(metrics, "recall", ending, recall / weights);
    set_metric(metrics, "f1", ending, f1 / weights);
}

json_t *vl_tally_metrics(const vl_tally *tally)
{
    json_t *metrics = json_object();
    const double *sums = tally->sums;
    set_metric(metrics, "loss", "", sums[LOSS] / sums[SHARE]);
    if (tally->task == VL_TASK_CLASSIFY && !tally->classes) {
        set_metric(metrics, "mse", "", sums[SQUARED_ERROR] / sums[SAMPLES]);
        set_metric(metrics, "mae", "", sums[ABSOLUTE_ERROR] / sums[SAMPLES]);
    } else if (tally->task == VL_TASK_CLASSIFY) {
        double correct = 0;
        for (int64_t number = 0; number < tally->classes; number++)
            correct += class_sums(tally, number)[CORRECT];
        set_metric(metrics, "accuracy", "", correct / sums[SAMPLES]);
        add_class_means(metrics, tally, true);
        add_class_means(metrics, tally, false);
    }
    return metrics;
}
