// The two loops that decoding on a CPU spends its time in. kernels.py compiles this for the machine that it runs on.
// All sums are float32, all arrays are contiguous, and the threads are those of torch's OpenMP pool.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A tile is some rows of the input times one panel of the weight. Its sums must fit in the vector registers, beside
// a row of the panel, one input and the mask that unpacks it. AVX has 16, and one sum too many halves the speed.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 8, VECTORS = 3 };
#elif defined(__AVX__)
enum { LANES = 8, TILE_ROWS = 5, VECTORS = 2 };
#else
enum { LANES = 4, TILE_ROWS = 4, VECTORS = 3 };
#endif
enum { PANEL = VECTORS * LANES };
enum { BLOCK_ROWS = 96 };  // of the input, which stay in the cache while the weight streams by
const int panel_width = PANEL;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Shaped (panels, depth, PANEL). A word is one float32, or, if `paired`, the bfloat16s of two successive inputs.
typedef struct {
    const Words *words;
    int64_t panels, depth, paired;
    int64_t rounds;  // whether the input is rounded to bfloat16 too, which doubles the speed. It needs `paired`.
} Matrix;

#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX512BF16__)
#include <immintrin.h>
const int has_bfloat16 = 1;

// Add the products of a pair of inputs with each lane's pair of weights.
INLINE Floats add_pairs(Floats sums, Words weights, const float *pair) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)_mm512_set1_ps(*pair));
}

// Round an even number of values to bfloat16, two to a word.
INLINE void round_pairs(const float *x, int64_t count, float *pairs) {
    for (int64_t done = 0; done < count; done += LANES) {
        __mmask16 used = count - done < LANES ? (1 << (count - done)) - 1 : 0xFFFF;
        __m256bh rounded = _mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(used, x + done));
        _mm256_mask_storeu_epi16(pairs + done / 2, used, (__m256i)rounded);
    }
}
#else
const int has_bfloat16 = 0;
#define add_pairs(sums, weights, pair) sums
#define round_pairs(x, count, pairs)
#endif

INLINE void prefetch(const void *start, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)start + line, 0, 2);
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    Floats sums = {0};
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES) sums += *(const Floats *)(a + done) * *(const Floats *)(b + done);
    float __attribute__((vector_size(16), may_alias)) *quads = (void *)&sums, quad = quads[0];
    for (int n = 1; n < LANES / 4; n++) quad += quads[n];
    float sum = (quad[0] + quad[2]) + (quad[1] + quad[3]);
    for (; done < count; done++) sum += a[done] * b[done];
    return sum;
}

// Inlining makes `paired`, `rounds` and `rows` constants, which keeps the sums in registers.
INLINE void add_tile(const Matrix *m, const Words *w, const float *x, float *out, const char *next, int step,
                     int paired, int rounds, int rows) {
    int64_t inputs = m->depth << paired;
    Floats sums[TILE_ROWS][VECTORS], weights[VECTORS];
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS; v++) sums[r][v] = (Floats){0};
    for (const Words *end = w + VECTORS * m->depth; w < end; w += VECTORS, next += step) {
        prefetch(next, 4 * PANEL);
#pragma GCC unroll 2
        for (int half = 0; half <= paired; half++, x++) {
            for (int v = 0; v < VECTORS; v++)
                weights[v] = half ? (Floats)(w[v] & 0xFFFF0000) : (Floats)(w[v] << 16 * paired);
#pragma GCC unroll 8
            for (int r = 0; r < rows; r++)
                for (int v = 0; v < VECTORS; v++)
                    if (rounds) sums[r][v] = add_pairs(sums[r][v], w[v], x + r * inputs);
                    else sums[r][v] += weights[v] * x[r * inputs];
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS; v++) ((Floats *)(out + r * m->panels * PANEL))[v] += sums[r][v];
}

// Set `out` to x times the matrix, or add that. A thread fetches its next panel while it works on one.
static void multiply(const Matrix *m, const float *x, int64_t rows, float *out, int adds) {
    int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, step = (4 * PANEL + tiles - 1) / tiles;
#pragma omp for schedule(static)
    for (int64_t panel = 0; panel < m->panels; panel++) {
        const Words *w = m->words + VECTORS * m->depth * panel;
        for (int tile = 0; tile < tiles; tile++) {
            int64_t first = rows * tile / tiles, count = rows * (tile + 1) / tiles - first;
            const char *next = (const char *)(w + VECTORS * m->depth) + tile * m->depth * step;
            const float *from = x + first * (m->depth << (m->paired && !m->rounds));
            float *to = out + (first * m->panels + panel) * PANEL;
            for (int r = 0; r < count && !adds; r++) memset(to + r * m->panels * PANEL, 0, 4 * PANEL);
#define ADD(paired, rounds, n) add_tile(m, w, from, to, next, step, paired, rounds, n)
#define TILE(n) \
    if (n <= TILE_ROWS && count == n) has_bfloat16 && m->rounds ? ADD(0, 1, n) : m->paired ? ADD(1, 0, n) : ADD(0, 0, n)
            TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6); TILE(7); TILE(8);
        }
    }
}

