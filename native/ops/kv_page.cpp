#include "ops/kv_page.h"

#include <cmath>
#include <cstring>

namespace kt {
namespace {

constexpr size_t kScalesBytes = kPageTokens * sizeof(float);
constexpr float kLeastScale = 1e-15f;  // A segment's inverses must add up in a float.

// Where the four inputs from `input` on lie for `column`, among blocks in order of their inputs.
size_t quad_offset(int column, int input) {
  return size_t(input / 64) * ByteProduct::kBlockBytes + column / 16 * kInt8TileBytes +
         input % 64 / 4 * 64 + column % 16 * 4;
}

template <class T>
struct Lanes {
  using Row [[gnu::vector_size(16)]] = T;
  static constexpr int kCount = 16 / sizeof(T);

  template <int kFirst, int... kLane>
  static Row zip(Row a, Row b, std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kCount)...);
  }

  // Reads kRows runs of 16 bytes, and writes their elements column by column as kRows others.
  template <int kRows>
  static void transpose(auto from, auto to, T flip = 0) {
    constexpr std::make_integer_sequence<int, kCount> kLanes;
    Row rows[kRows], next[kRows];
    for (int i = 0; i < kRows; ++i) std::memcpy(&rows[i], from(i), sizeof(Row));
    for (int done = 1; done < kRows; done *= 2) {
      for (int i = 0; i < kRows / 2; ++i) {
        next[2 * i] = zip<0>(rows[i], rows[kRows / 2 + i], kLanes);
        next[2 * i + 1] = zip<kCount / 2>(rows[i], rows[kRows / 2 + i], kLanes);
      }
      for (int i = 0; i < kRows; ++i) rows[i] = next[i];
    }
    for (int i = 0; i < kRows; ++i) {
      const Row flipped = rows[i] ^ flip;
      std::memcpy(to(i), &flipped, sizeof(Row));
    }
  }
};

void pack_keys(const VectorFormat& format, const Token* tokens, int part, uint8_t* out) {
  const int side = format.integer ? 4 : 8, code_bytes = int(format.code_bytes);
  for (int slot = 0; slot < kPageTokens; slot += side) {
    const uint8_t* rows[8];
    for (int i = 0; i < side; ++i) rows[i] = tokens[slot + i].keys[part];
    for (int at = 0; format.integer && at < code_bytes; at += 16) {
      uint8_t* quads = out + quad_offset(slot, at);
      Lanes<uint32_t>::transpose<4>([&](int i) { return rows[i] + at; },
                                    [&](int i) { return quads + 64 * i; }, 0x80808080u);
    }
    for (int at = 0; !format.integer && at < code_bytes; at += 16) {
      Lanes<uint16_t>::transpose<8>(
          [&](int i) { return rows[i] + at; },
          [&](int i) { return out + (at + 2 * i) * kPageTokens + 2 * slot; });
    }
  }
}

// Token i + 16 j is input 4 i + j, which is the order that Kernels::weigh_shares gives.
void pack_integer_values(int dim, const Token* tokens, uint8_t* __restrict out) {
  for (int line = 0; line < 16; ++line) {
    const uint8_t* rows[4];
    for (int j = 0; j < 4; ++j) rows[j] = tokens[line + 16 * j].value;
    for (int first = 0; first < dim; first += kPanelOutputs) {
      uint8_t* to = out + first / kPanelOutputs * kInt8TileBytes + line * 64;
      Lanes<uint8_t>::transpose<4>([&](int j) { return rows[j] + first; },
                                   [&](int j) { return to + 16 * j; });
    }
  }
}

}  // namespace

VectorFormat::VectorFormat(Encoding encoding, int dim)
    : integer(kFormats[encoding].bits == 8),
      dim(dim),
      padded(int(round_up(dim, integer ? kTileInputs : kPanelOutputs))),
      code_bytes(size_t(padded) * (integer ? 1 : 2)),
      bytes(code_bytes + (integer && dim ? sizeof(Scale) : 0)) {
  require(dim >= 0 && dim <= kMaxHeadDim && (integer || encoding == kF16), "not a possible cache");
}

void VectorFormat::align(const Kernels& kernels, const float* x, float factor, float* out) const {
  kernels.combine(x, factor, x, 0, dim, out);
  std::fill(out + dim, out + padded, 0.0f);
  rotate(kernels, out);
}

