// The reference: each kernel as its definition, one element at a time.
#include "kernels/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/codecs/all.h"

namespace kt {
namespace {

template <class Codec>
float run_scale(const Panels& weights, int n, int k) {
  const size_t panel_bytes = weights.inputs / kTileInputs * Codec::kFormat.subscale_bytes;
  const auto* records = reinterpret_cast<const uint8_t*>(weights.subscales) + n / 16 * panel_bytes;
  return Codec::scale(records, k / Codec::kRun, n % 16);
}

template <class Codec>
float dot(const Panels& weights, int n, const uint8_t* x) {
  const auto integer_sum = [&](int first, int count) {
    int32_t sum = 0;
    for (int k = first; k < first + count; ++k) sum += int8_t(x[k]) * Codec::code(weights, n, k);
    return float(sum);
  };
  float total = 0;
  if constexpr (Codec::kFormat.inputs == Format::kRowScale) {
    total = integer_sum(0, weights.inputs);
  } else if constexpr (Codec::kFormat.inputs == Format::kGroupScales) {
    for (int first = 0; first < weights.inputs; first += kGroupInputs) {
      const auto input = element<InputGroup>(x + weights.inputs, first / kGroupInputs);
      const auto [scale, base] = Codec::terms(weights, n, first);
      const float sum = integer_sum(first, kGroupInputs);
      total = std::fma(std::fma(sum, scale, base * input.sum), input.scale, total);
    }
  } else if constexpr (Codec::kFormat.inputs == Format::kRunScales) {
    for (int first = 0; first < weights.inputs; first += Codec::kRun) {
      const auto input = element<RunGroup>(x + weights.inputs, first / kGroupInputs);
      const float sum = integer_sum(first, Codec::kRun) * input.scale;
      total = std::fma(sum, run_scale<Codec>(weights, n, first), total);
    }
  } else {
    for (int k = 0; k < weights.inputs; ++k) {
      total += element<float>(x, k) * Codec::code(weights, n, k);
    }
  }
  return total;
}

template <class Codec>
float weight(const Panels& weights, int n, int k) {
  float code = Codec::code(weights, n, k);
  if constexpr (Codec::kFormat.inputs == Format::kRunScales)
    code *= run_scale<Codec>(weights, n, k);
  if constexpr (Codec::kFormat.inputs == Format::kGroupScales) {
    const auto [scale, base] = Codec::terms(weights, n, k);
    return std::fma(scale, code, base);
  }
  return weights.scales ? code * weights.scales[n] : code;
}

template <class Codec>
void matmul(const Matmul& job) {
  const auto& [weights, input, output, upcoming, scratch] = job;
  for (int m = 0; m < input.rows; ++m) {
    const uint8_t* x = input.data + m * input.stride;
    float* out = output.data + (output.add_into ? output.add_into[m] : m) * output.stride;
    for (int n = 0; n < weights.count * kPanelOutputs; ++n) {
      const float sum = dot<Codec>(weights, n, x);
      const float scale =
          (weights.scales ? weights.scales[n] : 1.0f) * (input.scales ? input.scales[m] : 1.0f);
      out[n] = output.add_into ? out[n] + sum * scale : sum * scale;
    }
  }
}

void rotate(const float* x, int n, int block, float* out) {
  std::memmove(out, x, n * sizeof(float));
  for (int span = 1; span < block; span *= 2) {
    for (int i = 0; i < n; ++i) {
      if (i & span) continue;
      const float a = out[i], b = out[i + span];
      out[i] = a + b;
      out[i + span] = a - b;
    }
  }
  for (int i = 0; i < n; ++i) out[i] *= 1 / std::sqrt(float(block));
}

RowScale quantize(const float* x, int n, int8_t* codes) {
  float largest = 0;
  for (int i = 0; i < n; ++i) {
    if (std::isnan(x[i]) || std::abs(x[i]) > largest) largest = std::abs(x[i]);
  }
  const bool usable = largest > 1e-30f && std::isfinite(largest);
  int32_t sum = 0;
  for (int i = 0; i < n; ++i) {
    codes[i] = usable ? int8_t(std::nearbyint(x[i] * (127 / largest))) : 0;
    sum += codes[i];
  }
  return {largest / 127, sum};
}

void quantize_groups(const float* x, int n, int8_t* codes, InputGroup* groups) {
  for (int at = 0; at < n; at += kGroupInputs) {
    const RowScale group = quantize(x + at, kGroupInputs, codes + at);
    *groups++ = {group.scale, float(group.sum)};
  }
}

void quantize_runs(const float* x, int n, int8_t* codes, RunGroup* groups) {
  for (int at = 0; at < n; at += kGroupInputs) {
    *groups++ = run_group(quantize(x + at, kGroupInputs, codes + at).scale);
  }
}

// The reference matmul subtracts each code's offset itself.
void group_offsets(const int8_t*, int n, int32_t* offsets) {
  std::fill_n(offsets, n / kGroupInputs, 0);
}

void to_f16(const float* x, int n, uint16_t* out) {
  for (int i = 0; i < n; ++i) {
    if (std::isnan(x[i])) {
      out[i] = 0x7e00;
      continue;
    }
    const float size = std::min(std::abs(x[i]), 65504.0f);
    const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    const int steps = int(std::nearbyint(std::ldexp(size, 10 - exponent)));
    out[i] = uint16_t(std::signbit(x[i]) << 15 | (((exponent + 14) << 10) + steps));
  }
}

void from_f16(const uint16_t* x, int n, float* out) { std::transform(x, x + n, out, half_value); }

void delta_step(float* state, int key_dim, const float* query, const float* key,
                const float* decays, float beta, float* values) {
  for (int column = 0; column < kStateColumns; ++column) {
    const auto at = [&](int d) -> float& { return state[d * kStateColumns + column]; };
    float recalled = 0, output = 0;
    for (int d = 0; d < key_dim; ++d) recalled += (at(d) *= decays[d]) * key[d];
    const float delta = beta * (values[column] - recalled);
    for (int d = 0; d < key_dim; ++d) output += (at(d) += key[d] * delta) * query[d];
    values[column] = output;
  }
}

constexpr int kAttentionRows = 8;
constexpr auto quantize_query = quantize;

template <bool kScores>
void multiply_bytes(const ByteProduct& job) {
  for (int m = 0; m < job.input.rows; ++m) {
    const uint8_t* x = job.input.data + m * job.input.stride;
    for (int n = 0; n < job.groups * 64; ++n) {
      int32_t sum = 0;
      for (int k = 0; k < job.depth * kTileInputs; ++k) {
        const uint8_t* block = job.blocks[n / 64 * job.depth + k / 64];
        const uint8_t w =
            block[n % 64 / 16 * kInt8TileBytes + k % 64 / 4 * 64 + n % 16 * 4 + k % 4];
        sum += kScores ? int8_t(x[k]) * (w - 128) : x[k] * int8_t(w);
      }
      job.out[m * job.out_stride + n] = kScores ? std::fma(sum * job.scales[n], job.input.scales[m],
                                                           job.addend[m * job.addend_stride + n])
                                                : sum;
    }
  }
}

void weigh_shares(const Softmax& job) {
  for (int row = 0; row < job.rows; ++row) {
    const float* scores = job.scores + row * job.score_stride;
    uint8_t* shares = job.shares + row * job.share_stride;
    float largest = -INFINITY, sum = 0;
    for (int i = 0; i < job.n; ++i) largest = std::max(largest, scores[i]);
    for (int i = 0; i < job.n; ++i) {
      const float share = 255 * std::exp(scores[i] - largest);
      sum += share * job.inverse_scales[i];
      shares[i / 64 * 64 + i % 16 * 4 + i % 64 / 16] =
          share > 0 ? uint8_t(std::nearbyint(share)) : 0;
    }
    job.out.row(row).reference() = largest, job.out.row(row).weight_sum() = sum;
  }
}

void absorb(Partial into, Partial later, int rows) {
  for (; rows > 0; --rows, into = into.row(1), later = later.row(1)) {
    if (later.weight_sum() == 0) continue;
    if (into.weight_sum() == 0) {
      std::copy_n(later.data, into.dim + 2, into.data);
      continue;
    }
    const float gap = later.reference() - into.reference();
    const float shrink = std::abs(gap) > 80 ? 0 : std::exp(-std::abs(gap));
    const float old_share = gap > 0 ? shrink : 1, new_share = gap > 0 ? 1 : shrink;
    for (int i = 0; i < into.dim; ++i)
      into.data[i] = into.data[i] * old_share + later.data[i] * new_share;
    into.weight_sum() = into.weight_sum() * old_share + later.weight_sum() * new_share;
    into.reference() = std::max(into.reference(), later.reference());
  }
}

void add_relus(const float* x, size_t stride, const float* weights, int rows, int n, float* out) {
  for (int r = 0; r < rows; ++r, x += stride) {
    for (int i = 0; i < n; ++i) out[i] += (x[i] < 0 ? 0 : x[i]) * weights[r];
  }
}

void rms_norm(const float* x, const float* weight, float eps, int n, float* out) {
  double squares = 0;
  for (int i = 0; i < n; ++i) squares += double(x[i]) * x[i];
  const float inverse = float(1 / std::sqrt(squares / n + eps));
  for (int i = 0; i < n; ++i) out[i] = x[i] * inverse * weight[i];
}

void swiglu(const float* gate, const float* up, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = gate[i] / (1 + std::exp(-gate[i])) * up[i];
}

void glu(const float* gate, const float* up, const Glu& how, int n, float* out) {
  for (int i = 0; i < n; ++i) {
    const float g = std::min(gate[i], how.limit), u = std::clamp(up[i], -how.limit, how.limit);
    out[i] = g / (1 + std::exp(-g * (how.alpha + g * how.cubic * g))) * (u + how.offset);
  }
}

void softplus(const float* x, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = std::max(x[i], 0.0f) + std::log1p(std::exp(-std::abs(x[i])));
}

void sigmoid(const float* x, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = 1 / (1 + std::exp(-x[i]));
}

float dot(const float* x, const float* y, int n) {
  double sum = 0;
  for (int i = 0; i < n; ++i) sum += double(x[i]) * y[i];
  return float(sum);
}

float relu_dot(const float* x, const float* weights, int n) {
  float sum = 0;
  for (int i = 0; i < n; ++i) sum += (x[i] < 0 ? 0 : x[i]) * weights[i];
  return sum;
}

void combine(const float* x, float a, const float* y, float b, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = a * x[i] + b * y[i];
}

void multiply(const float* x, const float* y, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = x[i] * y[i];
}

void rope(const float* x, const float* cos, const float* sin, int half, float* out) {
  for (int i = 0; i < half; ++i) {
    const float a = x[i], b = x[half + i];
    out[i] = a * cos[i] - b * sin[i];
    out[half + i] = b * cos[i] + a * sin[i];
  }
}

float maximum(const float* x, int n) {
  float largest = -INFINITY;
  for (int i = 0; i < n; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

float exp_sum(const float* x, float shift, float scale, int n, float* out) {
  double sum = 0;
  for (int i = 0; i < n; ++i) sum += out[i] = std::exp((x[i] - shift) * scale);
  return float(sum);
}

int32_t read_streams(const uint8_t* data, size_t bytes, int streams, int) {
  const size_t length = bytes / streams / 64 * 64;
  int32_t seen = 0;
  for (size_t at = 0; at < length; at += 64) {
    for (int s = 0; s < streams; ++s) seen ^= element<int32_t>(data + s * length + at, 0);
  }
  return seen;
}

int64_t int8_peak(int rounds) {
  volatile int8_t factor = 3;
  uint32_t sum = 0;
  for (int i = 0; i < rounds; ++i) sum += factor * int8_t(i);
  factor = int8_t(sum);
  return 2 * int64_t(rounds);
}

}  // namespace

float stored_weight(Encoding encoding, const Panels& weights, int n, int k) {
  static constexpr auto kReaders = per_encoding([]<Encoding e> { return &weight<Codec<e>>; });
  return kReaders[encoding](weights, n, k);
}

constinit const std::array<Format, kEncodingCount> kFormats =
    per_encoding([]<Encoding e> { return Codec<e>::kFormat; });

}  // namespace kt

#include "kernels/table.h"

constinit const kt::Kernels kt::kScalarKernels = make_kernels("scalar");
