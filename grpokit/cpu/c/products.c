// Products of float32 matrices as they lie in memory. They serve small matrices: an adapter's, and attention's.

#include "vectors.h"

// The sums of a tile must fit in the vector registers, of which AVX-512 has 32 and the others 16.
enum { TILE_ROWS = LANES == 16 ? 6 : 3, TILE_VECTORS = 4 };
enum { DEPTH = 64 };  // the rows of b that are taken at once, so that they stay in the cache for every tile

// Inlining makes `rows` and `vectors` constants, which keeps the sums in registers.
INLINE void add_tile(View a, View b, View out, int64_t depth, int rows, int vectors) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++) sums[r][v] = (Floats){0};
    for (; depth; depth--, a.data += a.column_step, b.data += b.row_step)
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++)
            for (int v = 0; v < vectors; v++) sums[r][v] += a.data[r * a.row_step] * ((const Floats *)b.data)[v];
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++) ((Floats *)(out.data + r * out.row_step))[v] += sums[r][v];
}

INLINE void add_columns(View a, View b, View out, int64_t rows, int64_t depth, int vectors) {
    for (int64_t tiles = parts_of(rows, TILE_ROWS), row = 0, count; tiles; tiles--, row += count) {
        count = rows - row > 2 * TILE_ROWS ? TILE_ROWS : (rows - row) / tiles;
#define TILE(n) if (n <= TILE_ROWS && count == n) add_tile(from(a, row, 0), b, from(out, row, 0), depth, n, vectors)
        TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6);
    }
}

void add_product(View a, View b, View out, int64_t rows, int64_t depth, int64_t columns) {
    for (; depth > 0; depth -= DEPTH, a = from(a, 0, DEPTH), b = from(b, DEPTH, 0)) {
        int64_t column = 0, count = least(depth, DEPTH);
#define COLUMNS(vectors) \
    for (; column + vectors * LANES <= columns; column += vectors * LANES) \
        add_columns(a, from(b, 0, column), from(out, 0, column), rows, count, vectors)
        COLUMNS(4); COLUMNS(2); COLUMNS(1);
        for (int64_t r = 0; r < rows && column < columns; r++)
            for (int64_t k = 0; k < count; k++)
                for (int64_t c = column; c < columns; c++)
                    out.data[r * out.row_step + c] += *from(a, r, k).data * b.data[k * b.row_step + c];
    }
}

// Set `out` to the transpose of a (depth, rows) times b (depth, columns). The threads share the longer side.
void transposed_product(const float *a, const float *b, float *out, int64_t rows, int64_t depth, int64_t columns,
                        int threads) {
    View left = transposed(rows_of(a, rows)), right = rows_of(b, columns), result = rows_of(out, columns);
    int64_t longer = rows > columns ? rows : columns, size = LANES * parts_of(longer, LANES * threads);
    memset(out, 0, 4 * rows * columns);
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < longer; first += size) {
        int64_t count = least(size, longer - first);
        if (rows > columns) add_product(from(left, first, 0), right, from(result, first, 0), count, depth, columns);
        else add_product(left, from(right, 0, first), from(result, 0, first), rows, depth, count);
    }
}
