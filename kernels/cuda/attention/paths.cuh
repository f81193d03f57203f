/* The sets of attention kernels, among which dispatch.cu chooses. */
#pragma once

#include "kernels/cuda/launch.cuh"

#include <type_traits>

namespace attention
{

/* Any head size, alignment and dropout, without tensor cores. */
namespace plain
{
void run_forward(const vl_kernels *k, const vl_attention &a);
void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g);
} // namespace plain

/* Needs rows that start at multiples of 16 bytes, a head size that is a multiple of 8 up to 256, a positive
 * scale and no dropout. */
namespace sm80
{
void run_forward(const vl_kernels *k, const vl_attention &a);
void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g);
} // namespace sm80

/* Needs the same, and Hopper. The backward pass for heads up to 128 alone takes angles, if they are
 * angles_fast(), and adds in no fixed order unless the table is deterministic. */
namespace sm90
{
void run_forward(const vl_kernels *k, const vl_attention &a);
void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g);
void run_wide_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g);
} // namespace sm90

/* Needs what sm90 does, heads up to 128, and spans of at most ROWS queries and keys. The backward pass needs
 * a key head for each head, and takes angles only for heads that are not padded. */
namespace windows
{
constexpr int ROWS = 64;
void run_forward(const vl_kernels *k, const vl_attention &a);
void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g);
} // namespace windows

/* Calls `launch` with the width that heads are padded to, as a constant: `decltype(width)::value`. */
template <int WIDEST, typename Launch> void with_width(int head_size, Launch launch)
{
    switch (vl_attention_width(head_size)) {
    case 64:
        return launch(std::integral_constant<int, 64>());
    case 80:
        return launch(std::integral_constant<int, 80>());
    case 128:
        return launch(std::integral_constant<int, 128>());
    default:
        return launch(std::integral_constant<int, WIDEST>());
    }
}

template <typename... Parameters, typename... Arguments>
void launch(const vl_kernels *k, void (*kernel)(Parameters...), int blocks, int threads, int shared_bytes,
            const Arguments &...arguments)
{
    launch_early(k, "attention", kernel, {unsigned(blocks), unsigned(threads), shared_bytes}, arguments...);
}

} // namespace attention
