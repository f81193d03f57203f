/* Attention, forward and backward, over packs whose spans end on both sides of every tile's edge. */
#include "kernels/operations/prefix_attention.h"
#include "tests/kernels/trial.h"

#include <math.h>

enum { HEADS, KEY_HEADS, HEAD_SIZE, CAUSAL, PACK, DROPOUT_PERCENT, SCORE_SPREAD, TRANSPOSED, MEASURED };
enum {
    SMALL,
    RAGGED,
    WINDOWS,
    UNEVEN,
    UNEVEN_WINDOWS,
    CACHE,
    GROUPS,
    SHORT_GROUPS,
    MANY,
    MANY_WINDOWS,
    MANY_ANSWERS,
    LONG_GROUPS,
    LONG,
    WIDE,
    PHOTOS,
    PHOTO_AND_SCRAPS,
    TOWER,
    HALF_TOWER,
    DECODER,
    PAGES,
    SEQUENCE,
    PICTURE_WINDOWS,
    ABSTRACTOR,
    PAIRS,
    ROLLOUTS
};

/* The weights are rounded to bf16, and then the output. Gradients start from that output, and the
 * probabilities, the scores' gradients and the result are each rounded. */
#define OUT_ERROR (1.5 * BF16_ERROR)
#define GRADIENT_ERROR (2.5 * BF16_ERROR)

typedef struct {
    int count, queries, keys;
    bool answers; /* their prefix is the last span before them that is not an answer */
} equal_spans;

typedef struct {
    int gap; /* rows of NaN around each span */
    equal_spans runs[9];
    int repeats; /* of all the runs; 0 means 1 */
} pack;

static const pack packs[] = {
    [SMALL] = {0, {{1, 1, 1}, {1, 7, 7}, {1, 133, 133}, {1, 64, 64}}},
    [RAGGED] = {0, {{1, 1, 1}, {1, 127, 127}, {1, 385, 385}, {1, 64, 64}, {1, 193, 193}}},
    [WINDOWS] = {0, {{3, 64, 64}, {1, 16, 16}, {2, 48, 48}, {1, 4, 4}, {2, 64, 64}}},
    [UNEVEN] = {3, {{1, 0, 70}, {1, 1, 300}, {1, 200, 77}, {1, 5, 0}, {1, 70, 333}, {1, 257, 257}}},
    [UNEVEN_WINDOWS] = {3, {{1, 0, 30}, {1, 1, 64}, {1, 64, 17}, {1, 5, 0}, {1, 33, 50}, {1, 64, 64}}},
    [CACHE] = {40, {{1, 1, 3001}, {1, 1, 17}, {1, 1, 1024}}},
    [GROUPS] = {0,
                {{1, 7, 7},
                 {1, 193, 193},
                 {1, 1, 1, true},
                 {2, 70, 70, true},
                 {1, 1, 1},
                 {1, 5, 5, true},
                 {1, 30, 30}}},
    [SHORT_GROUPS] = {0, {{1, 40, 40}, {3, 9, 9, true}, {1, 3, 3}, {1, 64, 64}, {2, 32, 32, true}}},
    [MANY_ANSWERS] = {0, {{1, 500, 500}, {60, 5, 5, true}, {1, 200, 200}, {2, 3, 3, true}}},
    [LONG_GROUPS] = {0,
                     {{1, 1100, 1100},
                      {8, 130, 130, true},
                      {1, 300, 300},
                      {1, 700, 700},
                      {1, 333, 333, true},
                      {1, 20, 20, true}}},
    [MANY] = {0, {{70, 3, 3}, {1, 600, 600}, {200, 9, 9}}},
    [MANY_WINDOWS] = {0, {{150, 64, 64}, {20, 32, 32}, {1, 8, 8}}},
    [LONG] = {0, {{1, 1100, 1100}, {6, 330, 330}, {1, 30, 30}}},
    [WIDE] = {1, {{1, 130, 14000}}},
    [PHOTOS] = {0, {{2, 2100, 2100}, {1, 2500, 2500}}},
    [PHOTO_AND_SCRAPS] =
        {3, {{3, 330, 330}, {1, 5, 0}, {1, 2400, 2050}, {20, 0, 70}, {1, 200, 77}, {1, 70, 333}}},
    [TOWER] = {0, {{8, 4784, 4784}}},
    [HALF_TOWER] = {0, {{4, 4784, 4784}}},
    [DECODER] = {0, {{8, 1536, 1536}}},
    [PAGES] = {0, {{4, 4096, 4096}}},
    [SEQUENCE] = {0, {{1, 16384, 16384}}},
    [PICTURE_WINDOWS] = {0, {{598, 64, 64}}},
    [PAIRS] = {0, {{1, 1408, 1408}, {2, 128, 128, true}}, 8},
    [ROLLOUTS] = {0, {{1, 1408, 1408}, {8, 128, 128, true}}, 4},
    [ABSTRACTOR] = {1, {{8, 64, 321}}},
};

