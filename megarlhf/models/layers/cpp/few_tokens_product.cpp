// A linear layer in bf16 for a few tokens, which costs no more than reading its weight once. Sums are in fp32.
//
// It needs no bf16 instructions, and is compiled with WIDTH, a multiple of 32.

#include <vector>

#include "vectors.h"

constexpr int TOKENS = 4;  // a tile of so many tokens and rows of the weight has its sums in registers
constexpr int ROWS = 4;

// A word holds two bf16 numbers, each of which is the upper half of a float.
static inline Floats even_elements(const Words& pairs) { return (Floats)(pairs << 16); }
static inline Floats odd_elements(const Words& pairs) { return (Floats)(pairs & 0xFFFF0000); }

static inline uint16_t round_to_bf16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// From inputs [num_tokens, WIDTH] and weight [num_rows, WIDTH], fill outputs [num_tokens, num_rows]. `num_rows` is a
// multiple of ROWS.
extern "C" void project(const Words* inputs, const Words* weight, uint16_t* outputs, int64_t num_tokens,
                        int64_t num_rows, int64_t num_threads) {
  constexpr int64_t parts = WIDTH / 32;
  std::vector<float> widened((num_tokens + TOKENS - 1) / TOKENS * TOKENS * WIDTH);
  Floats* wide_inputs = (Floats*)widened.data();
  for (int64_t at = 0; at < num_tokens * parts; at++) {
    wide_inputs[2 * at] = even_elements(inputs[at]);
    wide_inputs[2 * at + 1] = odd_elements(inputs[at]);
  }

#pragma omp parallel for num_threads(num_threads)
  for (int64_t first_row = 0; first_row < num_rows; first_row += ROWS) {
    for (int64_t first_token = 0; first_token < num_tokens; first_token += TOKENS) {
      Floats sums[ROWS][TOKENS] = {};
      for (int64_t part = 0; part < parts; part++) {
#pragma GCC unroll ROWS
        for (int row = 0; row < ROWS; row++) {
          const Words* pairs = weight + (first_row + row) * parts + part;
          __builtin_prefetch(weight + (first_row + 2 * ROWS) * parts + part * ROWS + row);  // a later tile, in order
#pragma GCC unroll TOKENS
          for (int token = 0; token < TOKENS; token++) {
            const Floats* input = wide_inputs + 2 * ((first_token + token) * parts + part);
            sums[row][token] += even_elements(*pairs) * input[0];
            sums[row][token] += odd_elements(*pairs) * input[1];
          }
        }
      }
#pragma GCC unroll TOKENS
      for (int token = 0; token < TOKENS; token++) {
        if (first_token + token == num_tokens) break;
#pragma GCC unroll ROWS
        for (int row = 0; row < ROWS; row++) {
          outputs[(first_token + token) * num_rows + first_row + row] = round_to_bf16(total(sums[row][token]));
        }
      }
    }
  }
}
