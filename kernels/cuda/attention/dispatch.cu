/* Chooses the fastest attention kernels that can take a call. docs/attention.md has the rules. */
#include "kernels/cuda/attention/schedule.cuh"
#include "kernels/cuda/rotary.cuh"

#include <algorithm>
#include <initializer_list>
#include <stdlib.h>
#include <string.h>

using namespace attention;

namespace
{

enum class path { none, plain, sm80, windows, sm90 };

/* The newest path that the card and the user allow. */
path newest_path(const vl_kernels *k)
{
    const char *limit = getenv("VLTUNE_ATTENTION");
    if (!limit || !*limit)
        return vl_cuda_state(k)->capability == 90 ? path::sm90 : path::sm80;
    if (strcmp(limit, "sm80") == 0)
        return path::sm80;
    if (strcmp(limit, "plain") == 0)
        return path::plain;
    vl_cuda_fail(k, "attention", "VLTUNE_ATTENTION must be sm80, plain or empty");
    return path::none;
}

int64_t count_scores(const vl_attention &a)
{
    int64_t scores = 0;
    for (int i = 0; i < a.span_count; i++)
        scores += (int64_t)a.host_spans[i].queries * a.host_spans[i].keys;
    return scores;
}

bool is_wide(const vl_attention &a)
{
    return vl_attention_width(a.head_size) > 128;
}

/* The larger tiles and longer start of sm90 lose on very short samples. */
path path_for_spans(const vl_attention &a)
{
    if (VL_MAX(longest_span(a, side::queries), longest_span(a, side::keys)) <= windows::ROWS && !is_wide(a))
        return path::windows;
    int64_t queries = 0;
    for (int i = 0; i < a.span_count; i++)
        queries += a.host_spans[i].queries;
    return count_scores(a) <= 128 * queries ? path::sm80 : path::sm90;
}

void warn_of_plain_path(const vl_kernels *k, const vl_attention &a)
{
    const char *cause = a.dropout > 0 ? "dropout"
                        : a.head_size % 8 || a.head_size > 256
                            ? "a head size that is not a multiple of 8 up to 256"
                            : "rows that are not aligned";
    vl_cuda_warn_if_slow(k, VL_SLOW_ATTENTION, 4.0 * double(count_scores(a)) * a.heads * a.head_size,
                         "attention with heads of %d has %s", a.head_size, cause);
}

path choose_path(const vl_kernels *k, const vl_attention &a, std::initializer_list<vl_tensor> tensors)
{
    if (a.span_count == 0)
        return path::none;
    bool tiled = a.head_size % 8 == 0 && a.head_size <= 256 && a.scale > 0 && a.dropout == 0;
    for (const vl_tensor &x : tensors) {
        if (x.dtype != VL_BF16) {
            vl_cuda_fail(k, "attention", "a tensor is not bf16");
            return path::none;
        }
        tiled = tiled && (uintptr_t)x.data % 16 == 0 && x.stride % 8 == 0;
    }
    if (!tiled)
        warn_of_plain_path(k, a);
    return std::min(newest_path(k), tiled ? path_for_spans(a) : path::plain);
}

path choose_backward_path(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g)
{
    path chosen = choose_path(k, a, {a.queries, a.keys, a.values, a.out, g.queries, g.keys, g.values, g.out});
    if (chosen == path::windows && (a.heads > a.key_heads || g.partial)) /* it makes the softmax again */
        return path::sm80;
    if (chosen == path::sm90 && a.span_count > vl_attention_most_summed_spans(a.queries.rows))
        return path::sm80;
    return chosen;
}

bool takes_angles(path chosen, const vl_attention &a, vl_tensor angles)
{
    bool padded = a.head_size < vl_attention_width(a.head_size);
    return angles_fast(angles) && !is_wide(a) &&
           (chosen == path::sm90 || (chosen == path::windows && !padded));
}

} // namespace

void vl_cuda_attention(const vl_kernels *k, const vl_attention *attention)
{
    const vl_attention &a = *attention;
    path chosen = choose_path(k, a, {a.queries, a.keys, a.values, a.out});
    clear_largest(k, a.out.largest);
    if (chosen == path::sm90)
        sm90::run_forward(k, a);
    else if (chosen == path::windows)
        windows::run_forward(k, a);
    else if (chosen == path::sm80)
        sm80::run_forward(k, a);
    else if (chosen == path::plain)
        plain::run_forward(k, a);
}

void vl_cuda_attention_backward(const vl_kernels *k, const vl_attention *attention,
                                const vl_attention_gradients *gradients)
{
    const vl_attention &a = *attention;
    vl_attention_gradients g = *gradients;
    path chosen = choose_backward_path(k, a, g);
    VL_ASSERT(!g.angles.data || (g.angles.columns == a.head_size && g.angles.rows >= a.queries.rows));
    bool rotated_later = g.angles.data && !takes_angles(chosen, a, g.angles);
    if (rotated_later) {
        g.angles = {};
        g.queries.largest = g.keys.largest = nullptr;
    }
    clear_largest(k, vl_gradients_largest(gradients));
    if (chosen == path::sm90 && is_wide(a))
        sm90::run_wide_backward(k, a, g);
    else if (chosen == path::sm90)
        sm90::run_backward(k, a, g);
    else if (chosen == path::windows)
        windows::run_backward(k, a, g);
    else if (chosen == path::sm80)
        sm80::run_backward(k, a, g);
    else if (chosen == path::plain)
        plain::run_backward(k, a, g);
    if (rotated_later)
        vl_rotate_gradients_back(k, gradients);
}