typedef struct {
    vl_attention a;
    vl_attention_gradients g;
    vl_prefixes prefixes;
    int query_rows, key_rows;
    double flops; /* of the forward pass */
} problem;

/* Adds an answer to its prompt's prefix. */
static void share_prefix(problem *p, vl_attention_span *prefixes, vl_attention_span prompt, int rows)
{
    if (p->query_rows == prompt.first_query + prompt.queries)
        prefixes[p->prefixes.count++] = (vl_attention_span){p->query_rows, 0, prompt.first_key, prompt.keys};
    prefixes[p->prefixes.count - 1].queries += rows;
    p->flops += 4.0 * rows * prompt.keys * p->a.heads * p->a.head_size;
}

static void lay_out_spans(trial *t, problem *p, const pack *shape)
{
    vl_attention *a = &p->a;
    int count = 0, repeats = VL_MAX(shape->repeats, 1);
    for (const equal_spans *run = shape->runs; run->count; run++)
        count += repeats * run->count;
    vl_attention_span *spans = trial_host(t, count * (int64_t)sizeof *spans), prompt = {0};
    vl_attention_span *prefixes = trial_host(t, count * (int64_t)sizeof *prefixes);
    uint64_t *keys = trial_host(t, count * (int64_t)sizeof *keys);
    p->query_rows = p->key_rows = shape->gap;
    while (repeats--)
        for (const equal_spans *run = shape->runs; run->count; run++)
            for (int i = 0; i < run->count; i++, a->span_count++) {
                spans[a->span_count] =
                    (vl_attention_span){p->query_rows, run->queries, p->key_rows, run->keys};
                keys[a->span_count] = vl_random(7, (uint64_t)a->span_count);
                if (run->answers)
                    share_prefix(p, prefixes, prompt, run->queries);
                else
                    prompt = spans[a->span_count];
                p->query_rows += run->queries + shape->gap;
                p->key_rows += run->keys + shape->gap;
                p->flops += (a->causal ? 2.0 : 4.0) * run->queries * run->keys * a->heads * a->head_size;
            }
    a->host_spans = spans;
    a->spans = trial_upload(t, spans, count * (int64_t)sizeof *spans);
    a->dropout_keys = trial_upload(t, keys, count * (int64_t)sizeof *keys);
    p->prefixes.host_spans = prefixes;
    p->prefixes.spans = trial_upload(t, prefixes, count * (int64_t)sizeof *prefixes);
}

static void split(const vl_attention *a, vl_tensor fused, vl_tensor *queries, vl_tensor *keys,
                  vl_tensor *values)
{
    int width = a->heads * a->head_size, key_width = a->key_heads * a->head_size;
    *queries = vl_columns(fused, 0, width);
    *keys = vl_columns(fused, width, key_width);
    *values = vl_columns(fused, width + key_width, key_width);
}

/* As a model has them: views of one matmul. */
static void make_fused_tensors(trial *t, problem *p, vl_dtype dtype)
{
    vl_attention *a = &p->a;
    int rows = p->query_rows, width = a->heads * a->head_size;
    int fused_width = width + 2 * a->key_heads * a->head_size;
    vl_tensor fused = trial_input(t, dtype, rows, fused_width, 1);
    vl_tensor gradient = trial_output(t, "the gradient", dtype, rows, fused_width, GRADIENT_ERROR);
    split(a, fused, &a->queries, &a->keys, &a->values);
    split(a, gradient, &p->g.queries, &p->g.keys, &p->g.values);
    a->out = trial_output(t, "out", dtype, rows, width, OUT_ERROR);
    p->g.out = trial_input(t, dtype, rows, width, 1);
    if (p->g.angles.data)
        return;
    trial_objective(t, a->out, p->g.out);
    trial_gradient(t, fused, gradient);
}

