// Routed experts. Each (token, expert) pair takes a slot, sorted by expert and then by token.
//
// gate and up are split by expert and output. down is split by output alone, and each task adds
// all experts into its columns in ascending order: the sum's order is fixed, it needs no buffer
// for each pair, and skewed routing leaves the tasks equal.
#include <array>
#include <numeric>

#include "ops/floats.h"
#include "ops/ops.h"

namespace kt {
namespace {

void geglu(const float* gate, const float* up, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = gelu(gate[i]) * up[i];
}

class Experts {
 public:
  Experts(Program& program, TensorPtr x, TensorPtr chosen, TensorPtr weights, const Matrix& gate,
          const Matrix& up, const Matrix& down, Activation activation, TensorPtr out)
      : machine_(program.machine()),
        x_(x),
        chosen_(chosen),
        weights_(weights),
        out_(out),
        gate_(gate),
        up_(up),
        down_(down),
        activate_(activation == Activation::kSilu ? machine_.kernels.swiglu : geglu),
        top_k_(chosen ? chosen->width : 1),
        inputs_(machine_, std::array{gate, up}, program.capacity() * top_k_),
        hidden_rows_(machine_, {&down, 1}, program.capacity() * top_k_),
        hidden_(machine_.shared(kHiddenRegion)),
        hidden_stride_(round_up(gate.outputs, 32) + 16) {
    hidden_.reserve(size_t(program.capacity()) * top_k_ * hidden_stride_ * sizeof(float));
    machine_.reserve_scratch(Machine::kOwn, 2 * kMaxTaskOutputs * sizeof(float));
  }

  void gather(const Batch& batch) {
    tokens_ = row_count(batch, x_->extent);
    assign_slots();
    for_rows(machine_.pool, tokens_, [&](int token, int worker) {
      const size_t first = first_pairs_[token], count = first_pairs_[token + 1] - first;
      inputs_.put(x_->row(token), {slots_.data() + first, count}, {experts_.data() + first, count},
                  nullptr, worker);
    });
  }

  void gate_and_up() {
    for (int e : active_) tasks_.add({e, 0, gate_.panels, starts_[e], starts_[e + 1] - starts_[e]});
    tasks_.deal(machine_.pool);
    tasks_.run(machine_.pool, [&](const Task& task, const Task& next, int worker) {
      inputs_.prefetch(task.row, task.rows + (next.row > task.row ? next.rows : 0));
      const size_t width = task.panels * kPanelOutputs;
      float* gated = machine_.scratch<float>(Machine::kOwn, worker);
      float* lifted = gated + task.rows * width;
      multiply(machine_, gate_, task.matrix, task, inputs_.get(0, task.row, task.rows),
               {gated, width, nullptr}, up_.slice(task.matrix, task.panel, task.panels), worker);
      multiply(machine_, up_, task.matrix, task, inputs_.get(1, task.row, task.rows),
               {lifted, width, nullptr}, gate_.slice(next.matrix, next.panel, next.panels), worker);
      for (int row = 0; row < task.rows; ++row) {
        activate_(gated + row * width, lifted + row * width, int(width),
                  hidden(task.row + row) + task.panel * kPanelOutputs);
      }
    });
  }

  void prepare_hidden() {
    for_rows(machine_.pool, int(slots_.size()), [&](int slot, int worker) {
      hidden_rows_.put(hidden(slot), {&slot, 1}, {&expert_of_[slot], 1}, weight_of_.data(), worker);
    });
  }

