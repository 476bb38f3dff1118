// Operations on rows that hold several residual streams.
#include <cmath>

#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kMaxStreams = 16;

// Brings the sums of a matrix's rows, or of its columns, to about 1.
void normalize(float* matrix, auto n, int line_stride, int item_stride, float eps) {
  for (int line = 0; line < n; ++line, matrix += line_stride) {
    float sum = eps;
    for (int i = 0; i < n; ++i) sum += matrix[i * item_stride];
    const float inverse = 1 / sum;
    for (int i = 0; i < n; ++i) matrix[i * item_stride] *= inverse;
  }
}

void sinkhorn(float* matrix, auto n, int rounds, float eps) {
  for (int round = 0; round < rounds; ++round) {
    if (round) normalize(matrix, n, n, 1, eps);
    normalize(matrix, n, 1, n, eps);
  }
}

}  // namespace

void mix_streams(Program& program, std::vector<TensorPtr> parts, TensorPtr shares, int width,
                 TensorPtr out) {
  require(width > 0 && out && out->width % width == 0, "streams do not fit a row");
  std::vector<std::pair<TensorPtr, int>> streams;
  for (const auto& part : parts) {
    program.expect(part, part->width / width * width, out->extent);
    require(part != out, "an operand is used twice");
    for (int at = 0; at < part->width; at += width) streams.emplace_back(part, at);
  }
  const int n = int(streams.size()), outs = out->width / width;
  program.expect(out, shares ? out->width : width, out->extent);
  if (shares) program.expect(shares, outs * n, out->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_streams(
      "streams", out->extent, width, outs * n, [=, &kernels](int row, int first, int count) {
        for (int o = 0; o < outs; ++o) {
          float* sum = out->row(row) + o * width + first;
          const auto input = [&](int s) {
            return streams[s].first->row(row) + streams[s].second + first;
          };
          const auto share = [&](int s) { return shares ? shares->row(row)[o * n + s] : 1.0f / n; };
          kernels.combine(input(0), share(0), input(n > 1), n > 1 ? share(1) : 0, count, sum);
          for (int s = 2; s < n; ++s) kernels.combine(sum, 1, input(s), share(s), count, sum);
        }
      });
}

void dot_streams(Program& program, TensorPtr x, TensorPtr y, TensorPtr out) {
  const int width = x->width / out->width;
  for (const auto& tensor : {x, y}) program.expect(tensor, width * out->width, out->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("dot", x->extent, [=, &kernels](const Batch&, int row, int) {
    for (int s = 0; s < out->width; ++s) {
      out->row(row)[s] = kernels.dot(x->row(row) + s * width, y->row(row) + s * width, width);
    }
  });
}

void inverse_rms(Program& program, TensorPtr x, float eps, TensorPtr out) {
  program.expect(x, x->width, x->extent);
  program.expect(out, 1, x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("rms", x->extent, [=, &kernels](const Batch&, int row, int) {
    const float squares = kernels.dot(x->row(row), x->row(row), x->width);
    *out->row(row) = 1 / std::sqrt(squares / x->width + eps);
  });
}

void hyper_shares(Program& program, TensorPtr logits, int rounds, float eps, TensorPtr read,
                  TensorPtr write) {
  const int n = read->width;
  require(n <= kMaxStreams, "there are too many streams");
  program.expect(logits, write ? n * (n + 2) : n, read->extent);
  if (write) program.expect(write, n * (n + 1), read->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("shares", read->extent, [=, &kernels](const Batch&, int row, int) {
    const float* given = logits->row(row);
    float gates[2 * kMaxStreams], matrix[kMaxStreams * kMaxStreams];
    kernels.sigmoid(given, write ? 2 * n : n, gates);
    for (int s = 0; s < n; ++s) read->row(row)[s] = gates[s] + eps;
    if (!write) return;
    for (int s = 0; s < n; ++s) {
      const float* own = given + (2 + s) * n;
      const float sum = kernels.exp_sum(own, kernels.maximum(own, n), 1, n, matrix + s * n);
      for (int o = 0; o < n; ++o) matrix[s * n + o] = matrix[s * n + o] / sum + eps;
    }
    // Every release has four streams, and their matrix fits in registers.
    n == 4 ? sinkhorn(matrix, std::integral_constant<int, 4>(), rounds, eps)
           : sinkhorn(matrix, n, rounds, eps);
    float* to = write->row(row);
    for (int o = 0; o < n; ++o) {
      for (int s = 0; s < n; ++s) *to++ = matrix[s * n + o];
      *to++ = 2 * gates[n + o];
    }
  });
}

}  // namespace kt
