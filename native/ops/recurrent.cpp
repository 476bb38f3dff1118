// Gated DeltaNet: a short convolution, and the delta rule. Each keeps a state in its sequence's
// slot, which a span that starts at position 0 clears. The state after a draft goes to a slot of
// its own, so that rejecting drafts costs nothing.
//
// For each token, with decay a, beta b, and q and k of unit length, a head's state S becomes
//   d = b (v - a S^T k),   S = a S + k d^T,   and the output is S^T q / sqrt(key_dim).
// A few tokens take those steps one by one. More go in chunks, as matrix products: with A[t] the
// product of the chunk's decays up to t, and S the state before it,
//   d[t] = b[t] (v[t] - A[t] S^T k[t] - sum over s < t of A[t] / A[s] (k[t] . k[s]) d[s]).
// The two ways round differently. KDA has a decay for each row of S, and always takes steps: its
// chunks would be as much arithmetic.
#include "ops/floats.h"
#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kChannelBlock = 512;  // At most.
constexpr int kLeadRows = 4;
constexpr int kChunk = 16;
constexpr int kChunkFrom = 8;  // Tokens.

struct Sequence {
  const Span& span;
  int first_row;
};

// Calls body(sequence, part, worker) for each part of each sequence.
void for_sequences(Pool& pool, const Batch& batch, int parts, const auto& body) {
  const int spans = int(batch.spans.size());
  // By part first: each worker's run then has long and short sequences.
  pool.run(spans * parts, [&](int i, int worker) {
    body(Sequence{batch.spans[i % spans], batch.first_rows[i % spans]}, i / spans, worker);
  });
}