void VectorFormat::rotate(const Kernels& kernels, float* x) const {
  if (integer) kernels.rotate(x, padded, padded % 128 ? 64 : 128, x);
}

void VectorFormat::encode(const Kernels& kernels, const float* x, float* work, uint8_t* out) const {
  align(kernels, x, 1, work);
  if (!integer) return kernels.to_f16(work, padded, reinterpret_cast<uint16_t*>(out));
  float scale = kernels.quantize(work, padded, reinterpret_cast<int8_t*>(out)).scale;
  if (scale < kLeastScale) std::fill_n(out, padded, 0), scale = kLeastScale;
  const Scale all = {scale, std::log(scale), 1 / scale, 0};
  std::memcpy(out + code_bytes, &all, sizeof all);
}

void VectorFormat::decode(const Kernels& kernels, const uint8_t* encoded, float* out) const {
  if (!integer) return kernels.from_f16(reinterpret_cast<const uint16_t*>(encoded), padded, out);
  const float step = scale(encoded).scale;
  std::transform(encoded, encoded + padded, out, [=](int8_t code) { return code * step; });
  rotate(kernels, out);
}

VectorFormat::Scale VectorFormat::scale(const uint8_t* encoded) const {
  Scale found;
  std::memcpy(&found, encoded + code_bytes, sizeof found);
  return found;
}

PageFormat::PageFormat(Encoding encoding, int key_dim, int rope_dim, int value_dim)
    : keys{{encoding, key_dim}, {encoding, rope_dim}},
      value(encoding, value_dim),
      integer(value.integer),
      parts(rope_dim ? 2 : 1),
      key_code_bytes_((keys[0].code_bytes + keys[1].code_bytes) * kPageTokens),
      key_bytes(key_code_bytes_ + (integer ? parts * kScalesBytes : 0)),
      value_bytes(value.code_bytes * kPageTokens + (integer && value_dim ? 2 * kScalesBytes : 0)) {}

void PageFormat::put_scales(Page page, int slot, const Token& token) const {
  for (int part = 0; part < parts; ++part) {
    key_scales(page, part)[slot] = keys[part].scale(token.keys[part]).scale;
  }
  if (!value.dim) return;
  const VectorFormat::Scale scale = value.scale(token.value);
  value_scales(page)[slot] = scale.log, value_scales(page)[kPageTokens + slot] = scale.inverse;
}

void PageFormat::put(Page page, int slot, const Token& token) const {
  for (int part = 0; part < parts; ++part) {
    uint8_t* to = key_codes(page, part);
    const uint8_t* from = token.keys[part];
    for (int d = 0, end = keys[part].padded; d < end; d += integer ? 4 : 1) {
      if (integer) {
        uint32_t quad;
        std::memcpy(&quad, from + d, 4);
        quad ^= 0x80808080u;
        std::memcpy(to + quad_offset(slot, d), &quad, 4);
      } else {
        std::memcpy(to + 2 * (d * kPageTokens + slot), from + 2 * d, 2);
      }
    }
  }
  if (!integer) {
    std::copy_n(token.value, value.code_bytes, page.values + slot * value.code_bytes);
    return;
  }
  uint8_t* to = page.values + slot % 16 * 64 + slot / 16;
  for (int d = 0, end = value.padded; d < end; d += kPanelOutputs, to += kInt8TileBytes) {
    for (int i = 0; i < kPanelOutputs; ++i) to[4 * i] = token.value[d + i];
  }
  put_scales(page, slot, token);
}

void PageFormat::pack(Page page, Token (&tokens)[kPageTokens], int count) const {
  std::fill(tokens + count, tokens + kPageTokens, tokens[0]);
  for (int part = 0; part < parts; ++part) {
    pack_keys(keys[part], tokens, part, key_codes(page, part));
  }
  if (integer) pack_integer_values(value.padded, tokens, page.values);
  for (int slot = 0; slot < count; ++slot) {
    if (integer) {
      put_scales(page, slot, tokens[slot]);
    } else {
      std::copy_n(tokens[slot].value, value.code_bytes, page.values + slot * value.code_bytes);
    }
  }
}

}  // namespace kt
