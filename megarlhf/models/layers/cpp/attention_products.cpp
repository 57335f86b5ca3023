// Attention's two products in a decoding step on a CPU, which read a bf16 KV cache where it lies.
//
// It is compiled with HEAD_DIM, a multiple of 16, and GROUP, the number of query heads that share a KV head. All arrays
// are contiguous. Sums are in fp32, and each output is computed by one thread.

#include "vectors.h"

typedef uint16_t Bfloats __attribute__((vector_size(32), aligned(2)));
constexpr int PARTS = HEAD_DIM / 16;  // vectors in a head

static inline Floats widen(const Bfloats& values) { return (Floats)(__builtin_convertvector(values, Words) << 16); }

// From queries [seqs, kv_heads, GROUP, HEAD_DIM] and keys [kv_heads, slots, HEAD_DIM], fill scores [seqs, kv_heads,
// GROUP, length]. `slots` is [seqs, length], and has -1 where a sequence reads nothing; that score is 0.
extern "C" void score_keys(const Floats* queries, const Bfloats* keys, const int64_t* slots, float* scores,
                           int64_t num_seqs, int64_t num_kv_heads, int64_t num_slots, int64_t length,
                           int64_t num_threads) {
#pragma omp parallel for num_threads(num_threads)
  for (int64_t task = 0; task < num_seqs * num_kv_heads; task++) {
    const int64_t* own_slots = slots + task / num_kv_heads * length;
    const Bfloats* own_keys = keys + task % num_kv_heads * num_slots * PARTS;
    for (int64_t at = 0; at < length; at++) {
      Floats sums[GROUP] = {};
      for (int part = 0; part < PARTS && own_slots[at] >= 0; part++) {
        const Floats key = widen(own_keys[own_slots[at] * PARTS + part]);
        for (int head = 0; head < GROUP; head++) sums[head] += queries[(task * GROUP + head) * PARTS + part] * key;
      }
      for (int head = 0; head < GROUP; head++) scores[(task * GROUP + head) * length + at] = total(sums[head]);
    }
  }
}

// From probs, which are like the scores, and values, which are like the keys, fill outputs like the queries.
extern "C" void mix_values(const float* probs, const Bfloats* values, const int64_t* slots, Floats* outputs,
                           int64_t num_seqs, int64_t num_kv_heads, int64_t num_slots, int64_t length,
                           int64_t num_threads) {
#pragma omp parallel for num_threads(num_threads)
  for (int64_t task = 0; task < num_seqs * num_kv_heads; task++) {
    const int64_t* own_slots = slots + task / num_kv_heads * length;
    const Bfloats* own_values = values + task % num_kv_heads * num_slots * PARTS;
    Floats sums[GROUP][PARTS] = {};
    for (int64_t at = 0; at < length; at++) {
      for (int part = 0; part < PARTS && own_slots[at] >= 0; part++) {
        const Floats value = widen(own_values[own_slots[at] * PARTS + part]);
        for (int head = 0; head < GROUP; head++) sums[head][part] += probs[(task * GROUP + head) * length + at] * value;
      }
    }
    std::memcpy(outputs + task * GROUP * PARTS, sums, sizeof sums);
  }
}
