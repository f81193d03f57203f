/* Cases for the paged KV cache, sampling and graphs. */
#include "kernels/operations/kv_cache.h"
#include "kernels/operations/sample.h"
#include "tests/kernels/trial.h"

/* A shuffle of the numbers below `count`, which 7,919 does not divide. */
static int32_t shuffled(int64_t index, int64_t count)
{
    return (int32_t)((index * 7919 + 3) % count);
}

/* sequences, heads, key heads, head size, the longest prompt, the longest answer. The cache starts as NaN,
 * and the result must be that of plain attention over the same keys. */
static void paged(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], width = sizes[2] * sizes[3], tokens = 0;
    int64_t slot_pages = vl_divide_up(sizes[4], VL_PAGE_TOKENS) + vl_divide_up(sizes[5], VL_PAGE_TOKENS);
    int64_t pages = rows * slot_pages, cache_rows = pages * VL_PAGE_TOKENS;
    vl_cached_sequence *sequences = trial_host(t, rows * (int64_t)sizeof *sequences);
    vl_attention_span *spans = trial_host(t, rows * (int64_t)sizeof *spans);
    int32_t *table = trial_host(t, pages * 4), *places = trial_host(t, (cache_rows + 1) * 4);
    for (int64_t i = 0; i < pages; i++)
        table[i] = shuffled(i, pages);
    for (int32_t row = 0; row < rows; row++) {
        bool whole = row == 0 || trial_is_timed(t);
        int32_t prompt = (int32_t)(whole ? sizes[4] : (int64_t)vl_random_below(1, row, sizes[4] + 1));
        int32_t answer = (int32_t)(whole ? sizes[5] : 1 + (int64_t)vl_random_below(2, row, sizes[5]));
        if (row == 2 && !whole)
            prompt = answer = 0;
        sequences[row] = (vl_cached_sequence){shuffled(row, rows), prompt, answer};
        spans[row] = (vl_attention_span){row, 1, (int32_t)tokens, prompt + answer};
        for (int32_t i = 0; i < prompt + answer; i++) {
            int64_t at = i < prompt ? i : i - prompt + vl_round_up(prompt, VL_PAGE_TOKENS);
            places[tokens++] =
                table[sequences[row].slot * slot_pages + at / VL_PAGE_TOKENS] * VL_PAGE_TOKENS +
                (int32_t)(at % VL_PAGE_TOKENS);
        }
    }
    places[tokens] = -1;

    vl_tensor keys = trial_input(t, k->dtype, tokens + 1, width, 1);
    vl_tensor values = trial_input(t, k->dtype, tokens + 1, width, 1);
    vl_paged_attention a = {
        .queries = trial_input(t, k->dtype, rows, sizes[1] * sizes[3], 2),
        .out = trial_output(t, "out", k->dtype, rows, sizes[1] * sizes[3], 2 * BF16_ERROR),
        .cache = vl_matrix(trial_scratch(t, cache_rows * 2 * width * (int64_t)vl_dtype_size(k->dtype)),
                           k->dtype, cache_rows, 2 * width),
        .heads = (int)sizes[1],
        .key_heads = (int)sizes[2],
        .head_size = (int)sizes[3],
        .scale = 1 / sqrtf((float)sizes[3]),
        .sequences = trial_upload(t, sequences, rows * (int64_t)sizeof *sequences),
        .page_table = trial_upload(t, table, pages * 4),
        .slot_pages = (int32_t)slot_pages,
    };
    vl_op_store_keys(k, a.cache, keys, values, trial_upload(t, places, (tokens + 1) * 4));
    while (trial_repeat(t, "", 0, 2 * vl_bytes_of(keys)))
        vl_op_paged_attention(k, &a);
    if (trial_is_timed(t))
        return;

    vl_attention plain = {.queries = a.queries,
                          .out = trial_output(t, "plain", k->dtype, rows, a.out.columns, 2 * BF16_ERROR),
                          .keys = keys,
                          .values = values,
                          .heads = a.heads,
                          .key_heads = a.key_heads,
                          .head_size = a.head_size,
                          .scale = a.scale,
                          .span_count = (int)rows,
                          .spans = trial_upload(t, spans, rows * (int64_t)sizeof *spans),
                          .host_spans = spans};
    vl_op_attention(k, &plain);
    const float *found = trial_read(t, a.out), *wanted = trial_read(t, plain.out);
    for (int64_t i = 0; !k->is_gpu && i < rows * a.out.columns; i++)
        trial_expect(t, fabsf(found[i] - wanted[i]) < 1e-5f, "element %ld is not plain attention's", (long)i);
}

