/* Comparing trials with each other, and gradients with finite differences. */
#include "tests/kernels/harness/record.h"

#include <math.h>
#include <string.h>

enum { ROW_ALLOWANCE = 4, DIRECTIONS = 2 };
static const double STEP = 1.0 / 128, GRADIENT_TOLERANCE = 1e-3;

static int64_t count_of(const block *b)
{
    return b->tensor.rows * b->tensor.columns;
}

static double norm_of(const float *values, int64_t count)
{
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return sqrt(squares);
}

static double distance(const float *a, const float *b, int64_t count)
{
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
    return sqrt(squares);
}

static void compare_exactly(trial *t, const block *found, const float *wanted)
{
    for (int64_t i = 0; i < count_of(found); i++) {
        float value = wanted[i];
        if (found->tensor.dtype == VL_BF16) {
            uint16_t half;
            vl_convert(&half, VL_BF16, &value, VL_F32, 1);
            vl_convert(&value, VL_F32, &half, VL_BF16, 1);
        }
        if (found->after[i] != value) {
            trial_expect(t, false, "%s has %.9g for %.9g at row %ld, column %ld", found->name,
                         found->after[i], value, (long)(i / found->tensor.columns),
                         (long)(i % found->tensor.columns));
            return;
        }
    }
}

/* A row is measured against the usual row where it is smaller, as rounding errors are. */
static double compare_closely(trial *t, const block *found, const float *wanted)
{
    int64_t rows = found->tensor.rows, columns = found->tensor.columns, worst_row = 0;
    double size = norm_of(wanted, count_of(found)) + 1e-30, worst = 0;
    double error = distance(found->after, wanted, count_of(found)) / size;
    for (int64_t row = 0; row < rows; row++) {
        const float *wanted_row = wanted + row * columns;
        double of_row = distance(found->after + row * columns, wanted_row, columns) /
                        fmax(norm_of(wanted_row, columns), size / sqrt((double)rows));
        if (of_row > worst) {
            worst = of_row;
            worst_row = row;
        }
    }
    trial_expect(t, error <= found->tolerance && worst <= ROW_ALLOWANCE * found->tolerance,
                 "%s is off by %.2e, and by %.2e in row %ld; the tolerance is %.1e", found->name, error,
                 worst, (long)worst_row, found->tolerance);
    return error / found->tolerance;
}

static bool comparable(const trial *t, const trial *reference, size_t i)
{
    VL_ASSERT(t->blocks.count == reference->blocks.count);
    VL_ASSERT(!t->blocks.items[i].after ||
              count_of(&t->blocks.items[i]) == count_of(&reference->blocks.items[i]));
    return t->blocks.items[i].after && reference->blocks.items[i].after;
}

double judge_close(trial *t, const trial *reference)
{
    double used = 0;
    for (size_t i = 0; i < t->blocks.count; i++) {
        const block *found = &t->blocks.items[i];
        if (comparable(t, reference, i) && found->tolerance == EXACT)
            compare_exactly(t, found, reference->blocks.items[i].after);
        else if (comparable(t, reference, i))
            used = fmax(used, compare_closely(t, found, reference->blocks.items[i].after));
    }
    return used;
}

void judge_identical(trial *t, const trial *reference)
{
    for (size_t i = 0; i < t->blocks.count; i++)
        if (comparable(t, reference, i))
            compare_exactly(t, &t->blocks.items[i], reference->blocks.items[i].after);
}

static double objective_at(const trial *t, nudge n)
{
    trial moved = {t->k, t->test, DENSE, n};
    trial_run(&moved);
    double sum = 0;
    for (size_t i = 0; i < moved.objectives.count; i++) {
        const block *output = &moved.blocks.items[moved.objectives.items[i].first];
        const block *weights = &moved.blocks.items[moved.objectives.items[i].second];
        VL_ASSERT(output->after && count_of(output) == count_of(weights));
        for (int64_t j = 0; j < count_of(output); j++)
            sum += (double)output->after[j] * weights->before[j];
    }
    trial_free(&moved);
    return sum;
}

/* Along a random direction, a gradient's slope is about its norm. */
static void check_direction(trial *t, block_pair claim, uint64_t direction)
{
    const block *input = &t->blocks.items[claim.first], *gradient = &t->blocks.items[claim.second];
    int64_t count = count_of(input);
    VL_ASSERT(gradient->after && count == count_of(gradient));
    if (count == 0)
        return;
    float step = (float)(STEP * norm_of(input->before, count) / sqrt((double)count));
    nudge up = {claim.first, direction, step}, down = {claim.first, direction, -step};
    double measured = (objective_at(t, up) - objective_at(t, down)) / (2 * step), claimed = 0;
    for (int64_t i = 0; i < count; i++)
        claimed += (double)gradient->after[i] * nudge_direction(up, i);
    trial_expect(t, fabs(measured - claimed) <= GRADIENT_TOLERANCE * norm_of(gradient->after, count),
                 "%s gives a slope of %.6g, and finite differences %.6g", gradient->name, claimed, measured);
}

void judge_gradients(trial *t)
{
    for (size_t i = 0; i < t->gradients.count; i++)
        for (uint64_t direction = 1; direction <= DIRECTIONS; direction++)
            check_direction(t, t->gradients.items[i], direction << 32);
}
