// Operations that treat each row by itself.
#include <atomic>
#include <cmath>
#include <numeric>

#include "ops/floats.h"
#include "ops/ops.h"

namespace kt {
namespace {

void evaluate(const Kernels& kernels, Function function, const float* x, int n, float* out) {
  switch (function) {
    case Function::kSigmoid:
      return kernels.sigmoid(x, n, out);
    case Function::kSilu:
      kernels.sigmoid(x, n, out);
      return kernels.multiply(x, out, n, out);
    case Function::kGelu:
      std::transform(x, x + n, out, gelu);
      return;
    case Function::kTanh:
      kernels.combine(x, 2, x, 0, n, out);
      kernels.sigmoid(out, n, out);
      for (int i = 0; i < n; ++i) out[i] = 2 * out[i] - 1;
      return;
    case Function::kSqrtSoftplus:
      kernels.softplus(x, n, out);
      for (int i = 0; i < n; ++i) out[i] = std::sqrt(out[i]);
      return;
    case Function::kSignedSqrt:
      for (int i = 0; i < n; ++i) {
        out[i] = x[i] ? std::copysign(std::sqrt(std::max(std::abs(x[i]), 1e-6f)), x[i]) : 0;
      }
  }
}

}  // namespace

void embed(Program& program, const Matrix& table, float scale, TensorPtr out) {
  program.expect(out, table.inputs, Extent::kTokens);
  Machine& machine = program.machine();
  machine.reserve_scratch(Machine::kOwn, table.padded_inputs * sizeof(float));
  program.add_check([=](const Batch& batch) {
    require(batch.last_token < table.outputs, "a token is beyond the vocabulary");
  });
  program.add_rows("embed", Extent::kTokens,
                   [=, &machine](const Batch& batch, int row, int worker) {
                     if (batch.tokens[row] < 0) return;
                     float* stored = machine.scratch<float>(Machine::kOwn, worker);
                     table.read_row(batch.tokens[row], stored);
                     // The transform is its own inverse.
                     if (table.rotation)
                       machine.kernels.rotate(stored, table.padded_inputs, table.rotation, stored);
                     machine.kernels.combine(stored, scale, stored, 0, table.inputs, out->row(row));
                   });
}

void rms_norm(Program& program, TensorPtr x, Floats weight, float eps, int run, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, x->width, x->extent);
  require(run > 0 && x->width % run == 0 && weight.size() % run == 0, "a norm does not fit a row");
  const Kernels& kernels = program.machine().kernels;
  const std::vector<float> ones(weight.empty() ? run : 0, 1.0f);
  program.add_columns("norm", *out, run, [=, &kernels](int row, int first, int count) {
    for (int at = first; at < first + count; at += run) {
      const float* gains = weight.empty() ? ones.data() : &weight[at % weight.size()];
      kernels.rms_norm(x->row(row) + at, gains, eps, run, out->row(row) + at);
    }
  });
}

void centre(Program& program, TensorPtr x, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, x->width, x->extent);
  program.add_rows("centre", x->extent, [=](const Batch&, int row, int) {
    const float *from = x->row(row), mean = std::accumulate(from, from + x->width, 0.0f) / x->width;
    for (int i = 0; i < x->width; ++i) out->row(row)[i] = from[i] - mean;
  });
}

void apply(Program& program, TensorPtr x, Function function, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, x->width, x->extent);
  require(x != out, "an operand is used twice");
  const Kernels& kernels = program.machine().kernels;
  const char* names[] = {"sigmoid", "silu", "gelu", "tanh", "sqrt softplus", "signed sqrt"};
  program.add_columns(names[int(function)], *out, 1, [=, &kernels](int row, int first, int count) {
    evaluate(kernels, function, x->row(row) + first, count, out->row(row) + first);
  });
}

void concat(Program& program, std::vector<TensorPtr> parts, TensorPtr out) {
  int width = 0;
  for (const auto& part : parts)
    program.expect(part, part->width, out->extent), width += part->width;
  program.expect(out, width, out->extent);
  program.add_rows("concat", out->extent, [=](const Batch&, int row, int) {
    float* to = out->row(row);
    for (const auto& part : parts) to = std::copy_n(part->row(row), part->width, to);
  });
}

void columns(Program& program, TensorPtr x, int first, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, tensor->width, x->extent);
  require(first >= 0 && first + out->width <= x->width, "columns lie outside a row");
  program.add_rows("columns", x->extent, [=](const Batch&, int row, int) {
    std::copy_n(x->row(row) + first, out->width, out->row(row));
  });
}

void times(Program& program, TensorPtr x, TensorPtr y, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, x->width, x->extent);
  program.expect(y, y->width == 1 ? 1 : x->width, x->extent);
  const Kernels& kernels = program.machine().kernels;
  if (y->width == 1) {
    return program.add_rows("times", x->extent, [=, &kernels](const Batch&, int row, int) {
      kernels.combine(x->row(row), *y->row(row), x->row(row), 0, x->width, out->row(row));
    });
  }
  program.add_columns("times", *out, 1, [=, &kernels](int row, int first, int count) {
    kernels.multiply(x->row(row) + first, y->row(row) + first, count, out->row(row) + first);
  });
}