/* Uniform values of deviation 1 in the spans' rows, and NaN between them. */
static vl_tensor input_with_gaps(trial *t, const problem *p, vl_dtype dtype, bool by_keys, uint64_t key)
{
    int64_t rows = by_keys ? p->key_rows : p->query_rows;
    int64_t width = (by_keys ? p->a.key_heads : p->a.heads) * p->a.head_size;
    float *values = trial_host(t, rows * width * (int64_t)sizeof *values);
    for (int64_t i = 0; i < rows * width; i++)
        values[i] = NAN;
    for (const vl_attention_span *span = p->a.host_spans; span < p->a.host_spans + p->a.span_count; span++) {
        int first = by_keys ? span->first_key : span->first_query,
            count = by_keys ? span->keys : span->queries;
        for (int64_t i = first * width; i < (first + count) * width; i++)
            values[i] = (float)((vl_random_unit(key, (uint64_t)i) - 0.5) * sqrt(12));
    }
    return trial_values(t, dtype, rows, width, values);
}

/* It starts with small values, which the rows between spans must keep. */
static vl_tensor output_with_gaps(trial *t, const char *name, vl_tensor like, double tolerance)
{
    vl_tensor x = trial_input(t, like.dtype, like.rows, like.columns, 0.02f);
    trial_changes(t, name, x, tolerance);
    return x;
}

static void make_tensors_with_gaps(trial *t, problem *p, vl_dtype dtype)
{
    p->a.queries = input_with_gaps(t, p, dtype, false, 1);
    p->a.keys = input_with_gaps(t, p, dtype, true, 2);
    p->a.values = input_with_gaps(t, p, dtype, true, 3);
    p->g.out = input_with_gaps(t, p, dtype, false, 4);
    p->a.out = output_with_gaps(t, "out", p->a.queries, OUT_ERROR);
    p->g.queries = output_with_gaps(t, "the queries' gradient", p->a.queries, GRADIENT_ERROR);
    p->g.keys = output_with_gaps(t, "the keys' gradient", p->a.keys, GRADIENT_ERROR);
    p->g.values = output_with_gaps(t, "the values' gradient", p->a.keys, GRADIENT_ERROR);
}

static problem make_problem(trial *t, const vl_kernels *k, const int64_t *sizes, bool backward)
{
    problem p = {.a = {.heads = sizes[HEADS],
                       .key_heads = sizes[KEY_HEADS],
                       .head_size = sizes[HEAD_SIZE],
                       .scale = (float)VL_MAX(sizes[SCORE_SPREAD], 1) / sqrtf((float)sizes[HEAD_SIZE]),
                       .causal = sizes[CAUSAL],
                       .dropout = (float)sizes[DROPOUT_PERCENT] / 100}};
    lay_out_spans(t, &p, &packs[sizes[PACK]]);
    /* On the GPU, skewed rows go to the plain kernels, which would take minutes over a long pack. */
    if (sizes[PACK] >= MANY)
        trial_limit_layout(t, PADDED);
    if (sizes[TRANSPOSED]) /* any angles serve, but the gradient is then no longer that of the inputs */
        p.g.angles = trial_input(t, VL_F32, p.query_rows, p.a.head_size, 0.7f);
    bool apart = packs[sizes[PACK]].gap > 0 || !backward;
    if (apart)
        make_tensors_with_gaps(t, &p, k->dtype);
    else
        make_fused_tensors(t, &p, k->dtype);
    trial_limit_layout(t, DENSE);
    if (sizes[MEASURED]) {
        p.a.out.largest = trial_largest(t, "the largest output");
        p.g.queries.largest = p.g.keys.largest = p.g.values.largest =
            trial_largest(t, "the largest gradient");
    }
    p.a.log_sums = apart ? trial_scratch(t, (int64_t)sizeof(float) * p.a.heads * p.query_rows)
                         : trial_output(t, "log_sums", VL_F32, p.a.heads, p.query_rows, FLOAT_ERROR).data;
    p.g.scratch = trial_scratch(t, vl_attention_scratch_bytes(&p.a));
    if (p.prefixes.count)
        p.prefixes.scratch = trial_scratch(t, VL_MAX(vl_prefix_attention_scratch_bytes(&p.a, false),
                                                     vl_prefix_attention_scratch_bytes(&p.a, true)));
    return p;
}

static void forward(const vl_kernels *k, const problem *p)
{
    if (p->prefixes.count)
        vl_op_prefix_attention(k, &p->a, &p->prefixes);
    else
        vl_op_attention(k, &p->a);
}

