// AMX-INT8 for many rows, and AVX-512 VNNI for few and for everything else.
//
// A register block is 32 rows by 2 panels: tiles 0-3 sum, 4-5 hold inputs and 6-7 weights, so each
// loaded tile is used twice. A cache block is 128 rows by 1,024 inputs: its 32 KB of weights stay
// in L1 while the inputs stream past with the non-temporal hint. tdpbsud takes the stored weights
// (code + 128) as they are, and the bias comes out as it does for VNNI, to the same integers.
#include "kernels/avx512/primitives.h"

#include "kernels/vector/all.h"

// Assembly, because GCC's intrinsics hide their memory operands from the optimizer.
#define KT_TILE_MOVE(instruction, address, stride) \
  asm volatile(instruction : : "r"(address), "r"(size_t(stride)) : "memory")
#define KT_TILE_LOAD(tile, from, stride) \
  KT_TILE_MOVE("tileloadd (%0,%1,1), %%tmm" #tile, from, stride)
#define KT_TILE_STREAM(tile, from, stride) \
  KT_TILE_MOVE("tileloaddt1 (%0,%1,1), %%tmm" #tile, from, stride)
#define KT_TILE_STORE(tile, to, stride) \
  KT_TILE_MOVE("tilestored %%tmm" #tile ", (%0,%1,1)", to, stride)
#define KT_TILE_ZERO(tile) asm volatile("tilezero %%tmm" #tile::)
#define KT_TILE_DOT(sums, x, w) asm volatile("tdpbsud %%tmm" #w ", %%tmm" #x ", %%tmm" #sums::)
#define KT_TILE_DOT_SIGNED(sums, x, w) \
  asm volatile("tdpbssd %%tmm" #w ", %%tmm" #x ", %%tmm" #sums::)
#define KT_TILE_DOT_SHARES(sums, x, w) \
  asm volatile("tdpbusd %%tmm" #w ", %%tmm" #x ", %%tmm" #sums::)

namespace kt {
namespace {

constexpr int kAmxFromRows = 7;  // Up to six rows are one VNNI pass, which memory bounds anyway.
constexpr int kCacheRows = 128;
constexpr int kCacheTiles = 16;
constexpr int kUnpackLead = 2;  // In tiles. A tile load would wait for stores that are just made.

constexpr int kGroupsFromRows = 12;

struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
static_assert(sizeof(TileConfig) == 64);

constexpr TileConfig kWholeTiles;
template <int kInputs>
constexpr TileConfig kShortTiles = {.row_bytes = {64, 64, 64, 64, kInputs, kInputs, 64, 64},
                                    .rows = {16, 16, 16, 16, 16, 16, kInputs / 4, kInputs / 4}};

// The configuration belongs to the thread and other libraries change it, so each call loads it.
struct TileScope {
  explicit TileScope(const TileConfig& config = kWholeTiles) {
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~TileScope() { asm volatile("tilerelease" ::); }
};

// Spreads the prefetch of the upcoming panels over a call's steps. They stop in L2, as L1 is full.
struct SpreadPrefetch {
  uintptr_t at, end;
  size_t step_bytes;

  KT_INLINE void step() {
    const uintptr_t stop = smaller(at + step_bytes, end);
    for (; at < stop; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
  }
};

SpreadPrefetch spread(const Matmul& job, size_t bytes, size_t steps) {
  const uintptr_t upcoming = uintptr_t(job.upcoming.data);
  return {upcoming, upcoming + bytes, (bytes + steps - 1) / steps};
}

using SumRow = int32_t[2 * kPanelOutputs];

// Some tiles of one or two panels, as int8. Narrower codes are unpacked into the job's scratch.
template <class Codec, int kPanels>
struct CacheBlock {
  static constexpr bool kPacked = Codec::kFormat.bits < 8;

  KT_INLINE CacheBlock(const Matmul& job, int panel, int first)
      : job(job), panel(panel), first(first), tiles(smaller(kCacheTiles, depth() - first)) {}

  KT_INLINE int depth() const { return job.weights.inputs / kTileInputs; }
  KT_INLINE const uint8_t* stored(int p, int tile) const {
    return job.weights.data + (panel + p) * job.weights.stride +
           (first + tile) * (kInt8TileBytes / 8 * Codec::kFormat.bits);
  }
  KT_INLINE uint8_t* unpacked(int p, int tile) const {
    return job.scratch + (p * tiles + tile) * kInt8TileBytes;
  }
  KT_INLINE const uint8_t* get(int p, int tile) const {
    return kPacked ? unpacked(p, tile) : stored(p, tile);
  }

  KT_INLINE void unpack(int tile) const {
    if constexpr (kPacked) {
      if (tile >= tiles) return;
      constexpr int kBytes = Codec::kFormat.subscale_bytes;
      prefetch(uintptr_t(job.upcoming.subscales) +
               (panel * depth() + kPanels * (first + tile)) * kBytes);
      KT_UNROLL for (int p = 0; p < kPanels; ++p) {
        Codec::unpack(stored(p, tile),
                      job.weights.subscales + ((panel + p) * depth() + first + tile) * kBytes,
                      unpacked(p, tile));
      }
    }
  }

  const Matmul& job;
  const int panel, first, tiles;
};

// Up to 32 rows by a cache block. The vector units work beside the tile unit: they unpack for the
// block's first rows, and fetch the outputs that its last sums will go to.
template <bool kTall, class Codec, int kPanels>
KT_INLINE void multiply_block(const CacheBlock<Codec, kPanels>& block, int row, int rows,
                              bool unpacks, SumRow* sums, SpreadPrefetch& ahead) {
  constexpr bool kWide = kPanels == 2;
  const Matmul& job = block.job;
  const size_t x_stride = job.input.stride;
  const uint8_t* x = job.input.data + row * x_stride + block.first * kTileInputs;
  const int finished = block.first + block.tiles == block.depth() ? rows : 0;
  const int fetches = (finished + block.tiles - 1) / block.tiles;
  const int column = block.panel * kPanelOutputs;

  for (int tile = 0; unpacks && tile < kUnpackLead; ++tile) block.unpack(tile);
  if (block.first) {
    KT_TILE_LOAD(0, &sums[0][0], sizeof(SumRow));
    if (kWide) KT_TILE_LOAD(1, &sums[0][16], sizeof(SumRow));
    if (kTall) KT_TILE_LOAD(2, &sums[16][0], sizeof(SumRow));
    if (kTall && kWide) KT_TILE_LOAD(3, &sums[16][16], sizeof(SumRow));
  } else {
    KT_TILE_ZERO(0);
    KT_TILE_ZERO(1);
    KT_TILE_ZERO(2);
    KT_TILE_ZERO(3);
  }
  for (int tile = 0, fetched = 0; tile < block.tiles; ++tile, x += kTileInputs) {
    KT_TILE_STREAM(4, x, x_stride);
    KT_TILE_LOAD(6, block.get(0, tile), 64);
    KT_TILE_DOT(0, 4, 6);
    if (kWide) KT_TILE_LOAD(7, block.get(1, tile), 64);
    if (kWide) KT_TILE_DOT(1, 4, 7);
    if (kTall) KT_TILE_STREAM(5, x + 16 * x_stride, x_stride);
    if (kTall) KT_TILE_DOT(2, 5, 6);
    if (kTall && kWide) KT_TILE_DOT(3, 5, 7);
    if (unpacks) block.unpack(tile + kUnpackLead);
    for (const int end = smaller(finished, fetched + fetches); fetched < end; ++fetched) {
      const float* out = output_row(job, row + fetched) + column;
      KT_UNROLL for (int p = 0; p < kPanels; ++p) __builtin_prefetch(out + p * kPanelOutputs);
    }
    ahead.step();
  }
  KT_TILE_STORE(0, &sums[0][0], sizeof(SumRow));
  if (kWide) KT_TILE_STORE(1, &sums[0][16], sizeof(SumRow));
  if (kTall) KT_TILE_STORE(2, &sums[16][0], sizeof(SumRow));
  if (kTall && kWide) KT_TILE_STORE(3, &sums[16][16], sizeof(SumRow));
  for (int r = 0; r < finished; ++r) {
    I32 vectors[kPanels];
    KT_UNROLL for (int p = 0; p < kPanels; ++p) vectors[p] = load<I32>(&sums[r][p * 16]);
    finish_integer_row(job, row + r, column, kWeightBias, vectors);
  }
}

template <class Codec, int kPanels>
KT_INLINE void multiply_panels(const Matmul& job, int first_row, int panel, SpreadPrefetch& ahead) {
  alignas(64) SumRow sums[kCacheRows];
  const int rows = smaller(kCacheRows, job.input.rows - first_row);
  for (int tile = 0; tile < job.weights.inputs / kTileInputs; tile += kCacheTiles) {
    const CacheBlock<Codec, kPanels> block(job, panel, tile);
    for (int row = 0; row < rows; row += 32) {
      const int height = smaller(32, rows - row);
      height > 16 ? multiply_block<true>(block, first_row + row, height, !row, sums + row, ahead)
                  : multiply_block<false>(block, first_row + row, height, !row, sums + row, ahead);
    }
  }
}

template <class Codec>
void multiply_tiles(const Matmul& given) {
  const Matmul job = given;  // Each tile instruction could otherwise have changed it.
  const int panels = job.weights.count, rows = job.input.rows;
  const size_t steps = size_t(rows + 31) / 32 * ((panels + 1) / 2) * job.weights.inputs / 64;
  SpreadPrefetch ahead = spread(job, panels * job.weights.stride, steps);
  const TileScope scope;
  for (int row = 0; row < rows; row += kCacheRows) {
    for (int panel = 0; panel < panels; panel += 2) {
      panel + 1 < panels ? multiply_panels<Codec, 2>(job, row, panel, ahead)
                         : multiply_panels<Codec, 1>(job, row, panel, ahead);
    }
  }
}

// Up to 16 rows by one panel. Each group's sums leave their tile for the vector units, which scale
// them while the tile unit multiplies the next group.
template <class Codec>
void multiply_groups(const Matmul& job, int row, int panel, SpreadPrefetch& ahead) {
  const int inputs = job.weights.inputs, rows = smaller(16, job.input.rows - row);
  const size_t x_stride = job.input.stride;
  const uint8_t* x = job.input.data + row * x_stride;
  typename Codec::Scales scales(job.weights, panel);
  I32 sums[2][16];
  F32 totals[16][1] = {};
  const auto add = [&](int group, const I32* products) {
    const auto [scale, base] = scales.get(0);
    scales.next();
    KT_UNROLL for (int r = 0; r < 16; ++r) {
      const auto input = load<InputGroup>(x + r * x_stride + inputs + group * sizeof(InputGroup));
      totals[r][0] = add_scaled(totals[r][0], products[r], scale, base, input);
    }
  };
  for (int at = 0; at < inputs; at += kTileInputs) {
    const uint8_t* w = job.scratch + at * kPanelOutputs;
    KT_TILE_ZERO(0);
    KT_TILE_LOAD(4, x + at, x_stride);
    KT_TILE_LOAD(6, w, 64);
    KT_TILE_DOT(0, 4, 6);
    if (at) add(at / kGroupInputs - 1, sums[1]);
    KT_TILE_STORE(0, sums[0], 64);
    KT_TILE_ZERO(1);
    KT_TILE_LOAD(5, x + at + kGroupInputs, x_stride);
    KT_TILE_LOAD(7, w + kInt8TileBytes / 2, 64);
    KT_TILE_DOT(1, 5, 7);
    add(at / kGroupInputs, sums[0]);
    KT_TILE_STORE(1, sums[1], 64);
    ahead.step();
  }
  add(inputs / kGroupInputs - 1, sums[1]);
  for (int r = 0; r < rows; ++r) finish_row(job, row + r, panel * kPanelOutputs, totals[r]);
}

template <class Codec>
void multiply_group_tiles(const Matmul& job) {
  const int panels = job.weights.count, rows = job.input.rows;
  const size_t steps = size_t(rows + 15) / 16 * panels * job.weights.inputs / kTileInputs;
  SpreadPrefetch ahead = spread(job, panels * job.weights.stride, steps);
  const TileScope scope(kShortTiles<kGroupInputs>);
  for (int panel = 0; panel < panels; ++panel) {
    unpack_panel<Codec>(job, panel, job.scratch);
    for (int row = 0; row < rows; row += 16) multiply_groups<Codec>(job, row, panel, ahead);
  }
}

// As multiply_groups, for one of two panels whose levels are spread out with their signs.
template <int kRun>
__attribute__((noinline)) void multiply_run_tiles(const Matmul& job, const SpreadRun<kRun>* runs,
                                                  int row, int panel, SpreadPrefetch& ahead) {
  const int inputs = job.weights.inputs, count = inputs / kRun, side = panel % kSpreadPanels;
  const size_t x_stride = job.input.stride;
  const uint8_t* x = job.input.data + row * x_stride;
  const I32 carrier = splat(kCarrierBits);
  I32 sums[2][16];
  F32 totals[16][1] = {};
  const auto add = [&](int run, const I32* products) KT_ALWAYS {
    const F32 scale = runs[run].scales[side];
    const uint8_t* group = x + inputs + run * kRun / kGroupInputs * sizeof(RunGroup);
    KT_UNROLL for (int r = 0; r < 16; ++r) {
      totals[r][0] = fma(scale_carried(products[r], group + r * x_stride), scale, totals[r][0]);
    }
  };
  for (int run = 0; run < count; run += 2) {
    KT_TILE_LOAD(0, &carrier, 0);
    KT_TILE_LOAD(4, x + run * kRun, x_stride);
    KT_TILE_LOAD(6, &runs[run].levels[0][side], sizeof *runs->levels);
    KT_TILE_DOT_SIGNED(0, 4, 6);
    if (run) add(run - 1, sums[1]);
    KT_TILE_STORE(0, sums[0], 64);
    KT_TILE_LOAD(1, &carrier, 0);
    KT_TILE_LOAD(5, x + (run + 1) * kRun, x_stride);
    KT_TILE_LOAD(7, &runs[run + 1].levels[0][side], sizeof *runs->levels);
    KT_TILE_DOT_SIGNED(1, 5, 7);
    add(run, sums[0]);
    KT_TILE_STORE(1, sums[1], 64);
    ahead.step();
  }
  add(count - 1, sums[1]);
  for (int r = 0; r < smaller(16, job.input.rows - row); ++r) {
    finish_row(job, row + r, panel * kPanelOutputs, totals[r]);
  }
}

template <class Codec>
void multiply_level_tiles(const Matmul& job) {
  const int panels = job.weights.count, rows = job.input.rows;
  const size_t steps = size_t(rows + 15) / 16 * panels * job.weights.inputs / (2 * Codec::kRun);
  SpreadPrefetch ahead = spread(job, panels * job.weights.stride, steps);
  const TileScope scope(kShortTiles<Codec::kRun>);
  const SpreadRun<Codec::kRun>* runs = nullptr;
  for (int panel = 0; panel < panels; ++panel) {
    if (panel % kSpreadPanels == 0) runs = spread_runs<Codec, 0>(job, panel, {ahead.at, 0});
    for (int row = 0; row < rows; row += 16) multiply_run_tiles(job, runs, row, panel, ahead);
  }
}

template <class Codec>
void amx_matmul(const Matmul& job) {
  if constexpr (Codec::kFormat.inputs == Format::kRowScale) {
    if (job.input.rows >= kAmxFromRows) return multiply_tiles<Codec>(job);
  } else if constexpr (Codec::kFormat.inputs == Format::kGroupScales) {
    if (job.input.rows >= kGroupsFromRows) return multiply_group_tiles<Codec>(job);
  } else if constexpr (Codec::kFormat.inputs == Format::kRunScales) {
    if (job.input.rows >= kGroupsFromRows) return multiply_level_tiles<Codec>(job);
  }
  matmul<Codec>(job);
}

// Up to 32 rows by two of a group's four panels.
template <bool kScores, bool kTall>
KT_INLINE void multiply_byte_block(const ByteProduct& job, int row, int panel, SumRow* sums) {
  const size_t x_stride = job.input.stride, within = panel % kMaxPanels * kInt8TileBytes;
  const uint8_t* x = job.input.data + row * x_stride;
  const uint8_t* const* blocks = job.blocks + panel / kMaxPanels * job.depth;
  KT_TILE_ZERO(0);
  KT_TILE_ZERO(1);
  KT_TILE_ZERO(2);
  KT_TILE_ZERO(3);
  for (int block = 0; block < job.depth; ++block, x += kTileInputs) {
    KT_TILE_LOAD(4, x, x_stride);
    KT_TILE_LOAD(6, blocks[block] + within, 64);
    KT_TILE_LOAD(7, blocks[block] + within + kInt8TileBytes, 64);
    if (kTall) KT_TILE_LOAD(5, x + 16 * x_stride, x_stride);
    if constexpr (kScores) {
      KT_TILE_DOT(0, 4, 6);
      KT_TILE_DOT(1, 4, 7);
      if (kTall) KT_TILE_DOT(2, 5, 6);
      if (kTall) KT_TILE_DOT(3, 5, 7);
    } else {
      KT_TILE_DOT_SHARES(0, 4, 6);
      KT_TILE_DOT_SHARES(1, 4, 7);
      if (kTall) KT_TILE_DOT_SHARES(2, 5, 6);
      if (kTall) KT_TILE_DOT_SHARES(3, 5, 7);
    }
    for (int at = 0; row == 0 && at < 2 * kInt8TileBytes; at += 64) {
      __builtin_prefetch(blocks[block + kLeadBlocks] + within + at);
    }
  }
  KT_TILE_STORE(0, &sums[0][0], sizeof(SumRow));
  KT_TILE_STORE(1, &sums[0][16], sizeof(SumRow));
  if (kTall) KT_TILE_STORE(2, &sums[16][0], sizeof(SumRow));
  if (kTall) KT_TILE_STORE(3, &sums[16][16], sizeof(SumRow));
}

template <bool kScores>
void amx_multiply_bytes(const ByteProduct& job) {
  if (job.input.rows < kAmxFromRows) return multiply_bytes<kScores>(job);
  const TileScope scope;
  alignas(64) SumRow sums[32];
  for (int panel = 0; panel < job.groups * kMaxPanels; panel += 2) {
    for (int row = 0; row < job.input.rows; row += 32) {
      const int rows = smaller(32, job.input.rows - row);
      rows > 16 ? multiply_byte_block<kScores, true>(job, row, panel, sums)
                : multiply_byte_block<kScores, false>(job, row, panel, sums);
      ByteWriter<kScores> writer(job, row, panel * kPanelOutputs);
      for (int r = 0; r < rows; ++r) {
        const I32 vectors[] = {load<I32>(&sums[r][0]), load<I32>(&sums[r][16])};
        writer.write(vectors);
      }
    }
  }
}

int64_t amx_peak(int rounds) {
  const TileScope scope;
  for (int round = 0; round < rounds; ++round) {
    KT_TILE_DOT(0, 4, 6);
    KT_TILE_DOT(1, 4, 7);
    KT_TILE_DOT(2, 5, 6);
    KT_TILE_DOT(3, 5, 7);
  }
  return int64_t(rounds) * 4 * (16 * 16 * 64 * 2);
}

}  // namespace

constinit const Kernels kAmxKernels = []() consteval {
  Kernels kernels = make_kernels("amx");
  kernels.matmul = per_encoding([]<Encoding e> { return &amx_matmul<Codec<e>>; });
  kernels.scores = amx_multiply_bytes<true>, kernels.mix_values = amx_multiply_bytes<false>;
  kernels.attention_rows = kMaxAttentionRows;
  kernels.int8_peak = amx_peak;
  return kernels;
}();

}  // namespace kt
