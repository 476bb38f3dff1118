// A weight matrix in the mapping, or a stack of them, and the inputs that it takes.
#pragma once

#include <span>

#include "ops/program.h"
#include "ops/tasks.h"

namespace kt {

// Those that an encoding lacks are empty.
struct MatrixParts {
  std::span<const uint8_t> codes, scales, subscales;  // A grouping's records count as sub-scales.
  std::span<const int32_t> order;
};

Grouping make_grouping(int inputs, Encoding scale, Grouping::Offset offset);

struct Matrix {
  // Throws unless the parts have exactly the sizes that formats/SPEC.md gives.
  Matrix(Encoding encoding, int experts, int outputs, int inputs, int rotation,
         const MatrixParts& parts, Grouping grouping = {});

  const Format& format() const { return kFormats[encoding]; }
  bool tiled() const { return format().inputs != Format::kFloats; }
  Panels slice(int expert, int first_panel, int count) const;
  // Writes the `padded_inputs` weights of one output as stored, so still rotated, but
  // in the order of the inputs.
  void read_row(int output, float* out) const;

  Encoding encoding;
  int experts, outputs, inputs;
  int rotation;  // The Hadamard block, or 0.
  int panels, padded_inputs;
  Grouping grouping;
  size_t panel_bytes, panel_subscale_bytes;
  const uint8_t* codes;
  const float* scales;
  const int8_t* subscales;
  const int32_t* order;  // [experts][inputs]: the input that each stored column meets; or null.
};

// Rows made ready for some matrices of one input width. Matrices that want the same form share it.
class PreparedRows {
 public:
  // Those that are in use at the same time need different `bank`s of memory.
  PreparedRows(Machine& machine, std::span<const Matrix> matrices, int capacity, int bank = 0);

  // Prepares x and puts it in each of `slots`: the i-th for experts[i], and weighted by
  // weights[slot], where those are given.
  void put(const float* x, std::span<const int32_t> slots, std::span<const int32_t> experts,
           const float* weights, int worker) const;
  Input get(int matrix, int first_slot, int rows) const;
  // Asks at once for the first of some slots. Another core wrote them, and a kernel that waited
  // for line after line would leave memory idle.
  void prefetch(int first_slot, int rows) const;

 private:
  struct Form {
    Format::Inputs kind;
    bool with_offsets;
    int rotation, padded_inputs;
    const int32_t* order;
    size_t stride;
    const Memory* memory;  // Scales, then sums, then rows.
  };

  RowScale prepare(const Form& form, const float* x, int expert, uint8_t* out, int worker) const;
  float* scales(const Form& form) const { return form.memory->as<float>(); }
  int32_t* sums(const Form& form) const { return form.memory->as<int32_t>() + capacity_; }
  uint8_t* row(const Form& form, int slot) const {
    return form.memory->as() + capacity_ * 8 + slot * form.stride;
  }

  Machine& machine_;
  int inputs_;
  size_t capacity_;
  std::vector<Form> forms_;
  std::vector<int> form_of_;
};

// The regions of Machine::shared(). Prepared rows take one for each form, from kPreparedRegion on,
// and stacks of experts one each, from kHiddenRegion down.
enum Region { kHiddenRegion, kPartialsRegion, kLatentRegion, kPreparedRegion };

// Multiplies a task's panels, while fetching those that the worker will want next.
void multiply(const Machine& machine, const Matrix& matrix, int expert, const Task& task,
              const Input& input, const Output& output, const Panels& upcoming, int worker);

// The same, for panels that the worker keeps in its cache, and so does not read from memory.
void multiply_cached(const Machine& machine, const Matrix& matrix, int expert, const Task& task,
                     const Input& input, const Output& output, const Panels& upcoming, int worker);

}  // namespace kt
