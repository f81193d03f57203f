/* The arithmetic of single elements, which both back ends compile. Private to the back ends. */
#pragma once

#include "kernels/operations/activation.h"
#include "kernels/operations/cross_entropy.h"
#include "kernels/operations/fp8.h"
#include "kernels/operations/optimizer.h"
#include "kernels/operations/patches.h"
#include "shared/base/random.h"

#include <math.h>
#include <string.h>

VL_INLINE uint32_t vl_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

VL_INLINE float vl_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* One of the two nearest bf16 values, each as likely as it is near, by the low 16 bits of `noise`. */
VL_INLINE float vl_round_stochastically(float value, uint64_t noise)
{
    uint32_t bits = vl_float_bits(value);
    bool finite = (bits & 0x7f800000u) != 0x7f800000u;
    return finite ? vl_bits_float((bits + (uint32_t)(noise & 0xffff)) & 0xffff0000u) : value;
}

/* Four elements of an accumulator share a draw. */
VL_INLINE uint64_t vl_rounding_noise(uint64_t key, uint64_t element)
{
    return vl_random(key, element / 4) >> (element % 4 * 16);
}

/* An element is dropped if a draw of 24 bits lies below this. */
VL_INLINE uint32_t vl_dropout_threshold(float probability)
{
    return (uint32_t)ceilf(probability * 0x1p24f);
}

VL_INLINE bool vl_dropped(uint64_t row_key, int64_t column, uint32_t threshold)
{
    return (uint32_t)(vl_random(row_key, (uint64_t)column) >> 40) < threshold;
}

VL_INLINE float vl_dropout_scale(float probability)
{
    return probability < 1 ? 1 / (1 - probability) : 0;
}

/* sigmoid(factor * x). A GPU's two instructions flush what is below 1e-38 to zero, and so need no fix-up. */
VL_INLINE float vl_sigmoid(float factor, float x)
{
#ifdef __CUDA_ARCH__
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(factor * -1.44269504f * x));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
    return inverse;
#else
    return 1 / (1 + expf(-factor * x));
#endif
}

typedef struct {
    float value, slope;
} vl_activated;

/* All but the exact GELU are x * sigmoid(inner(x)), since (1 + tanh(u)) / 2 is sigmoid(2u). */
VL_INLINE vl_activated vl_activation_at(vl_activation kind, float x)
{
    vl_activated result;
    if (kind == VL_GELU) {
        float below = 0.5f * (1 + erff(x * 0.70710678f));
        result.value = x * below;
        result.slope = below + x * 0.39894228f * expf(-0.5f * x * x);
        return result;
    }
    float linear = kind == VL_SILU ? 1 : kind == VL_QUICK_GELU ? 1.702f : 1.59576912f;
    float factor = linear, inner_slope = linear;
    if (kind == VL_GELU_TANH) {
        factor += 0.07135482f * x * x;
        inner_slope += 3 * 0.07135482f * x * x;
    }
    float gate = vl_sigmoid(factor, x);
    result.value = x * gate;
    result.slope = gate + result.value * (1 - gate) * inner_slope;
    return result;
}

/* Logit j's gradient is softmax * p[j] - uniform, and the target's is `target`. */
typedef struct {
    float loss, softmax, uniform, target;
} vl_row_loss;

/* `surprise` is -ln p of the target, and `mean_surprise` its mean over all classes. */
VL_INLINE vl_row_loss vl_row_loss_of(const vl_cross_entropy *loss, float surprise, float mean_surprise,
                                     float weight)
{
    float smoothing = loss->label_smoothing, gamma = loss->focal_gamma;
    float plain = smoothing > 0 ? (1 - smoothing) * surprise + smoothing * mean_surprise : surprise;
    float miss = -expm1f(-surprise);
    float focus = gamma > 0 ? powf(miss, gamma) : 1;
    float focus_slope = gamma > 0 && miss > 0 ? plain * gamma * focus / miss * expf(-surprise) : 0;
    vl_row_loss row;
    row.loss = focus * plain;
    row.softmax = weight * (focus + focus_slope);
    row.uniform = weight * focus * smoothing / (float)loss->logits.columns;
    row.target = weight * focus * smoothing - row.softmax * miss - row.uniform;
    return row;
}

