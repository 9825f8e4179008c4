// What the kernels share. kernels.py compiles this folder for the machine that it runs on.
// All sums are float32, and the threads are those of torch's OpenMP pool.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))

// A float32 matrix. Its steps are the distances between its rows and between its columns.
typedef struct {
    float *data;
    int64_t row_step, column_step;
} View;

INLINE View rows_of(const float *data, int64_t row_step) { return (View){(float *)data, row_step, 1}; }
INLINE View transposed(View m) { return (View){m.data, m.column_step, m.row_step}; }
INLINE View from(View m, int64_t row, int64_t column) {
    return (View){m.data + row * m.row_step + column * m.column_step, m.row_step, m.column_step};
}

// Add a (rows, depth) times b (depth, columns) to `out`, on this thread. The rows of b and `out` must be contiguous.
void add_product(View a, View b, View out, int64_t rows, int64_t depth, int64_t columns);

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Memory that starts on a cache line, because a vector that lies across two takes two reads. glibc's own aligned
// memory would leave gaps in the heap, so the distance from the block's start is kept in the byte before.
INLINE float *allocate(int64_t count) {
    uint8_t *block = malloc(4 * count + 64), *start = block + 64 - (uintptr_t)block % 64;
    start[-1] = start - block;
    return (float *)start;
}

INLINE void release(float *start) { free((uint8_t *)start - ((uint8_t *)start)[-1]); }

INLINE void prefetch(const void *start, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)start + line, 0, 2);
}

// Read or write a vector, or its first `count` lanes at the end of an array.
INLINE Floats load(const float *x, int64_t count) {
    if (count >= LANES) return *(const Floats *)x;
    Floats part = {0};
    memcpy(&part, x, 4 * count);
    return part;
}

INLINE void store(float *out, Floats x, int64_t count) {
    if (count >= LANES) *(Floats *)out = x;
    else {
        Floats part = x;
        memcpy(out, &part, 4 * count);
    }
}

INLINE Floats where(Words condition, Floats a, Floats b) {
    return (Floats)(((Words)a & condition) | ((Words)b & ~condition));
}

INLINE float sum_of(Floats x) {
    float __attribute__((vector_size(16), may_alias)) *quads = (void *)&x, quad = quads[0];
    for (int n = 1; n < LANES / 4; n++) quad += quads[n];
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    Floats sums = {0};
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES) sums += *(const Floats *)(a + done) * *(const Floats *)(b + done);
    float sum = sum_of(sums);
    for (; done < count; done++) sum += a[done] * b[done];
    return sum;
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