// Takes n channels from `first` on, and writes them from `column` on.
void convolve(const Kernels& kernels, const Convolution& in, const Sequence& sequence, int first,
              int n, const Tensor& out, int column, float* term) {
  const int width = in.x->width, past = int(in.weight.size() / width) - 1;
  float* state = in.states->of(sequence.span.slot) + first;
  const auto input = [&](int t) {
    return t < 0 ? state + size_t(past + t) * width : in.x->row(sequence.first_row + t) + first;
  };
  for (int t = -past; sequence.span.start == 0 && t < 0; ++t) std::fill_n(input(t), n, 0.0f);
  for (int t = 0; t < sequence.span.count; ++t) {
    float* sum = out.row(sequence.first_row + t) + column;
    // A block's rows lie too far apart for the hardware to fetch them ahead.
    const int later = std::min(t + kLeadRows, sequence.span.count - 1);
    prefetch_floats(input(later), n);
    prefetch_floats(out.row(sequence.first_row + later) + column, n);
    for (int i = 0; i <= past; ++i) {
      kernels.multiply(input(t - past + i), &in.weight[size_t(i) * width + first], n,
                       i ? term : sum);
      if (i) kernels.combine(sum, 1, term, 1, n, sum);
    }
    kernels.sigmoid(sum, n, term);
    kernels.multiply(sum, term, n, sum);
  }
  // The sequence's own slot last, since the others read it.
  const std::vector<int32_t>& drafts = sequence.span.draft_slots;
  for (int i = int(drafts.size()), end = sequence.span.count; i >= 0; --i, --end) {
    float* to = i ? in.states->of(drafts[i - 1]) + first : state;
    for (int t = -past; t < 0; ++t, to += width) std::copy_n(input(end + t), n, to);
  }
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct DeltaInputs {
  TensorPtr mixed;
  TensorPtr dt, beta;
  Floats negative_a, dt_bias;
  float lower_bound;
};

class DeltaRule {
 public:
  DeltaRule(Machine& machine, const DeltaInputs& in, int key_dim,
            std::shared_ptr<SlotStates> states, TensorPtr out)
      : machine_(machine),
        kernels_(machine.kernels),
        in_(in),
        states_(states),
        out_(out),
        key_dim_(key_dim),
        heads_(in.beta->width),
        channels_(in.dt->width / heads_),
        value_dim_(out->width / heads_),
        key_heads_((in.mixed->width - out->width) / 2 / key_dim),
        ones_(key_dim, 1.0f) {
    machine.reserve_scratch(Machine::kOwn, sizeof(Work) + 4 * kChunk * key_dim * sizeof(float));
  }

  void run(const Batch& batch) const {
    // Columns of a state are independent, but each part prepares the keys again.
    const bool few = int(batch.spans.size()) * heads_ < 2 * machine_.pool.workers();
    const int parts = few ? divide_up(value_dim_, kStateColumns) : 1;
    for_sequences(machine_.pool, batch, heads_ * parts,
                  [&](const Sequence& sequence, int part, int worker) {
                    const int first = part % parts * kStateColumns;
                    run_columns(sequence, part / parts, first,
                                few ? first + columns(first) : value_dim_, worker);
                  });
  }

 private:
  struct Chunk {
    int row, tokens, head, first_column, end_column;
  };

  struct alignas(64) Work {
    float log_decays[kChunk], beta[kChunk];
    float negated_sums[kChunk], decayed[kChunk];  // -log A[t], and A[t]
    float ratios[kChunk][kChunk];                 // A[t] / A[s], for s <= t
    float overlaps[2 * kChunk][kChunk];           // Keys and then queries, times keys.
    float readings[2 * kChunk][kStateColumns];    // The same, times the state.
    float deltas[kChunk][kStateColumns];
    // Keys and then queries, [tokens][key_dim] each; then the keys as [key_dim][kChunk]; then
    // the logarithms of the decays, [tokens][key_dim].
    float* rest() { return reinterpret_cast<float*>(this + 1); }
  };

  void run_columns(const Sequence& sequence, int head, int first, int end, int worker) const {
    const size_t skipped = size_t(first) * key_dim_;
    const size_t floats = round_up(end - first, kStateColumns) * key_dim_;
    const auto state_in = [&](int slot) {
      return states_->of(slot) + head * (states_->floats / heads_);
    };
    float* state = state_in(sequence.span.slot);
    if (sequence.span.start == 0) std::fill_n(state + skipped, floats, 0.0f);
    machine_.pool.note_read(floats * sizeof(float));
    Work& work = *machine_.scratch<Work>(Machine::kOwn, worker);
    const std::vector<int32_t>& drafts = sequence.span.draft_slots;
    const int stride = drafts.empty() ? kChunk : 1;
    for (int at = 0; at < sequence.span.count; at += stride) {
      if (at && !drafts.empty()) {
        const float* before = std::exchange(state, state_in(drafts[at - 1]));
        std::copy_n(before + skipped, floats, state + skipped);
      }
      const Chunk chunk = {sequence.first_row + at, std::min(stride, sequence.span.count - at),
                           head, first, end};
      prepare(chunk, work);
      chunk.tokens < kChunkFrom || channels_ > 1 ? step(chunk, state, work)
                                                 : leap(chunk, state, work);
    }
  }

  void prepare(const Chunk& chunk, Work& work) const {
    const size_t key_head = chunk.head / (heads_ / key_heads_);
    const float root = 1 / std::sqrt(float(key_dim_));
    for (int t = 0; t < chunk.tokens; ++t) {
      const int row = chunk.row + t;
      // A unit vector is the RMS norm over the root of its length.
      const auto unit = [&](size_t head, float scale, float* to) {
        kernels_.rms_norm(in_.mixed->row(row) + head * key_dim_, ones_.data(), 1e-6f / key_dim_,
                          key_dim_, to);
        kernels_.combine(to, scale, to, 0, key_dim_, to);
      };
      unit(key_heads_ + key_head, root, work.rest() + t * key_dim_);
      unit(key_head, root * root, work.rest() + (chunk.tokens + t) * key_dim_);
      float* logs = decays(work, t);
      find_log_decays(row, chunk.head, logs);
      // Past this the state is gone anyway, and sums of larger ones would lose their small terms.
      work.log_decays[t] = std::clamp(*logs, -30.0f, 0.0f);
      work.beta[t] = sigmoid(in_.beta->row(row)[chunk.head]);
    }
  }

  float* decays(Work& work, int t) const { return work.rest() + (3 * kChunk + t) * key_dim_; }

  void find_log_decays(int row, int head, float* logs) const {
    const int first = head * channels_;
    const float rate = in_.negative_a[head], inner = in_.lower_bound ? -rate : 1;
    kernels_.combine(in_.dt->row(row) + first, inner, &in_.dt_bias[first], inner, channels_, logs);
    (in_.lower_bound ? kernels_.sigmoid : kernels_.softplus)(logs, channels_, logs);
    kernels_.combine(logs, in_.lower_bound ? in_.lower_bound : rate, logs, 0, channels_, logs);
  }

  void get_values(const Chunk& chunk, int t, int column, float* to) const {
    const float* values =
        in_.mixed->row(chunk.row + t) + 2 * key_heads_ * key_dim_ + chunk.head * value_dim_;
    std::fill(std::copy_n(values + column, columns(column), to), to + kStateColumns, 0.0f);
  }

  void put_output(const Chunk& chunk, int t, int column, const float* from) const {
    std::copy_n(from, columns(column), out_->row(chunk.row + t) + chunk.head * value_dim_ + column);
  }

  int columns(int first) const { return std::min(kStateColumns, value_dim_ - first); }

  void step(const Chunk& chunk, float* state, Work& work) const {
    for (int t = 0; t < chunk.tokens; ++t) {
      float* own = decays(work, t);
      if (channels_ == 1)
        std::fill_n(own, key_dim_, std::exp(work.log_decays[t]));
      else
        kernels_.exp_sum(own, 0, 1, key_dim_, own);
    }
    for (int column = chunk.first_column; column < chunk.end_column; column += kStateColumns) {
      for (int t = 0; t < chunk.tokens; ++t) {
        get_values(chunk, t, column, work.deltas[0]);
        kernels_.delta_step(state + column * key_dim_, key_dim_,
                            work.rest() + (chunk.tokens + t) * key_dim_, work.rest() + t * key_dim_,
                            decays(work, t), work.beta[t], work.deltas[0]);
        put_output(chunk, t, column, work.deltas[0]);
      }
    }
  }

  void leap(const Chunk& chunk, float* state, Work& work) const {
    const int n = chunk.tokens;
    const Input keys_and_queries = float_rows(work.rest(), key_dim_, 2 * n);
    float* key_columns = work.rest() + 2 * kChunk * key_dim_;
    for (int d = 0; d < key_dim_; ++d) {
      for (int t = 0; t < kChunk; ++t)
        key_columns[d * kChunk + t] = t < n ? work.rest()[t * key_dim_ + d] : 0;
    }
    multiply_floats(kernels_, keys_and_queries, key_dim_, key_columns, kChunk, kChunk,
                    work.overlaps[0], kChunk, false);
    for (int t = 0; t < n; ++t) {
      const float sum = work.negated_sums[t] =
          (t ? work.negated_sums[t - 1] : 0) - work.log_decays[t];
      work.decayed[t] = sum > 80 ? 0 : std::exp(-sum);
      std::fill_n(work.ratios[t], kChunk, 0.0f);
      kernels_.exp_sum(work.negated_sums, sum, 1, t + 1, work.ratios[t]);
      for (int s = 0; s < kChunk; ++s) {
        work.overlaps[t][s] *= -work.beta[t] * work.ratios[t][s];
        work.overlaps[n + t][s] *= work.ratios[t][s];
      }
    }
    for (int d = 0; d < key_dim_; ++d) {
      for (int s = 0; s < kChunk; ++s) key_columns[d * kChunk + s] *= work.ratios[n - 1][s];
    }

    for (int column = chunk.first_column; column < chunk.end_column; column += kStateColumns) {
      float* block = state + column * key_dim_;
      const auto add_deltas = [&](const float* shares, int rows, int count, float* to) {
        multiply_floats(kernels_, float_rows(shares, kChunk, rows), count, work.deltas[0],
                        kStateColumns, kStateColumns, to, kStateColumns, true);
      };
      multiply_floats(kernels_, keys_and_queries, key_dim_, block, kStateColumns, kStateColumns,
                      work.readings[0], kStateColumns, false);
      for (int t = 0; t < n; ++t) {
        float *delta = work.deltas[t], *reading = work.readings[n + t];
        get_values(chunk, t, column, delta);
        kernels_.combine(delta, work.beta[t], work.readings[t], -work.beta[t] * work.decayed[t],
                         kStateColumns, delta);
        if (t) add_deltas(work.overlaps[t], 1, t, delta);
        kernels_.combine(reading, work.decayed[t], reading, 0, kStateColumns, reading);
      }
      add_deltas(work.overlaps[n], n, n, work.readings[n]);
      for (int t = 0; t < n; ++t) put_output(chunk, t, column, work.readings[n + t]);
      kernels_.combine(block, work.decayed[n - 1], block, 0, key_dim_ * kStateColumns, block);
      add_deltas(key_columns, key_dim_, n, block);
    }
  }

  Machine& machine_;
  const Kernels& kernels_;
  const DeltaInputs in_;
  const std::shared_ptr<SlotStates> states_;
  const TensorPtr out_;
  const int key_dim_, heads_, channels_, value_dim_, key_heads_;
  const std::vector<float> ones_;
};

}  // namespace

