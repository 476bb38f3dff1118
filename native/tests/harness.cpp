#include "tests/harness.h"

#include <array>
#include <bit>
#include <cstring>
#include <numeric>

namespace kt {
namespace {

template <class T>
std::span<const uint8_t> raw(const std::vector<T>& values) {
  return {reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(T)};
}

// The levels that formats/SPEC.md lists, from the lowest up.
std::vector<int> trellis_levels(int bits) {
  const std::vector<int> ends[] = {{2, 5, 9, 16},
                                   {1, 2, 4, 5, 7, 9, 12, 16},
                                   {9, 10, 12, 14, 16, 19, 23, 29},
                                   {21, 22, 24, 26, 28, 30, 33, 36, 40, 44, 50, 59},
                                   {50, 52, 54, 57, 60, 63, 66, 69, 73, 77, 82, 87, 94, 103, 117}};
  std::vector<int> upper((1 << bits) - ends[bits - 2].size()), levels;
  std::iota(upper.begin(), upper.end(), 0);
  upper.insert(upper.end(), ends[bits - 2].begin(), ends[bits - 2].end());
  for (int level : upper) levels.insert(levels.begin(), -level - (bits >= 4));
  levels.insert(levels.end(), upper.begin(), upper.end());
  return levels;
}

}  // namespace

// Each run takes a random path. The extreme ones keep to the lowest level, or to the highest.
void TestWeights::write_paths(bool extreme) {
  const int bits = kFormats[encoding].bits, plains = 1 << (bits - 1);
  const std::vector<int> levels = trellis_levels(bits);
  for (size_t run = 0; run < values.size() / 64; ++run) {
    const size_t panel = run / (inputs / 4), first = run % (inputs / 4) * 4, line = run % 8;
    const int high = (panel + inputs / 64) % 2;
    int path[64];
    for (int& bit : path) bit = extreme ? high : random_int(0, 1);
    for (int t = 0; t < 64; ++t) {
      const auto put = [&](int plane, int value, int shift) {
        bytes[(run / 8 * bits + plane) * 64 + t] |= value << shift;
      };
      const auto before = [&](int age) { return path[(t + 64 - age) % 64]; };
      const int plain = extreme ? high * (plains - 1) : random_int(0, plains - 1);
      put(0, path[t], line);
      if (bits == 2) put(1, plain, line ^ 2);
      if (bits == 3 || bits == 4) put(1 + line % 2, plain % 4, (line ^ 2) / 2 * 2);
      if (bits == 4) put(3, plain / 4, line);
      if (bits == 5) put(1 + line % 4, plain, line / 4 * 4);
      if (bits == 6) put(1 + line % 4, plain < 16 ? 15 - plain : plain - 16, line / 4 * 4);
      if (bits == 6) put(5, plain < 16, line);
      values[(panel * 16 + t / 4) * inputs + first + t % 4] =
          levels[4 * plain + 2 * (before(0) ^ before(1) ^ before(3)) + before(2)];
    }
  }
}

// Every exponent of E4M3 occurs. The extreme rows keep to the highest level, or to the lowest.
void TestWeights::write_levels(bool extreme) {
  constexpr double kFp4[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  constexpr double kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};
  const bool fp4 = encoding == kMxfp4 || encoding == kNvfp4;
  const int run = encoding == kNvfp4 ? 16 : 32;
  subscales.resize(values.size() / 1024 * kFormats[encoding].subscale_bytes);
  const auto put_half = [&](size_t at) {
    const int negative = random_int(0, 1), exponent = random_int(1, 5), top = random_int(0, 1023);
    subscales[at] = int8_t(top),
    subscales[at + 1] = int8_t(negative << 7 | exponent << 2 | top >> 8);
    return std::ldexp(negative ? -1024 - top : 1024 + top, exponent - 25);
  };
  for (int n = 0; n < panels * 16; ++n) {
    double scale = 0, outer = 0;
    for (int k = 0; k < inputs; ++k) {
      const size_t first = size_t(n / 16) * inputs + k, lane = n % 16;
      if (k % run == 0 && encoding == kMxfp4) {
        const int exponent = random_int(120, 129);
        subscales[first / 32 * 16 + lane] = int8_t(exponent);
        scale = std::ldexp(1, exponent - 127);
      } else if (k % run == 0 && encoding == kNvfp4) {
        const int byte = random_int(0, 126);
        subscales[first / 16 * 16 + lane] = int8_t(byte);
        scale = byte < 8 ? byte / 8.0 / 64 : std::ldexp(1 + byte % 8 / 8.0, byte / 8 - 7);
      } else if (k % run == 0 && encoding == kIq4Nl) {
        scale = put_half(first / 32 * 32 + 2 * lane);
      } else if (k % run == 0) {
        const size_t record = first / 256 * 128, j = k % 256 / 32;
        const int subscale = random_int(0, 63);
        if (j == 0) outer = put_half(record + 2 * lane);
        subscales[record + 32 + 2 * lane + j / 4] |= int8_t(subscale / 16 << j % 4 * 2);
        subscales[record + 64 + 4 * lane + j / 2] |= int8_t(subscale % 16 << j % 2 * 4);
        scale = outer * (subscale - 32);
      }
      const int code = !extreme ? random_int(0, 15) : n % 2 ? 15 : fp4 ? 7 : 0;
      bytes[first / 8 * 64 + lane * 4 + k % 4] |= code << k / 4 % 2 * 4;
      values[size_t(n) * inputs + k] = (fp4 ? kFp4 : kIq4)[code] * scale;
    }
  }
  sizes = values;
}

TestWeights::TestWeights(Encoding encoding, int panels, int inputs, bool extreme)
    : encoding(encoding), panels(panels), inputs(inputs), values(size_t(panels) * 16 * inputs) {
  bytes.resize(values.size() * kFormats[encoding].bits / 8);
  if (kFormats[encoding].inputs == Format::kRowScale || encoding == kF16 || encoding == kNvfp4) {
    scales = random_floats(panels * 16, 0x1p-9f);
  }
  if (encoding >= kTrellis2 && encoding <= kTrellis6) {
    write_paths(extreme);
    return;
  }
  if (kFormats[encoding].inputs == Format::kRunScales) {
    write_levels(extreme);
    return;
  }
  if (encoding == kInt4) subscales.resize(values.size() / 32);
  for (size_t i = 0; i < subscales.size(); ++i) {
    subscales[i] = int8_t(!extreme ? random_int(-15, 16) : i / 2 % 2 ? 16 : -15);
  }
  for (int n = 0; n < panels * 16; ++n) {
    for (int k = 0; k < inputs; ++k) {
      double& value = values[size_t(n) * inputs + k];
      const size_t tile = size_t(n / 16) * (inputs / 64) + k / 64;
      const size_t in_panel = (size_t(n / 16) * inputs + k) * 16 + n % 16;
      const auto put = [&](auto stored) {
        std::memcpy(&bytes[in_panel * sizeof stored], &stored, sizeof stored);
      };
      const int code = !extreme ? random_int(-127, 127) : n % 2 ? 127 : -127;
      value = code;
      if (encoding == kInt8) {
        bytes[tile * 1024 + k % 64 / 4 * 64 + n % 16 * 4 + k % 4] = uint8_t(code + 128);
      } else if (encoding == kInt4 || encoding == kExact) {
        const int small = !extreme ? random_int(-8, 7) : n / 2 % 2 ? 7 : -8;
        bytes[tile * 512 + k % 64 / 8 * 64 + n % 16 * 4 + k % 4] |= (small + 8) << k / 4 % 2 * 4;
        value = encoding == kExact ? small + 8
                                   : small * subscales[tile * 32 + n % 16 * 2 + k % 64 / 32];
      } else if (encoding == kBf16) {
        value = code * 0x1p-9;
        put(uint16_t(std::bit_cast<uint32_t>(float(value)) >> 16));
      } else if (encoding == kF32) {
        value = code / 500.0f;
        put(float(value));
      } else {
        CHECK(encoding == kF16);
        const int exponent = random_int(0, 20), fraction = random_int(0, 1023);
        value = std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25) *
                (code < 0 ? -1 : 1);
        put(uint16_t((code < 0) << 15 | exponent << 10 | fraction));
      }
    }
  }
  if (encoding == kExact) scale_by_groups();
}

