/* How a kernel's test case is written. A case makes tensors and calls operations, and must do the same
 * on any table. The harness runs it several times with the same inputs, and from that one definition:
 *
 *   - compares the GPU's outputs with the CPU's, and the CPU's on one thread with those on three;
 *   - checks that inputs, and the margins around every tensor and between its rows, are untouched;
 *   - checks the CPU's gradients against finite differences;
 *   - or times it.
 *
 * The trial owns all that it hands out, until the case has returned and been judged. */
#pragma once

#include "kernels/common/shapes.h"

typedef struct trial trial;

/* A tolerance bounds |gpu - cpu| / |cpu|, by the norm, over a tensor; each row gets four times as much. */
#define EXACT 0.0        /* but for the rounding to the tensor's dtype */
#define FLOAT_ERROR 2e-5 /* float32 arithmetic in another order */
#define BF16_ERROR 3e-3  /* one rounding to bf16 */

/* Normal values of deviation `spread`, which bf16 holds exactly. */
vl_tensor trial_input(trial *t, vl_dtype dtype, int64_t rows, int64_t columns, float spread);
/* The given values, row after row, cut to the precision of bf16. */
vl_tensor trial_values(trial *t, vl_dtype dtype, int64_t rows, int64_t columns, const float *values);
/* Starts as NaN, and must end without any. */
vl_tensor trial_output(trial *t, const char *name, vl_dtype dtype, int64_t rows, int64_t columns,
                       double tolerance);
/* Makes an input an output too, for an operation that works in place. */
void trial_changes(trial *t, const char *name, vl_tensor input, double tolerance);
/* Device memory with a copy of `bytes`: indices, spans, keys. */
void *trial_upload(trial *t, const void *bytes, int64_t size);
/* Device memory that starts as NaN, and of which only the margins are judged. */
void *trial_scratch(trial *t, int64_t size);
/* Zeroed host memory. */
void *trial_host(trial *t, int64_t size);

/* A case runs in each layout. It applies to tensors made from here on, and a case may lower it. */
typedef enum {
    DENSE,  /* rows follow each other, from a multiple of 256 bytes */
    PADDED, /* with a gap between them; each starts at a multiple of 16 bytes */
    SKEWED, /* with an odd gap, from an odd element */
    LAYOUTS
} trial_layout;
void trial_limit_layout(trial *t, trial_layout worst);

/* For finite differences. The objective is the sum, over all such calls, of what `output` holds at the end
 * times what `weights` held at the start. Each is a whole tensor, as the trial made it. */
void trial_objective(trial *t, vl_tensor output, vl_tensor weights);
/* Claims that `gradient` ends as the objective's gradient by what `input` held at the start. */
void trial_gradient(trial *t, vl_tensor input, vl_tensor gradient);

/* Goes around an operation: `while (trial_repeat(t, "forward", flops, 0)) vl_op_matmul(k, &matmul);`.
 * The body runs once in a check, and often in a timing, which reports `flops` or else `bytes` per second. */
bool trial_repeat(trial *t, const char *label, double flops, double bytes);
bool trial_is_timed(const trial *t);

/* Fails the case, with this message, unless `holds`. */
void trial_expect(trial *t, bool holds, const char *format, ...) VL_PRINTF(3);
/* Waits, and returns the tensor's values, row after row. */
const float *trial_read(trial *t, vl_tensor tensor);

typedef enum {
    QUICK, /* a check that is small enough for compute-sanitizer */
    FULL,  /* a check */
    LARGE, /* a check that runs only where there is a GPU, and not in every layout */
    TIMED, /* a real model's shape, which is only timed */
} case_kind;

typedef struct {
    const char *name; /* "norm/rms 1536" */
    case_kind kind;
    void (*run)(trial *t, const vl_kernels *k, const int64_t *sizes);
    int64_t sizes[12]; /* whatever `run` takes them to mean */
} kernel_case;

enum { PACK_PATCHES = 38272, PACK_TOKENS = 12288 }; /* of 8 samples, each with a 1288 x 728 picture */
enum { CONTEST_CALLS = 64 }; /* by then, the CUDA table has chosen a matmul's algorithm */

/* Each list ends with {0}. */
extern const kernel_case attention_cases[], matmul_cases[], norm_cases[], layer_cases[], row_cases[],
    training_cases[], coding_cases[], recurrent_cases[], gate_cases[], expert_cases[], generation_cases[],
    tile_cases[];

/* A float32 output of one element, as a tensor's `largest`. */
static inline float *trial_largest(trial *t, const char *name)
{
    return trial_output(t, name, VL_F32, 1, 1, 2 * BF16_ERROR).data;
}