SlotStates::SlotStates(std::shared_ptr<Machine> machine, int slots, size_t floats, int heads)
    : Cache(machine, slots), floats(floats) {
  require(heads > 0 && floats > 0 && floats < size_t(1) << 32, "not a possible state");
  allocate(heads > 1 ? Slicing{bytes_through(0) / heads, heads} : kInterleaved);
}

std::vector<std::span<uint8_t>> SlotStates::parts(int slot) const {
  return {{reinterpret_cast<uint8_t*>(of(slot)), floats * sizeof(float)}};
}

size_t delta_state_floats(int heads, int key_dim, int value_dim) {
  return size_t(heads) * key_dim * round_up(value_dim, kStateColumns);
}

void conv_silu(Program& program, const std::vector<Convolution>& parts, TensorPtr out) {
  struct Block {
    int part, first, count, column;
  };
  require(out != nullptr, "an operand is missing");
  Machine& machine = program.machine();
  const int share = divide_up(out->width, machine.pool.workers());
  const int most = std::min(kChannelBlock, int(round_up(share, 16)));
  std::vector<Block> blocks;
  int width = 0;
  for (int part = 0; const auto& [x, weight, states] : parts) {
    require(x && states && x != out, "an operand is missing, or used twice");
    program.expect(x, x->width, Extent::kTokens);
    require(weight.size() % x->width == 0 && states->floats > 0 &&
                states->floats + x->width == weight.size(),
            "the kernel does not fit");
    program.use_slots(states);
    for (int first = 0; first < x->width; first += most) {
      blocks.push_back({part, first, std::min(most, x->width - first), width + first});
    }
    width += x->width, ++part;
  }
  program.expect(out, width, Extent::kTokens);
  machine.reserve_scratch(Machine::kOwn, kChannelBlock * sizeof(float));
  program.add("convolution", [=, &machine](const Batch& batch) {
    for_sequences(machine.pool, batch, int(blocks.size()),
                  [&](const Sequence& sequence, int i, int worker) {
                    const auto [part, first, count, column] = blocks[i];
                    convolve(machine.kernels, parts[part], sequence, first, count, *out, column,
                             machine.scratch<float>(Machine::kOwn, worker));
                  });
  });
}

