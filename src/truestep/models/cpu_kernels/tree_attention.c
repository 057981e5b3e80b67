/* Attention over a prefix tree, forward and backward, in fp32. The token at q sees the token at k if k <= q < ends[k].
 *
 * A block is BLOCK of one key head's queries, token after token and within a token head after head. They lie in the
 * lanes of vectors, so that a softmax needs no sum across lanes. A block reads only the keys that some query of it sees.
 */
#include "vectors.h"

#define BLOCK (LANES == 16 ? 96 : 48)
#define VECTORS (BLOCK / LANES)
#define TILE_ROWS 6 /* of two vectors each. With three factors they fill AVX2's 16 registers */
#define KEYS_AT_ONCE 48 /* whose scores and values stay in the first cache */

typedef struct {
    const float *keys, *values; /* [heads, tokens, width] */
    const int32_t *ends;        /* [tokens] */
    long tokens, known, heads, group, width; /* the first `known` tokens have no queries */
    float scale;
} Tree;

typedef struct {
    long head, count;
    long places[BLOCK];                     /* of its queries, in a tensor of [queries, heads, group] */
    integers tokens[VECTORS];               /* of its queries */
    long runs, *firsts, *lengths;           /* the keys that it sees, in runs of up to KEYS_AT_ONCE */
} Block;

/* result [rows, columns], `stride` apart, = or += left [rows, length] x right [length, columns]. An entry of `left` lies
 * `down` from the one above it and `across` from the one before it. A tile at an edge repeats its last row or vector. */
static __attribute__((noinline, noclone)) void product(
    float *result, long stride, const float *left, long down, long across, const float *right, long rows, long columns,
    long length, int adds
) {
    for (long first = 0; first < rows; first += TILE_ROWS)
        for (long column = 0; column < columns; column += 2 * LANES) {
            vector sums[TILE_ROWS][2] = {0};
            long row[TILE_ROWS], above[TILE_ROWS], second = MIN(LANES, columns - column - LANES);
            EACH(r, TILE_ROWS) row[r] = MIN(first + r, rows - 1), above[r] = row[r] * down;
            if (adds) EACH(r, TILE_ROWS) EACH(v, 2) sums[r][v] = LOAD(result + row[r] * stride + column + v * second);
            const float *one = left, *other = right + column;
            for (long at = 0; at < length; at++, one += across, other += columns) {
                vector x = LOAD(other), y = LOAD(other + second);
                EACH(r, TILE_ROWS) sums[r][0] += x * one[above[r]], sums[r][1] += y * one[above[r]];
            }
            EACH(r, TILE_ROWS) EACH(v, 2) STORE(result + row[r] * stride + column + v * second) = sums[r][v];
        }
}

/* The last block repeats its last query. `room` has two numbers for each token. */
static void find_block(Block *block, const Tree *tree, long number, long head, long *room) {
    long first = number * BLOCK, queries = (tree->tokens - tree->known) * tree->group;
    *block = (Block){.head = head, .count = MIN(BLOCK, queries - first), .firsts = room, .lengths = room + tree->tokens};
    for (long lane = 0; lane < BLOCK; lane++) {
        long query = first + MIN(lane, block->count - 1), token = query / tree->group;
        block->places[lane] = (token * tree->heads + head) * tree->group + query % tree->group;
        block->tokens[lane / LANES][lane % LANES] = tree->known + token;
    }
    for (long key = 0, next = -1; key <= block->tokens[VECTORS - 1][LANES - 1]; key++) {
        if (tree->ends[key] <= block->tokens[0][0]) continue;
        if (key != next || block->lengths[block->runs - 1] == KEYS_AT_ONCE) {
            block->firsts[block->runs] = key;
            block->lengths[block->runs++] = 0;
        }
        block->lengths[block->runs - 1]++, next = key + 1;
    }
}

/* The block's part of [queries, heads, group, width], times `scale`: as [BLOCK, width], and as [width, BLOCK]. */
static void gather(float *rows, float *lanes, const float *source, const Block *block, long width, float scale) {
    for (long lane = 0; lane < BLOCK; lane++)
        for (long at = 0; at < width; at++)
            rows[lane * width + at] = lanes[at * BLOCK + lane] = source[block->places[lane] * width + at] * scale;
}

static void scatter(float *target, const float *rows, const Block *block, long width, const float *scales) {
    for (long lane = 0; lane < block->count; lane++)
        for (long at = 0; at < width; at += LANES)
            STORE(target + block->places[lane] * width + at) = LOAD(rows + lane * width + at) * scales[lane];
}

/* scores [length, BLOCK] of a run of keys. Those that a query does not see are -inf. */
static void score(float *scores, const Tree *tree, const Block *block, const float *lanes, long first, long length) {
    const float *keys = tree->keys + (block->head * tree->tokens + first) * tree->width;
    product(scores, BLOCK, keys, tree->width, 1, lanes, length, BLOCK, tree->width, 0);
    for (int32_t key = first; key < first + length; key++, scores += BLOCK)
        if (key > block->tokens[0][0] || tree->ends[key] <= block->tokens[VECTORS - 1][LANES - 1])
            for (long v = 0; v < VECTORS; v++) {
                integers sees = (key <= block->tokens[v]) & (block->tokens[v] < tree->ends[key]);
                STORE(scores + v * LANES) = where(sees, LOAD(scores + v * LANES), (vector){0} - INFINITY);
            }
}

