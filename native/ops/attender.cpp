#include "ops/attender.h"

#include <bit>
#include <cmath>
#include <list>

#include "ops/floats.h"
#include "ops/matrix.h"

namespace kt {
namespace {

constexpr int kLeadRows = 6;

// Layers of one shape share a plan.
AttentionPlan& shared_plan(Machine& machine, const AttentionShape& shape) {
  auto& plans = machine.common<std::list<AttentionPlan>>();
  const auto found = std::ranges::find(plans, shape, &AttentionPlan::shape);
  return found != plans.end() ? *found : plans.emplace_back(shape);
}

// What a logit at its reference adds to a Partial's weight_sum.
float unit_weight(const Kernels& kernels, const PageFormat& format) {
  if (!format.integer) return 1;
  alignas(64) float scores[kPageTokens], inverse_scales[kPageTokens] = {1}, sums[16];
  alignas(64) uint8_t shares[kPageTokens];
  std::ranges::fill(scores, -INFINITY);
  scores[0] = 0;
  const Partial out = {sums, 0};
  kernels.weigh_shares(
      {scores, kPageTokens, 1, kPageTokens, inverse_scales, shares, kPageTokens, out});
  return out.weight_sum() * std::exp(out.reference());
}

}  // namespace

// One task's scratch.
struct Attender::Work {
  Work(const Attender& owner, Carver& carver) : queries(owner.format_, owner.plan_.height, carver) {
    const size_t rows = owner.kernels_.attention_rows;
    scores = carver.take<float>(rows * kScoreStride);
    shares = carver.take((rows + kRowSlack) * Segment::kShareStride);
    partials = carver.take<float>(rows * owner.stride_);
    room = carver.take(owner.room_bytes_);
    const int levels = std::max(1, int(std::bit_width(unsigned(owner.plan_.subtree))) / 2);
    totals = carver.take<float>(levels * owner.plan_.height * owner.stride_);
  }

  Queries queries;
  float *scores, *partials;
  float* totals;  // A tile's rows, for each level of the tree.
  uint8_t *shares, *room;

