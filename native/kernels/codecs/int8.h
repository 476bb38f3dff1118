// int8 tiles, which the products read as they are stored.
#pragma once

#include "kernels/codecs/codec.h"

namespace kt {
namespace {

template <>
struct Codec<kInt8> {
  static constexpr Format kFormat = {"int8", 8, Format::kRowScale};

  static int code(const Panels& weights, int n, int k) {
    return weights.data[n / 16 * weights.stride + k / 4 * 64 + n % 16 * 4 + k % 4] - 128;
  }
};

}  // namespace
}  // namespace kt