/* What is the same for every element of an update. */
typedef struct {
    float gradient_scale, decay, first_rate, beta2, second_rate, root_correction, epsilon, step;
} vl_adamw_factors;

static inline vl_adamw_factors vl_adamw_factors_of(const vl_adamw *update)
{
    vl_adamw_factors factors;
    factors.gradient_scale = update->gradient_scale;
    factors.decay = (float)(1 - update->learning_rate * update->weight_decay);
    factors.first_rate = (float)(1 - update->beta1);
    factors.beta2 = (float)update->beta2;
    factors.second_rate = (float)(1 - update->beta2);
    factors.root_correction = (float)sqrt(1 - pow(update->beta2, (double)update->update));
    factors.epsilon = (float)update->epsilon;
    factors.step = (float)(update->learning_rate / (1 - pow(update->beta1, (double)update->update)));
    return factors;
}

VL_INLINE void vl_adamw_element(const vl_adamw_factors *factors, float gradient, float *master, float *first,
                                float *second)
{
    gradient *= factors->gradient_scale;
    *first += factors->first_rate * (gradient - *first);
    *second = factors->beta2 * *second + factors->second_rate * gradient * gradient;
    float denominator = sqrtf(*second) / factors->root_correction + factors->epsilon;
    /* Padding has no gradient, and must stay zero even if epsilon is. */
    *master = *master * factors->decay - (*first == 0 ? 0 : factors->step * *first / denominator);
}

VL_INLINE bool vl_adamw_rounds(const vl_adamw *update)
{
    return update->master.dtype == VL_BF16 || update->first_moment.dtype == VL_BF16 ||
           update->second_moment.dtype == VL_BF16;
}

/* Rounds whichever of an element's three values are kept in bf16, from one draw. */
VL_INLINE void vl_adamw_round(const vl_adamw *update, int64_t element, float *master, float *first,
                              float *second)
{
    uint64_t noise = vl_random(update->rounding_key, (uint64_t)(update->first_element + element));
    if (update->master.dtype == VL_BF16)
        *master = vl_round_stochastically(*master, noise);
    if (update->first_moment.dtype == VL_BF16)
        *first = vl_round_stochastically(*first, noise >> 16);
    if (update->second_moment.dtype == VL_BF16)
        *second = vl_round_stochastically(*second, noise >> 32);
}

typedef struct {
    int frame, y, x;
} vl_patch_corner;

VL_INLINE vl_patch_corner vl_patch_corner_of(const vl_patching *patching, int row)
{
    int size = patching->patch_size, merge = patching->merge_size;
    int across = patching->width / size, per_frame = across * (patching->height / size);
    int square = row % per_frame / (merge * merge), within = row % (merge * merge);
    vl_patch_corner corner;
    corner.frame = row / per_frame * patching->temporal_patch_size;
    corner.y = (square / (across / merge) * merge + within / merge) * size;
    corner.x = (square % (across / merge) * merge + within % merge) * size;
    return corner;
}

VL_INLINE float vl_pixel_value(int level, float mean, float deviation)
{
    return ((float)level / 255 - mean) / deviation;
}

/* What a code of 1 stands for, so that the tensor's largest magnitude gets the largest code. The floor keeps
 * the product of two scales, and each one's inverse, finite and above zero. */
VL_INLINE float vl_fp8_scale(vl_dtype dtype, float largest)
{
    float scale = largest / (dtype == VL_F8_E4M3 ? 448.0f : 57344.0f);
    return scale < 0x1p-60f ? 0x1p-60f : scale;
}
