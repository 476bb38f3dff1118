// Routed experts. Each (token, expert) pair takes a slot, sorted by expert and then by token.
//
// gate and up are split by expert and output. down is split by output alone, and each task adds
// all experts into its columns in ascending order: the sum's order is fixed, it needs no buffer
// for each pair, and skewed routing leaves the tasks equal.
//
// A shared expert is too narrow to occupy many workers, so it runs in the same stages.
#include <array>
#include <deque>
#include <numeric>

#include "ops/floats.h"
#include "ops/ops.h"
#include "ops/split_sums.h"

namespace kt {
namespace {

void activate(const Kernels& kernels, const Activation& how, const float* gate, const float* up,
              int n, float* out) {
  if (how.kind == Activation::kSilu) return kernels.swiglu(gate, up, n, out);
  if (how.kind == Activation::kGlu) return kernels.glu(gate, up, how.glu, n, out);
  for (int i = 0; i < n; ++i) out[i] = gelu(gate[i]) * up[i];
}

// One stack of experts, or one plain MLP. `index` tells it from those that run beside it.
class Stack {
 public:
  Stack(Program& program, const Gated& in, int index)
      : machine_(program.machine()),
        in_(in),
        top_k_(in.chosen ? in.chosen->width : 1),
        inputs_(machine_, std::array{in.gate, in.up}, program.capacity() * top_k_, 2 * index),
        hidden_rows_(machine_, {&in.down, 1}, program.capacity() * top_k_, 2 * index + 1),
        hidden_(machine_.shared(kHiddenRegion - index)),
        hidden_stride_(round_up(in.gate.outputs, 32) + 16),
        unfinished_(top_k_) {
    hidden_.reserve(size_t(program.capacity()) * top_k_ * hidden_stride_ * sizeof(float));
    machine_.reserve_scratch(Machine::kOwn, 2 * kMaxTaskOutputs * sizeof(float));
  }

  int slots() const { return int(slots_.size()); }
  int active() const { return int(active_.size()); }

  // A counting sort.
  void assign_slots(int tokens) {
    tokens_ = tokens;
    experts_.clear(), pair_weights_.clear(), first_pairs_.assign(1, 0);
    starts_.assign(in_.gate.experts + 2, 0);
    active_.clear();
    for (int token = 0; token < tokens_; ++token) {
      for (int i = 0; i < top_k_; ++i) {
        const float expert = in_.chosen ? in_.chosen->row(token)[i] : 0;
        if (expert == -1) continue;
        require(expert >= 0 && expert < in_.gate.experts, "a chosen expert does not exist");
        experts_.push_back(int(expert));
        pair_weights_.push_back(in_.weights ? in_.weights->row(token)[i] : 1);
        if (starts_[experts_.back() + 2]++ == 0) active_.push_back(int(expert));
      }
      first_pairs_.push_back(int32_t(experts_.size()));
    }
    std::ranges::sort(active_);
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    const size_t pairs = experts_.size();
    slots_.resize(pairs), token_of_.resize(pairs), expert_of_.resize(pairs),
        weight_of_.resize(pairs);
    for (int token = 0; token < tokens_; ++token) {
      for (int pair = first_pairs_[token]; pair < first_pairs_[token + 1]; ++pair) {
        const int expert = experts_[pair], slot = slots_[pair] = starts_[expert + 1]++;
        token_of_[slot] = token, expert_of_[slot] = expert, weight_of_[slot] = pair_weights_[pair];
      }
    }
    one_input_ = tokens == 1 && active() == slots() && !in_.gate.order && !in_.up.order;
    for (int i = 0; tokens == 1 && i < active(); ++i) {
      unfinished_[i].count.store(in_.gate.panels * rows_of(active_[i]), std::memory_order_relaxed);
    }
  }

