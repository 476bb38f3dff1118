// Rows are independent, so a strip of them is rounded side by side, one row in each vector lane.
#include "quantize/int4.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

// These loops are plain enough for the compiler to vectorize for each instruction set.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define KT_CLONES __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define KT_CLONES
#endif

namespace kt {
namespace {

constexpr int kStrip = kMaxPanels * kPanelOutputs;
using Lanes = float[kStrip];

struct alignas(64) Group {
  Lanes weights[kGroupInputs];
  Lanes targets[kGroupInputs];  // The weights, plus what earlier groups' errors ask of them.
  Lanes errors[kGroupInputs], codes[kGroupInputs];
  Lanes subscale, loss;
  float feedback[kGroupInputs][kGroupInputs], importance[kGroupInputs];
  bool with_feedback;
};

// Sub-scales to try, around the one that puts the group's peak at code -8: steps away from zero,
// and whether to flip the sign.
struct Candidate {
  float offset, sign;
};
constexpr Candidate kCandidates[] = {{-2, 1},  {-1, 1}, {0, 1},  {1, 1}, {2, 1},
                                     {-1, -1}, {0, -1}, {1, -1}, {2, -1}};

inline float nearest(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
inline float bounded(float x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

KT_CLONES void round_group(Group& g) {
  Lanes inverse, loss = {};
  for (int i = 0; i < kStrip; ++i) inverse[i] = 1 / g.subscale[i];
  for (int k = 0; k < kGroupInputs; ++k) {
    Lanes target;
    for (int i = 0; i < kStrip; ++i) target[i] = g.targets[k][i];
    for (int j = 0; j < (g.with_feedback ? k : 0); ++j) {
      const float share = g.feedback[k][j];
      for (int i = 0; i < kStrip; ++i) target[i] += share * g.errors[j][i];
    }
    for (int i = 0; i < kStrip; ++i) {
      const float code = bounded(nearest(target[i] * inverse[i]), -8, 7);
      const float rounded = code * g.subscale[i], missed = target[i] - rounded;
      g.codes[k][i] = code;
      g.errors[k][i] = g.weights[k][i] - rounded;
      loss[i] += g.importance[k] * missed * missed;
    }
  }
  for (int i = 0; i < kStrip; ++i) g.loss[i] = loss[i];
}

KT_CLONES void search_group(Group& g) {
  Lanes peak = {}, best, best_loss;
  for (const Lanes& target : g.targets) {
    for (int i = 0; i < kStrip; ++i) {
      peak[i] = std::abs(target[i]) > std::abs(peak[i]) ? target[i] : peak[i];
    }
  }
  for (int i = 0; i < kStrip; ++i) best[i] = 16, best_loss[i] = INFINITY;
  for (const Candidate& candidate : kCandidates) {
    for (int i = 0; i < kStrip; ++i) {
      const float ideal = peak[i] / -8;
      const float size = bounded(nearest(std::abs(ideal)) + candidate.offset, 1, 16);
      g.subscale[i] = bounded(std::copysign(size, ideal) * candidate.sign, -15, 16);
    }
    round_group(g);
    for (int i = 0; i < kStrip; ++i) {
      best[i] = g.loss[i] < best_loss[i] ? g.subscale[i] : best[i];
      best_loss[i] = g.loss[i] < best_loss[i] ? g.loss[i] : best_loss[i];
    }
  }
  for (int i = 0; i < kStrip; ++i) g.subscale[i] = best[i];
  round_group(g);
}

// The row's peak lands on code -8 at sub-scale 16. Zero for a row of nothing.
float row_scale(const Kernels& kernels, const float* row, int inputs, float* negated) {
  kernels.combine(row, -1, row, 0, inputs, negated);
  const float high = kernels.maximum(row, inputs), low = -kernels.maximum(negated, inputs);
  const float peak = high > -low ? high : low;
  return std::abs(peak) > 1e-30f ? peak / -128 : 0;
}

}  // namespace

void round_int4(const Kernels& kernels, const float* weights, int rows, int inputs,
                const ErrorModel& model, const Int4Matrix& out) {
  // A strip's errors so far, as panels, so that feeding them forward is one matmul.
  const size_t panel_floats = size_t(inputs + 1) * kPanelOutputs;
  std::vector<float> errors(kMaxPanels * panel_floats), negated(inputs);
  std::array<int32_t, kGroupInputs> same_row;
  std::iota(same_row.begin(), same_row.end(), 0);
  Group g;
  g.with_feedback = model.feedback != nullptr;

  for (int first = 0; first < rows; first += kStrip) {
    const int count = std::min(kStrip, rows - first);
    const auto at = [&](int lane, int k) { return size_t(first + lane) * inputs + k; };
    // Rows are rounded in units of their own scale, so no loss can overflow or vanish.
    Lanes units = {};
    for (int i = 0; i < count; ++i) {
      const float scale = row_scale(kernels, weights + at(i, 0), inputs, negated.data());
      out.scales[first + i] = scale;
      units[i] = scale ? 1 / scale : 0;
    }
    for (int start = 0; start < inputs; start += kGroupInputs) {
      for (int i = 0; i < kStrip; ++i) {
        const float* row = weights + at(std::min(i, count - 1), start);
        for (int k = 0; k < kGroupInputs; ++k)
          g.targets[k][i] = g.weights[k][i] = row[k] * units[i];
      }
      for (int k = 0; k < kGroupInputs; ++k) {
        g.importance[k] = model.importance ? model.importance[start + k] : 1;
        if (g.with_feedback) {
          std::copy_n(model.feedback + size_t(start + k) * inputs + start, k, g.feedback[k]);
        }
      }
      if (g.with_feedback && start > 0) {
        const auto* panels = reinterpret_cast<const uint8_t*>(errors.data());
        const auto* shares =
            reinterpret_cast<const uint8_t*>(model.feedback + size_t(start) * inputs);
        kernels.matmul[kF32]({{panels, panel_floats * sizeof(float), kMaxPanels, start, nullptr,
                               nullptr, kPanelOutputs * sizeof(float)},
                              {shares, inputs * sizeof(float), kGroupInputs, nullptr, nullptr},
                              {g.targets[0], kStrip, same_row.data()},
                              {panels, nullptr},
                              nullptr});
      }
      search_group(g);
      for (int k = 0; k < kGroupInputs; ++k) {
        for (int p = 0; p < kMaxPanels; ++p) {
          std::copy_n(g.errors[k] + p * kPanelOutputs, kPanelOutputs,
                      &errors[p * panel_floats + size_t(start + k) * kPanelOutputs]);
        }
      }
      for (int i = 0; i < count; ++i) {
        for (int k = 0; k < kGroupInputs; ++k) out.codes[at(i, start + k)] = int8_t(g.codes[k][i]);
        out.subscales[at(i, start) / kGroupInputs] = int8_t(g.subscale[i]);
      }
    }
  }
}

}  // namespace kt
