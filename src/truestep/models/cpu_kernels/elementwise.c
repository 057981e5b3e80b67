/* RMSNorm and SwiGLU, forward and backward, in fp32: each in one pass, and with nothing kept but its inputs. */
#include "vectors.h"

#define WORTH_THREADS 32768 /* numbers */

INLINE float inverse_root_mean_square(const float *row, long width, float epsilon) {
    return 1 / sqrtf(dot(row, row, width) / width + epsilon);
}

void rms_norm(
    float *outputs, const float *inputs, const float *weight, float epsilon, long rows, long width, long threads
) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * width > WORTH_THREADS)
    for (long first = 0; first < rows * width; first += width) {
        float factor = inverse_root_mean_square(inputs + first, width, epsilon);
        for (long at = 0; at < width; at += LANES)
            STORE(outputs + first + at) = LOAD(weight + at) * (LOAD(inputs + first + at) * factor);
    }
}

/* Each thread adds to its own row of `to_weight`, [threads, width]. */
void rms_norm_backward(
    float *to_inputs, float *to_weight, const float *to_outputs, const float *inputs, const float *weight, float epsilon,
    long rows, long width, long threads
) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * width > WORTH_THREADS)
    for (long first = 0; first < rows * width; first += width) {
        float factor = inverse_root_mean_square(inputs + first, width, epsilon);
        vector along = {0};
        for (long at = 0; at < width; at += LANES) {
            vector to_own_weight = LOAD(to_outputs + first + at) * (LOAD(inputs + first + at) * factor);
            STORE(to_weight + omp_get_thread_num() * width + at) += to_own_weight;
            along += to_own_weight * LOAD(weight + at);
        }
        float share = total(along) * factor / width;
        for (long at = 0; at < width; at += LANES)
            STORE(to_inputs + first + at) =
                factor * (LOAD(to_outputs + first + at) * LOAD(weight + at) - LOAD(inputs + first + at) * share);
    }
}

INLINE vector sigmoid(vector x) {
    vector small = exponential(where(x > 0, -x, x));
    return where(x > 0, (vector){0} + 1, small) / (1 + small);
}

void swiglu(float *outputs, const float *gate, const float *up, long count, long threads) {
#pragma omp parallel for num_threads(threads) schedule(static) if (count > WORTH_THREADS)
    for (long at = 0; at < count; at += LANES)
        STORE(outputs + at) = LOAD(gate + at) * sigmoid(LOAD(gate + at)) * LOAD(up + at);
}

void swiglu_backward(
    float *to_gate, float *to_up, const float *to_outputs, const float *gate, const float *up, long count, long threads
) {
#pragma omp parallel for num_threads(threads) schedule(static) if (count > WORTH_THREADS)
    for (long at = 0; at < count; at += LANES) {
        vector x = LOAD(gate + at), open = sigmoid(x), passed = LOAD(to_outputs + at) * open;
        STORE(to_up + at) = passed * x;
        STORE(to_gate + at) = passed * LOAD(up + at) * (1 + x * (1 - open));
    }
}
