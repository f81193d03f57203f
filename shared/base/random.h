/* Counter-based random numbers: a value is a pure function of a key and a counter, so it does not
 * depend on threads, hosts or what was drawn before. Resumed runs rely on these exact values. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define VL_INLINE static inline __host__ __device__
#else
#define VL_INLINE static inline
#endif

#define VL_RANDOM_STEP UINT64_C(0x9e3779b97f4a7c15)
#define VL_RANDOM_FIRST_FACTOR UINT64_C(0xbf58476d1ce4e5b9)
#define VL_RANDOM_SECOND_FACTOR UINT64_C(0x94d049bb133111eb)

/* SplitMix64's output at place `counter` of the stream `key`. The result serves as a key too:
 * vl_random(vl_random(seed, epoch), record). */
VL_INLINE uint64_t vl_random(uint64_t key, uint64_t counter)
{
    uint64_t bits = key + (counter + 1) * VL_RANDOM_STEP;
    bits = (bits ^ (bits >> 30)) * VL_RANDOM_FIRST_FACTOR;
    bits = (bits ^ (bits >> 27)) * VL_RANDOM_SECOND_FACTOR;
    return bits ^ (bits >> 31);
}

/* In [0, 1). */
VL_INLINE double vl_random_unit(uint64_t key, uint64_t counter)
{
    return (double)(vl_random(key, counter) >> 11) * 0x1p-53;
}

/* In [0, bound). */
VL_INLINE uint64_t vl_random_below(uint64_t key, uint64_t counter, uint64_t bound)
{
    return vl_random(key, counter) % bound;
}