  void gather(int token, int worker) const {
    constexpr int32_t kFirst = 0;
    if (one_input_) return inputs_.put(in_.x->row(0), {&kFirst, 1}, {}, nullptr, worker);
    const size_t first = first_pairs_[token], count = first_pairs_[token + 1] - first;
    inputs_.put(in_.x->row(token), {slots_.data() + first, count}, {experts_.data() + first, count},
                nullptr, worker);
  }

  // A task's matrix is `first` plus its expert's place among the active ones.
  void add_gate_and_up(TaskList& tasks, int first) const {
    for (int i = 0; i < active(); ++i) {
      const int e = active_[i];
      tasks.add({{first + i, 0, in_.gate.panels, starts_[e], rows_of(e)},
                 2 * in_.gate.inputs,
                 in_.gate.format().bits});
    }
  }

  Panels first_gate(int place, const Task& task) const {
    return in_.gate.slice(active_[place], task.panel, task.panels);
  }

  void gate_and_up(int place, const Task& task, const Panels& upcoming, int worker) {
    const int e = active_[place], input = one_input_ ? 0 : task.row;
    inputs_.prefetch(input, task.rows);
    const size_t width = task.panels * kPanelOutputs;
    float* gated = machine_.scratch<float>(Machine::kOwn, worker);
    float* lifted = gated + task.rows * width;
    multiply(machine_, in_.gate, e, task, inputs_.get(0, input, task.rows), {gated, width, nullptr},
             in_.up.slice(e, task.panel, task.panels), worker);
    multiply(machine_, in_.up, e, task, inputs_.get(1, input, task.rows), {lifted, width, nullptr},
             upcoming, worker);
    for (int row = 0; row < task.rows; ++row) {
      add_bias(in_.gate, in_.gate_bias, e, task, 1, gated + row * width);
      add_bias(in_.up, in_.up_bias, e, task, 1, lifted + row * width);
      activate(machine_.kernels, in_.activation, gated + row * width, lifted + row * width,
               int(width), hidden(task.row + row) + task.panel * kPanelOutputs);
    }
    // For one token, whoever finishes an expert prepares its row, which saves a barrier.
    const int done = task.panels * task.rows;
    if (tokens_ > 1 || unfinished_[place].count.fetch_sub(done, std::memory_order_acq_rel) > done)
      return;
    for (int slot = starts_[e]; slot < starts_[e + 1]; ++slot) prepare_hidden(slot, worker);
  }

  void prepare_hidden(int slot, int worker) const {
    hidden_rows_.put(hidden(slot), {&slot, 1}, {&expert_of_[slot], 1}, weight_of_.data(), worker);
  }

  void add_down(TaskList& tasks, int index) const {
    tasks.add({{index, 0, in_.down.panels, 0, tokens_},
               int64_t(std::max(1, active())) * in_.down.inputs,
               in_.down.format().bits,
               std::max(1, active() / top_k_)});
  }

  Panels first_down(const Task& task) const {
    return in_.down.slice(active_.empty() ? 0 : active_[0], task.panel, task.panels);
  }

  void down(const Task& task, const Panels& next, int worker) const {
    hidden_rows_.prefetch(0, slots());
    const size_t stride = in_.out->stride;
    float* columns = in_.out->row(0) + task.panel * kPanelOutputs;
    for (int token = task.row; token < task.row + task.rows; ++token) {
      start_sum(token, task, columns + token * stride);
    }
    for (int i = 0; i < active(); ++i) {
      const int e = active_[i];
      const int first = first_slot(e, task.row), end = first_slot(e, task.row + task.rows);
      if (first == end) continue;
      multiply(machine_, in_.down, e, task, hidden_rows_.get(0, first, end - first),
               {columns, stride, &token_of_[first]},
               i + 1 < active() ? in_.down.slice(active_[i + 1], task.panel, task.panels) : next,
               worker);
    }
  }

