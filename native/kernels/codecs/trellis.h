// Trellis codes of 2 to 6 bits (formats/SPEC.md). A block is eight lines of a tile, as one plane of
// 64 bytes for each bit. Its path bits are decoded for all eight lines at once, and a byte shuffle
// then turns each line's indices into int8 levels.
#pragma once

#include "kernels/codecs/codec.h"

namespace kt {
namespace {

constexpr int kBlockLines = 8;
constexpr int kBlockInputs = 4 * kBlockLines;

// The upper halves of the levels. For 5 and 6 bits only the last 16, below which they count from 0.
constexpr int kUpperLevels[][16] = {
    {2, 5, 9, 16},
    {1, 2, 4, 5, 7, 9, 12, 16},
    {0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 12, 14, 16, 19, 23, 29},
    {16, 17, 18, 19, 21, 22, 24, 26, 28, 30, 33, 36, 40, 44, 50, 59},
    {48, 50, 52, 54, 57, 60, 63, 66, 69, 73, 77, 82, 87, 94, 103, 117}};
constexpr const char* kTrellisNames[] = {"trellis2", "trellis3", "trellis4", "trellis5",
                                         "trellis6"};

constexpr int trellis_level(int bits, int index) {
  const int half = 1 << bits, counted = half > 16 ? half - 16 : 0;
  const int place = index < half ? half - 1 - index : index - half;
  const int upper = place < counted ? place : kUpperLevels[bits - 2][place - counted];
  return index < half ? -upper - (bits >= 4) : upper;
}

#ifdef KT_VECTOR_BYTES
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));
using I8 = int8_t __attribute__((vector_size(kVectorBytes)));

template <int kBits, int kBias>
struct TrellisDecoder {
  KT_INLINE TrellisDecoder(const uint8_t* block, int v) : planes(block + v * kVectorBytes) {
    U16 u = path<2>(block, v), z = plane(0) ^ path<1>(block, v) ^ path<3>(block, v);
    // The levels of 6 bits are made as magnitudes, and mirroring a level inverts its subset.
    if constexpr (kBits == 6) u ^= plane(5), z ^= plane(5);
    const U16 swapped = (u >> 1 ^ z) & 0x5555;
    subsets[0] = u ^ (swapped + swapped), subsets[1] = z ^ swapped;
  }

  // Calls use(line, levels + kBias) for the even lines of the block, or for the odd.
  template <int kOdd>
  KT_INLINE void four_lines(auto use) const {
    if constexpr (kBits <= 4) {
      // Exchanging two bits of each nibble gives four indices, with no shift. In two of them the
      // subset is then the upper half, and their tables are transposed.
      const U16 plain = plane(kBits == 2 ? 1 : 1 + kOdd);
      const U16 swapped = (subsets[kOdd] ^ plain) & 0x3333;
      const U16 straight = plain ^ swapped, transposed = subsets[kOdd] ^ swapped;
      use(kOdd, from_nibble<kOdd>(straight));
      use(kOdd + 2, from_nibble<kOdd + 2>(transposed));
      use(kOdd + 4, from_nibble<kOdd + 4>(straight >> 4));
      use(kOdd + 6, from_nibble<kOdd + 6>(transposed >> 4));
    } else {
      use(kOdd, from_index<kOdd>());
      use(kOdd + 4, from_index<kOdd + 4>());
      use(kOdd + 2, from_index<kOdd + 2>());
      use(kOdd + 6, from_index<kOdd + 6>());
    }
  }

  KT_INLINE void eight_lines(auto use) const { four_lines<0>(use), four_lines<1>(use); }

 private:
  struct alignas(kVectorBytes) Table {
    uint8_t bytes[kVectorBytes];
  };

  static consteval Table make_table(auto entry) {
    Table table;
    for (int i = 0; i < kVectorBytes; ++i) table.bytes[i] = uint8_t(entry(i % 16));
    return table;
  }

  template <bool kTransposed, int kOdd, int kFirst>
  static constexpr Table kLevels = make_table([](int nibble) {
    const int subset = kTransposed ? nibble >> 2 : nibble & 3;
    const int plain = kTransposed ? nibble & 3 : nibble >> 2;
    return trellis_level(kBits, kFirst + 4 * (kBits == 2 ? plain >> kOdd & 1 : plain) + subset) +
           kBias;
  });

