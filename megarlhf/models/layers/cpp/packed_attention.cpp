// Attention over a packed micro-batch and its gradients, from bf16 and to bf16, with everything between in fp32.
//
// It works on blocks of one segment's consecutive queries, of one head. Each of a vector's lanes belongs to a query, so
// no sum of the softmax crosses the lanes. One thread computes each output, so results do not depend on their number.
//
// It is compiled with HEAD_DIM, a multiple of 16, and with HEADS and KV_HEADS. All arrays are contiguous.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

constexpr int LANES = __BIGGEST_ALIGNMENT__ / 4;  // the floats in the processor's widest vector
constexpr int UNROLL = 8;                         // the accumulators that an inner loop keeps in registers
constexpr int GROUP = HEADS / KV_HEADS;           // the query heads that share a KV head
const float SCALE = 1 / std::sqrt(float(HEAD_DIM));

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t Bfloat;

static inline float widen(Bfloat value) {
  const uint32_t bits = uint32_t(value) << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

struct Span {
  int64_t start, stop;
};

// The tokens that a segment attends to, in the order of their sequence. The last span is the segment itself.
struct Segment {
  Span spans[4];
};

struct Block {
  const Segment* segment;
  int64_t first_query;
  int num_queries;
};

static std::vector<Block> blocks_of(const Segment* segments, int64_t num_segments) {
  std::vector<Block> blocks;
  for (const Segment* segment = segments; segment < segments + num_segments; segment++) {
    const Span own = segment->spans[3];
    for (int64_t first = own.start; first < own.stop; first += LANES) {
      blocks.push_back({segment, first, int(std::min<int64_t>(LANES, own.stop - first))});
    }
  }
  return blocks;
}

// The keys that any of a block's queries attends to. Its own tokens come last, before padding to a multiple of UNROLL.
struct Keys {
  std::vector<int64_t> offsets;  // of their rows in an array [tokens, HEAD_DIM]
  int first_query_index;         // the index among them of the block's first query

  void list(const Block& block, int64_t window) {
    const Span* spans = block.segment->spans;
    int64_t earlier = block.first_query - spans[3].start;
    for (int part = 0; part < 3; part++) earlier += spans[part].stop - spans[part].start;
    first_query_index = std::min(earlier, window - 1);
    int64_t skipped = earlier - first_query_index;
    offsets.clear();
    for (int part = 0; part < 4; part++) {
      const int64_t stop = part < 3 ? spans[part].stop : block.first_query + block.num_queries;
      const int64_t start = std::min(spans[part].start + skipped, stop);
      skipped -= start - spans[part].start;
      for (int64_t token = start; token < stop; token++) offsets.push_back(token * HEAD_DIM);
    }
    offsets.resize((offsets.size() + UNROLL - 1) / UNROLL * UNROLL, offsets.back());
  }

  int size() const { return offsets.size(); }
};

// One head of a block's queries, or of their gradients, in both orders. The lanes without a query hold zeros.
struct Rows {
  alignas(Vector) float by_query[LANES][HEAD_DIM];
  Vector by_dim[HEAD_DIM];

  Rows(const Bfloat* per_token, const Block& block, int head, float scale) {
    std::memset(by_query, 0, sizeof by_query);
    for (int lane = 0; lane < block.num_queries; lane++) {
      const Bfloat* row = per_token + ((block.first_query + lane) * HEADS + head) * HEAD_DIM;
      for (int dim = 0; dim < HEAD_DIM; dim++) by_query[lane][dim] = widen(row[dim]) * scale;
    }
    for (int dim = 0; dim < HEAD_DIM; dim++) {
      for (int lane = 0; lane < LANES; lane++) by_dim[dim][lane] = by_query[lane][dim];
    }
  }
};

// Fill `products` with each key's dot products with the rows: Q K^T, and in backward dO V^T.
static void dot_with_keys(const Rows& rows, const float* per_key, const Keys& keys, std::vector<Vector>& products) {
  products.resize(keys.size());
  for (int first = 0; first < keys.size(); first += UNROLL) {
    Vector sums[UNROLL] = {};
    const float* key_rows[UNROLL];
    for (int key = 0; key < UNROLL; key++) key_rows[key] = per_key + keys.offsets[first + key];
#pragma GCC unroll 16
    for (int dim = 0; dim < HEAD_DIM; dim++) {
      for (int key = 0; key < UNROLL; key++) sums[key] += rows.by_dim[dim] * key_rows[key][dim];
    }
    for (int key = 0; key < UNROLL; key++) products[first + key] = sums[key];
  }
}

// Write each query's weighted sum of the keys' rows, times `scale`, to its place in [tokens, HEADS, HEAD_DIM]: the
// output P V, and in backward dQ = dS K.
static void sum_over_keys(const std::vector<Vector>& weights, const float* per_key, const Keys& keys, float scale,
                          const Block& block, int head, Bfloat* per_token) {
  constexpr int CACHED_KEYS = 64;  // whose rows stay in the L1 cache while their parts are read
  Vector totals[HEAD_DIM] = {};
  for (int first_key = 0; first_key < keys.size(); first_key += CACHED_KEYS) {
    for (int first_dim = 0; first_dim < HEAD_DIM; first_dim += UNROLL) {
      Vector sums[UNROLL] = {};
      for (int key = first_key; key < std::min(first_key + CACHED_KEYS, keys.size()); key++) {
        const float* part = per_key + keys.offsets[key] + first_dim;
        for (int dim = 0; dim < UNROLL; dim++) sums[dim] += weights[key] * part[dim];
      }
      for (int dim = 0; dim < UNROLL; dim++) totals[first_dim + dim] += sums[dim];
    }
  }
  Integers rounded[HEAD_DIM];  // to the nearest bf16, with ties to the even one
  for (int dim = 0; dim < HEAD_DIM; dim++) {
    const Vector total = totals[dim] * scale;
    const Integers bits = (Integers)total;
    rounded[dim] = total == total ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  }
  for (int lane = 0; lane < block.num_queries; lane++) {
    Bfloat* row = per_token + ((block.first_query + lane) * HEADS + head) * HEAD_DIM;
    for (int dim = 0; dim < HEAD_DIM; dim++) row[dim] = rounded[dim][lane];
  }
}

// Add to each key's row its weighted sum of the queries' rows: dV += P^T dO, and dK += dS^T Q.
static void add_sum_over_queries(const std::vector<Vector>& weights, const Rows& rows, const Keys& keys,
                                 float* per_key) {
  for (int first = 0; first < keys.size(); first += UNROLL) {
    const float* scalars = (const float*)&weights[first];
    for (int dim = 0; dim < HEAD_DIM; dim += LANES) {
      Vector sums[UNROLL] = {};
      for (int lane = 0; lane < LANES; lane++) {
        const Vector part = *(const Unaligned*)&rows.by_query[lane][dim];
        for (int key = 0; key < UNROLL; key++) sums[key] += part * scalars[key * LANES + lane];
      }
      for (int key = 0; key < UNROLL; key++) *(Unaligned*)(per_key + keys.offsets[first + key] + dim) += sums[key];
    }
  }
}

// Return e to a power of at most 0, as 2^n times a Taylor series in what is left. Its relative error is under 1e-5.
static inline Vector exponential(const Vector& power) {
  constexpr float ROUNDER = 12582912;  // adding 1.5 * 2^23 leaves the nearest integer in the lowest bits
  const Vector shifted = power * float(M_LOG2E) + ROUNDER;
  const Vector rest = power - (shifted - ROUNDER) * float(M_LN2);
  const Vector series = 1 + rest * (1 + rest * (0.5f + rest * (1.f / 6 + rest * (1.f / 24 + rest * (1.f / 120)))));
  // Anything under e^-60 becomes 0. Its products could be denormal numbers, on which some processors are very slow.
  return power < -60 ? 0 : series * (Vector)(((Integers)shifted + 127) << 23);
}

// Turn a block's scores into probabilities, which are 0 for later tokens and for those outside the window.
static void softmax(std::vector<Vector>& scores, const Keys& keys, int window) {
  Integers query_indices;
  for (int lane = 0; lane < LANES; lane++) query_indices[lane] = keys.first_query_index + lane;
  Vector largest = Vector{} - FLT_MAX, total = {};
  for (int key = 0; key < keys.size(); key++) {
    const Integers distances = query_indices - key;
    scores[key] = (distances >= 0) & (distances < window) ? scores[key] : -INFINITY;
    largest = scores[key] > largest ? scores[key] : largest;
  }
  for (Vector& score : scores) {
    score = exponential(score - largest);
    total += score;
  }
  const Vector normalizer = total == 0 ? 0 : 1 / total;  // a lane without a query may see no key
  for (Vector& score : scores) score *= normalizer;
}

// From queries [tokens, HEADS, HEAD_DIM], and keys and values [KV_HEADS, tokens, HEAD_DIM], fill outputs like the
// queries. A query attends to itself and to at most `window - 1` tokens before it.
extern "C" void attention_forward(const Bfloat* queries, const float* all_keys, const float* all_values,
                                  Bfloat* outputs, const Segment* segments, int64_t num_segments, int64_t num_tokens,
                                  int64_t window, int64_t num_threads) {
  const std::vector<Block> blocks = blocks_of(segments, num_segments);
#pragma omp parallel num_threads(num_threads)
  {
    Keys keys;
    std::vector<Vector> probs;
#pragma omp for collapse(2) schedule(dynamic)
    for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {
      for (size_t index = 0; index < blocks.size(); index++) {
        const Block& block = blocks[index];
        const int64_t kv_start = kv_head * num_tokens * HEAD_DIM;
        keys.list(block, window);
        for (int head = kv_head * GROUP; head < (kv_head + 1) * GROUP; head++) {
          dot_with_keys(Rows(queries, block, head, SCALE), all_keys + kv_start, keys, probs);
          softmax(probs, keys, window);
          sum_over_keys(probs, all_values + kv_start, keys, 1, block, head, outputs);
        }
      }
    }
  }
}

// Given the gradients of the outputs, fill those of the queries. Also fill each query head's part of the gradients of
// the keys and values, which are [HEADS, tokens, HEAD_DIM].
extern "C" void attention_backward(const Bfloat* queries, const float* all_keys, const float* all_values,
                                   const Bfloat* grad_outputs, Bfloat* grad_queries, float* grad_keys,
                                   float* grad_values, const Segment* segments, int64_t num_segments,
                                   int64_t num_tokens, int64_t window, int64_t num_threads) {
  const std::vector<Block> blocks = blocks_of(segments, num_segments);
  const int64_t head_size = num_tokens * HEAD_DIM;
#pragma omp parallel for num_threads(num_threads)
  for (int head = 0; head < HEADS; head++) {
    const float *own_keys = all_keys + head / GROUP * head_size, *own_values = all_values + head / GROUP * head_size;
    std::fill_n(grad_keys + head * head_size, head_size, 0);
    std::fill_n(grad_values + head * head_size, head_size, 0);
    Keys keys;
    std::vector<Vector> probs, grads;
    for (const Block& block : blocks) {
      keys.list(block, window);
      const Rows scaled_queries(queries, block, head, SCALE), grad_rows(grad_outputs, block, head, 1);
      dot_with_keys(scaled_queries, own_keys, keys, probs);
      softmax(probs, keys, window);
      add_sum_over_queries(probs, grad_rows, keys, grad_values + head * head_size);

      dot_with_keys(grad_rows, own_values, keys, grads);  // of the probabilities, and then of the scores
      Vector mean = {};
      for (int key = 0; key < keys.size(); key++) mean += probs[key] * grads[key];
      for (int key = 0; key < keys.size(); key++) grads[key] = probs[key] * (grads[key] - mean);
      add_sum_over_queries(grads, scaled_queries, keys, grad_keys + head * head_size);
      sum_over_keys(grads, own_keys, keys, SCALE, block, head, grad_queries);
    }
  }
}
