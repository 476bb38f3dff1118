// The forms in which attention keeps vectors, and pages of kPageTokens keys and values.
//
// In f16, keys lie as [dim][tokens] and values as [tokens][dim], for float matmuls. In int8 each
// vector is rotated, which spreads its few large dimensions, and rounded with a scale of its own.
// Keys and values then lie as the blocks of a ByteProduct, followed by their scales.
#pragma once

#include "ops/program.h"

namespace kt {

constexpr int kMaxHeadDim = 4096;

// One vector by itself: its codes, and in int8 then its Scale.
struct VectorFormat {
  struct Scale {
    float scale, log, inverse, unused;
  };

  // `encoding` is f16 or int8. A `dim` of 0 stands for no vector.
  VectorFormat(Encoding encoding, int dim);

  // Writes x * factor as `padded` floats, rotated as the codes are.
  void align(const Kernels& kernels, const float* x, float factor, float* out) const;
  // Applies the rotation, which is its own inverse.
  void rotate(const Kernels& kernels, float* x) const;
  // `work` holds `padded` floats.
  void encode(const Kernels& kernels, const float* x, float* work, uint8_t* out) const;
  void decode(const Kernels& kernels, const uint8_t* encoded, float* out) const;
  Scale scale(const uint8_t* encoded) const;

  bool integer;
  int dim, padded;
  size_t code_bytes, bytes;
};

// A key has two parts where they differ in size, as MLA's latent and k_rope do.
constexpr int kKeyParts = 2;

struct Token {
  const uint8_t* keys[kKeyParts];
  const uint8_t* value;
};

struct Page {
  uint8_t *keys, *values;
};

class PageFormat {
 public:
  PageFormat(Encoding encoding, int key_dim, int rope_dim, int value_dim);

  size_t bytes() const { return key_bytes + value_bytes; }
  Page page_at(uint8_t* data) const { return {data, data + key_bytes}; }

  void put(Page page, int slot, const Token& token) const;
  // Fills a whole page, many times faster. Only the first `count` tokens need be given.
  void pack(Page page, Token (&tokens)[kPageTokens], int count) const;

  uint8_t* key_codes(Page page, int part) const {
    return page.keys + (part ? keys[0].code_bytes * kPageTokens : 0);
  }
  float* key_scales(Page page, int part) const {
    return reinterpret_cast<float*>(page.keys + key_code_bytes_) + part * kPageTokens;
  }
  // The logarithms of the values' scales, and then their inverses.
  float* value_scales(Page page) const {
    return reinterpret_cast<float*>(page.values + value.code_bytes * kPageTokens);
  }

  const VectorFormat keys[kKeyParts], value;
  const bool integer;
  const int parts;

 private:
  void put_scales(Page page, int slot, const Token& token) const;

  const size_t key_code_bytes_;

 public:
  const size_t key_bytes, value_bytes;
};

}  // namespace kt
