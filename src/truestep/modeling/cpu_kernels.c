/* The products of a decoding step on a CPU, in fp32. `cpu_kernels.py` builds this and checks the arguments.
 *
 * With so few rows, reading the weights and the cache from memory takes about as long as multiplying by them. MKL and
 * oneDNN do one and then the other. These fetch what comes next while they multiply.
 *
 * Every width is a multiple of 16. A tile at an edge repeats its last row or column, and writes that result again.
 */
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

/* A tile's 12 sums, 3 left factors and 1 right factor fill AVX2's 16 registers. */
#define ROWS 3
#define COLUMNS 4
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
typedef float quad __attribute__((vector_size(4 * sizeof(float)), aligned(sizeof(float)), may_alias));

/* Volatile, or the compiler would load it again for each use. */
#define LOAD(address) (*(const volatile vector *)(address))
/* The address may lie past the end of an array, as a prefetch never faults. */
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)

INLINE quad folded(vector whole) {
    union { vector whole; quad parts[LANES / 4]; } view = {whole};
    quad sum = view.parts[0];
    EACH(part, LANES / 4 - 1) sum += view.parts[part + 1];
    return sum;
}

INLINE quad total_of_each(const vector sums[COLUMNS]) {
    quad a = folded(sums[0]), b = folded(sums[1]), c = folded(sums[2]), d = folded(sums[3]);
    quad ab = (quad){a[0], b[0], a[1], b[1]} + (quad){a[2], b[2], a[3], b[3]};
    quad cd = (quad){c[0], d[0], c[1], d[1]} + (quad){c[2], d[2], c[3], d[3]};
    return (quad){ab[0], ab[1], cd[0], cd[1]} + (quad){ab[2], ab[3], cd[2], cd[3]};
}

/* result [rows, columns], `stride` apart = left [rows, width] x right [columns, width]^T, for at most 4 columns. */
INLINE void dot_products(
    float *result, long stride, const float *left, long rows, const float *right, long columns, long width
) {
    long tiles = (rows + ROWS - 1) / ROWS, fetched_per_turn = (COLUMNS * sizeof(vector) + tiles - 1) / tiles;
    uintptr_t ahead = (uintptr_t)right + sizeof(float) * (COLUMNS * width + 1024);
    for (long row = 0; row < rows; row += ROWS) {
        vector sums[ROWS][COLUMNS] = {0}, x[ROWS];
        for (long at = 0; at < width; at += LANES, ahead += fetched_per_turn) {
            PREFETCH(ahead);
            if (tiles == 1) PREFETCH(ahead + 64);
            EACH(r, ROWS) x[r] = LOAD(left + MIN(row + r, rows - 1) * width + at);
            EACH(c, COLUMNS) {
                vector y = LOAD(right + MIN(c, columns - 1) * width + at);
                EACH(r, ROWS) sums[r][c] += x[r] * y;
            }
        }
        EACH(r, ROWS) {
            float *line = result + MIN(row + r, rows - 1) * stride;
            quad totals = total_of_each(sums[r]);
            if (columns >= COLUMNS) *(quad *)line = totals;
            else EACH(c, COLUMNS) line[MIN(c, columns - 1)] = totals[c];
        }
    }
}

/* result [rows, width] += left [rows, length], `stride` apart, x right [length, width], for at most 3 rows. */
INLINE void add_weighted(
    float *result, const float *left, long stride, long rows, const float *right, long length, long width
) {
    for (long first = 0; first < width; first += COLUMNS * LANES) {
        vector sums[ROWS][COLUMNS];
        long row[ROWS], at[COLUMNS];
        EACH(r, ROWS) row[r] = MIN(r, rows - 1);
        EACH(c, COLUMNS) at[c] = MIN(first + c * LANES, width - LANES);
        EACH(r, ROWS) EACH(c, COLUMNS) sums[r][c] = LOAD(result + row[r] * width + at[c]);
        for (long token = 0; token < length; token++) {
            EACH(c, COLUMNS) {
                PREFETCH((uintptr_t)(right + token * width) + 4096 + 64 * c);
                vector y = LOAD(right + token * width + at[c]);
                EACH(r, ROWS) sums[r][c] += left[row[r] * stride + token] * y;
            }
        }
        EACH(r, ROWS) EACH(c, COLUMNS) *(vector *)(result + row[r] * width + at[c]) = sums[r][c];
    }
}

/* result [rows, outputs] = inputs [rows, width] x weight [outputs, width]^T. `outputs` is a multiple of 4. */
void linear(float *result, const float *inputs, const float *weight, long rows, long outputs, long width, long threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long output = 0; output < outputs; output += COLUMNS)
        dot_products(result + output, outputs, inputs, rows, weight + output * width, COLUMNS, width);
}

/* In both of these, row r attends to the first reads[r][1] tokens of cache[reads[r][0]]. The cache is
 * [slots, heads, capacity, width], and scores are [rows, heads, group, stride]. Rows are the inner loop, so that a
 * prompt's part of the cache comes from memory once. */
#define OF_ATTENTION \
    const float *cache, const int64_t (*reads)[2], long rows, long heads, long group, long width, long capacity, \
    long stride, long threads

void score_keys(float *scores, const float *queries, OF_ATTENTION) {
#pragma omp parallel for collapse(2) num_threads(threads) schedule(static)
    for (long head = 0; head < heads; head++)
        for (long row = 0; row < rows; row++) {
            long first = (row * heads + head) * group, length = reads[row][1];
            const float *keys = cache + (reads[row][0] * heads + head) * capacity * width;
            for (long token = 0; token < length; token += COLUMNS)
                dot_products(scores + first * stride + token, stride, queries + first * width, group,
                             keys + token * width, length - token, width);
        }
}

void add_values(float *outputs, const float *scores, OF_ATTENTION) {
#pragma omp parallel for collapse(2) num_threads(threads) schedule(static)
    for (long head = 0; head < heads; head++)
        for (long row = 0; row < rows; row++) {
            const float *values = cache + (reads[row][0] * heads + head) * capacity * width;
            for (long query = 0; query < group; query += ROWS) {
                long first = (row * heads + head) * group + query;
                add_weighted(outputs + first * width, scores + first * stride, stride, group - query, values,
                             reads[row][1], width);
            }
        }
}
