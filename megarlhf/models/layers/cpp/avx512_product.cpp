// A linear layer in bf16 for a decoding step's tokens, by AVX-512's bf16 dot products. Sums are in fp32.
//
// Each of a vector's 16 lanes belongs to a token. So the weight is read as it lies, and no sum crosses the lanes.
// It is compiled with WIDTH, an even number.

#include <immintrin.h>

#include <cstdint>
#include <vector>

constexpr int64_t PAIRS = WIDTH / 2;  // a word holds two bf16 numbers
constexpr int TOKENS = 16;            // a tile of so many tokens and rows of the weight has its sums in registers
constexpr int ROWS = 16;

// From inputs [num_tokens, WIDTH] and weight [num_rows, WIDTH], fill outputs [num_tokens, num_rows]. `num_rows` is a
// multiple of ROWS.
extern "C" void project(const uint32_t* inputs, const uint32_t* weight, uint16_t* outputs, int64_t num_tokens,
                        int64_t num_rows, int64_t num_threads) {
  std::vector<uint32_t> by_lane((num_tokens + TOKENS - 1) / TOKENS * TOKENS * PAIRS);  // [tiles, PAIRS, TOKENS]
  for (int64_t token = 0; token < num_tokens; token++) {
    uint32_t* lane = &by_lane[token / TOKENS * TOKENS * PAIRS + token % TOKENS];
    for (int64_t pair = 0; pair < PAIRS; pair++) lane[pair * TOKENS] = inputs[token * PAIRS + pair];
  }

#pragma omp parallel for num_threads(num_threads)
  for (int64_t first_row = 0; first_row < num_rows; first_row += ROWS) {
    const uint32_t* rows = weight + first_row * PAIRS;
    for (int64_t first_token = 0; first_token < num_tokens; first_token += TOKENS) {
      __m512 sums[ROWS] = {};
      for (int64_t pair = 0; pair < PAIRS; pair++) {
        __builtin_prefetch(rows + (PAIRS + pair) * ROWS);  // the next rows, in order
        const __m512bh tokens = (__m512bh)_mm512_loadu_si512(&by_lane[first_token * PAIRS + pair * TOKENS]);
#pragma GCC unroll ROWS
        for (int row = 0; row < ROWS; row++) {
          sums[row] = _mm512_dpbf16_ps(sums[row], tokens, (__m512bh)_mm512_set1_epi32(rows[row * PAIRS + pair]));
        }
      }
      uint16_t rounded[ROWS][TOKENS];
#pragma GCC unroll ROWS
      for (int row = 0; row < ROWS; row++) {
        _mm256_storeu_si256((__m256i*)rounded[row], (__m256i)_mm512_cvtneps_pbh(sums[row]));
      }
      for (int token = 0; token < TOKENS && first_token + token < num_tokens; token++) {
        for (int row = 0; row < ROWS; row++) {
          outputs[(first_token + token) * num_rows + first_row + row] = rounded[row][token];
        }
      }
    }
  }
}