void delta_rule(Program& program, TensorPtr qkv, TensorPtr dt, TensorPtr beta, Floats negative_a,
                Floats dt_bias, float lower_bound, int key_dim, std::shared_ptr<SlotStates> states,
                TensorPtr out) {
  const DeltaInputs in = {qkv, dt, beta, negative_a, dt_bias, lower_bound};
  require(in.mixed && in.dt && in.beta && out && states && key_dim > 0, "an operand is missing");
  const int heads = in.beta->width, key_width = (in.mixed->width - out->width) / 2;
  program.expect(in.beta, heads, Extent::kTokens);
  program.expect(in.dt, in.dt->width == heads ? heads : heads * key_dim, Extent::kTokens);
  program.expect(in.mixed, 2 * key_width + out->width, Extent::kTokens);
  program.expect(out, out->width / heads * heads, Extent::kTokens);
  require(key_width > 0 && key_width % key_dim == 0 && heads % (key_width / key_dim) == 0 &&
              int(in.negative_a.size()) == heads && int(in.dt_bias.size()) == in.dt->width &&
              states->floats == delta_state_floats(heads, key_dim, out->width / heads),
          "the heads of a delta rule do not fit together");
  program.use_slots(states);
  program.add("delta rule", [op = DeltaRule(program.machine(), in, key_dim, states, out)](
                                const Batch& batch) { op.run(batch); });
}

}  // namespace kt