  // Most levels of 5 and 6 bits count on by one. This gives what 16 others add to their index.
  template <int kFirst, int kIndex, int kAdded>
  static constexpr Table kTail =
      make_table([](int i) { return trellis_level(kBits, kFirst + i) - (kIndex + i) + kAdded; });

  // The path bits from kAge places earlier, around the run.
  template <int kAge>
  static KT_INLINE U16 path(const uint8_t* block, int v) {
    if (v) return load<U16>(block + v * kVectorBytes - kAge);
    return U16(earlier_bytes<kAge>(load<I32>(block + 64 - kVectorBytes), load<I32>(block)));
  }

  KT_INLINE U16 plane(int index) const { return load<U16>(planes + 64 * index); }
  static KT_INLINE U8 look(const Table& table, U8 indices) {
    return U8(lookup(load<I32>(table.bytes), I32(indices)));
  }

  template <int kLine>
  KT_INLINE I32 from_nibble(U16 nibbles) const {
    constexpr bool kTransposed = kLine & 2;
    const U8 indices = U8(nibbles) & 15;
    const U8 lower = look(kLevels < kTransposed, kBits == 2 && kLine & 1, 0 >, indices);
    if constexpr (kBits == 4) {
      const U8 upper = look(kLevels<kTransposed, 0, 16>, indices);
      return I32(I8(plane(3) << (7 - kLine)) < 0 ? upper : lower);
    }
    return I32(lower);
  }

  template <int kLine>
  KT_INLINE I32 from_index() const {
    const U16 nibbles = plane(1 + kLine % 4);
    const U8 index = (U8(subsets[kLine & 1] >> (kLine & 6)) & 3) |
                     (U8(kLine < 4 ? nibbles << 2 : nibbles >> 2) & 0x3c);
    const U8 above = U8(excess_bytes(I32(index), splat(48 * 0x01010101)));
    if constexpr (kBits == 6) {
      static_assert(kBias == 128);
      const I8 negative = I8(plane(5) << (7 - kLine)) < 0;
      return I32((index + look(kTail<112, 48, kBias>, above)) ^ U8(negative));
    } else {
      const U8 below = U8(smaller_bytes(I32(index), splat(15 * 0x01010101)));
      return I32(index + look(kTail<0, 0, kBias>, below) + look(kTail<48, 48, 32>, above));
    }
  }

  const uint8_t* planes;
  U16 subsets[2];  // Of the even lines, and of the odd: two bits for each.
};
#endif

template <Encoding kEncoding>
  requires(kEncoding >= kTrellis2 && kEncoding <= kTrellis6)
struct Codec<kEncoding> {
  static constexpr int kBits = kEncoding - kTrellis2 + 2;
  static constexpr int kBlockBytes = 64 * kBits;
  static constexpr Format kFormat = {kTrellisNames[kBits - 2], kBits, Format::kRowScale};

