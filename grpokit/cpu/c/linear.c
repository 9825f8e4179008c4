// A linear layer with its adapter. The weight is first laid out in panels, which are then read straight through.

#include "vectors.h"

// A tile is some rows of the input times one panel of the weight. Its sums must fit in the vector registers, beside
// a row of the panel, one input and the mask that unpacks it. AVX has 16, and one sum too many halves the speed.
enum { TILE_ROWS = LANES == 16 ? 8 : LANES == 8 ? 5 : 4, VECTORS = LANES == 8 ? 2 : 3, PANEL = VECTORS * LANES };
enum { BLOCK_ROWS = 128 };  // of the input, which stay in the cache while the weight streams by
enum { PART_ROWS = 24 };  // of the input, which are rounded and then multiplied by `down` from the cache
const int panel_width = PANEL, lanes = LANES;

// A matrix as torch holds it. Its values are float32, or bfloat16 if `is_bfloat16`.
typedef struct {
    const void *data;
    int64_t rows, columns, row_step, column_step, is_bfloat16;
} Matrix;

// A layer whose matrix is weight + up times down.
typedef struct {
    // Shaped (panels, depth, PANEL). A word is one float32, or, if `paired`, the bfloat16s of two successive inputs.
    uint32_t *weight;
    uint32_t *up;  // (panels, rank, PANEL)
    float *down;  // (inputs, rank), with columns of zeros that fill the last vector
    int64_t inputs, outputs, rank, paired;
    int64_t rounds;  // whether the input is rounded to bfloat16 too, which doubles the speed. It needs `paired`.
} Layer;

INLINE int64_t depth_of(const Layer *layer) { return parts_of(layer->inputs, 1 + layer->paired); }
INLINE int64_t low_width(const Layer *layer) { return LANES * parts_of(layer->rank, LANES); }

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

// Turn a square of words, one vector for each row, about its diagonal.
INLINE void transpose(Words *square) {
    Words low, high;
    for (int lane = 0; lane < LANES; lane++) low[lane] = lane / 2 + lane % 2 * LANES;
    high = low + LANES / 2;
#pragma GCC unroll 4
    for (int size = 1; size < LANES; size *= 2) {
        Words mixed[LANES];
        for (int n = 0; n < LANES / 2; n++) {
            mixed[2 * n] = __builtin_shuffle(square[n], square[n + LANES / 2], low);
            mixed[2 * n + 1] = __builtin_shuffle(square[n], square[n + LANES / 2], high);
        }
        for (int n = 0; n < LANES; n++) square[n] = mixed[n];
    }
}

INLINE Words widened(const void *values) {
    typedef uint16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    return __builtin_convertvector(*(const Shorts *)values, Words);
}

// Return a value's bits as a float32 has them, or 0 outside the matrix.
INLINE uint32_t bits_at(const Matrix *m, int64_t row, int64_t column) {
    int64_t at = row * m->row_step + column * m->column_step;
    if (row >= m->rows) return 0;
    return m->is_bfloat16 ? (uint32_t)((const uint16_t *)m->data)[at] << 16 : ((const uint32_t *)m->data)[at];
}

// Write a square of LANES words from each of LANES rows into `out`, with each row as a column.
INLINE void pack_square(const Matrix *m, int64_t paired, int64_t row, int64_t word, uint32_t *out, int64_t out_step) {
    int64_t size = m->is_bfloat16 ? 2 : 4, words = least(LANES, (m->columns >> paired) - word);
    const char *data = (const char *)m->data + size * (row * m->row_step + (word << paired) * m->column_step);
    int is_whole = row + LANES <= m->rows && words == LANES && paired == m->is_bfloat16;
    Words square[LANES];
    if (is_whole && m->column_step == 1) {
        for (int n = 0; n < LANES; n++) square[n] = *(const Words *)(data + size * n * m->row_step);
        transpose(square);
        for (int n = 0; n < LANES; n++) *(Words *)(out + n * out_step) = square[n];
    } else if (is_whole && m->row_step == 1) {
        for (int n = 0; n < LANES; n++, data += 4 * m->column_step)
            if (paired) *(Words *)(out + n * out_step) = widened(data) | widened(data + 2 * m->column_step) << 16;
            else *(Words *)(out + n * out_step) = *(const Words *)data;
    } else {
        for (int64_t n = 0, column = word << paired; n < words; n++, column += 1 + paired)
            for (int64_t r = 0; r < LANES; r++)
                out[n * out_step + r] = paired ? bits_at(m, row + r, column) >> 16 | bits_at(m, row + r, column + 1)
                                               : bits_at(m, row + r, column);
    }
}

// Lay a matrix out in panels that are `width` rows wide. The threads read it in its own order, a strip at a time.
static void pack_matrix(const Matrix *m, int64_t paired, uint32_t *out, int64_t width) {
    int64_t depth = m->columns >> paired, rows = m->rows ? width * parts_of(m->rows, width) : 0;
    int is_transposed = m->row_step < m->column_step;
    int64_t strips = is_transposed ? depth : rows, length = is_transposed ? rows : depth;
    int64_t strip_step = is_transposed ? 4 * m->column_step : (m->is_bfloat16 ? 2 : 4) * m->row_step;  // in bytes
#pragma omp for nowait
    for (int64_t strip = 0; strip < strips; strip += LANES)
        for (int64_t along = 0; along < length; along += LANES) {
            int64_t row = is_transposed ? along : strip, word = is_transposed ? strip : along;
            prefetch((const char *)m->data + (strip + LANES) * strip_step + 4 * LANES * along, 4 * LANES * LANES);
            pack_square(m, paired, row, word, out + (row / width * depth + word) * width + row % width, width);
        }
}

