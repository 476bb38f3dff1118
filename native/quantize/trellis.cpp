// Panels are independent, so a strip of them is searched side by side, one in each vector lane.
#include "quantize/trellis.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <memory>
#include <vector>

namespace kt {
namespace {

constexpr int kLanes = 8;
constexpr int kColumns = kLanes * kPanelOutputs;  // Column n * kLanes + p is output n of panel p.
constexpr int kRunInputs = 4;
constexpr int kRun = kPanelOutputs * kRunInputs;
constexpr int kStates = 8, kSubsets = 4;
// So many places on each side of a run's seam decide the state there.
constexpr int kSeamPlaces = 24;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Columns = Floats[kPanelOutputs];

// A window is the latest four path bits, the newest lowest. Level i is in subset i % 4.
constexpr int subset_of(unsigned window) {
  return 2 * (std::popcount(window & 0b1011) & 1) + (window >> 2 & 1);
}

constexpr int32_t kSubsetOfWindow = [] {
  uint32_t packed = 0;
  for (int window = 0; window < 2 * kStates; ++window) packed |= subset_of(window) << 2 * window;
  return packed;
}();

class Levels {
 public:
  static constexpr int kHalves = 512;  // Levels are whole, so the nearest changes only at halves.

  explicit Levels(std::span<const int8_t> levels) : top_(std::min(-levels[0], +levels.back())) {
    for (size_t i = 0; i < levels.size(); ++i) index[uint8_t(levels[i])] = uint8_t(i);
    for (int half = 0; half < kHalves; ++half) {
      const float x = (half - kHalves / 2 + 0.5f) / 2;
      for (int subset = 0; subset < kSubsets; ++subset) {
        size_t i = subset;
        while (i + kSubsets < levels.size() && 2 * x > levels[i] + levels[i + kSubsets]) {
          i += kSubsets;
        }
        nearest[half] |= uint32_t(uint8_t(levels[i])) << 8 * subset;
      }
    }
    // The path goes out of its way for a weight between distant levels, at its neighbours' cost.
    const size_t middle = levels.size() / 2, quarter = levels.size() / 4;
    const float usual = (levels[middle + quarter] - levels[middle - quarter]) / (2.0f * quarter);
    for (int bin = 0; bin < kBins; ++bin) {
      const float x = (bin + 0.5f) / kBins * top_;
      const auto above = std::upper_bound(levels.begin() + 2, levels.end() - 1, x);
      const float gap = (*above - above[-2]) / 2.0f;
      granular_[bin] = gap * (gap / 12 + kDetour * usual);
    }
  }

  // The scale that should leave the least error. Rotation makes most rows Gaussian, but a row
  // whose weight lies in a few Hadamard blocks must not be clipped.
  float scale_for(const float* row, int inputs) const {
    float peak = 0, squares = 0;
    for (int k = 0; k < inputs; ++k) peak = std::max(peak, std::abs(row[k]));
    if (peak < 1e-30f) return 0;
    std::array<float, kBins + 1> counts = {};
    for (int k = 0; k < inputs; ++k) ++counts[int(std::abs(row[k]) * (kBins / peak))];
    for (int bin = 0; bin <= kBins; ++bin) squares += counts[bin] * (bin + 0.5f) * (bin + 0.5f);
    const float rms = std::sqrt(squares / inputs);
    float best = 0, least = INFINITY;
    // The place of the top level, in bins.
    for (float top = 1.2f * kBins; top > rms; top *= 0.96f) {
      float loss = 0;
      for (int bin = 0; bin <= kBins; ++bin) {
        const float x = (bin + 0.5f) * (1 / top), over = std::max(x - 1, 0.0f) * top_;
        loss += counts[bin] * (granular_[std::min(int(x * kBins), kBins - 1)] + over * over);
      }
      if (loss * top * top < least) least = loss * top * top, best = top;
    }
    return best / kBins * peak / top_;
  }

  uint32_t nearest[kHalves] = {};  // A byte for each subset.
  uint8_t index[256] = {};