  static int code(const Panels& weights, int n, int k) {
    const uint8_t* block = weights.data + n / 16 * weights.stride + k / kBlockInputs * kBlockBytes;
    const int line = k % kBlockInputs / 4, place = n % 16 * 4 + k % 4;
    const auto path = [&](int age) { return block[(place - age) & 63] >> line & 1; };
    const auto byte = [&](int plane) { return block[64 * plane + place]; };
    const int field = (line & 6) ^ 2;
    int plain = kBits == 2   ? byte(1) >> (field + line % 2) & 1
                : kBits <= 4 ? byte(1 + line % 2) >> field & 3
                             : byte(1 + line % 4) >> (line & 4) & 15;
    if (kBits == 4) plain += 4 * (byte(3) >> line & 1);
    if (kBits == 6) plain = byte(5) >> line & 1 ? 15 - plain : 16 + plain;
    return trellis_level(kBits, 4 * plain + 2 * (path(0) ^ path(1) ^ path(3)) + path(2));
  }

#ifdef KT_VECTOR_BYTES
  static KT_INLINE void unpack(const uint8_t* w, const int8_t*, uint8_t* out) {
    KT_UNROLL for (int block = 0; block < kTileInputs / kBlockInputs; ++block) {
      KT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        uint8_t* to = out + block * kBlockLines * 64 + v * kVectorBytes;
        TrellisDecoder<kBits, 128>(w + block * kBlockBytes, v)
            .eight_lines([&](int line, I32 levels) KT_ALWAYS { store(to + 64 * line, levels); });
      }
    }
  }

  // Up to 5 bits, levels that count from zero take the cheaper product of nibbles. On AVX2 an
  // int16 then holds the products of so many lines.
  static constexpr int kLowest = trellis_level(kBits, 0);
  static constexpr int kSummedLines =
      32767 / (2 * 127) / (trellis_level(kBits, (2 << kBits) - 1) - kLowest);
  using Decoder = TrellisDecoder<kBits, kSummedLines ? -kLowest : 128>;
  static constexpr int kExcess = kSummedLines ? -kLowest : kWeightBias;

  struct Direct {
    static constexpr bool takes(int rows) { return rows < kUnpackTrellisFrom; }
    static constexpr int kBlockPlanes = kBits;
    static constexpr int kMaxRows = kTrellisRows;
    static constexpr int kNarrowRows = kMaxRows;
    static constexpr int kRegisters = kPanelVectors == 1 ? 12 : 0;

    template <int kRows, int kPanels>
    __attribute__((noinline)) static void block(const Matmul& job, int row, int panel, auto ahead) {
      constexpr int kVectors = kPanels * kPanelVectors;
      // A product takes longer than decoding, so a lone sum is kept as several.
      constexpr int kChains = kPairsSaturate || kRows * kVectors > 2 ? 1 : 4;
      const size_t w_stride = job.weights.stride, x_stride = job.input.stride;
      const uint8_t* w = job.weights.data + panel * w_stride;
      const uint8_t* x = job.input.data + row * x_stride;

      I32 totals[kChains][kRows][kVectors] = {};
      Decoder next(w, 0);  // Its chain of steps is long, so it runs one vector ahead.
      for (const uint8_t* end = x + job.weights.inputs; x != end; x += kBlockInputs) {
        const uint8_t* following = x + kBlockInputs == end ? w : w + kBlockBytes;
        KT_UNROLL for (int plane = 0; plane < kBits; ++plane) ahead.template advance<kPanels>();
        KT_UNROLL for (int v = 0; v < kVectors; ++v) {
          I32 partials[kRows] = {};
          int done = 0;
          const Decoder decoder = next;
          const int u = (v + 1) % kVectors;
          next = Decoder((u ? w : following) + u / kPanelVectors * w_stride, u % kPanelVectors);
          asm("" : "+r"(x));  // Loading the inputs again is cheaper than spilling them.
          decoder.eight_lines([&](int line, I32 levels) KT_ALWAYS {
            ++done;
            KT_UNROLL for (int r = 0; r < kRows; ++r) {
              const I32 inputs = splat(load<int32_t>(x + r * x_stride + 4 * line));
              add(totals[done % kChains][r][v], partials[r], levels, inputs, done);
            }
          });
        }
        w = following;
      }
      KT_UNROLL for (int r = 0; r < kRows; ++r) {
        KT_UNROLL for (int chain = 1; chain < kChains; ++chain) {
          KT_UNROLL for (int v = 0; v < kVectors; ++v) {
            totals[0][r][v] = I32(U32(totals[0][r][v]) + U32(totals[chain][r][v]));
          }
        }
        finish_integer_row(job, row + r, panel * kPanelOutputs, kExcess, totals[0][r]);
      }
    }
  };

  // Adds the product of a line, after which `done` lines of its block have been multiplied.
  static KT_INLINE void add(I32& total, I32& partial, I32 levels, I32 inputs, int done) {
    if constexpr (!kSummedLines) {
      total = dot(total, load_weights(reinterpret_cast<const uint8_t*>(&levels)), inputs);
    } else if constexpr (kPairsSaturate) {
      partial = dot_nibbles(partial, levels, inputs);
      if (done % kSummedLines == 0) total += group_sum(partial), partial = I32{};
#ifdef __x86_64__
      asm("" : "+v"(total));  // Otherwise GCC reorders the additions, and spills their terms.
#endif
    } else {
      total = dot_nibbles(total, levels, inputs);
    }
  }
#endif
};

}  // namespace
}  // namespace kt