  const AttentionPlan::Tile* tile = nullptr;
  const QueryGroup* group = nullptr;
  Visible tokens = {};  // All that the task reads.
  int worker = 0;
};

Attender::Attender(Machine& machine, const PageFormat& format, const AttentionShape& shape,
                   float scale, size_t room_bytes, std::span<const float> sinks)
    : machine_(machine),
      kernels_(machine.kernels),
      format_(format),
      plan_(shared_plan(machine, shape)),
      scale_(scale),
      sinks_(sinks),
      unit_weight_(unit_weight(kernels_, format)),
      room_bytes_(room_bytes),
      dim_(format.value.padded),
      stride_(Partial::stride(dim_)),
      parked_(machine.shared(kPartialsRegion)) {}

const AttentionPlan& Attender::plan(const std::vector<QueryGroup>& groups) {
  plan_.update(machine_.pool, groups);
  return plan_;
}

void Attender::attend() {
  Carver counter;
  const Work sized(*this, counter);
  machine_.reserve_scratch(Machine::kOwn, counter.used);
  parked_.reserve(std::bit_ceil(plan_.parked_rows) * stride_ * sizeof(float));
  machine_.pool.run(plan_.starts, [this](int i, int worker) { run_task(plan_.tasks[i], worker); });
  for_rows(machine_.pool, int(plan_.merges.size()), [this](int i, int) {
    const auto [index, row] = plan_.merges[i];
    const AttentionPlan::Tile& tile = plan_.tiles[index];
    int segments = plan_.subtree;
    while (segments < tile.segments.end) segments *= kBranches;
    write(plan_.groups[tile.group], tile.first_row + row, merge(tile, row, 0, segments));
  });
}

void Attender::run_task(const AttentionPlan::Task& task, int worker) const {
  Carver carver = {machine_.scratch(Machine::kOwn, worker)};
  Work work(*this, carver);
  const AttentionPlan::Tile& tile = plan_.tiles[task.tile];
  const QueryGroup& group = plan_.groups[tile.group];
  const int size = plan_.shape.segment_tokens;
  const int end = std::min(task.first_segment + task.segments, tile.segments.end);
  work.tile = &tile, work.group = &group, work.worker = worker;
  work.tokens = {std::max(task.first_segment * size, plan_.visible(group, tile.first_row).begin),
                 std::min(end * size, plan_.visible(group, tile.first_row + tile.rows - 1).end)};

  begin(group, work.tokens, work.room);
  const bool parks = tile.parked >= 0;
  for (int row = 0; row < tile.rows; ++row) {
    // A head's rows lie too far apart for the hardware to fetch them ahead.
    const int later = tile.first_row + std::min(row + kLeadRows, tile.rows - 1);
    prefetch_floats(query(group, later, 0), format_.keys[0].dim);
    for (int part = 0; part < format_.parts; ++part) {
      work.queries.set(kernels_, row, part, query(group, tile.first_row + row, part), scale_);
    }
  }
  float* totals = parks ? parked_.as<float>() + plan_.parked_row(tile, task.first_segment) * stride_
                        : work.totals;
  reduce(work, task.first_segment, task.segments, totals, work.totals + tile.rows * stride_);
  for (int row = 0; !parks && row < tile.rows; ++row) {
    const int later = tile.first_row + std::min(row + kLeadRows, tile.rows - 1);
    prefetch_floats(output(group, later), format_.value.dim);
    write(group, tile.first_row + row, totals + row * stride_);
  }
}

// Gives `into` the partials of a subtree, which has at least one of the tile's segments.
void Attender::reduce(const Work& work, int first, int segments, float* into, float* spare) const {
  const auto [begin, end] = work.tile->segments;
  const int branch = std::max(1, segments / kBranches), rows = work.tile->rows;
  const int start = std::max(first, begin / branch * branch);
  for (int at = start; at < std::min(end, first + segments); at += branch) {
    if (branch == 1) {
      add_segment(work, at, into, at == start);
    } else if (at == start) {
      reduce(work, at, branch, into, spare);
    } else {
      reduce(work, at, branch, spare, spare + rows * stride_);
      kernels_.absorb(partial(into), partial(spare), rows);
    }
  }
}

void Attender::add_segment(const Work& work, int index, float* into, bool fresh) const {
  const int size = plan_.shape.segment_tokens, first = index * size;
  const auto within = [&](Visible tokens) -> Visible {
    return {std::clamp(tokens.begin - first, 0, size), std::clamp(tokens.end - first, 0, size)};
  };
  SegmentPages pages = {};
  fetch(*work.group, first, within(work.tokens), std::max(0, work.tokens.end - first - size), pages,
        work.room, work.worker);
  Segment segment(kernels_, format_, pages, within(work.tokens));

  Visible seen[kMaxAttentionRows];
  for (int row = 0, rows; row < work.tile->rows; row += rows) {
    rows = std::min(kernels_.attention_rows, work.tile->rows - row);
    for (int r = 0; r < rows; ++r) {
      seen[r] = within(plan_.visible(*work.group, work.tile->first_row + row + r));
    }
    float* totals = into + row * stride_;
    const Visible any = {seen[0].begin, seen[rows - 1].end};
    if (any.begin >= any.end) {
      for (int r = 0; fresh && r < rows; ++r) partial(totals, r).weight_sum() = 0;
      continue;
    }
    segment.select(any);
    segment.score(work.queries, row, rows, work.scores);
    segment.mix({seen, size_t(rows)}, work.scores, work.shares, fresh ? totals : work.partials);
    if (!fresh) kernels_.absorb(partial(totals), partial(work.partials), rows);
  }
}

// The rest of the tree, for one row, in place. Returns the subtree's partial.
float* Attender::merge(const AttentionPlan::Tile& tile, int row, int first, int segments) const {
  if (segments == plan_.subtree) {
    float* own = parked_.as<float>() + (plan_.parked_row(tile, first) + row) * stride_;
    // Another core wrote the next.
    prefetch_floats(own + tile.rows * stride_, int(stride_));
    return own;
  }
  const int branch = segments / kBranches;
  int at = std::max(first, tile.segments.begin / branch * branch);
  float* total = merge(tile, row, at, branch);
  while ((at += branch) < std::min(tile.segments.end, first + segments)) {
    kernels_.absorb(partial(total), partial(merge(tile, row, at, branch)), 1);
  }
  return total;
}

void Attender::write(const QueryGroup& group, int row, float* total) const {
  format_.value.rotate(kernels_, total);
  float sum = partial(total).weight_sum();
  if (!sinks_.empty()) {
    const float sink = sinks_[group.head * plan_.shape.heads + row % plan_.shape.heads];
    sum += unit_weight_ * std::exp(sink - partial(total).reference());
  }
  kernels_.combine(total, 1 / sum, total, 0, format_.value.dim, output(group, row));
}

}  // namespace kt
