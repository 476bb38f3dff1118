// Rows are independent, so a strip of them is rounded side by side, one row in each vector lane.
#include "quantize/int4.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

namespace kt {
namespace {

constexpr int kStrip = kMaxPanels * kPanelOutputs;
using Lanes = float[kStrip];

struct alignas(64) Group {
  Lanes weights[kGroupInputs];
  Lanes targets[kGroupInputs];  // The weights, plus what earlier groups' errors ask of them.
  Lanes errors[kGroupInputs], codes[kGroupInputs];
  Lanes step, loss;
  float lowest, highest;  // The range of a code.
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
  const float lowest = g.lowest, highest = g.highest;
  for (int i = 0; i < kStrip; ++i) inverse[i] = 1 / g.step[i];
  for (int k = 0; k < kGroupInputs; ++k) {
    Lanes target;
    for (int i = 0; i < kStrip; ++i) target[i] = g.targets[k][i];
    for (int j = 0; j < (g.with_feedback ? k : 0); ++j) {
      const float share = g.feedback[k][j];
      for (int i = 0; i < kStrip; ++i) target[i] += share * g.errors[j][i];
    }
    for (int i = 0; i < kStrip; ++i) {
      const float code = bounded(nearest(target[i] * inverse[i]), lowest, highest);
      const float rounded = code * g.step[i], missed = target[i] - rounded;
      g.codes[k][i] = code;
      g.errors[k][i] = g.weights[k][i] - rounded;
      loss[i] += g.importance[k] * missed * missed;
    }
  }
  for (int i = 0; i < kStrip; ++i) g.loss[i] = loss[i];
}

KT_CLONES void raise_peaks(const Lanes* values, Lanes& peak) {
  Lanes found;
  for (int i = 0; i < kStrip; ++i) found[i] = peak[i];
  for (int k = 0; k < kGroupInputs; ++k) {
    for (int i = 0; i < kStrip; ++i) {
      found[i] = std::abs(values[k][i]) > std::abs(found[i]) ? values[k][i] : found[i];
    }
  }
  for (int i = 0; i < kStrip; ++i) peak[i] = found[i];
}

KT_CLONES void propose_subscales(const Lanes& peak, Candidate candidate, Group& g) {
  for (int i = 0; i < kStrip; ++i) {
    const float ideal = peak[i] / -8;
    const float size = bounded(nearest(std::abs(ideal)) + candidate.offset, 1, 16);
    g.step[i] = bounded(std::copysign(size, ideal) * candidate.sign, -15, 16);
  }
}

// Rounds up to a multiple of `least` with eight significant bits, which f16 and bf16 both hold.
KT_CLONES void propose_steps(const Lanes& peak, float code, const Lanes& least, bool half,
                             Group& g) {
  for (int i = 0; i < kStrip; ++i) {
    const float ideal = peak[i] / code;
    float size = std::abs(ideal) > least[i] ? std::abs(ideal) : least[i];
    if (half) {
      size = std::bit_cast<float>((std::bit_cast<uint32_t>(size) + 0xFFFF) & 0xFFFF0000);
      size = std::ceil(size / least[i]) * least[i];
    }
    g.step[i] = std::copysign(size, ideal);
  }
}

KT_CLONES void keep_better(const Group& g, Lanes& best, Lanes& best_loss) {
  for (int i = 0; i < kStrip; ++i) {
    best[i] = g.loss[i] < best_loss[i] ? g.step[i] : best[i];
    best_loss[i] = g.loss[i] < best_loss[i] ? g.loss[i] : best_loss[i];
  }
}

// Leaves in g.step each row's best. `propose` sets g.step, and `round` sets g.loss.
void search(Group& g, size_t candidates, auto propose, auto round) {
  propose(0);
  if (candidates == 1) return;
  Lanes best, best_loss;
  for (int i = 0; i < kStrip; ++i) best[i] = g.step[i], best_loss[i] = INFINITY;
  for (size_t candidate = 0; candidate < candidates; ++candidate) {
    propose(candidate);
    round();
    keep_better(g, best, best_loss);
  }
  std::copy_n(best, kStrip, g.step);
}

// Takes a strip of rows through its inputs, 32 at a time.
class Strip {
 public:
  Strip(const Kernels& kernels, int inputs, const ErrorModel& model, int lowest, int highest)
      : kernels_(kernels),
        inputs_(inputs),
        model_(model),
        panel_floats_(size_t(inputs + 1) * kPanelOutputs),
        errors_(kMaxPanels * panel_floats_),
        negated_(inputs) {
    std::iota(same_row_.begin(), same_row_.end(), 0);
    g.with_feedback = model.feedback != nullptr;
    g.lowest = lowest, g.highest = highest;
  }

  void begin(const float* weights, int rows) {
    weights_ = weights, count = std::min(kStrip, rows);
    std::fill_n(units, kStrip, 0.0f);
  }

  // The weight that is furthest from zero. Zero for a row of nothing.
  float row_peak(int lane) {
    const float* row = weights_ + size_t(lane) * inputs_;
    kernels_.combine(row, -1, row, 0, inputs_, negated_.data());
    const float high = kernels_.maximum(row, inputs_);
    const float low = -kernels_.maximum(negated_.data(), inputs_);
    const float peak = high > -low ? high : low;
    return std::abs(peak) > 1e-30f ? peak : 0;
  }

  void load_weights(int start) {
    for (int i = 0; i < kStrip; ++i) {
      const float* row = weights_ + size_t(std::min(i, count - 1)) * inputs_ + start;
      for (int k = 0; k < kGroupInputs; ++k) g.targets[k][i] = g.weights[k][i] = row[k] * units[i];
    }
  }

