#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "ops/matrix.h"

#define CHECK(condition)                                                           \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::_Exit(1);                                                               \
    }                                                                              \
  } while (false)

namespace kt {

constexpr double kEpsilon = 0x1p-24;  // The relative error of one float operation.

inline std::mt19937 generator(1);

inline int random_int(int low, int high) { return low + int(generator() % (high - low + 1)); }

inline std::vector<float> random_floats(size_t count, float size = 1) {
  std::vector<float> values(count);
  for (float& value : values) value = size * float(random_int(-1 << 20, 1 << 20)) * 0x1p-20f;
  return values;
}

// Random weights, with their bytes placed by the formulas of formats/SPEC.md. Each vector has
// exactly its size, so that AddressSanitizer sees any access beyond.
struct TestWeights {
  // `extreme` gives every weight the largest size, to provoke overflow.
  TestWeights(Encoding encoding, int panels, int inputs, bool extreme = false);

  Panels all() const;
  Matrix matrix(int experts, int outputs, int logical_inputs) const;

  Encoding encoding;
  int panels, inputs;
  std::vector<double> values;  // [outputs][inputs], before the row's scale.
  std::vector<uint8_t> bytes;
  std::vector<float> scales;
  std::vector<int8_t> subscales;
  Grouping grouping = {};      // kExact takes each kind in turn.
  std::vector<double> sizes;   // With scales for groups: of the terms that make up each value.
  std::vector<int32_t> order;  // Set it to permute the inputs.

 private:
  void scale_by_groups();
  void write_levels(bool extreme);
  void write_paths(bool extreme);
};

inline std::vector<Affinity> workers(int nodes, int threads) {
  std::vector<Affinity> all;
  for (int i = 0; i < threads; ++i) all.push_back({i * nodes / threads, -1});
  return all;
}

void test_matmul(const Kernels& kernels);
void test_attention(const Kernels& kernels);
void test_rows(const Kernels& kernels);
void test_ops(const Kernels& kernels, bool all_topologies);
void test_sparse(const Kernels& kernels, bool all_topologies);
void test_pool();

}  // namespace kt
