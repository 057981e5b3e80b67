/* What the kernels share. Every width is a multiple of 16. */
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
typedef int32_t integers __attribute__((vector_size(sizeof(vector))));
typedef float quad __attribute__((vector_size(4 * sizeof(float)), aligned(sizeof(float)), may_alias));

/* Volatile, or the compiler would load it again for each use. */
#define LOAD(address) (*(const volatile vector *)(address))
#define STORE(address) (*(vector *)(address))

INLINE quad folded(vector whole) {
    union { vector whole; quad parts[LANES / 4]; } view = {whole};
    quad sum = view.parts[0];
    EACH(part, LANES / 4 - 1) sum += view.parts[part + 1];
    return sum;
}

INLINE float total(vector whole) {
    quad parts = folded(whole);
    return parts[0] + parts[2] + (parts[1] + parts[3]);
}

INLINE float dot(const float *left, const float *right, long width) {
    vector sums = {0};
    for (long at = 0; at < width; at += LANES) sums += LOAD(left + at) * LOAD(right + at);
    return total(sums);
}

INLINE vector where(integers holds, vector then, vector otherwise) {
    return (vector)(((integers)then & holds) | ((integers)otherwise & ~holds));
}

INLINE vector larger(vector one, vector other) { return where(one > other, one, other); }

/* For x < 80. It is 2^n e^r with |r| <= ln(2) / 2, where eight terms of the series reach fp32's precision. */
INLINE vector exponential(vector x) {
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    vector shifted = x * 1.44269504f + 0x1.8p23f; /* which rounds, and leaves n in the last bits */
    vector whole = shifted - 0x1.8p23f, series = (vector){0} + 1.0f / 5040;
    vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f; /* the first product is exact */
    EACH(term, 7) series = series * r + terms[term];
    return (vector)((integers)(series * (vector)(((integers)shifted + 127) << 23)) & ~(x < -87.0f));
}
