// The parts of a decoder layer between its products, each in one pass over its tensors.

#include "vectors.h"

enum { MIN_PARALLEL = 1 << 15 };  // with fewer values, waking the other threads costs more than they save

INLINE Floats sigmoid(Floats x) {
    Words is_negative = (Words)(x < 0);
    Floats power = exponential(where(is_negative, x, -x));
    return where(is_negative, power, (Floats){0} + 1) / (1 + power);
}

// Round to the nearest bfloat16, which is then the upper half of each word.
INLINE Words rounded(Floats x) { return ((Words)x + 0x7FFF + ((Words)x >> 16 & 1)) & 0xFFFF0000; }

// out = silu(gate) * up. Any `pairs` get both inputs in bfloat16, in one word for each place.
void gate(const float *gate, const float *up, float *out, float *pairs, int64_t count, int threads) {
#pragma omp parallel for num_threads(threads) if (count > MIN_PARALLEL)
    for (int64_t n = 0; n < count; n += LANES) {
        Floats x = load(gate + n, count - n), factor = load(up + n, count - n);
        store(out + n, x * sigmoid(x) * factor, count - n);
        if (pairs) store(pairs + n, (Floats)(rounded(x) | rounded(factor) >> 16), count - n);
    }
}

// Turn `grad`, which is that of the output, into the gate's. Write the gradient of `up`, and the output again.
// Without `up`, `gate` holds the pairs of both.
void gate_backward(const float *gate, const float *up, float *grad, float *up_grad, float *out, int64_t count,
                   int threads) {
#pragma omp parallel for num_threads(threads) if (count > MIN_PARALLEL)
    for (int64_t n = 0; n < count; n += LANES) {
        Floats first = load(gate + n, count - n), given = load(grad + n, count - n);
        Floats x = up ? first : (Floats)((Words)first & 0xFFFF0000);
        Floats factor = up ? load(up + n, count - n) : (Floats)((Words)first << 16);
        Floats open = sigmoid(x), activated = x * open;
        store(grad + n, given * factor * (open + activated * (1 - open)), count - n);
        store(up_grad + n, given * activated, count - n);
        store(out + n, activated * factor, count - n);
    }
}

// Rotate the first `rotated` of each token's heads by its position, or back if `sign` is -1. `out` may be x.
// `cosines` and `sines` are shaped (tokens, dim), and their halves are alike.
void rotate(const float *x, const float *cosines, const float *sines, float *out, int64_t tokens, int64_t heads,
            int64_t dim, int64_t rotated, float sign, int threads) {
#pragma omp parallel for num_threads(threads) if (tokens * heads * dim > MIN_PARALLEL)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t half = dim / 2, head = 0; head < rotated; head++)
            for (int64_t n = 0, at = (token * heads + head) * dim; n < half; n += LANES, at += LANES) {
                Floats cosine = load(cosines + token * dim + n, half - n), sine = load(sines + token * dim + n, half - n);
                Floats first = load(x + at, half - n), second = load(x + at + half, half - n);
                store(out + at, first * cosine - sign * second * sine, half - n);
                store(out + at + half, second * cosine + sign * first * sine, half - n);
            }
}

// An RMS norm. It also writes the factor by which it scales each row.
void norm(const float *x, const float *weight, float *out, float *factors, int64_t rows, int64_t width, float epsilon,
          int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL)
    for (int64_t r = 0; r < rows; r++) {
        const float *row = x + r * width;
        float factor = factors[r] = 1 / sqrtf(dot(row, row, width) / width + epsilon);
        for (int64_t n = 0; n < width; n++) out[r * width + n] = row[n] * factor * weight[n];
    }
}

// The gradient of the norm's input, from its output `normed`.
void norm_backward(const float *normed, const float *weight, const float *factors, const float *grad, float *out,
                   int64_t rows, int64_t width, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL)
    for (int64_t r = 0; r < rows; r++) {
        const float *row = normed + r * width, *given = grad + r * width;
        float along = dot(row, given, width) / width, factor = factors[r];
        for (int64_t n = 0; n < width; n++)
            out[r * width + n] = (given[n] * weight[n] - row[n] / weight[n] * along) * factor;
    }
}