/* The ids, and then the log-probabilities, as an output that the harness can compare. */
static const float *draws_as_output(trial *t, const vl_kernels *k, const vl_drawn_token *on_device,
                                    int64_t rows)
{
    vl_error err;
    vl_drawn_token *draws = trial_host(t, rows * (int64_t)sizeof *draws);
    float *values = trial_host(t, 2 * rows * 4);
    k->copy(k, VL_COMPUTE_STREAM, draws, on_device, rows * (int64_t)sizeof *draws);
    trial_expect(t, k->host_wait(k, NULL, &err) == VL_OK, "the wait failed");
    for (int64_t i = 0; i < rows; i++)
        values[i] = (float)draws[i].id, values[rows + i] = draws[i].log_prob;
    k->copy(k, VL_COMPUTE_STREAM, trial_output(t, "ids", VL_F32, 1, rows, EXACT).data, values, rows * 4);
    k->copy(k, VL_COMPUTE_STREAM, trial_output(t, "log_probs", VL_F32, 1, rows, FLOAT_ERROR).data,
            values + rows, rows * 4);
    return values;
}

static vl_token_choice choice_of(trial *t, vl_tensor logits, vl_sampling sampling)
{
    uint64_t *keys = trial_host(t, logits.rows * 8);
    int32_t *slots = trial_host(t, logits.rows * 4);
    for (int64_t i = 0; i < logits.rows; i++)
        keys[i] = vl_random(5, (uint64_t)i), slots[i] = shuffled(i, logits.rows);
    return (vl_token_choice){sampling, logits, trial_upload(t, keys, logits.rows * 8),
                             trial_scratch(t, logits.rows * (int64_t)sizeof(vl_drawn_token)),
                             .slots = trial_upload(t, slots, logits.rows * 4)};
}

/* rows, vocabulary, then in hundredths the temperature (0 for greedy), top-p and the penalty, then top-k */
static void sample(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_sampling sampling = {sizes[2] > 0, (float)sizes[2] / 100, (float)sizes[3] / 100, (float)sizes[4] / 100,
                            (int32_t)sizes[5]};
    vl_token_choice choice = choice_of(t, trial_input(t, k->dtype, sizes[0], sizes[1], 3), sampling);
    int64_t bytes = sizes[0] * vl_seen_bytes(sizes[1]);
    if (sizes[4] != 100) {
        uint8_t *seen = trial_host(t, bytes);
        for (int64_t i = 0; i < bytes; i++)
            seen[i] = (uint8_t)vl_random(6, (uint64_t)i);
        k->copy(k, VL_COMPUTE_STREAM, choice.seen = trial_scratch(t, bytes), seen, bytes);
        vl_op_sample(k, &choice); /* whose tokens the next must count as seen */
    }
    while (trial_repeat(t, "", 0, vl_bytes_of(choice.logits)))
        vl_op_sample(k, &choice);
    draws_as_output(t, k, choice.draws, sizes[0]);
}

/* Of the logits 0, -1, -2 and so on, top-k keeps four and top-p then three. The last row is not finite. */
static void frequencies(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    enum { TOKENS = 8, KEPT = 3 };
    int64_t rows = sizes[0], counts[TOKENS] = {0};
    float *logits = trial_host(t, (rows + 1) * TOKENS * 4);
    for (int64_t i = 0; i < (rows + 1) * TOKENS; i++)
        logits[i] = i < rows * TOKENS ? -(float)(i % TOKENS) : INFINITY;
    vl_token_choice choice = choice_of(t, trial_values(t, k->dtype, rows + 1, TOKENS, logits),
                                       (vl_sampling){true, 2, 0.85f, 1, 4});
    vl_op_sample(k, &choice);
    const float *ids = draws_as_output(t, k, choice.draws, rows + 1);
    trial_expect(t, ids[rows] == -1, "logits that are not finite gave a token");
    for (int64_t i = 0; i < rows; i++)
        counts[(int)ids[i] % TOKENS]++;
    for (int id = 0; id < TOKENS; id++) {
        double expected = id < KEPT ? (double)rows * exp(-id / 2.0) / (1 + exp(-0.5) + exp(-1)) : 0;
        trial_expect(t, fabs((double)counts[id] - expected) <= 3 * sqrt(expected),
                     "token %d came %ld times, not %.0f", id, (long)counts[id], expected);
    }
}