/* outputs and queries are [queries, heads, group, width]. log_sums, of the softmax, are [queries, heads, group]. */
void attend_in_tree(
    float *outputs, float *log_sums, const float *queries, const Tree *tree, long *rooms, long threads
) {
    long width = tree->width, blocks = ((tree->tokens - tree->known) * tree->group + BLOCK - 1) / BLOCK;
#pragma omp parallel for collapse(2) num_threads(threads) schedule(dynamic)
    for (long head = 0; head < tree->heads; head++)
        for (long number = 0; number < blocks; number++) {
            float rows[BLOCK * width], lanes[width * BLOCK], scores[KEYS_AT_ONCE * BLOCK];
            float largest[BLOCK], sums[BLOCK] = {0}, factors[BLOCK];
            Block block;
            find_block(&block, tree, number, head, rooms + 2 * tree->tokens * omp_get_thread_num());
            gather(rows, lanes, queries, &block, width, tree->scale);
            memset(rows, 0, sizeof(rows));
            for (long lane = 0; lane < BLOCK; lane++) largest[lane] = -1e30f;

            for (long run = 0; run < block.runs; run++) {
                long first = block.firsts[run], length = block.lengths[run];
                score(scores, tree, &block, lanes, first, length);
                for (long at = 0; at < BLOCK; at += LANES) {
                    vector top = LOAD(largest + at), sum = {0};
                    for (long key = 0; key < length; key++) top = larger(LOAD(scores + key * BLOCK + at), top);
                    for (float *one = scores + at; one < scores + length * BLOCK; one += BLOCK)
                        sum += STORE(one) = exponential(LOAD(one) - top);
                    STORE(factors + at) = exponential(LOAD(largest + at) - top);
                    STORE(sums + at) = LOAD(sums + at) * LOAD(factors + at) + sum;
                    STORE(largest + at) = top;
                }
                for (long lane = 0; lane < BLOCK; lane++)
                    for (long at = 0; factors[lane] != 1 && at < width; at += LANES)
                        STORE(rows + lane * width + at) *= factors[lane];
                const float *values = tree->values + (head * tree->tokens + first) * width;
                product(rows, width, scores, 1, BLOCK, values, BLOCK, width, length, 1);
            }
            for (long lane = 0; lane < BLOCK; lane++) {
                log_sums[block.places[lane]] = largest[lane] + logf(sums[lane]);
                factors[lane] = 1 / sums[lane];
            }
            scatter(outputs, rows, &block, width, factors);
        }
}

/* A head's blocks are dealt to `parts`, each of which adds to its own [2, heads, tokens, width] in `to_keys_and_values`. */
void attend_in_tree_backward(
    float *to_queries, float *to_keys_and_values, const float *to_outputs, const float *outputs, const float *log_sums,
    const float *queries, const Tree *tree, long *rooms, long parts, long threads
) {
    long width = tree->width, blocks = ((tree->tokens - tree->known) * tree->group + BLOCK - 1) / BLOCK;
    long size = tree->heads * tree->tokens * width;
#pragma omp parallel for collapse(2) num_threads(threads) schedule(dynamic)
    for (long head = 0; head < tree->heads; head++)
        for (long part = 0; part < parts; part++)
            for (long number = part; number < blocks; number += parts) {
                float rows[BLOCK * width], lanes[width * BLOCK], to_rows[BLOCK * width], to_lanes[width * BLOCK];
                float result[BLOCK * width], weights[KEYS_AT_ONCE * BLOCK], to_scores[KEYS_AT_ONCE * BLOCK];
                float logs[BLOCK], means[BLOCK], scales[BLOCK];
                Block block;
                find_block(&block, tree, number, head, rooms + 2 * tree->tokens * omp_get_thread_num());
                gather(rows, lanes, queries, &block, width, tree->scale);
                gather(to_rows, to_lanes, to_outputs, &block, width, 1);
                memset(result, 0, sizeof(result));
                for (long lane = 0; lane < BLOCK; lane++) {
                    logs[lane] = log_sums[block.places[lane]], scales[lane] = tree->scale;
                    means[lane] = dot(to_rows + lane * width, outputs + block.places[lane] * width, width);
                }

                for (long run = 0; run < block.runs; run++) {
                    long length = block.lengths[run], start = (head * tree->tokens + block.firsts[run]) * width;
                    float *to_keys = to_keys_and_values + 2 * part * size + start, *to_values = to_keys + size;
                    score(weights, tree, &block, lanes, block.firsts[run], length);
                    product(to_scores, BLOCK, tree->values + start, width, 1, to_lanes, length, BLOCK, width, 0);
                    for (long key = 0; key < length * BLOCK; key += BLOCK)
                        EACH(v, VECTORS) {
                            long at = key + v * LANES;
                            STORE(weights + at) = exponential(LOAD(weights + at) - LOAD(logs + v * LANES));
                            STORE(to_scores + at) = LOAD(weights + at) * (LOAD(to_scores + at) - LOAD(means + v * LANES));
                        }
                    product(to_values, width, weights, BLOCK, 1, to_rows, length, width, block.count, 1);
                    product(to_keys, width, to_scores, BLOCK, 1, rows, length, width, block.count, 1);
                    product(result, width, to_scores, 1, BLOCK, tree->keys + start, BLOCK, width, length, 1);
                }
                scatter(to_queries, result, &block, width, scales);
            }
}