  void down() {
    if (tokens_ == 0) return;
    tasks_.add({0, 0, down_.panels, 0, tokens_});
    tasks_.deal(machine_.pool, std::max(1, int(active_.size()) / top_k_));
    tasks_.run(machine_.pool, [&](const Task& task, const Task& next, int worker) {
      hidden_rows_.prefetch(0, int(slots_.size()));
      float* columns = out_->row(0) + task.panel * kPanelOutputs;
      for (int token = task.row; token < task.row + task.rows; ++token) {
        std::fill_n(columns + token * out_->stride, task.panels * kPanelOutputs, 0.0f);
      }
      for (size_t i = 0; i < active_.size(); ++i) {
        const int e = active_[i];
        const int first = first_slot(e, task.row), end = first_slot(e, task.row + task.rows);
        if (first == end) continue;
        const Panels upcoming = i + 1 < active_.size()
                                    ? down_.slice(active_[i + 1], task.panel, task.panels)
                                    : down_.slice(active_[0], next.panel, next.panels);
        multiply(machine_, down_, e, task, hidden_rows_.get(0, first, end - first),
                 {columns, out_->stride, &token_of_[first]}, upcoming, worker);
      }
    });
  }

 private:
  float* hidden(int slot) const { return hidden_.as<float>() + slot * hidden_stride_; }

  // The expert's first slot whose token is `token` or later.
  int first_slot(int expert, int token) const {
    if (token == 0 || token == tokens_) return starts_[token ? expert + 1 : expert];
    const int32_t* tokens = token_of_.data();
    return int(std::lower_bound(tokens + starts_[expert], tokens + starts_[expert + 1], token) -
               tokens);
  }

  // A counting sort.
  void assign_slots() {
    experts_.clear(), pair_weights_.clear(), first_pairs_.assign(1, 0);
    starts_.assign(gate_.experts + 2, 0);
    for (int token = 0; token < tokens_; ++token) {
      for (int i = 0; i < top_k_; ++i) {
        const float expert = chosen_ ? chosen_->row(token)[i] : 0;
        if (expert == -1) continue;
        require(expert >= 0 && expert < gate_.experts, "a chosen expert does not exist");
        experts_.push_back(int(expert));
        pair_weights_.push_back(weights_ ? weights_->row(token)[i] : 1);
        ++starts_[experts_.back() + 2];
      }
      first_pairs_.push_back(int32_t(experts_.size()));
    }
    active_.clear();
    for (int e = 0; e < gate_.experts; ++e) {
      if (starts_[e + 2]) active_.push_back(e);
    }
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
  }

  Machine& machine_;
  const TensorPtr x_, chosen_, weights_, out_;
  const Matrix gate_, up_, down_;
  const decltype(Kernels::swiglu) activate_;
  const int top_k_;
  const PreparedRows inputs_, hidden_rows_;
  Memory& hidden_;
  const size_t hidden_stride_;

  int tokens_ = 0;
  std::vector<int32_t> experts_, slots_;  // Of each pair.
  std::vector<int32_t> first_pairs_;      // Of each token.
  std::vector<int32_t> token_of_, expert_of_, starts_, active_;
  std::vector<float> pair_weights_, weight_of_;
  TaskList tasks_;
};

}  // namespace

void experts(Program& program, TensorPtr x, TensorPtr chosen, TensorPtr weights, const Matrix& gate,
             const Matrix& up, const Matrix& down, Activation activation, TensorPtr out) {
  require(gate.experts == up.experts && gate.experts == down.experts &&
              gate.outputs == up.outputs && gate.outputs == down.inputs,
          "gate, up and down do not fit together");
  program.expect(x, gate.inputs, x->extent);
  program.expect(out, down.outputs, x->extent);
  if (chosen || weights) {
    require(chosen && weights, "routing needs both experts and weights");
    for (const auto& tensor : {chosen, weights}) program.expect(tensor, chosen->width, x->extent);
  }
  const auto op =
      std::make_shared<Experts>(program, x, chosen, weights, gate, up, down, activation, out);
  const std::string name = chosen ? "experts" : "mlp";
  program.add(name + " gather", [op](const Batch& batch) { op->gather(batch); });
  program.add(name + " gate, up", [op](const Batch&) { op->gate_and_up(); });
  program.add(name + " prepare", [op](const Batch&) { op->prepare_hidden(); });
  program.add(name + " down", [op](const Batch&) { op->down(); });
}

}  // namespace kt
