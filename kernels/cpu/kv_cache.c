/* The paged KV cache, in float32. */
#include "kernels/operations/kv_cache.h"
#include "kernels/cpu/operations.h"

#include <math.h>
#include <string.h>

static void store(const vl_kernels *k, vl_tensor cache, vl_tensor keys, vl_tensor values, const int32_t *rows)
{
    (void)k;
    VL_ASSERT(vl_same_shape(keys, values) && cache.columns == 2 * keys.columns);
    size_t bytes = (size_t)keys.columns * sizeof(float);
    for (int64_t i = 0; i < keys.rows; i++) {
        if (rows[i] < 0)
            continue;
        memcpy(vl_cpu_row(cache, rows[i]), vl_cpu_row(keys, i), bytes);
        memcpy(vl_cpu_row(cache, rows[i]) + keys.columns, vl_cpu_row(values, i), bytes);
    }
}

typedef struct {
    const vl_kernels *k;
    const vl_paged_attention *attention;
} job;

/* The part of a sequence's page `index` that holds tokens; no rows past its last page. */
static vl_tensor page_of(const vl_paged_attention *a, vl_cached_sequence sequence, int64_t index)
{
    int64_t prompt_pages = vl_divide_up(sequence.prompt, VL_PAGE_TOKENS);
    int64_t left = index < prompt_pages ? sequence.prompt - index * VL_PAGE_TOKENS
                                        : sequence.answer - (index - prompt_pages) * VL_PAGE_TOKENS;
    if (left <= 0)
        return (vl_tensor){0};
    int64_t page = a->page_table[(int64_t)sequence.slot * a->slot_pages + index];
    return vl_rows(a->cache, page * VL_PAGE_TOKENS, VL_MIN(left, VL_PAGE_TOKENS));
}

static void softmax(float *scores, int64_t count)
{
    float largest = -INFINITY, total = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fmaxf(largest, scores[i]);
    for (int64_t i = 0; i < count; i++)
        total += scores[i] = expf(scores[i] - largest);
    for (int64_t i = 0; i < count; i++)
        scores[i] /= total;
}

/* The queries of one sequence that share a key head are the rows of one matrix. */
static void attend_group(void *context, int64_t task, int worker)
{
    const job *work = context;
    const vl_paged_attention *a = work->attention;
    int64_t row = task / a->key_heads, column = task % a->key_heads * a->head_size;
    int64_t group = a->heads / a->key_heads;
    vl_cached_sequence sequence = a->sequences[row];
    int64_t tokens = sequence.prompt + sequence.answer;
    vl_tensor queries = vl_matrix(vl_cpu_row(a->queries, row) + group * column, VL_F32, group, a->head_size);
    vl_tensor out = vl_matrix(vl_cpu_row(a->out, row) + group * column, VL_F32, group, a->head_size);
    vl_tensor scores = vl_matrix(vl_cpu_scratch(work->k, worker, group * tokens), VL_F32, group, tokens),
              page;

    for (int64_t i = 0, first = 0; (page = page_of(a, sequence, i)).rows; i++, first += page.rows)
        vl_cpu_multiply(vl_columns(scores, first, page.rows), queries, false,
                        vl_columns(page, column, a->head_size), true, a->scale, 0);
    for (int64_t head = 0; head < group; head++)
        softmax(vl_cpu_row(scores, head), tokens);
    VL_ASSERT(out.data);
    memset(out.data, 0, (size_t)vl_bytes_of(out));
    for (int64_t i = 0, first = 0; (page = page_of(a, sequence, i)).rows; i++, first += page.rows)
        vl_cpu_multiply(out, vl_columns(scores, first, page.rows), false,
                        vl_columns(page, page.columns / 2 + column, a->head_size), false, 1, 1);
}

static void attend(const vl_kernels *k, const vl_paged_attention *attention)
{
    vl_pool_run(vl_cpu_pool(k), attention->queries.rows * attention->key_heads, attend_group,
                &(job){k, attention});
}

void vl_cpu_add_kv_cache(vl_kernels *k)
{
    static const vl_kv_cache_kernels kv_cache_kernels = {.store = store, .attend = attend};
    k->kv_cache = &kv_cache_kernels;
}
