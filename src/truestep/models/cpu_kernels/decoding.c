/* The products and the attention of a decoding step on a CPU, in fp32.
 *
 * With so few rows, reading the weights and the cache from memory takes about as long as multiplying by them. MKL and
 * oneDNN do one and then the other. These fetch what comes next, from `ahead` on, while they multiply.
 *
 * Every width is a multiple of 16. A tile at an edge repeats its last row or column, so that it reads nothing beyond.
 */
#include "vectors.h"

/* A tile's 12 sums, 3 left factors and 1 right factor fill AVX2's 16 registers. */
#define ROWS 3
#define COLUMNS 4
/* More rows of a weight that is 1,024 wide would evict each other from an 8-way cache. AVX2 has registers for 6. */
#define LANE_COLUMNS (LANES == 16 ? 8 : 6)
#define ADAPTED_AT_ONCE 12 /* neighbouring rows of one adapter, that a thread takes */
/* The address may lie past the end of an array, as a prefetch never faults. */
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)

INLINE quad total_of_each(const vector sums[COLUMNS]) {
    quad a = folded(sums[0]), b = folded(sums[1]), c = folded(sums[2]), d = folded(sums[3]);
    quad ab = (quad){a[0], b[0], a[1], b[1]} + (quad){a[2], b[2], a[3], b[3]};
    quad cd = (quad){c[0], d[0], c[1], d[1]} + (quad){c[2], d[2], c[3], d[3]};
    return (quad){ab[0], ab[1], cd[0], cd[1]} + (quad){ab[2], ab[3], cd[2], cd[3]};
}

/* result [rows, columns], `stride` apart = left [rows, width] x right [columns, width]^T, for at most 4 columns. */
INLINE void dot_products(
    float *result, long stride, const float *left, long rows, const float *right, long columns, long width,
    uintptr_t ahead
) {
    long tiles = (rows + ROWS - 1) / ROWS, fetched_per_turn = (COLUMNS * sizeof(vector) + tiles - 1) / tiles;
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
    float *result, const float *left, long stride, long rows, const float *right, long length, long width,
    uintptr_t ahead
) {
    for (long first = 0; first < width; first += COLUMNS * LANES) {
        vector sums[ROWS][COLUMNS];
        long row[ROWS], at[COLUMNS];
        EACH(r, ROWS) row[r] = MIN(r, rows - 1);
        EACH(c, COLUMNS) at[c] = MIN(first + c * LANES, width - LANES);
        EACH(r, ROWS) EACH(c, COLUMNS) sums[r][c] = LOAD(result + row[r] * width + at[c]);
        for (long token = 0; token < length; token++) {
            EACH(c, COLUMNS) {
                if (c * LANES % 16 == 0) PREFETCH(ahead + sizeof(float) * (token * width + at[c]));
                vector y = LOAD(right + token * width + at[c]);
                EACH(r, ROWS) sums[r][c] += left[row[r] * stride + token] * y;
            }
        }
        EACH(r, ROWS) EACH(c, COLUMNS) *(vector *)(result + row[r] * width + at[c]) = sums[r][c];
    }
}

/* result [rows, columns], `stride` apart = lanes [blocks, width] x weight [columns, width]^T. A lane is a row's. */
INLINE void lane_products(
    float *result, long stride, const vector *lanes, long rows, int blocks, const float *weight, long width,
    uintptr_t ahead, long fetched_per_turn
) {
    vector sums[2][LANE_COLUMNS] = {0}, totals[2][LANE_COLUMNS];
    for (long at = 0; at < width; at++, ahead += fetched_per_turn) {
        PREFETCH(ahead);
        EACH(c, LANE_COLUMNS) EACH(b, blocks) sums[b][c] += lanes[b * width + at] * weight[c * width + at];
    }
    EACH(c, LANE_COLUMNS) EACH(b, blocks) totals[b][c] = sums[b][c]; /* indexed by row, sums would leave the registers */
    for (long row = 0; row < MIN(rows, blocks * LANES); row++)
        EACH(c, LANE_COLUMNS) result[row * stride + c] = totals[row / LANES][c][row % LANES];
}

/* `linear` with no sums across lanes, which are dear. Returns 0, and does nothing, without memory. */
static int linear_in_lanes(
    float *result, const float *inputs, const float *weight, long rows, long outputs, long width, long threads
) {
    long blocks = (rows + LANES - 1) / LANES, tiles = (blocks + 1) / 2;
    long fetched_per_turn = (LANE_COLUMNS * sizeof(float) + tiles - 1) / tiles;
    vector *lanes = aligned_alloc(sizeof(vector), blocks * width * sizeof(vector));
    if (!lanes) return 0;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (long at = 0; at < width; at += 16)
            for (long row = 0; row < blocks * LANES; row++)
                EACH(i, 16) ((float *)(lanes + row / LANES * width + at + i))[row % LANES] =
                    inputs[MIN(row, rows - 1) * width + at + i];
#pragma omp for schedule(static)
        for (long wanted = 0; wanted < outputs; wanted += LANE_COLUMNS) {
            long output = MIN(wanted, outputs - LANE_COLUMNS);
            const float *right = weight + output * width;
            uintptr_t ahead = (uintptr_t)right + sizeof(float) * (LANE_COLUMNS * width + 256);
            for (long row = 0; row < rows; row += 2 * LANES, ahead += fetched_per_turn * width) {
                float *corner = result + row * outputs + output;
                const vector *left = lanes + row / LANES * width;
                if (rows - row > LANES) /* a constant count of blocks lets the loops unroll */
                    lane_products(corner, outputs, left, rows - row, 2, right, width, ahead, fetched_per_turn);
                else
                    lane_products(corner, outputs, left, rows - row, 1, right, width, ahead, fetched_per_turn);
            }
        }
    }
    free(lanes);
    return 1;
}