/* The backward pass counts as 2.5 forward passes, as is the custom. */
static void both_passes(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    problem p = make_problem(t, k, sizes, true);
    while (trial_repeat(t, "forward", p.flops, 0))
        forward(k, &p);
    while (trial_repeat(t, "backward", 2.5 * p.flops, 0))
        if (p.prefixes.count)
            vl_op_prefix_attention_backward(k, &p.a, &p.prefixes, &p.g);
        else
            vl_op_attention_backward(k, &p.a, &p.g);
}

typedef struct {
    const float *queries, *keys, *values, *out;
} host_copy;

static vl_attention_span prefix_of(const problem *p, vl_attention_span span)
{
    for (int i = 0; i < p->prefixes.count; i++) {
        vl_attention_span prefix = p->prefixes.host_spans[i];
        if (span.first_query >= prefix.first_query && span.first_query < prefix.first_query + prefix.queries)
            return prefix;
    }
    return (vl_attention_span){0};
}

/* The largest error in one query's output, by softmax(scale * q K^T) V in double precision. */
static double formula_error(const problem *p, const host_copy *x, int span_index, int head, int query)
{
    enum { LARGEST_HEAD = 160 };
    const vl_attention *a = &p->a;
    vl_attention_span span = a->host_spans[span_index], prefix = prefix_of(p, span);
    int64_t at = (span.first_query + query) * a->queries.columns + head * a->head_size;
    double sums[LARGEST_HEAD] = {0}, total = 0, error = 0;
    for (int key = -prefix.keys; key < span.keys && (!a->causal || span.keys - key >= span.queries - query);
         key++) {
        int64_t row = (key < 0 ? prefix.first_key + prefix.keys : span.first_key) + key;
        int64_t key_at = row * a->keys.columns + head * a->key_heads / a->heads * a->head_size;
        double score = 0;
        for (int i = 0; i < a->head_size; i++)
            score += (double)x->queries[at + i] * x->keys[key_at + i];
        double weight = exp(score * a->scale);
        total += weight;
        weight *=
            vl_attention_dropout_factor(a->dropout, vl_random(7, (uint64_t)span_index), head, query, key);
        for (int i = 0; i < a->head_size; i++)
            sums[i] += weight * x->values[key_at + i];
    }
    for (int i = 0; i < a->head_size; i++)
        error = fmax(error, fabs(x->out[at + i] - (total > 0 ? sums[i] / total : 0)));
    return error;
}

/* Without log sums, as when no backward pass follows. The gradients follow from this by finite differences.
 */
static void against_formula(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    problem p = make_problem(t, k, sizes, false);
    p.a.log_sums = NULL;
    forward(k, &p);
    host_copy x = {trial_read(t, p.a.queries), trial_read(t, p.a.keys), trial_read(t, p.a.values),
                   trial_read(t, p.a.out)};
    double error = 0;
    for (int span = 0; span < p.a.span_count; span++)
        for (int head = 0; head < p.a.heads; head++)
            for (int query = 0; query < p.a.host_spans[span].queries; query++)
                error = fmax(error, formula_error(&p, &x, span, head, query));
    /* No value is above 2. */
    trial_expect(t, error < 2 * (k->is_gpu ? OUT_ERROR : FLOAT_ERROR), "out is %.2e from the formula", error);
}

static void dropout_rate(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    (void)k;
    enum { SIDE = 200 };
    float dropout = (float)sizes[0] / 100;
    double dropped = 0, sum = 0;
    for (int i = 0; i < SIDE * SIDE; i++) {
        float factor = vl_attention_dropout_factor(dropout, 1, i % 3, i / SIDE, i % SIDE);
        dropped += factor == 0;
        sum += factor;
    }
    trial_expect(t, fabs(dropped / (SIDE * SIDE) - dropout) < 0.01, "%.0f were dropped", dropped);
    trial_expect(t, fabs(sum / (SIDE * SIDE) - 1) < 0.015, "the factors sum to %.0f", sum);
}

