// Attention for the tokens that are being decoded, and within the prefix tree of a packed row.

#include "vectors.h"

static void softmax(float *row, int64_t length) {
    Floats *scores = (Floats *)row, tops = scores[0], sums = {0};
    int64_t vectors = length / LANES;
    for (int64_t v = 1; v < vectors; v++) tops = where((Words)(scores[v] > tops), scores[v], tops);
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t v = 0; v < vectors; v++) sums += scores[v] = exponential(scores[v] - top);
    float factor = 1 / sum_of(sums);
    for (int64_t v = 0; v < vectors; v++) scores[v] *= factor;
}

// One token's attention for each stream: one kv head of one row, with its `heads` query heads. See kv_cache.py.
// The token's key and value are first added to the stream's own. A step is the distance between a tensor's rows.
void attend(const float *queries, int64_t query_step, const float *keys, int64_t key_step, const float *values,
            int64_t value_step, const float *shared_keys, const float *shared_values, const float *shared_mask,
            float *own_keys, float *own_values, const float *own_mask, const int64_t *sources, float *out,
            int64_t streams, int64_t kv_heads, int64_t heads, int64_t dim, int64_t shared, int64_t own,
            int64_t capacity, float scale, int threads) {
#pragma omp parallel num_threads(threads)
    {
        int64_t length = LANES * parts_of(shared + own, LANES);
        float *scores = allocate(heads * length);
        View weights = rows_of(scores, length);
#pragma omp for schedule(static) nowait
        for (int64_t stream = 0; stream < streams; stream++) {
            int64_t group = sources[stream] * shared * dim, row = stream * capacity * dim;
            int64_t token = stream / kv_heads, kv_head = stream % kv_heads, last = row + (own - 1) * dim;
            const float *query = queries + token * query_step + kv_head * heads * dim;
            memcpy(own_keys + last, keys + token * key_step + kv_head * dim, 4 * dim);
            memcpy(own_values + last, values + token * value_step + kv_head * dim, 4 * dim);
            View result = rows_of(memset(out + stream * heads * dim, 0, 4 * heads * dim), dim);
            for (int64_t h = 0; h < heads; h++) {
                memcpy(scores + h * length, shared_mask + stream * shared, 4 * shared);
                for (int64_t n = shared + own; n < length; n++) scores[h * length + n] = -INFINITY;
            }
            for (int64_t n = 0; n < own; n++) {
                const float *key = own_keys + row + n * dim, mask = own_mask[stream * own + n];
                prefetch(key + 8 * dim, 4 * dim), prefetch(own_values + row + n * dim, 4 * dim);
                for (int64_t h = 0; h < heads; h++)
                    scores[h * length + shared + n] = mask + scale * dot(query + h * dim, key, dim);
            }
            add_product(rows_of(query, dim), rows_of(shared_keys + group, shared), weights, heads, dim, shared);
            for (int64_t h = 0; h < heads; h++) softmax(scores + h * length, length);
            add_product(weights, rows_of(shared_values + group, dim), result, heads, shared, dim);
            add_product(from(weights, 0, shared), rows_of(own_values + row, dim), result, heads, own, dim);
        }
        release(scores);
    }
}

// A packed row, in depth-first order. Its tensors are shaped (tokens, heads, dim).
typedef struct {
    const int64_t *positions;  // each token's depth in the tree
    const int64_t *query_of;  // each token's index among the queries, or -1 if it is not run
    const float *queries, *keys, *values;
    int64_t tokens, longest, heads, kv_heads, dim, window;
    int64_t shares;  // among which the queries of one kv head are divided, so that every thread has work
    float scale;
} Tree;

// One kv head's keys and values on the path from the root to the current token, each in the row of its position.
// In depth-first order, a token's ancestors are the latest tokens at each earlier position, so each is written once.
typedef struct {
    int64_t *tokens, length;
    View keys, values, key_columns, value_columns, key_grads, value_grads;
} Path;

// The query heads of some successive tokens of one branch, and their rows of attention weights.
typedef struct {
    int64_t first, tokens, rows, length;
    View queries, outputs, weights, weight_grads;
} Block;

enum { BLOCK_ROWS = 48 };

static View matrix(int64_t rows, int64_t columns) {
    int64_t step = 16 * (parts_of(columns, 16) | 1);  // an odd number of cache lines, so that rows do not evict each other
    return rows_of(memset(allocate(rows * step), 0, 4 * rows * step), step);
}

static void clear(View m, int64_t rows, int64_t columns) {
    for (int64_t r = 0; r < rows; r++) memset(from(m, r, 0).data, 0, 4 * columns);
}

// Copy a block's rows out of a tensor that is shaped like the queries, or back into it.
static void copy_block(const Tree *t, const Block *b, int64_t kv_head, float *tensor, View rows, float factor,
                       int is_back) {
    int64_t group = t->heads / t->kv_heads;
    for (int64_t r = 0; r < b->rows; r++) {
        float *whole = tensor + (t->query_of[b->first + r / group] * t->heads + kv_head * group + r % group) * t->dim;
        float *part = from(rows, r, 0).data, *to = is_back ? whole : part, *source = is_back ? part : whole;
        for (int64_t d = 0; d < t->dim; d++) to[d] = factor * source[d];
    }
}

static void find_weights(const Tree *t, const Path *path, const Block *b, int64_t kv_head) {
    copy_block(t, b, kv_head, (float *)t->queries, b->queries, t->scale, 0);
    clear(b->weights, b->rows, b->length);
    add_product(b->queries, path->key_columns, b->weights, b->rows, t->dim, b->length);
    for (int64_t r = 0; r < b->rows; r++) {
        int64_t end = t->positions[b->first + r / (t->heads / t->kv_heads)] + 1;
        float *row = from(b->weights, r, 0).data;
        for (int64_t n = 0; n < end - t->window; n++) row[n] = -INFINITY;
        for (int64_t n = end; n < b->length; n++) row[n] = -INFINITY;
        softmax(row, b->length);
    }
}