  // For one token, each expert's product may be a part of the sum that any worker computes.
  SplitSums::Product down_parts() const {
    return {in_.down.panels, active(), int64_t(in_.down.panel_bytes)};
  }
  bool can_split() const { return tokens_ == 1 && active() > 0 && active() == slots(); }

  void down_part(int panel, int place, float* out, int worker) const {
    const bool last = place + 1 == active();
    const Panels next = in_.down.slice(active_[last ? 0 : place + 1],
                                       std::min(panel + last, in_.down.panels - 1), 1);
    multiply(machine_, in_.down, active_[place], {0, panel, 1, 0, 1}, hidden_rows_.get(0, place, 1),
             {out, kPanelOutputs, nullptr}, next, worker);
  }

  void add_parts(int panel, const float* parts) const {
    float sums[kPanelOutputs];
    start_sum(0, {0, panel, 1, 0, 1}, sums);
    for (int i = 0; i < active(); ++i) {
      for (float& sum : sums) sum += *parts++;
    }
    std::ranges::copy(sums, in_.out->row(0) + panel * kPanelOutputs);
  }

 private:
  struct alignas(128) Counter {
    std::atomic<int> count;
  };

  void add_bias(const Matrix& matrix, Floats bias, int expert, const Task& task, float weight,
                float* to) const {
    if (bias.empty()) return;
    const int first = task.panel * kPanelOutputs;
    machine_.kernels.combine(to, 1, &bias[size_t(expert) * matrix.outputs + first], weight,
                             std::min(task.panels * kPanelOutputs, matrix.outputs - first), to);
  }

  // A token's sum starts from its experts' biases.
  void start_sum(int token, const Task& task, float* sums) const {
    std::fill_n(sums, task.panels * kPanelOutputs, 0.0f);
    if (in_.down_bias.empty()) return;
    for (int pair = first_pairs_[token]; pair < first_pairs_[token + 1]; ++pair) {
      add_bias(in_.down, in_.down_bias, experts_[pair], task, pair_weights_[pair], sums);
    }
  }

  float* hidden(int slot) const { return hidden_.as<float>() + slot * hidden_stride_; }
  int rows_of(int expert) const { return starts_[expert + 1] - starts_[expert]; }

  // The expert's first slot whose token is `token` or later.
  int first_slot(int expert, int token) const {
    if (token == 0 || token == tokens_) return starts_[token ? expert + 1 : expert];
    const int32_t* tokens = token_of_.data();
    return int(std::lower_bound(tokens + starts_[expert], tokens + starts_[expert + 1], token) -
               tokens);
  }

  Machine& machine_;
  const Gated in_;
  const int top_k_;
  const PreparedRows inputs_, hidden_rows_;
  Memory& hidden_;
  const size_t hidden_stride_;

  int tokens_ = 0;
  bool one_input_ = false;                // Every expert then reads the first slot of `inputs_`.
  std::vector<int32_t> experts_, slots_;  // Of each pair.
  std::vector<int32_t> first_pairs_;      // Of each token.
  std::vector<int32_t> token_of_, expert_of_, starts_, active_;
  std::vector<float> pair_weights_, weight_of_;
  std::vector<Counter> unfinished_;  // Of each active expert's outputs, for a single token.
};

class Experts {
 public:
  Experts(Program& program, const std::vector<Gated>& stacks)
      : pool_(program.machine().pool),
        extent_(stacks[0].x->extent),
        split_(program.machine().shared(kPartialsRegion)) {
    for (const Gated& gated : stacks) stacks_.emplace_back(program, gated, int(stacks_.size()));
  }

  void gather(const Batch& batch) {
    tokens_ = row_count(batch, extent_);
    for (Stack& stack : stacks_) stack.assign_slots(tokens_);
    for_rows(pool_, tokens_, [&](int token, int worker) {
      for (const Stack& stack : stacks_) stack.gather(token, worker);
    });
  }

