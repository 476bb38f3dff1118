// The one table behind which every instruction set's kernels stand.
//
// Kernels start no threads and allocate nothing. An output element never depends on how many rows
// or panels share its call: integer sums are exact, and float sums run in input order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace kt {

constexpr int kPanelOutputs = 16;  // Outputs in one panel of weights.
constexpr int kMaxPanels = 4;      // Panels in one matmul call.
constexpr int kTileInputs = 64;
constexpr int kInt8TileBytes = 1024;
constexpr int kGroupInputs = 32;    // Inputs that share an int4 sub-scale.
constexpr int kShortestRun = 16;    // Inputs that share an NVFP4 scale.
constexpr int kMaxInputs = 131072;  // 128 * 127 * kMaxInputs fits in int32.
constexpr int kRowSlack = 16;       // Readable rows that must follow a quantized input, for AMX.
constexpr int kMaxAttentionRows = 32;
constexpr int kStateColumns = kMaxPanels * kPanelOutputs;  // In one block of a recurrent state.

// Each has a Codec in kernels/codecs/. Their order means nothing, but the trellis codes ascend.
enum Encoding : int {
  kInt8,
  kInt4,
  kExact,
  kTrellis2,
  kTrellis3,
  kTrellis4,
  kTrellis5,
  kTrellis6,
  kBf16,
  kF32,
  kF16,
  kMxfp4,
  kNvfp4,
  kIq4Nl,
  kIq4Xs,
  kEncodingCount
};

// An array of what `make<encoding>()` gives for each.
consteval auto per_encoding(auto make) {
  return [&]<int... k>(std::integer_sequence<int, k...>) {
    return std::array{make.template operator()<Encoding(k)>()...};
  }(std::make_integer_sequence<int, kEncodingCount>{});
}

// All that code outside the kernels knows of an encoding.
struct Format {
  // Floats meet panels that have 16 adjacent outputs for each input. The others are int8 codes,
  // with a scale for the row or for each kGroupInputs, and meet tiles (formats/SPEC.md).
  // kGroupScales has InputGroups, and kRunScales has RunGroups.
  enum Inputs : uint8_t { kFloats, kRowScale, kGroupScales, kRunScales };
  const char* name;
  int bits;  // For each weight, scales aside.
  Inputs inputs = kFloats;
  int subscale_bytes = 0;  // For each tile.
  bool grouping = false;   // Whether it has the records of a Grouping in place of sub-scales.
  bool offsets = false;    // Whether group offsets must follow its input's codes.
  bool factors = false;  // Whether each output has a scale, although its inputs are not kRowScale.
  int record_tiles = 1;  // So many tiles share their sub-scales.
};
extern const std::array<Format, kEncodingCount> kFormats;

// How a kExact matrix scales its codes. Each panel has one record for each `inputs` of them: 16
// scales, then what `offset` needs. formats/SPEC.md has the fields.
struct Grouping {
  enum Offset : uint8_t { kCentre, kZero, kMinimum, kTwoLevel };
  int inputs;
  Encoding scale;  // kF16, kBf16 or kF32.
  Offset offset;
  int record_bytes;
};

// With Format::kGroupScales, one of these follows an input's codes for each kGroupInputs of them.
struct InputGroup {
  float scale, sum;
};

// Added to a small integer, these bits make the float kCarrier + that integer.
constexpr float kCarrier = 0x1.8p23f;
constexpr int32_t kCarrierBits = __builtin_bit_cast(int32_t, kCarrier);

// With Format::kRunScales, one of these follows an input's codes for each kGroupInputs of them.
struct RunGroup {
  float scale, less_carrier;  // The second is exactly -kCarrier times the first.
  int32_t whole, halves[2];   // Offsets, in the form that the table's matmuls want.
};

// The scale loses two bits, so that its product with kCarrier is exact.
[[gnu::always_inline]] inline RunGroup run_group(float scale) {
  scale = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, scale) & ~3u);
  return {scale, scale * -kCarrier, 0, {}};
}

struct Panels {
  const uint8_t* data;
  size_t stride;            // Bytes from one panel to the next.
  int count;                // 1 to kMaxPanels.
  int inputs;               // For tiles, a multiple of kTileInputs.
  const float* scales;      // One for each output, or null for 1.
  const int8_t* subscales;  // Sub-scales, or the records of `grouping`.
  size_t input_stride;      // Float encodings only: bytes from one input to the next.
  Grouping grouping = {};
};

// What the caller will multiply next, with the same strides. Only prefetched, never read.
struct Upcoming {
  const uint8_t* data;
  const int8_t* subscales;
};

struct Input {
  const uint8_t* data;  // Floats; or int8 codes, then any offsets, InputGroups or RunGroups.
  size_t stride;        // Bytes from one row to the next.
  int rows;
  const float* scales;  // One for each row, or null for 1.
  const int32_t* sums;  // The sum of each row's codes.
};

struct Output {
  float* data;
  size_t stride;            // Floats from one row to the next.
  const int32_t* add_into;  // Null overwrites row m; otherwise row add_into[m] is added to.
};

// out[m][n] = (sum over k of input[m][k] * weight[n][k]) * (weight scale[n] * input scale[m])
struct Matmul {
  Panels weights;
  Input input;
  Output output;
  Upcoming upcoming;
  uint8_t* scratch;  // For tiles of under 8 bits: kMaxPanels * kPanelOutputs * inputs bytes.
};

struct RowScale {
  float scale;  // Not finite if any input was not, so that a fault stays visible.
  int32_t sum;
};

