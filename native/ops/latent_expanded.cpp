#include <bit>
#include <climits>
#include <cstring>

#include "ops/latent.h"

namespace kt {
namespace {

constexpr int kTaskRows = 4096;

PageFormat page_format(const LatentOperands& in) {
  return {in.cache->shape.encoding, in.nope_dim(), in.rope_dim(), in.value_dim()};
}

// The products of one query with one key and its value, and of expanding those two.
int query_products(const LatentOperands& in) {
  return in.nope_dim() + in.rope_dim() + in.value_dim();
}
int expansion_products(const LatentOperands& in) {
  return in.rank() * (in.nope_dim() + in.value_dim());
}

// What a worker needs to expand one page.
struct Room {
  Room(const PageFormat& format, Carver& carver)
      : stride(round_up(std::max(format.keys[0].padded, format.value.padded), 32) + 16),
        pages(carver.take(kSegmentPages * format.bytes())),
        keys(carver.take(kPageTokens * format.keys[0].bytes)),
        values(carver.take(kPageTokens * format.value.bytes)),
        floats(carver.take<float>((kPageTokens + 1) * stride)) {}

  static size_t bytes(const PageFormat& format) {
    Carver counter;
    const Room sized(format, counter);
    return counter.used;
  }

  size_t stride;
  uint8_t *pages, *keys, *values;
  float* floats;
};

}  // namespace

int ExpandedAttention::least_tokens(const LatentOperands& in) {
  // Drafts and an agent's short turns always take the absorbed form, and so keep their bits.
  constexpr int kLeast = 256;
  const int saved = 2 * in.rank() + in.rope_dim() - query_products(in);
  // With an order of inputs for each head, the heads could not share the prepared latents.
  if (in.selection.chosen || saved <= 0 || in.values.order) return INT_MAX;
  return std::max(kLeast, expansion_products(in) * 5 / 4 / saved);
}

ExpandedAttention::ExpandedAttention(Machine& machine, const LatentOperands& in)
    : Attender(machine, page_format(in),
               {1, kSegmentTokens, 0, true, kTaskRows, expansion_products(in) / query_products(in),
                in.nope_dim() + in.rope_dim(), in.value_dim()},
               in.scale, Room::bytes(page_format(in))),
      in_(in) {}

// A pack has the keys' matrix only in the direction that absorbs. Multiplying the identity by it
// gives the other, whatever its encoding, at the cost of expanding about 64 more tokens.
Matrix ExpandedAttention::transposed_keys() {
  const int outputs = in_.nope_dim(), inputs = in_.rank();
  const bool tiled = in_.keys.tiled();
  const int padded = tiled ? int(round_up(inputs, kTileInputs)) : inputs;
  const int rotation = !tiled ? 0 : padded % 128 ? 64 : 128;
  const size_t rows = round_up(outputs, kPanelOutputs), all_rows = in_.heads() * rows;
  const size_t row_bytes = padded * (tiled ? 1 : sizeof(float));
  Memory& memory = machine_.shared(kLatentRegion);
  memory.reserve(all_rows * (row_bytes + sizeof(float)));
  float* scales = reinterpret_cast<float*>(memory.as() + all_rows * row_bytes);

  const size_t stride = round_up(std::max(inputs, outputs), kTileInputs);
  constexpr int kSlots = kPanelOutputs + kRowSlack;
  const PreparedRows identity(machine_, {&in_.keys, 1}, machine_.pool.workers() * kSlots);
  const size_t lent = in_.keys.padded_inputs;  // PreparedRows works at the start of the scratch.
  machine_.reserve_scratch(Machine::kOwn, (lent + (kPanelOutputs + 1) * stride) * sizeof(float));
  const int panels = int(rows / kPanelOutputs);
  machine_.pool.run(in_.heads() * panels, [&](int task, int worker) {
    const int head = task / panels, first = task % panels * kPanelOutputs;
    float* unit = machine_.scratch<float>(Machine::kOwn, worker) + lent;
    float* weights = unit + stride;
    for (int n = 0, slot = worker * kSlots; n < kPanelOutputs; ++n, ++slot) {
      std::fill_n(unit, outputs, 0.0f);
      if (first + n < outputs) unit[first + n] = 1;
      identity.put(unit, {&slot, 1}, {&head, 1}, nullptr, worker);
    }
    multiply(machine_, in_.keys, head, {head, 0, in_.keys.panels, 0, kPanelOutputs},
             identity.get(0, worker * kSlots, kPanelOutputs), {weights, stride, nullptr},
             in_.keys.slice(head, 0, 1), worker);

    uint8_t* panel = memory.as() + size_t(task) * kPanelOutputs * row_bytes;
    for (int n = 0; n < kPanelOutputs; ++n) {
      float* row = weights + n * stride;
      auto* stored = reinterpret_cast<uint8_t*>(tiled ? unit : row);
      if (tiled) {
        std::fill(row + inputs, row + padded, 0.0f);
        kernels_.rotate(row, padded, rotation, row);
        scales[task * kPanelOutputs + n] =
            kernels_.quantize(row, padded, reinterpret_cast<int8_t*>(stored)).scale;
        for (int k = 0; k < padded; ++k) stored[k] ^= 0x80;
      }
      // Both layouts give each output four bytes in each line.
      for (size_t at = 0; at < row_bytes; at += 4) {
        std::memcpy(panel + at * kPanelOutputs + 4 * n, stored + at, 4);
      }
    }
  });
  const std::span<const uint8_t> all(memory.as(), all_rows * (row_bytes + tiled * sizeof(float)));
  const size_t code_bytes = all_rows * row_bytes;
  return {tiled ? kInt8 : kF32,
          in_.heads(),
          outputs,
          inputs,
          rotation,
          {all.first(code_bytes), all.subspan(code_bytes), {}, {}}};
}

void ExpandedAttention::run(const Batch& batch, int index) {
  const Span& span = batch.spans[index];
  const int context = span.start + span.count;
  const Matrix expanders[] = {transposed_keys(), in_.values};
  const PreparedRows latents(machine_, expanders, int(std::bit_ceil(unsigned(context))));
  machine_.reserve_scratch(Machine::kKernel, in_.cache->first.padded * sizeof(float));
  for_rows(machine_.pool, context, [&](int position, int worker) {
    float* latent = machine_.scratch<float>(Machine::kKernel, worker);
    in_.cache->first.decode(kernels_, in_.cache->token(span, position).value, latent);
    latents.put(latent, {&position, 1}, {}, nullptr, worker);
  });

  span_ = &span, expanders_ = expanders, latents_ = &latents;
  groups_.clear();
  for (int head = 0; head < in_.heads(); ++head) {
    groups_.push_back({index, head, batch.first_rows[index], span.count, span.start + 1, -1});
  }
  plan(groups_);
  attend();
}

void ExpandedAttention::fetch(const QueryGroup& group, int first, Visible visible, int,
                              SegmentPages& pages, uint8_t* data, int worker) const {
  Carver carver = {data};
  const Room room(format_, carver);
  float* work = room.floats + kPageTokens * room.stride;
  for (int p = 0; p * kPageTokens < visible.end; ++p) {
    const int at = first + p * kPageTokens;
    const int count = std::min(kPageTokens, visible.end - p * kPageTokens);
    const auto expand = [&](int which, const VectorFormat& format, uint8_t* out) {
      const Matrix& matrix = expanders_[which];
      multiply_cached(machine_, matrix, group.head, {group.head, 0, matrix.panels, at, count},
                      latents_->get(which, at, count), {room.floats, room.stride, nullptr},
                      expanders_[1 - which].slice(group.head, 0, 1), worker);
      for (int i = 0; i < count; ++i) {
        format.encode(kernels_, room.floats + i * room.stride, work, out + i * format.bytes);
      }
    };
    expand(0, format_.keys[0], room.keys);
    expand(1, format_.value, room.values);
    Token tokens[kPageTokens];
    for (int i = 0; i < count; ++i) {
      tokens[i] = {
          {room.keys + i * format_.keys[0].bytes, in_.cache->token(*span_, at + i).keys[1]},
          room.values + i * format_.value.bytes};
    }
    pages.pages[p] = format_.page_at(room.pages + p * format_.bytes());
    format_.pack(pages.pages[p], tokens, count);
  }
}

const float* ExpandedAttention::query(const QueryGroup& group, int row, int part) const {
  return (part ? in_.q_rope : in_.q)->row(group.row + row) + group.head * format_.keys[part].dim;
}

float* ExpandedAttention::output(const QueryGroup& group, int row) const {
  return in_.out->row(group.row + row) + group.head * in_.value_dim();
}

}  // namespace kt