  void gate_and_up() {
    int first = 0;
    for (const Stack& stack : stacks_) {
      stack.add_gate_and_up(first_tasks_, std::exchange(first, first + stack.active()));
    }
    first_tasks_.run(pool_, [&](const Task& task, const Task& next, int worker) {
      const auto [stack, place] = locate(task.matrix, &Stack::active);
      const auto [next_stack, next_place] = locate(next.matrix, &Stack::active);
      stack->gate_and_up(place, task, next_stack->first_gate(next_place, next), worker);
    });
  }

  void prepare_hidden() {
    int slots = 0;
    for (const Stack& stack : stacks_) slots += tokens_ > 1 ? stack.slots() : 0;
    for_rows(pool_, slots, [&](int index, int worker) {
      const auto [stack, slot] = locate(index, &Stack::slots);
      stack->prepare_hidden(slot, worker);
    });
  }

  void down() {
    parts_.clear();
    for (const Stack& stack : stacks_) parts_.push_back(stack.down_parts());
    if (std::ranges::all_of(stacks_, &Stack::can_split) &&
        SplitSums::pays(pool_, parts_[0].panels)) {
      return split_.run(
          pool_, parts_, 1,
          [&](int index, int panel, int place, float* out, int worker) {
            stacks_[index].down_part(panel, place, out, worker);
          },
          [&](int index, int panel, const float* parts) {
            stacks_[index].add_parts(panel, parts);
          });
    }
    for (int index = 0; const Stack& stack : stacks_) stack.add_down(down_tasks_, index++);
    down_tasks_.run(pool_, [&](const Task& task, const Task& next, int worker) {
      stacks_[task.matrix].down(task, stacks_[next.matrix].first_down(next), worker);
    });
  }

 private:
  // Finds an index among the stacks' things laid end to end.
  std::pair<Stack*, int> locate(int index, int (Stack::*count)() const) {
    auto stack = stacks_.begin();
    for (; index >= (*stack.*count)(); ++stack) index -= (*stack.*count)();
    return {&*stack, index};
  }

  Pool& pool_;
  const Extent extent_;
  std::deque<Stack> stacks_;
  int tokens_ = 0;
  TaskList first_tasks_, down_tasks_;
  SplitSums split_;
  std::vector<SplitSums::Product> parts_;
};

}  // namespace

void experts(Program& program, const std::vector<Gated>& stacks) {
  require(!stacks.empty() && stacks[0].x, "an operand is missing");
  for (const auto& [x, gate, up, down, activation, chosen, weights, out, gate_bias, up_bias,
                    down_bias] : stacks) {
    const size_t biased = gate_bias.empty() ? 0 : gate.experts;
    require(gate_bias.size() == biased * gate.outputs && up_bias.size() == gate_bias.size() &&
                (down_bias.empty() || down_bias.size() == biased * down.outputs),
            "the biases do not fit");
    require(gate.experts == up.experts && gate.experts == down.experts &&
                gate.outputs == up.outputs && gate.outputs == down.inputs,
            "gate, up and down do not fit together");
    program.expect(x, gate.inputs, stacks[0].x->extent);
    program.expect(out, down.outputs, x->extent);
    require(down.outputs == stacks[0].down.outputs, "the stacks differ in their outputs");
    if (!chosen && !weights) continue;
    require(chosen && weights, "routing needs both experts and weights");
    for (const auto& tensor : {chosen, weights}) program.expect(tensor, chosen->width, x->extent);
  }
  const auto op = std::make_shared<Experts>(program, stacks);
  const std::string name = stacks.front().chosen ? "experts" : "mlp";
  program.add(name + " gather", [op](const Batch& batch) { op->gather(batch); });
  program.add(name + " gate, up", [op](const Batch&) { op->gate_and_up(); });
  program.add(name + " prepare", [op](const Batch&) { op->prepare_hidden(); });
  program.add(name + " down", [op](const Batch&) { op->down(); });
}

}  // namespace kt