const kernel_case attention_cases[] = {
    {"attention/formula 80", FULL, against_formula, {2, 2, 80, false, UNEVEN}},
    {"attention/formula 128 causal", FULL, against_formula, {4, 2, 128, true, UNEVEN}},
    {"attention/formula 10 dropout", FULL, against_formula, {6, 2, 10, true, UNEVEN, 25}},
    {"attention/formula 64 peaked", FULL, against_formula, {1, 1, 64, true, UNEVEN, 0, 60}},
    {"attention/formula 80 peaked", FULL, against_formula, {1, 1, 80, false, UNEVEN, 0, 60}},
    {"attention/formula 128 peaked", FULL, against_formula, {1, 1, 128, false, UNEVEN, 0, 25}},
    {"attention/formula windows", FULL, against_formula, {4, 2, 80, true, UNEVEN_WINDOWS}},
    {"attention/formula cache", FULL, against_formula, {4, 1, 128, true, CACHE}},
    {"attention/prefixes, formula", FULL, against_formula, {4, 2, 128, true, GROUPS}},
    {"attention/prefixes, formula peaked", FULL, against_formula, {2, 1, 20, true, GROUPS, 0, 25}},
    {"attention/dropout rate", FULL, dropout_rate, {25}},

    {"attention/80", QUICK, both_passes, {2, 2, 80, false, RAGGED}},
    {"attention/128 causal grouped", QUICK, both_passes, {4, 2, 128, true, RAGGED}},
    {"attention/80 windows", QUICK, both_passes, {3, 3, 80, false, WINDOWS}},
    {"attention/40 uneven causal grouped", QUICK, both_passes, {3, 1, 40, true, UNEVEN}},
    {"attention/10 dropout", QUICK, both_passes, {4, 2, 10, true, SMALL, 30}},
    {"attention/72 uneven", FULL, both_passes, {2, 2, 72, false, UNEVEN}},
    {"attention/96 uneven causal", FULL, both_passes, {2, 2, 96, true, UNEVEN}},
    {"attention/64", FULL, both_passes, {2, 2, 64, false, RAGGED}},
    {"attention/80 peaked grouped", FULL, both_passes, {2, 1, 80, false, RAGGED, 0, 3}},
    {"attention/16 small", FULL, both_passes, {4, 2, 16, true, SMALL}},
    {"attention/64 dropout", FULL, both_passes, {2, 2, 64, false, SMALL, 10}},
    {"attention/136", FULL, both_passes, {2, 1, 136, false, SMALL}},
    {"attention/128 windows causal", FULL, both_passes, {2, 1, 128, true, WINDOWS}},
    {"attention/128 cache", FULL, both_passes, {4, 2, 128, true, CACHE}},
    {"attention/24 many spans", FULL, both_passes, {2, 1, 24, true, MANY}},
    {"attention/128 grouped, rotated", QUICK, both_passes, {4, 2, 128, true, RAGGED, 0, 0, true}},
    {"attention/128 rotated", FULL, both_passes, {1, 1, 128, true, RAGGED, 0, 0, true}},
    {"attention/64 rotated", FULL, both_passes, {2, 2, 64, false, RAGGED, 0, 0, true}},
    {"attention/80 rotated", QUICK, both_passes, {2, 2, 80, false, RAGGED, 0, 0, true}},
    {"attention/96 grouped, rotated", FULL, both_passes, {2, 1, 96, true, RAGGED, 0, 0, true}},
    {"attention/72 rotated", FULL, both_passes, {1, 1, 72, false, RAGGED, 0, 0, true}},
    {"attention/80 windows, rotated", QUICK, both_passes, {3, 3, 80, false, WINDOWS, 0, 0, true}},
    {"attention/64 windows, rotated", FULL, both_passes, {2, 2, 64, false, WINDOWS, 0, 0, true}},
    {"attention/128 windows, rotated", FULL, both_passes, {2, 2, 128, true, WINDOWS, 0, 0, true}},
    {"attention/80 uneven windows", QUICK, both_passes, {2, 2, 80, false, UNEVEN_WINDOWS}},
    {"attention/40 uneven windows causal", FULL, both_passes, {2, 2, 40, true, UNEVEN_WINDOWS, 0, 3}},
    {"attention/72 largest", FULL, both_passes, {2, 2, 72, false, RAGGED, [MEASURED] = true}},
    {"attention/80 rotated, largest", FULL, both_passes, {2, 2, 80, false, RAGGED, 0, 3, true, true}},
    {"attention/128 grouped, rotated, largest",
     QUICK,
     both_passes,
     {4, 2, 128, true, RAGGED, 0, 3, true, true}},
    {"attention/80 windows, rotated, largest",
     FULL,
     both_passes,
     {2, 2, 80, false, WINDOWS, 0, 3, true, true}},
    {"attention/80 windows, flat, largest", FULL, both_passes, {2, 2, 80, true, WINDOWS, [MEASURED] = true}},
    {"attention/48 windows, rotated, largest",
     FULL,
     both_passes,
     {2, 2, 48, false, WINDOWS, 0, 3, true, true}},
    {"attention/256 causal grouped", QUICK, both_passes, {4, 2, 256, true, RAGGED}},
    {"attention/256 uneven, largest", FULL, both_passes, {2, 1, 256, true, UNEVEN, 0, 0, false, true}},
    {"attention/256 windows", FULL, both_passes, {2, 2, 256, false, WINDOWS}},
    {"attention/192 rotated", FULL, both_passes, {2, 2, 192, false, RAGGED, 0, 0, true}},
    {"attention/prefixes 256", LARGE, both_passes, {8, 2, 256, true, LONG_GROUPS}},
    {"attention/256 long", LARGE, both_passes, {16, 4, 256, true, LONG}},
    {"attention/prefixes 128 grouped", QUICK, both_passes, {4, 2, 128, true, GROUPS}},
    {"attention/prefixes 64, rotated", FULL, both_passes, {2, 2, 64, true, GROUPS, 0, 0, true}},
    {"attention/prefixes 64 short, rotated", QUICK, both_passes, {2, 2, 64, true, SHORT_GROUPS, 0, 0, true}},
    {"attention/prefixes 10 short", QUICK, both_passes, {4, 2, 10, true, SHORT_GROUPS}},
    {"attention/prefixes 24, many answers", FULL, both_passes, {2, 1, 24, true, MANY_ANSWERS}},
    /* More items than a card has multiprocessors, and more heads than its L2 holds at once. */
    {"attention/80 long", LARGE, both_passes, {8, 8, 80, false, LONG}},
    {"attention/80 many windows", LARGE, both_passes, {8, 8, 80, false, MANY_WINDOWS, 0, 0, true}},
    {"attention/128 long causal grouped", LARGE, both_passes, {6, 2, 128, true, LONG}},
    {"attention/prefixes 128 long, rotated", LARGE, both_passes, {12, 2, 128, true, LONG_GROUPS, 0, 0, true}},
    {"attention/128 long keys", LARGE, both_passes, {3, 3, 128, false, WIDE}},
    /* Hopper rounds the first heads' gradients while it still adds to the last. */
    {"attention/80 photos, rotated", LARGE, both_passes, {6, 6, 80, false, PHOTOS, 0, 0, true, true}},
    {"attention/64 photo and scraps", LARGE, both_passes, {7, 7, 64, false, PHOTO_AND_SCRAPS}},
    {"attention/128 photo and scraps, grouped", LARGE, both_passes, {6, 2, 128, false, PHOTO_AND_SCRAPS}},

    {"attention/tower 8 x 4784", TIMED, both_passes, {16, 16, 80, false, TOWER}},
    {"attention/tower 4 x 4784, rotated", TIMED, both_passes, {16, 16, 80, false, HALF_TOWER, 0, 0, true}},
    {"attention/tower 8 x 4784, head 72", TIMED, both_passes, {16, 16, 72, false, TOWER}},
    {"attention/tower 8 x 4784, head 64", TIMED, both_passes, {16, 16, 64, false, TOWER}},
    {"attention/windows 598 x 64", TIMED, both_passes, {16, 16, 80, false, PICTURE_WINDOWS}},
    {"attention/windows 598 x 64, rotated",
     TIMED,
     both_passes,
     {16, 16, 80, false, PICTURE_WINDOWS, 0, 0, true}},
    {"attention/decoder 8 x 1536", TIMED, both_passes, {12, 2, 128, true, DECODER}},
    {"attention/decoder 8 x 1536, rotated", TIMED, both_passes, {12, 2, 128, true, DECODER, 0, 0, true}},
    {"attention/prefixes 8 x (1408 + 2 x 128)", TIMED, both_passes, {12, 2, 128, true, PAIRS, 0, 0, true}},
    {"attention/prefixes 4 x (1408 + 8 x 128)", TIMED, both_passes, {12, 2, 128, true, ROLLOUTS, 0, 0, true}},
    {"attention/3B decoder 8 x 1536", TIMED, both_passes, {16, 2, 128, true, DECODER}},
    {"attention/head 256, 4 x 4096", TIMED, both_passes, {16, 4, 256, true, PAGES}},
    {"attention/head 256, 8 x 1536", TIMED, both_passes, {8, 2, 256, true, DECODER}},
    {"attention/decoder 16384", TIMED, both_passes, {28, 4, 128, true, SEQUENCE}},
    {"attention/abstractor 8 x 64 x 321, dropout", TIMED, both_passes, {16, 16, 64, false, ABSTRACTOR, 10}},
    {0},
};