static void forward(const Tree *t, const Path *path, const Block *b, int64_t kv_head, float *out) {
    clear(b->outputs, b->rows, t->dim);
    add_product(b->weights, path->values, b->outputs, b->rows, path->length, t->dim);
    copy_block(t, b, kv_head, out, b->outputs, 1, 1);
}

static void backward(const Tree *t, const Path *path, const Block *b, int64_t kv_head, const float *grads, float *out) {
    copy_block(t, b, kv_head, (float *)grads, b->outputs, 1, 0);
    add_product(transposed(b->weights), b->outputs, path->value_grads, path->length, b->rows, t->dim);
    clear(b->weight_grads, b->rows, b->length);
    add_product(b->outputs, path->value_columns, b->weight_grads, b->rows, t->dim, b->length);
    for (int64_t r = 0; r < b->rows; r++) {
        float *weights = from(b->weights, r, 0).data, *row = from(b->weight_grads, r, 0).data;
        float mean = dot(weights, row, b->length);
        for (int64_t n = 0; n < b->length; n++) row[n] = weights[n] * (row[n] - mean);
    }
    add_product(transposed(b->weight_grads), b->queries, path->key_grads, path->length, b->rows, t->dim);
    clear(b->outputs, b->rows, t->dim);
    add_product(b->weight_grads, path->keys, b->outputs, b->rows, path->length, t->dim);
    copy_block(t, b, kv_head, out, b->outputs, t->scale, 1);
}

static void extend(const Tree *t, Path *path, int64_t token, int64_t kv_head, int is_backward) {
    int64_t at = (token * t->kv_heads + kv_head) * t->dim, position = path->length++;
    path->tokens[position] = token;
    for (int64_t d = 0; d < t->dim; d++) *from(path->key_columns, d, position).data = t->keys[at + d];
    if (!is_backward) {
        memcpy(from(path->values, position, 0).data, t->values + at, 4 * t->dim);
        return;
    }
    memcpy(from(path->keys, position, 0).data, t->keys + at, 4 * t->dim);
    for (int64_t d = 0; d < t->dim; d++) *from(path->value_columns, d, position).data = t->values[at + d];
}

// Shorten the path. The tokens that leave it have no more descendants, so their gradients are complete.
static void shorten(const Tree *t, Path *path, int64_t length, int64_t kv_head, float *kv_grads) {
    for (int64_t position = length; kv_grads && position < path->length; position++)
        for (int is_value = 0; is_value < 2; is_value++) {
            float *grad = from(is_value ? path->value_grads : path->key_grads, position, 0).data;
            int64_t at = ((is_value * t->tokens + path->tokens[position]) * t->kv_heads + kv_head) * t->dim;
            memcpy(kv_grads + at, grad, 4 * t->dim);
            memset(grad, 0, 4 * t->dim);
        }
    path->length = length;
}

// Set `out` to the attention's output. With `grads` of that, set it to the gradient of the queries instead, and
// `kv_grads`, shaped (shares, 2, tokens, kv heads, dim), to each share's gradients of the keys and of the values.
void attend_in_tree(const Tree *t, const float *grads, float *out, float *kv_grads, int threads) {
    int64_t group = t->heads / t->kv_heads, block_tokens = parts_of(BLOCK_ROWS, group), dim = t->dim;
#pragma omp parallel num_threads(threads)
    {
        // A matrix that only the other direction uses is empty.
        int64_t rows = block_tokens * group, longest = t->longest, back = grads ? longest : 0, forth = longest - back;
        Path path = {.tokens = malloc(8 * longest), .keys = matrix(back, dim), .values = matrix(forth, dim),
                     .key_columns = matrix(dim, longest), .value_columns = matrix(dim, back),
                     .key_grads = matrix(back, dim), .value_grads = matrix(back, dim)};
        Block b = {.queries = matrix(rows, dim), .outputs = matrix(rows, dim), .weights = matrix(rows, longest),
                   .weight_grads = matrix(rows, back)};
#pragma omp for nowait
        for (int64_t task = 0; task < t->shares * t->kv_heads; task++) {
            int64_t share = task / t->kv_heads, kv_head = task % t->kv_heads, number = 0;
            float *own_grads = grads ? kv_grads + share * 2 * t->tokens * t->kv_heads * dim : 0;
            for (b.first = 0; b.first < t->tokens; b.first += b.tokens) {
                int is_run = t->query_of[b.first] >= 0;
                shorten(t, &path, t->positions[b.first], kv_head, own_grads);
                int64_t next = b.first;
                do extend(t, &path, next++, kv_head, !!grads);
                while (next < least(t->tokens, b.first + block_tokens) && t->positions[next] == path.length
                       && (t->query_of[next] >= 0) == is_run);
                b.tokens = next - b.first;
                if (!is_run || (number++ + kv_head) % t->shares != share) continue;
                b.rows = b.tokens * group;
                b.length = LANES * parts_of(path.length, LANES);
                find_weights(t, &path, &b, kv_head);
                grads ? backward(t, &path, &b, kv_head, grads, out) : forward(t, &path, &b, kv_head, out);
            }
            shorten(t, &path, 0, kv_head, own_grads);
        }
        View all[] = {path.keys, path.values, path.key_columns, path.value_columns, path.key_grads, path.value_grads,
                      b.queries, b.outputs, b.weights, b.weight_grads};
        for (size_t n = 0; n < sizeof(all) / sizeof(*all); n++) release(all[n].data);
        free(path.tokens);
    }
}