// out = x times `base`, plus x times `down` times `up`. `down` is a plain (rank, inputs) array, and the rank may be 0.
void linear(const Matrix *base, const float *down, const Matrix *up, const float *x, int64_t rows, float *out,
            int threads) {
    int64_t inputs = base->depth << base->paired, rank = up->depth << up->paired, outputs = base->panels * PANEL;
    float *low = malloc(BLOCK_ROWS * (rank + base->depth) * sizeof(float)), *pairs = low + BLOCK_ROWS * rank;
#pragma omp parallel num_threads(threads) firstprivate(x, rows, out)
    for (; rows > 0; rows -= BLOCK_ROWS, x += BLOCK_ROWS * inputs, out += BLOCK_ROWS * outputs) {
        int64_t count = rows < BLOCK_ROWS ? rows : BLOCK_ROWS;
        if (base->rounds) {
#pragma omp for
            for (int64_t r = 0; r < count; r++) round_pairs(x + r * inputs, inputs, pairs + r * base->depth);
        }
#pragma omp for nowait
        for (int64_t k = 0; k < rank; k++)
            for (int64_t r = 0; r < count; r++) low[r * rank + k] = dot(x + r * inputs, down + k * inputs, inputs);
        multiply(base, base->rounds ? pairs : x, count, out, 0);
        if (rank) multiply(up, low, count, out, 1);
    }
    free(low);
}

// Some heads' weights, times a (depth, width) matrix, are to be added to `out`.
typedef struct {
    const float *weights, *matrix;
    float *out;
    int64_t depth, width, weights_stride, out_stride;
} Product;

INLINE void add_block(Product p, int64_t head, int64_t column, int heads, int vectors) {
    Floats sums[3][4] = {0};
    for (int64_t k = 0; k < p.depth; k++)
        for (int v = 0; v < vectors; v++) {
            Floats row = ((const Floats *)(p.matrix + k * p.width + column))[v];
            for (int h = 0; h < heads; h++) sums[h][v] += p.weights[(head + h) * p.weights_stride + k] * row;
        }
    for (int h = 0; h < heads; h++)
        for (int v = 0; v < vectors; v++) ((Floats *)(p.out + (head + h) * p.out_stride + column))[v] += sums[h][v];
}

INLINE void add_heads(Product p, int64_t head, int heads) {
    int64_t column = 0;
    for (; column + 4 * LANES <= p.width; column += 4 * LANES) add_block(p, head, column, heads, 4);
    for (; column + LANES <= p.width; column += LANES) add_block(p, head, column, heads, 1);
    for (; column < p.width; column++)
        for (int64_t h = head; h < head + heads; h++)
            for (int64_t k = 0, at = h * p.out_stride + column; k < p.depth; k++)
                p.out[at] += p.weights[h * p.weights_stride + k] * p.matrix[k * p.width + column];
}

static void add_product(Product p, int64_t heads) {
    int64_t head = 0;
    for (; head + 3 <= heads; head += 3) add_heads(p, head, 3);
    for (; head < heads; head++) add_heads(p, head, 1);
}

// e^x for x <= 0, as 2^n times a Taylor series. Below e^-60 it gives 0, which keeps slow subnormal numbers out.
INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
    Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    Floats series = r * (1.f / 720) + 1.f / 120;
    series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * series))));
    return (Floats)((Words)(series * (Floats)(((Words)shifted + 127) << 23)) & ~(Words)(x < -60));
}

static void softmax(Floats *scores, int64_t vectors) {
    Floats tops = scores[0], sums = {0};
    for (int64_t v = 1; v < vectors; v++) {
        Words larger = (Words)(scores[v] > tops);
        tops = (Floats)(((Words)scores[v] & larger) | ((Words)tops & ~larger));
    }
    float top = tops[0], sum = 0;
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t v = 0; v < vectors; v++) sums += scores[v] = exponential(scores[v] - top);
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (int64_t v = 0; v < vectors; v++) scores[v] *= 1 / sum;
}

// One token's attention for each stream: one kv head of one row, with its `heads` query heads. See cache.py.
void attend(const float *queries, const float *shared_keys, const float *shared_values, const float *shared_mask,
            const float *own_keys, const float *own_values, const float *own_mask, const int64_t *sources, float *out,
            int64_t streams, int64_t heads, int64_t dim, int64_t shared, int64_t own, int64_t capacity, float scale,
            int threads) {
#pragma omp parallel num_threads(threads)
    {
        int64_t length = (shared + own + LANES - 1) / LANES * LANES;
        float *scores = malloc(heads * length * sizeof(float));
#pragma omp for schedule(static)
        for (int64_t stream = 0; stream < streams; stream++) {
            int64_t group = sources[stream] * shared * dim, row = stream * capacity * dim;
            const float *query = queries + stream * heads * dim;
            float *result = memset(out + stream * heads * dim, 0, heads * dim * sizeof(float));
            for (int64_t h = 0; h < heads; h++) {
                memcpy(scores + h * length, shared_mask + stream * shared, shared * sizeof(float));
                for (int64_t n = shared + own; n < length; n++) scores[h * length + n] = -INFINITY;
            }
            for (int64_t n = 0; n < own; n++) {
                const float *key = own_keys + row + n * dim, mask = own_mask[stream * own + n];
                prefetch(key + 8 * dim, 4 * dim), prefetch(own_values + row + n * dim, 4 * dim);
                for (int64_t h = 0; h < heads; h++)
                    scores[h * length + shared + n] = mask + scale * dot(query + h * dim, key, dim);
            }
            add_product((Product){query, shared_keys + group, scores, dim, shared, dim, length}, heads);
            for (int64_t h = 0; h < heads; h++) softmax((Floats *)(scores + h * length), length / LANES);
            add_product((Product){scores, shared_values + group, result, shared, dim, length, dim}, heads);
            add_product((Product){scores + shared, own_values + row, result, own, dim, length, dim}, heads);
        }
        free(scores);
    }
}