void TestWeights::scale_by_groups() {
  static int turn = 0;
  const auto offset = Grouping::Offset(turn % 4);
  const Encoding type = std::array{kF16, kBf16, kF32}[turn++ / 4 % 3];
  grouping =
      make_grouping(offset == Grouping::kTwoLevel ? 256 : 32 * random_int(1, 4), type, offset);
  const int records = divide_up(inputs, grouping.inputs), rest = type == kF32 ? 64 : 32;
  subscales.resize(size_t(panels) * records * grouping.record_bytes);
  for (int8_t& byte : subscales) byte = int8_t(random_int(0, 63));
  sizes.resize(values.size());

  // Writes a number that every type holds exactly.
  const auto put = [](Encoding type, uint8_t* field, int lane) {
    const int negative = random_int(0, 1), exponent = random_int(-14, -8), top = random_int(0, 127);
    const uint32_t single = uint32_t(negative) << 31 | (exponent + 127) << 23 | top << 16;
    const uint16_t half =
        type == kBf16 ? single >> 16 : negative << 15 | (exponent + 15) << 10 | top << 3;
    type == kF32 ? std::memcpy(field + 4 * lane, &single, 4)
                 : std::memcpy(field + 2 * lane, &half, 2);
    return double(std::bit_cast<float>(single));
  };
  for (int n = 0; n < panels * 16; ++n) {
    for (int index = 0; index < records; ++index) {
      uint8_t* record = reinterpret_cast<uint8_t*>(subscales.data()) +
                        (size_t(n / 16) * records + index) * grouping.record_bytes;
      const int lane = n % 16, first = index * grouping.inputs;
      const double scale = put(type, record, lane);
      const double minimum = offset >= Grouping::kMinimum ? put(kF16, record + rest, lane) : 0;
      for (int k = first; k < std::min(inputs, first + grouping.inputs); ++k) {
        const int level = rest + 32 + k % 256 / 32 * 16 + lane;
        const double factor = offset == Grouping::kTwoLevel ? scale * record[level] : scale;
        const double base = offset == Grouping::kCentre    ? -8 * scale
                            : offset == Grouping::kZero    ? -scale * record[rest + lane]
                            : offset == Grouping::kMinimum ? minimum
                                                           : -minimum * record[level + 128];
        const size_t at = size_t(n) * inputs + k;
        sizes[at] = std::abs(factor * values[at]) + std::abs(base);
        values[at] = factor * values[at] + base;
      }
    }
  }
}

Panels TestWeights::all() const {
  return {bytes.data(),
          bytes.size() / panels,
          panels,
          inputs,
          scales.empty() ? nullptr : scales.data(),
          subscales.data(),
          bytes.size() / panels / inputs,
          grouping};
}

Matrix TestWeights::matrix(int experts, int outputs, int logical_inputs) const {
  const int rotation = kFormats[encoding].inputs != Format::kRowScale ? 0 : inputs % 128 ? 64 : 128;
  return {encoding,       experts,  outputs,
          logical_inputs, rotation, {bytes, raw(scales), raw(subscales), order},
          grouping};
}

}  // namespace kt
