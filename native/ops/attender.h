// Runs an AttentionPlan. A kind of attention supplies its queries, its pages and its outputs.
#pragma once

#include "ops/attention_plan.h"

namespace kt {

class Attender {
 public:
  virtual ~Attender() = default;

 protected:
  // Each worker gets `room_bytes` for `begin` and `fetch`. Any `sinks` go by query head.
  Attender(Machine& machine, const PageFormat& format, const AttentionShape& shape, float scale,
           size_t room_bytes, std::span<const float> sinks = {});

  // Both take at least one group.
  const AttentionPlan& plan(const std::vector<QueryGroup>& groups);
  void attend();

  // Starts a task that reads these positions.
  virtual void begin(const QueryGroup&, Visible, uint8_t*) const {}
  virtual const float* query(const QueryGroup& group, int row, int part) const = 0;
  // Gives the pages of `tokens`, which are counted from position `first`. `following` more of the
  // task's tokens come after the segment.
  virtual void fetch(const QueryGroup& group, int first, Visible tokens, int following,
                     SegmentPages& pages, uint8_t* room, int worker) const = 0;
  virtual float* output(const QueryGroup& group, int row) const = 0;

  Machine& machine_;
  const Kernels& kernels_;
  const PageFormat format_;

 private:
  struct Work;

  void run_task(const AttentionPlan::Task& task, int worker) const;
  void reduce(const Work& work, int first, int segments, float* into, float* spare) const;
  void add_segment(const Work& work, int index, float* into, bool fresh) const;
  float* merge(const AttentionPlan::Tile& tile, int row, int first, int segments) const;
  void write(const QueryGroup& group, int row, float* total) const;
  Partial partial(float* first, size_t row = 0) const { return {first + row * stride_, dim_}; }

  AttentionPlan& plan_;
  const float scale_;
  const std::span<const float> sinks_;
  const float unit_weight_;
  const size_t room_bytes_;
  const int dim_;
  const size_t stride_;
  Memory& parked_;
};

}  // namespace kt