/* result [rows, outputs] = inputs [rows, width] x weight [outputs, width]^T. `outputs` is a multiple of 4. */
void linear(float *result, const float *inputs, const float *weight, long rows, long outputs, long width, long threads) {
    long idle_lanes = (LANES - rows % LANES) % LANES;
    int fills_lanes = rows > 12 && outputs >= LANE_COLUMNS && (LANES == 16 || (LANES == 8 && idle_lanes <= rows / 7));
    if (fills_lanes && linear_in_lanes(result, inputs, weight, rows, outputs, width, threads)) return;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long output = 0; output < outputs; output += COLUMNS)
        dot_products(result + output, outputs, inputs, rows, weight + output * width, COLUMNS, width,
                     (uintptr_t)weight + sizeof(float) * ((output + COLUMNS) * width + 1024));
}

/* result [rows, outputs] += inputs [rows, width] x down [rank, width]^T x up [rank, outputs], by each row's adapter.
 * `adapters` has a slot and a rank for each row. `down` and `up` hold `most_rank` lines for each slot. */
void adapt(
    float *result, const float *inputs, const float *down, const float *up, const int64_t *adapters, long rows,
    long outputs, long width, long most_rank, long threads
) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long first = 0; first < rows; first++) {
        long slot = adapters[2 * first], rank = adapters[2 * first + 1], count = 1;
        if (!rank || (first % ADAPTED_AT_ONCE && adapters[2 * first - 2] == slot)) continue;
        for (long at = first + 1; at < rows && at % ADAPTED_AT_ONCE && adapters[2 * at] == slot; at++) count++;
        const float *own_down = down + slot * most_rank * width, *own_up = up + slot * most_rank * outputs;
        float narrow[count * rank];
        for (long line = 0; line < rank; line += COLUMNS)
            dot_products(narrow + line, rank, inputs + first * width, count, own_down + line * width,
                         MIN(COLUMNS, rank - line), width,
                         (uintptr_t)own_down + sizeof(float) * (line + COLUMNS) * width);
        for (long row = 0; row < count; row += ROWS)
            add_weighted(result + (first + row) * outputs, narrow + row * rank, rank, MIN(ROWS, count - row), own_up,
                         rank, outputs, (uintptr_t)own_up + 2 * COLUMNS * sizeof(vector));
    }
}

/* In place. The line has room up to the next multiple of LANES. */
INLINE void softmax(float *line, long length, float scale) {
    for (long at = length; at % LANES; at++) line[at] = -INFINITY;
    vector largest = LOAD(line), sums = {0};
    for (long at = 0; at < length; at += LANES) largest = larger(LOAD(line + at), largest);
    float top = largest[0];
    EACH(lane, LANES) top = MAX(top, largest[lane]);
    for (long at = 0; at < length; at += LANES)
        sums += *(vector *)(line + at) = exponential((LOAD(line + at) - top) * scale);
    for (long at = 0; at < length; at += LANES) *(vector *)(line + at) *= 1 / total(sums);
}

/* How many of a line's tokens, from `token` to `stop`, lie on pages side by side. */
INLINE long run_length(const int32_t *line, long token, long stop) {
    long length = 1;
    while (token + length < stop && line[token + length] == line[token] + length) length++;
    return length;
}

/* Stores each row's key and value [rows, heads, width] in the pools [heads, pages, width]. Then adds to `outputs` what its
 * queries, both [rows, heads, group, width], read from its last `window` tokens. Each of `places` [rows, columns] begins
 * with a line of `table` [lines, longest], which lists the row's pages, and the row's length so far. `scratch` is
 * [threads, group, stride]. Rows are the inner loop, so that a prompt's pages come from memory once. */
void attend(
    float *outputs, const float *queries, const float *new_keys, const float *new_values, float *scratch,
    float *key_pool, float *value_pool, const int32_t *table, const int64_t *places, float scale, long rows,
    long columns, long heads, long group, long width, long pages, long longest, long window, long stride, long threads
) {
#pragma omp parallel for collapse(2) num_threads(threads) schedule(static)
    for (long head = 0; head < heads; head++)
        for (long row = 0; row < rows; row++) {
            const int32_t *line = table + places[row * columns] * longest;
            const int32_t *next = table + places[MIN(row + 1, rows - 1) * columns] * longest; /* fetched meanwhile */
            long stop = places[row * columns + 1] + 1, start = MAX(0, stop - window), at = (row * heads + head) * width;
            float *keys = key_pool + head * pages * width, *values = value_pool + head * pages * width;
            memcpy(keys + line[stop - 1] * width, new_keys + at, width * sizeof(float));
            memcpy(values + line[stop - 1] * width, new_values + at, width * sizeof(float));

            float *scores = scratch + omp_get_thread_num() * group * stride;
            for (long first = start, length; first < stop; first += length) {
                length = run_length(line, first, stop);
                for (long token = 0, page = line[first]; token < length; token += COLUMNS, page += COLUMNS)
                    dot_products(scores + first - start + token, stride, queries + at * group, group,
                                 keys + page * width, length - token, width, (uintptr_t)(values + page * width));
            }
            for (long query = 0; query < group; query++) softmax(scores + query * stride, stop - start, scale);
            for (long first = start, length; first < stop; first += length) {
                length = run_length(line, first, stop);
                for (long query = 0; query < group; query += ROWS)
                    add_weighted(outputs + at * group + query * width, scores + query * stride + first - start, stride,
                                 group - query, values + line[first] * width, length, width,
                                 (uintptr_t)(keys + next[first] * width));
            }
        }
}
