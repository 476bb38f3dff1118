#include <bit>

#include "ops/latent.h"

namespace kt {
namespace {

// An indexer's 2,048 tokens must give many workers a segment each.
constexpr int kLatentSegmentPages = 2;
constexpr int kTaskRows = 128, kFetchRows = 8;
constexpr int kProductRows = 32;  // In one task of a product by head.

PageFormat page_format(const LatentOperands& in) {
  return {in.cache->shape.encoding, in.rank(), in.rope_dim(), in.rank()};
}

}  // namespace

AbsorbedAttention::AbsorbedAttention(Machine& machine, const LatentOperands& in)
    : Attender(machine, page_format(in),
               {in.heads(), kLatentSegmentPages * kPageTokens, 0, true, kTaskRows, kFetchRows,
                in.rank() + in.rope_dim(), in.rank()},
               in.scale, kLatentSegmentPages * page_format(in).bytes()),
      in_(in),
      queries_(machine, {&in.keys, 1}, machine.pool.workers() * (kProductRows + kRowSlack)),
      means_(machine, {&in.values, 1}, machine.pool.workers() * (kProductRows + kRowSlack)),
      latents_(machine.shared(kLatentRegion)),
      stride_(round_up(size_t(in.heads()) * in.rank(), 32) + 16) {
  const size_t widest = std::max(in.keys.panels, in.values.panels) * kPanelOutputs;
  machine.reserve_scratch(Machine::kOwn, kProductRows * widest * sizeof(float));
}

void AbsorbedAttention::run(const Batch& batch, int first_row, int rows) {
  batch_ = &batch, first_row_ = first_row;
  groups_.clear();
  for (int row = first_row, tokens; row < first_row + rows; row += tokens) {
    const int index = int(&batch.span_of(row) - batch.spans.data());
    const int end = std::min(first_row + rows, batch.first_rows[index] + batch.spans[index].count);
    tokens = in_.selection.alike(batch.positions[row], end - row);
    groups_.push_back({index, 0, row, tokens, in_.selection.tokens(batch.positions[row]), -1});
  }
  latents_.reserve(std::bit_ceil(size_t(rows)) * stride_ * sizeof(float));
  float* latents = latents_.as<float>();
  multiply_by_head(in_.keys, queries_, in_.q->row(first_row), in_.q->stride, latents, stride_,
                   rows);
  plan(groups_);
  attend();
  multiply_by_head(in_.values, means_, latents, stride_, in_.out->row(first_row), in_.out->stride,
                   rows);
}

// A task prepares its own inputs, which are short, and so needs no stage before it.
void AbsorbedAttention::multiply_by_head(const Matrix& matrix, const PreparedRows& prepared,
                                         const float* x, size_t x_stride, float* out,
                                         size_t out_stride, int rows) {
  Pool& pool = machine_.pool;
  const int blocks = divide_up(rows, kProductRows);
  const int pieces = std::min(divide_up(4 * pool.first_worker(1), in_.heads() * blocks),
                              divide_up(matrix.panels, pool.nodes()));
  const int node_tasks = in_.heads() * blocks * pieces;
  if (starts_.empty() || starts_.back() != node_tasks * pool.nodes()) {
    starts_.assign(1, 0);
    for (int node = 0; node < pool.nodes(); ++node) {
      const int workers = pool.first_worker(node + 1) - pool.first_worker(node);
      for (int w = 1; w <= workers; ++w)
        starts_.push_back(node * node_tasks + node_tasks * w / workers);
    }
  }
  const auto task_at = [&](int i) -> Task {
    const int node = i / node_tasks, piece = i % pieces, block = i % node_tasks / pieces % blocks;
    const int first = pool.share_start(node, matrix.panels);
    const int panels = pool.share_start(node + 1, matrix.panels) - first;
    const int skipped = panels * piece / pieces, row = rows * block / blocks;
    return {i % node_tasks / pieces / blocks, first + skipped,
            panels * (piece + 1) / pieces - skipped, row, rows * (block + 1) / blocks - row};
  };
  pool.run(starts_, [&](int i, int worker) {
    const Task task = task_at(i), next = task_at(std::min(i + 1, starts_.back() - 1));
    if (!task.panels) return;
    const int head = task.matrix, first_slot = worker * (kProductRows + kRowSlack);
    for (int row = 0, slot = first_slot; row < task.rows; ++row, ++slot) {
      prepared.put(x + (task.row + row) * x_stride + head * matrix.inputs, {&slot, 1}, {&head, 1},
                   nullptr, worker);
    }
    const int first = task.panel * kPanelOutputs, width = task.panels * kPanelOutputs;
    float* to = out + task.row * out_stride + head * matrix.outputs + first;
    // A last panel's padding would land on the next head.
    const bool ragged = first + width > matrix.outputs;
    float* spare = machine_.scratch<float>(Machine::kOwn, worker);
    multiply(machine_, matrix, head, task, prepared.get(0, first_slot, task.rows),
             {ragged ? spare : to, ragged ? width : out_stride, nullptr},
             matrix.slice(next.matrix, next.panel, next.panels), worker);
    for (int row = 0; ragged && row < task.rows; ++row) {
      std::copy_n(spare + row * width, matrix.outputs - first, to + row * out_stride);
    }
  });
}

const float* AbsorbedAttention::query(const QueryGroup& group, int row, int part) const {
  if (part == 0) return output(group, row);
  return in_.q_rope->row(group.row + row / in_.heads()) + row % in_.heads() * in_.rope_dim();
}

float* AbsorbedAttention::output(const QueryGroup& group, int row) const {
  return latents_.as<float>() + (group.row - first_row_ + row / in_.heads()) * stride_ +
         row % in_.heads() * in_.rank();
}

void AbsorbedAttention::fetch(const QueryGroup& group, int first, Visible tokens, int following,
                              SegmentPages& pages, uint8_t* room, int) const {
  const auto position =
      [first, of = in_.selection.positions(group.row, batch_->positions[group.row], 0)](int index) {
        return of(first + index);
      };
  in_.cache->gather(format_, batch_->spans[group.span], tokens.end, following, position, room,
                    pages.pages);
}

}  // namespace kt