/* Recording runs nothing, and each replay runs it all. A table without graphs does the same work directly. */
static void graph(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_tensor x = trial_input(t, k->dtype, sizes[0], sizes[1], 1),
              w = trial_input(t, k->dtype, 64, sizes[1], 1);
    vl_tensor y = trial_output(t, "y", k->dtype, sizes[0], 64, BF16_ERROR);
    vl_tensor sum = trial_input(t, VL_F32, sizes[0], 64, 1);
    trial_changes(t, "sum", sum, BF16_ERROR);
    if (k->graphs)
        k->graphs->begin(k);
    for (int i = 0; i < (k->graphs ? 1 : 3); i++) {
        vl_op_matmul(k, &(vl_matmul){y, x, w, .transpose_b = true});
        vl_op_add(k, (vl_accumulator){sum}, y, 1);
    }
    if (!k->graphs)
        return;
    vl_graph *recorded = k->graphs->end(k);
    for (int i = 0; i < 3; i++)
        k->graphs->replay(k, recorded);
    k->graphs->destroy(k, recorded);
}

const kernel_case generation_cases[] = {
    {"paged/one sequence", QUICK, paged, {1, 12, 2, 128, 287, 40}},
    {"paged/no prompt", QUICK, paged, {3, 4, 4, 16, 0, 17}},
    {"paged/heads of 64", QUICK, paged, {9, 9, 3, 64, 70, 16}},
    {"paged/heads of 256", QUICK, paged, {4, 8, 2, 256, 100, 33}},
    {"paged/large groups, odd heads", QUICK, paged, {5, 22, 2, 20, 48, 5}},
    {"paged/many sequences", FULL, paged, {150, 4, 4, 32, 90, 20}},
    {"paged/long", LARGE, paged, {4, 28, 4, 128, 9000, 700}},
    {"sample/greedy", QUICK, sample, {7, 20000, 0, 100, 100}},
    {"sample/greedy, penalty, ragged", QUICK, sample, {5, 1003, 0, 100, 150}},
    {"sample/random", QUICK, sample, {9, 20000, 100, 100, 100}},
    {"sample/top-k", QUICK, sample, {30, 1003, 300, 100, 100, 5}},
    {"sample/top-p", QUICK, sample, {30, 2000, 150, 30, 100}},
    {"sample/all settings", FULL, sample, {20, 9000, 70, 80, 110, 20}},
    {"sample/only the best", QUICK, sample, {6, 64, 100, 0, 100, 100}},
    {"sample/frequencies", FULL, frequencies, {6000}},
    {"graph/few rows", QUICK, graph, {3, 256}},
    {"graph/library", QUICK, graph, {40, 256}},

    {"paged/2B, 256 sequences", TIMED, paged, {256, 12, 2, 128, 288, 128}},
    {"paged/2B, one sequence", TIMED, paged, {1, 12, 2, 128, 288, 128}},
    {"paged/7B, 32 long sequences", TIMED, paged, {32, 28, 4, 128, 1408, 64}},
    {"sample/greedy, 256 rows", TIMED, sample, {256, 151936, 0, 100, 100}},
    {"sample/greedy, one row", TIMED, sample, {1, 151936, 0, 100, 100}},
    {"sample/random, 256 rows", TIMED, sample, {256, 151936, 100, 100, 100}},
    {"sample/all settings, 256 rows", TIMED, sample, {256, 151936, 70, 80, 110, 20}},
    {0},
};
