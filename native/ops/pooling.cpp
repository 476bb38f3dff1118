// Pools groups of tokens into one row each. Their inputs come from a cache, even within a step, so
// the result does not depend on where a prompt is cut.
#include <cmath>

#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kTaskChannels = 128;

class Pooling {
 public:
  Pooling(Machine& machine, Floats bias, int stride, std::shared_ptr<RowCache> recent,
          TensorPtr out)
      : machine_(machine), bias_(bias), stride_(stride), recent_(recent), out_(out) {}

  void run(const Batch& batch) {
    rows_.clear();
    for (int row = 0; row < int(batch.positions.size()); ++row) {
      if ((batch.positions[row] + 1) % stride_ == 0) rows_.push_back(row);
    }
    const int parts = divide_up(out_->width, kTaskChannels);
    for_rows(machine_.pool, int(rows_.size()) * parts,
             [&](int i, int) { pool(batch, rows_[i / parts], i % parts * kTaskChannels); });
  }

 private:
  void pool(const Batch& batch, int row, int first) const {
    const Kernels& kernels = machine_.kernels;
    const int n = std::min(kTaskChannels, out_->width - first), end = batch.positions[row] + 1;
    const int width = recent_->first.dim, begin = std::max(0, end - width / out_->width * stride_);
    const Span& span = batch.span_of(row);
    // A vector of halves may start anywhere, and only whole ones may be read.
    alignas(64) uint16_t halves[kTaskChannels] = {};
    const auto column = [&](int at) {
      return first + (at < end - stride_ ? 0 : width - out_->width);
    };
    const auto read = [&](int at, int part, float* to) {
      const auto* stored = reinterpret_cast<const uint16_t*>(recent_->token(span, at).keys[part]);
      std::copy_n(stored + column(at), n, halves);
      kernels.from_f16(halves, int(round_up(n, 16)), to);
      if (part) kernels.combine(to, 1, &bias_[at % stride_ * width + column(at)], 1, n, to);
    };
    alignas(64) float largest[kTaskChannels], shares[kTaskChannels], values[kTaskChannels];
    alignas(64) float totals[kTaskChannels] = {}, sums[kTaskChannels] = {};
    std::fill_n(largest, n, -INFINITY);
    std::fill_n(shares, n, 1.0f);
    for (int at = begin; !bias_.empty() && at < end; ++at) {
      read(at, 1, shares);
      for (int i = 0; i < n; ++i) largest[i] = std::max(largest[i], shares[i]);
    }
    for (int at = begin; at < end; ++at) {
      if (!bias_.empty()) {
        read(at, 1, shares);
        kernels.combine(shares, 1, largest, -1, n, shares);
        kernels.exp_sum(shares, 0, 1, n, shares);
      }
      read(at, 0, values);
      for (int i = 0; i < n; ++i) totals[i] += shares[i], sums[i] += shares[i] * values[i];
    }
    for (int i = 0; i < n; ++i) out_->row(row)[first + i] = sums[i] / totals[i];
  }

  Machine& machine_;
  const Floats bias_;
  const int stride_;
  const std::shared_ptr<RowCache> recent_;
  const TensorPtr out_;
  std::vector<int> rows_;  // Those that end a group.
};

}  // namespace

void pool(Program& program, TensorPtr x, TensorPtr gates, Floats bias, int stride,
          std::shared_ptr<RowCache> recent, TensorPtr out) {
  require(x && out && recent && stride > 0, "an operand is missing");
  require(!recent->first.integer && recent->shape.stride == 1 && recent->shape.heads == 1 &&
              (x->width == out->width || x->width == 2 * out->width) &&
              bias.size() == (gates ? size_t(stride) * x->width : 0) &&
              (!gates || gates->width == x->width),
          "the parts of a pooling do not fit together");
  program.expect(out, out->width, Extent::kTokens);
  store_rows(program, recent, x, gates);
  program.add_rows("clear", Extent::kTokens, [=](const Batch&, int row, int) {
    std::fill_n(out->row(row), out->width, 0.0f);
  });
  const auto op = std::make_shared<Pooling>(program.machine(), bias, stride, recent, out);
  program.add("pool", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
