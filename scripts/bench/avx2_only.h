/* Hides AVX-512 from the resize, so that a CPU that has it can time the AVX2 code:
 *   make prep BUILD=build/avx2 CPPFLAGS='-include scripts/bench/avx2_only.h' */
#define __builtin_cpu_supports(feature) (__builtin_strcmp(feature, "avx2") == 0)