// Fill a layer's arrays from its three matrices.
void pack(const Layer *layer, const Matrix *weight, const Matrix *up, const Matrix *down, int threads) {
#pragma omp parallel num_threads(threads)
    {
        pack_matrix(weight, layer->paired, layer->weight, PANEL);
        pack_matrix(up, 0, layer->up, PANEL);
        pack_matrix(down, 0, (uint32_t *)layer->down, low_width(layer));
    }
}

// Add some rows of x times a panel to the sums, and meanwhile fetch `step` bytes of `next` for each word.
// Inlining makes the last four arguments constants, which keeps the sums in registers.
INLINE void add_panel(Floats sums[][VECTORS], const uint32_t *panel, int64_t depth, View input, const char *next,
                      int step, int fetches, int paired, int rounds, int rows) {
    const float *x = input.data;
    Floats weights[VECTORS];
    for (const Words *w = (const Words *)panel, *end = w + VECTORS * depth; w < end; w += VECTORS, next += step) {
        if (fetches) prefetch(next, 4 * PANEL);
#pragma GCC unroll 2
        for (int half = 0; half <= paired; half++, x++) {
            for (int v = 0; v < VECTORS; v++)
                weights[v] = half ? (Floats)(w[v] & 0xFFFF0000) : (Floats)(w[v] << 16 * paired);
#pragma GCC unroll 8
            for (int r = 0; r < rows; r++)
                for (int v = 0; v < VECTORS; v++)
                    if (rounds) sums[r][v] = add_pairs(sums[r][v], w[v], x + r * input.row_step);
                    else sums[r][v] += weights[v] * x[r * input.row_step];
        }
    }
}

// One tile's part of a call of `linear`.
typedef struct {
    const uint32_t *weight, *up;
    View x, low, out;
    const char *next;
    int step;
} Tile;

INLINE void add_tile(const Layer *layer, const Tile *t, int rows) {
    Floats sums[TILE_ROWS][VECTORS];
    int64_t depth = depth_of(layer);
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS; v++) sums[r][v] = (Floats){0};
    if (has_bfloat16 && layer->rounds) add_panel(sums, t->weight, depth, t->x, t->next, t->step, 1, 0, 1, rows);
    else if (layer->paired) add_panel(sums, t->weight, depth, t->x, t->next, t->step, 1, 1, 0, rows);
    else add_panel(sums, t->weight, depth, t->x, t->next, t->step, 1, 0, 0, rows);
    add_panel(sums, t->up, layer->rank, t->low, 0, 0, 0, 0, 0, rows);
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS; v++) ((Floats *)(t->out.data + r * t->out.row_step))[v] = sums[r][v];
}

// Multiply some rows by one panel. Meanwhile the next panel is fetched.
static void multiply(const Layer *layer, int64_t panel, View x, View low, View out, int64_t rows, int adds) {
    int64_t depth = depth_of(layer), width = least(PANEL, layer->outputs - panel * PANEL);
    int tiles = parts_of(rows, TILE_ROWS);
    float sums[TILE_ROWS * PANEL];
    Tile t = {layer->weight + panel * depth * PANEL, layer->up + panel * layer->rank * PANEL};
    t.step = parts_of(4 * PANEL, tiles);
    for (int tile = 0; tile < tiles; tile++) {
        int64_t first = rows * tile / tiles, count = rows * (tile + 1) / tiles - first;
        View result = from(out, first, panel * PANEL);
        int is_direct = width == PANEL && !adds;
        t.x = from(x, first, 0);
        t.low = from(low, first, 0);
        t.next = (const char *)(t.weight + depth * PANEL) + tile * depth * t.step;
        t.out = is_direct ? result : rows_of(sums, PANEL);
        for (int r = 0; r < count; r++) prefetch(from(result, r, 0).data, 4 * PANEL);
#define TILE(n) if (n <= TILE_ROWS && count == n) add_tile(layer, &t, n)
        TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6); TILE(7); TILE(8);
        for (int r = 0; r < count && !is_direct; r++) {
            float *row = from(result, r, 0).data;
            for (int c = 0; c < width; c++) row[c] = sums[r * PANEL + c] + (adds ? row[c] : 0);
        }
    }
}

// Set `low` to `scale` times x times `down`. Set `out` to x times the weight plus `low` times `up`, or add that to it.
void linear(const Layer *layer, float scale, const float *x, int64_t rows, float *low, float *out, int64_t adds,
            int threads) {
    int64_t inputs = layer->inputs, width = low_width(layer), depth = depth_of(layer);
    int64_t size = least(PART_ROWS, rows / threads + 1);
    int64_t blocks = parts_of(rows, BLOCK_ROWS), panels = parts_of(layer->outputs, PANEL);
    float *pairs = allocate(layer->rounds ? rows * depth : 0);
    View input = layer->rounds ? rows_of(pairs, depth) : rows_of(x, inputs);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t first = 0; first < rows; first += size) {
            int64_t count = least(size, rows - first);
            float *to = memset(low + first * width, 0, 4 * count * width);
            if (layer->rounds) round_pairs(x + first * inputs, count * inputs, pairs + first * depth);
            add_product(rows_of(x + first * inputs, inputs), rows_of(layer->down, width), rows_of(to, width), count,
                        inputs, width);
            for (int64_t n = 0; n < count * width; n++) to[n] *= scale;
        }
#pragma omp for collapse(2) nowait
        for (int64_t block = 0; block < blocks; block++)
            for (int64_t panel = 0; panel < panels; panel++) {
                int64_t first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
                View result = rows_of(out + first * layer->outputs, layer->outputs);
                multiply(layer, panel, from(input, first, 0), rows_of(low + first * width, width), result, count, adds);
            }
    }
    release(pairs);
}
