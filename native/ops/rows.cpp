// Operations that treat each row by itself.
#include <cmath>

#include "ops/ops.h"

namespace kt {

void embed(Program& program, const Matrix& table, float scale, TensorPtr out) {
  program.expect(out, table.inputs, Extent::kTokens);
  Machine& machine = program.machine();
  machine.reserve_scratch(Machine::kOwn, table.padded_inputs * sizeof(float));
  program.add_check([=](const Batch& batch) {
    require(batch.last_token < table.outputs, "a token is beyond the vocabulary");
  });
  program.add_rows("embed", Extent::kTokens,
                   [=, &machine](const Batch& batch, int row, int worker) {
                     float* stored = machine.scratch<float>(Machine::kOwn, worker);
                     table.read_row(batch.tokens[row], stored);
                     // The transform is its own inverse.
                     if (table.rotation)
                       machine.kernels.rotate(stored, table.padded_inputs, table.rotation, stored);
                     machine.kernels.combine(stored, scale, stored, 0, table.inputs, out->row(row));
                   });
}

void rms_norm(Program& program, TensorPtr x, std::span<const float> weight, float eps,
              TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, int(weight.size()), x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("norm", x->extent, [=, &kernels](const Batch&, int row, int) {
    kernels.rms_norm(x->row(row), weight.data(), eps, x->width, out->row(row));
  });
}

void add_bias(Program& program, TensorPtr x, std::span<const float> bias, TensorPtr out) {
  for (const auto& tensor : {x, out}) program.expect(tensor, int(bias.size()), x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("bias", x->extent, [=, &kernels](const Batch&, int row, int) {
    kernels.combine(x->row(row), 1, bias.data(), 1, x->width, out->row(row));
  });
}

void combine(Program& program, TensorPtr x, float a, TensorPtr y, float b, TensorPtr out) {
  for (const auto& tensor : {x, y, out}) program.expect(tensor, x->width, x->extent);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("add", x->extent, [=, &kernels](const Batch&, int row, int) {
    kernels.combine(x->row(row), a, y->row(row), b, x->width, out->row(row));
  });
}

void rope_angles(Program& program, std::vector<float> frequencies, TensorPtr out) {
  const int half = int(frequencies.size());
  program.expect(out, 2 * half, Extent::kTokens);
  program.add_rows("angles", Extent::kTokens, [=](const Batch& batch, int row, int) {
    for (int i = 0; i < half; ++i) {
      const float angle = float(batch.positions[row]) * frequencies[i];
      out->row(row)[i] = std::cos(angle);
      out->row(row)[half + i] = std::sin(angle);
    }
  });
}

void rope(Program& program, TensorPtr x, TensorPtr angles, int head_dim, TensorPtr out) {
  require(head_dim > 0 && head_dim % 2 == 0 && x->width % head_dim == 0, "heads do not fit a row");
  for (const auto& tensor : {x, out}) program.expect(tensor, x->width, Extent::kTokens);
  program.expect(angles, head_dim, Extent::kTokens);
  const Kernels& kernels = program.machine().kernels;
  program.add_rows("rope", Extent::kTokens, [=, &kernels](const Batch&, int row, int) {
    const float* cos = angles->row(row);
    for (int at = 0; at < x->width; at += head_dim) {
      kernels.rope(x->row(row) + at, cos, cos + head_dim / 2, head_dim / 2, out->row(row) + at);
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