void add_bias(Program& program, TensorPtr x, std::span<const float> bias, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, int(bias.size()), x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_columns("bias", *out, 1, [=, &kernels](int row, int first, int count) {
    kernels.combine(x->row(row) + first, 1, &bias[first], 1, count, out->row(row) + first);
  });
}

void gain(Program& program, TensorPtr x, Floats gains, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, int(gains.size()), x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_columns("gain", *out, 1, [=, &kernels](int row, int first, int count) {
    kernels.multiply(x->row(row) + first, &gains[first], count, out->row(row) + first);
  });
}

void combine(Program& program, TensorPtr x, float a, TensorPtr y, float b, TensorPtr out) {
  for (const auto& tensor : {x, y, out}) program.expect(tensor, x->width, x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_columns("add", *out, 1, [=, &kernels](int row, int first, int count) {
    kernels.combine(x->row(row) + first, a, y->row(row) + first, b, count, out->row(row) + first);
  });
}

void rope_angles(Program& program, std::vector<float> frequencies, float scale, int lag,
                 std::vector<int> axes, TensorPtr coordinates, TensorPtr out) {
  const int half = int(frequencies.size());
  if (coordinates) {
    program.expect(coordinates, coordinates->width, Extent::kTokens);
    const auto exists = [&](int axis) { return axis >= 0 && axis < coordinates->width; };
    require(int(axes.size()) == half && std::ranges::all_of(axes, exists), "an axis is missing");
  }
  program.expect(out, 2 * half, Extent::kTokens);
  program.add_rows("angles", Extent::kTokens, [=](const Batch& batch, int row, int) {
    for (int i = 0; i < half; ++i) {
      const float position =
          coordinates ? coordinates->row(row)[axes[i]] : float(batch.positions[row] - lag);
      const float angle = position * frequencies[i];
      out->row(row)[i] = std::cos(angle) * scale;
      out->row(row)[half + i] = std::sin(angle) * scale;
    }
  });
}

void rope(Program& program, TensorPtr x, TensorPtr angles, int head_dim, bool trailing,
          TensorPtr out) {
  const int rotary_dim = angles->width;
  require(head_dim >= rotary_dim && rotary_dim % 2 == 0 && x->width % head_dim == 0,
          "heads do not fit a row");
  for (const auto& tensor : {x, out}) program.expect(tensor, x->width, Extent::kTokens);
  program.expect(angles, rotary_dim, Extent::kTokens);
  const Kernels& kernels = program.machine().kernels;
  program.add_columns("rope", *out, head_dim, [=, &kernels](int row, int first, int count) {
    const float* cos = angles->row(row);
    for (int at = first; at < first + count; at += head_dim) {
      if (trailing) {
        const float *from = x->row(row) + at, *sin = cos + rotary_dim / 2;
        float* to = out->row(row) + at;
        if (x != out) std::copy_n(from, head_dim - rotary_dim, to);
        for (int i = 0, d = head_dim - rotary_dim; d < head_dim; ++i, d += 2) {
          const float a = from[d], b = from[d + 1];
          to[d] = a * cos[i] - b * sin[i], to[d + 1] = b * cos[i] + a * sin[i];
        }
        continue;
      }
      kernels.rope(x->row(row) + at, cos, cos + rotary_dim / 2, rotary_dim / 2, out->row(row) + at);
      if (x != out)
        std::copy_n(x->row(row) + at + rotary_dim, head_dim - rotary_dim,
                    out->row(row) + at + rotary_dim);
    }
  });
}

void watch(Program& program, TensorPtr x, const std::string& place, int number, TensorPtr faults) {
  program.expect(x, x->width, x->extent);
  program.expect(faults, 1, x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.name_place(place);
  program.add_columns("watch", *x, 1, [=, &kernels](int row, int first, int count) {
    // NaN and either infinity all spoil this sum.
    const float* own = x->row(row) + first;
    if (std::isfinite(kernels.relu_dot(own, own, count))) return;
    // Other workers may be at an earlier or a later watch of this row.
    const std::atomic_ref fault(*faults->row(row));
    for (float seen = 0; !fault.compare_exchange_strong(seen, float(number)) && seen > number;) {
    }
  });
}

void keep_outputs(Program& program, TensorPtr x, TensorPtr out) {
  program.expect(x, x->width, Extent::kTokens);
  program.expect(out, x->width, Extent::kOutputs);
  // A stage of its own: it reads other rows than it writes.
  program.add("keep outputs", [=](const Batch& batch) {
    int row = 0;
    for (int32_t from : batch.output_rows) std::copy_n(x->row(from), x->width, out->row(row++));
  });
}

}  // namespace kt