 private:
  static constexpr int kBins = 96;
  // What keeping to a path adds to the squared error of evenly spaced levels, in squared gaps.
  static constexpr float kDetour = 0.18f;
  const float top_;
  float granular_[kBins];
};

struct Search {
  Floats distances[kRun][kSubsets];
  Ints nearest[kRun];
  Ints older[kRun];  // Bit s is the path bit that the best way into state s drops.
};

// Viterbi's forward pass over `count` places from `first` on, around the run.
[[gnu::always_inline]] inline void advance(Search& search, int first, int count,
                                           Floats (&costs)[kStates]) {
  for (int step = first; step < first + count; ++step) {
    const Floats* distances = search.distances[step % kRun];
    Floats next[kStates];
    Ints older = {};
#pragma GCC unroll 8
    for (int s = 0; s < kStates; ++s) {
      const Floats zero = costs[s / 2] + distances[subset_of(s)];
      const Floats one = costs[(s + kStates) / 2] + distances[subset_of(s + kStates)];
      next[s] = one < zero ? one : zero;
      older |= (next[s] != zero) & (1 << s);
    }
    search.older[step % kRun] = older;
    std::copy_n(next, kStates, costs);
  }
}

// Replaces the targets of four inputs by the levels of a closed path near them.
[[gnu::always_inline]] inline void round_run(const Levels& levels, const float* importance,
                                             Columns* values) {
  Search search;
  for (int t = 0; t < kRun; ++t) {
    Floats x = values[t % kRunInputs][t / kRunInputs];
    x = x > -127.9f ? x : -127.9f;
    x = x < 127.9f ? x : 127.9f;
    const Ints halves = __builtin_convertvector(x * 2 + Levels::kHalves / 2, Ints);
    Ints nearest;
    for (int lane = 0; lane < kLanes; ++lane) nearest[lane] = levels.nearest[halves[lane]];
    search.nearest[t] = nearest;
#pragma GCC unroll 4
    for (int subset = 0; subset < kSubsets; ++subset) {
      const Floats missed = x - __builtin_convertvector(nearest << (24 - 8 * subset) >> 24, Floats);
      search.distances[t][subset] = missed * missed * importance[t % kRunInputs];
    }
  }

  Floats costs[kStates] = {};
  advance(search, kRun - kSeamPlaces, 2 * kSeamPlaces, costs);
  Ints state = {};
  for (int s = 1; s < kStates; ++s) {
    state = costs[s] < costs[0] ? s : state;
    costs[0] = costs[s] < costs[0] ? costs[s] : costs[0];
  }
  for (int t = kSeamPlaces - 1; t >= 0; --t) {
    state = (state | (search.older[t] >> state & 1) << 3) >> 1;
  }

  for (int s = 0; s < kStates; ++s) costs[s] = state == s ? Floats{} : Floats{} + INFINITY;
  advance(search, 0, kRun, costs);
  for (int t = kRun - 1; t >= 0; --t) {
    const Ints window = state | (search.older[t] >> state & 1) << 3;
    const Ints subset = kSubsetOfWindow >> 2 * window & 3;
    values[t % kRunInputs][t / kRunInputs] =
        __builtin_convertvector(search.nearest[t] << (24 - 8 * subset) >> 24, Floats);
    state = window >> 1;
  }
}

// 32 inputs of a strip, in units of each row's scale.
struct alignas(64) Group {
  Columns weights[kGroupInputs], levels[kGroupInputs], errors[kGroupInputs];
  Columns carried[kGroupInputs];  // The feedback of earlier groups' errors.
  float feedback[kGroupInputs][kGroupInputs], importance[kGroupInputs];
};

KT_CLONES void round_group(const Levels& levels, bool with_feedback, Group& g) {
  for (int first = 0; first < kGroupInputs; first += kRunInputs) {
    // The path is chosen for all four inputs at once, so they cannot make up for each other.
    // Their targets are those at which all four terms of the loss vanish.
    Columns shifts[kRunInputs];
    float importance[kRunInputs];
    for (int i = 0, k = first; i < kRunInputs; ++i, ++k) {
      importance[i] = g.importance[k];
      for (int later = k + 1; later < first + kRunInputs; ++later) {
        importance[i] += g.importance[later] * g.feedback[later][k] * g.feedback[later][k];
      }
      std::copy_n(g.carried[k], kPanelOutputs, shifts[i]);
      for (int j = 0; with_feedback && j < k; ++j) {
        const float share = j < first ? g.feedback[k][j] : -g.feedback[k][j];
        const Columns& earlier = j < first ? g.errors[j] : shifts[j - first];
        for (int n = 0; n < kPanelOutputs; ++n) shifts[i][n] += share * earlier[n];
      }
      for (int n = 0; n < kPanelOutputs; ++n) g.levels[k][n] = g.weights[k][n] + shifts[i][n];
    }
    round_run(levels, importance, g.levels + first);
    for (int k = first; k < first + kRunInputs; ++k) {
      for (int n = 0; n < kPanelOutputs; ++n) g.errors[k][n] = g.weights[k][n] - g.levels[k][n];
    }
  }
}

// A strip's errors so far. They are kept as panels, so that feeding them forward is a matmul.
class Errors {
 public:
  explicit Errors(int inputs)
      : inputs_(inputs),
        panel_floats_(size_t(inputs + 1) * kPanelOutputs),
        floats_(kLanes * panel_floats_) {}