  // With what the errors before `start` ask of them.
  void load(int start) {
    load_weights(start);
    for (int k = 0; k < kGroupInputs; ++k) {
      g.importance[k] = model_.importance ? model_.importance[start + k] : 1;
      if (g.with_feedback) {
        std::copy_n(model_.feedback + size_t(start + k) * inputs_ + start, k, g.feedback[k]);
      }
    }
    if (!g.with_feedback || start == 0) return;
    const auto* panels = reinterpret_cast<const uint8_t*>(errors_.data());
    const auto* feedback =
        reinterpret_cast<const uint8_t*>(model_.feedback + size_t(start) * inputs_);
    kernels_.matmul[kF32]({{panels, panel_floats_ * sizeof(float), kMaxPanels, start, nullptr,
                            nullptr, kPanelOutputs * sizeof(float)},
                           {feedback, inputs_ * sizeof(float), kGroupInputs, nullptr, nullptr},
                           {g.targets[0], kStrip, same_row_.data()},
                           {panels, nullptr},
                           nullptr});
  }

  // Rounds what is loaded, and keeps its errors. `codes`, if given, are those of the first row.
  void round(int start, int8_t* codes) {
    round_group(g);
    for (int k = 0; k < kGroupInputs; ++k) {
      for (int p = 0; p < kMaxPanels; ++p) {
        std::copy_n(g.errors[k] + p * kPanelOutputs, kPanelOutputs,
                    &errors_[p * panel_floats_ + size_t(start + k) * kPanelOutputs]);
      }
    }
    for (int i = 0; codes && i < count; ++i) {
      int8_t* row = codes + size_t(i) * inputs_ + start;
      for (int k = 0; k < kGroupInputs; ++k) row[k] = int8_t(g.codes[k][i]);
    }
  }

  // Loads and rounds several groups with the same steps. The loss is that of them all.
  void round_run(int start, int end, int8_t* codes) {
    Lanes loss = {};
    for (int at = start; at < end; at += kGroupInputs) {
      load(at);
      round(at, codes);
      for (int i = 0; i < kStrip; ++i) loss[i] += g.loss[i];
    }
    std::copy_n(loss, kStrip, g.loss);
  }

  Group g;
  Lanes units;  // Rows are rounded in units of their own size, so no loss can overflow or vanish.
  int count = 0;

 private:
  const Kernels& kernels_;
  const int inputs_;
  const ErrorModel model_;
  const size_t panel_floats_;
  const float* weights_ = nullptr;
  std::vector<float> errors_;  // As panels, so that feeding them forward is one matmul.
  std::vector<float> negated_;
  std::array<int32_t, kGroupInputs> same_row_;
};

}  // namespace

void round_int4(const Kernels& kernels, const float* weights, int rows, int inputs,
                const ErrorModel& model, const Int4Matrix& out) {
  Strip strip(kernels, inputs, model, -8, 7);
  Group& g = strip.g;
  for (size_t first = 0; first < size_t(rows); first += kStrip) {
    strip.begin(weights + first * inputs, rows - int(first));
    for (int i = 0; i < strip.count; ++i) {
      // The row's peak lands on code -8 at sub-scale 16.
      const float peak = strip.row_peak(i);
      out.scales[first + i] = peak ? peak / -128 : 0;
      strip.units[i] = peak ? 1 / out.scales[first + i] : 0;
    }
    for (int start = 0; start < inputs; start += kGroupInputs) {
      strip.load(start);
      Lanes peak = {};
      raise_peaks(g.targets, peak);
      search(
          g, std::size(kCandidates), [&](size_t c) { propose_subscales(peak, kCandidates[c], g); },
          [&] { round_group(g); });
      strip.round(start, out.codes + first * inputs);
      for (int i = 0; i < strip.count; ++i) {
        out.subscales[((first + i) * inputs + start) / kGroupInputs] = int8_t(g.step[i]);
      }
    }
  }
}

void round_groups(const Kernels& kernels, const float* weights, int rows, int inputs,
                  const ErrorModel& model, const Grid& grid, int8_t* codes, float* scales) {
  Strip strip(kernels, inputs, model, grid.lowest, grid.highest);
  Group& g = strip.g;
  const bool whole = grid.inputs == kGroupInputs;  // Then one load serves every candidate.
  for (size_t first = 0; first < size_t(rows); first += kStrip) {
    strip.begin(weights + first * inputs, rows - int(first));
    Lanes least;
    for (int i = 0; i < kStrip; ++i) {
      // A power of two, so that a step has the same significant bits in either unit.
      const float peak = i < strip.count ? strip.row_peak(i) : 0;
      strip.units[i] = peak ? std::ldexp(1.0f, -std::ilogb(peak)) : 1;
      least[i] = 0x1p-24f * (grid.half_scales ? strip.units[i] : 1);
    }
    for (int start = 0; start < inputs; start += grid.inputs) {
      const int end = start + grid.inputs;
      Lanes peak = {};
      for (int at = start; at < end; at += kGroupInputs) {
        whole ? strip.load(at) : strip.load_weights(at);
        raise_peaks(g.targets, peak);
      }
      search(
          g, grid.peak_codes.size(),
          [&](size_t c) { propose_steps(peak, grid.peak_codes[c], least, grid.half_scales, g); },
          [&] { whole ? round_group(g) : strip.round_run(start, end, nullptr); });
      int8_t* own = codes + first * inputs;
      whole ? strip.round(start, own) : strip.round_run(start, end, own);
      for (int i = 0; i < strip.count; ++i) {
        scales[((first + i) * inputs + start) / grid.inputs] = g.step[i] / strip.units[i];
      }
    }
  }
}

}  // namespace kt