// One of attention's products. A block is four int8 tiles: 64 columns by 64 inputs.
struct ByteProduct {
  static constexpr int kBlockBytes = kMaxPanels * kInt8TileBytes;
  static constexpr int kLeadBlocks = 4;

  Input input;
  // [groups of columns][depth], and then kLeadBlocks more, which are only prefetched.
  const uint8_t* const* blocks;
  int groups, depth;
  float* out;
  size_t out_stride;
  // For scores only.
  const float* scales = nullptr;  // Of each column.
  const float* addend = nullptr;
  size_t addend_stride = 0;
};

// One query's softmax over part of its context: `dim` weighted values, then two numbers.
struct Partial {
  float* data;
  int dim;  // 16 divides it.

  [[gnu::always_inline]] static size_t stride(int dim) { return dim + 16; }
  [[gnu::always_inline]] Partial row(size_t index) const {
    return {data + index * stride(dim), dim};
  }
  [[gnu::always_inline]] float& reference() const { return data[dim]; }
  // 0 if it has seen no token.
  [[gnu::always_inline]] float& weight_sum() const { return data[dim + 1]; }
};

// Rounds the softmax of each row's n scores to unsigned bytes, and may overwrite the scores. Each
// share is a multiple of exp(score - reference), the same multiple in every call. 64 divides n, and
// in each 64 the share of token i + 16 j is byte 4 i + j.
struct Softmax {
  float* scores;
  size_t score_stride;
  int rows, n;
  const float* inverse_scales;
  uint8_t* shares;
  size_t share_stride;
  // Gets each reference, and the sum of the shares, before rounding, times their inverse scales.
  Partial out;
};

// g * sigmoid(alpha * g + cubic * g^3) * (u + offset), where g is the gate, capped at `limit`, and
// u is up, clamped to that size. It covers the clamped SwiGLUs and GELU's tanh form.
struct Glu {
  float alpha, cubic, limit, offset;
};

struct Kernels {
  const char* name;
  int attention_rows;  // How many queries to take through both products at once.
  std::array<void (*)(const Matmul&), kEncodingCount> matmul;

  // The orthonormal Hadamard transform of each block of 64 or 128 values. `out` may be `x`.
  void (*rotate)(const float* x, int n, int block, float* out);
  // Rounds to -127..127 with one scale; 16 divides n.
  RowScale (*quantize)(const float* x, int n, int8_t* codes);
  // The same with a scale for each kGroupInputs; kTileInputs divides n.
  void (*quantize_groups)(const float* x, int n, int8_t* codes, InputGroup* groups);
  void (*quantize_runs)(const float* x, int n, int8_t* codes, RunGroup* groups);
  // One word for each kGroupInputs codes, in the form that this table's int4 matmul wants.
  void (*group_offsets)(const int8_t* codes, int n, int32_t* offsets);
  // Saturates at the largest finite half; 16 divides n.
  void (*to_f16)(const float* x, int n, uint16_t* out);
  void (*from_f16)(const uint16_t* x, int n, float* out);
  // One token of the gated delta rule (ops/recurrent.cpp) on state[key_dim][kStateColumns].
  // `decays` has one for each row. `values` has one for each column, and is replaced by the output.
  void (*delta_step)(float* state, int key_dim, const float* query, const float* key,
                     const float* decays, float beta, float* values);

  // Attention in integers. As `quantize`, but within what this table's `scores` can add exactly.
  RowScale (*quantize_query)(const float* x, int n, int8_t* codes);
  // Queries times keys (code + 128), times both scales, plus the addend.
  void (*scores)(const ByteProduct&);
  void (*weigh_shares)(const Softmax&);
  // Those shares times signed values.
  void (*mix_values)(const ByteProduct&);
  // Merges each row of `later` into the same row of `into`.
  void (*absorb)(Partial into, Partial later, int rows);
  // out[i] gains weights[r] * max(x[r][i], 0) for each row r in turn; 64 divides n.
  void (*add_relus)(const float* x, size_t stride, const float* weights, int rows, int n,
                    float* out);

  // These take any n, and `out` may be an input.
  void (*rms_norm)(const float* x, const float* weight, float eps, int n, float* out);
  void (*swiglu)(const float* gate, const float* up, int n, float* out);
  void (*glu)(const float* gate, const float* up, const Glu& how, int n, float* out);
  void (*sigmoid)(const float* x, int n, float* out);
  void (*softplus)(const float* x, int n, float* out);
  float (*dot)(const float* x, const float* y, int n);
  float (*relu_dot)(const float* x, const float* weights, int n);  // The sum of max(x, 0) * weight.
  void (*combine)(const float* x, float a, const float* y, float b, int n, float* out);  // ax + by
  void (*multiply)(const float* x, const float* y, int n, float* out);
  // Rotates the pairs (x[i], x[half + i]).
  void (*rope)(const float* x, const float* cos, const float* sin, int half, float* out);
  float (*maximum)(const float* x, int n);  // Passes over NaN.
  // out = exp((x - shift) * scale), for x <= shift and scale > 0. Returns the sum.
  float (*exp_sum)(const float* x, float shift, float scale, int n, float* out);

  // For measuring the machine. The first reads `bytes` as interleaved streams; the second
  // multiplies in registers and returns the number of operations.
  int32_t (*read_streams)(const uint8_t* data, size_t bytes, int streams, int prefetch_bytes);
  int64_t (*int8_peak)(int rounds);
};

// Input k of output n, in any encoding of weights.
float stored_weight(Encoding encoding, const Panels& weights, int n, int k);

// Each may be used only where runtime/cpu.h finds its instructions.
extern const Kernels kScalarKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvxVnniKernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAmxKernels;
extern const Kernels kNeonKernels;

}  // namespace kt