  void keep(const Group& g, int start) {
    for (int k = 0; k < kGroupInputs; ++k) {
      for (int p = 0; p < kLanes; ++p) {
        std::copy_n(reinterpret_cast<const float*>(g.errors[k]) + p * kPanelOutputs, kPanelOutputs,
                    &floats_[p * panel_floats_ + size_t(start + k) * kPanelOutputs]);
      }
    }
  }

  void carry(const Kernels& kernels, const float* feedback, int start, Group& g) const {
    const auto* rows = reinterpret_cast<const uint8_t*>(feedback + size_t(start) * inputs_);
    for (int p = 0; p < kLanes; p += kMaxPanels) {
      const auto* panels = reinterpret_cast<const uint8_t*>(&floats_[p * panel_floats_]);
      float* out = reinterpret_cast<float*>(g.carried) + p * kPanelOutputs;
      kernels.matmul[kF32]({{panels, panel_floats_ * sizeof(float), kMaxPanels, start, nullptr,
                             nullptr, kPanelOutputs * sizeof(float)},
                            {rows, inputs_ * sizeof(float), kGroupInputs, nullptr, nullptr},
                            {out, kColumns, nullptr},
                            {panels, nullptr},
                            nullptr});
    }
  }

 private:
  const int inputs_;
  const size_t panel_floats_;
  std::vector<float> floats_;
};

}  // namespace

void round_trellis(const Kernels& kernels, const float* weights, int rows, int inputs,
                   const ErrorModel& model, std::span<const int8_t> given,
                   const TrellisMatrix& out) {
  const Levels levels(given);
  Errors errors(model.feedback ? inputs : 0);
  for (size_t first = 0; first < size_t(rows); first += kColumns) {
    const int count = std::min<int>(kColumns, rows - first);
    const float* strip = weights + first * inputs;
    const auto g = std::make_unique<Group>();
    float units[kColumns];
    for (int row = 0; row < count; ++row) {
      const float scale = levels.scale_for(strip + size_t(row) * inputs, inputs);
      out.scales[first + row] = scale, units[row] = scale ? 1 / scale : 0;
    }
    for (int start = 0; start < inputs; start += kGroupInputs) {
      for (int row = 0; row < count; ++row) {
        const float* from = strip + size_t(row) * inputs + start;
        for (int k = 0; k < kGroupInputs; ++k) {
          g->weights[k][row % kPanelOutputs][row / kPanelOutputs] = from[k] * units[row];
        }
      }
      for (int k = 0; k < kGroupInputs; ++k) {
        g->importance[k] = model.importance ? model.importance[start + k] : 1;
        if (model.feedback) {
          std::copy_n(model.feedback + size_t(start + k) * inputs + start, k, g->feedback[k]);
        }
      }
      if (model.feedback && start) errors.carry(kernels, model.feedback, start, *g);
      round_group(levels, model.feedback, *g);
      if (model.feedback) errors.keep(*g, start);
      for (int row = 0; row < count; ++row) {
        uint8_t* to = out.indices + (first + row) * inputs + start;
        for (int k = 0; k < kGroupInputs; ++k) {
          to[k] =
              levels.index[uint8_t(int(g->levels[k][row % kPanelOutputs][row / kPanelOutputs]))];
        }
      }
    }
  }
}

}  // namespace kt
