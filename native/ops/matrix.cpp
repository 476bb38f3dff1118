#include "ops/matrix.h"

#include <cstring>

namespace kt {

// An order is checked at load, but its mapped file may be overwritten during a step.
static uint32_t within(uint32_t input, uint32_t inputs) { return std::min(input, inputs - 1); }

static size_t input_bytes(Format::Inputs kind, bool with_offsets, size_t n) {
  switch (kind) {
    case Format::kFloats:
      return n * sizeof(float);
    case Format::kRowScale:
      return n + with_offsets * n / kGroupInputs * sizeof(int32_t);
    case Format::kGroupScales:
      return n + n / kGroupInputs * sizeof(InputGroup);
    default:
      return n + n / kGroupInputs * sizeof(RunGroup);
  }
}

Grouping make_grouping(int inputs, Encoding scale, Grouping::Offset offset) {
  require(inputs > 0 && inputs <= kMaxInputs && inputs % kGroupInputs == 0 &&
              (scale == kF16 || scale == kBf16 || scale == kF32) && offset <= Grouping::kTwoLevel &&
              (offset != Grouping::kTwoLevel || inputs == 8 * kGroupInputs),
          "not a possible grouping");
  constexpr int kOffsetBytes[] = {0, 1, 2, 2 + 2 * 8};
  return {inputs, scale, offset, ((scale == kF32 ? 4 : 2) + kOffsetBytes[offset]) * kPanelOutputs};
}

Matrix::Matrix(Encoding encoding, int experts, int outputs, int inputs, int rotation,
               const MatrixParts& parts, Grouping grouping)
    : encoding(encoding),
      experts(experts),
      outputs(outputs),
      inputs(inputs),
      rotation(rotation),
      grouping(grouping) {
  require(unsigned(encoding) < kEncodingCount, "not an encoding");
  require(experts > 0 && experts <= 1 << 16 && outputs > 0 && outputs <= 1 << 30 && inputs > 0 &&
              inputs <= kMaxInputs,
          "a matrix is empty or too large");
  require(format().grouping == (grouping.inputs > 0), "a grouping does not fit its encoding");
  panels = divide_up(outputs, kPanelOutputs);
  padded_inputs = tiled() ? int(round_up(inputs, kTileInputs)) : inputs;
  const bool whole_rows = format().inputs == Format::kRowScale;
  const bool row_scales = whole_rows || format().factors;
  require(!tiled() || padded_inputs / kTileInputs % format().record_tiles == 0,
          "an encoding does not fit its matrix");
  require(rotation == 0 ||
              (whole_rows && (rotation == 64 || rotation == 128) && padded_inputs % rotation == 0),
          "a rotation does not fit its matrix");
  panel_bytes = size_t(padded_inputs) * format().bits * kPanelOutputs / 8;
  panel_subscale_bytes = format().grouping
                             ? divide_up(padded_inputs, grouping.inputs) * grouping.record_bytes
                             : padded_inputs / kTileInputs * format().subscale_bytes;
  const size_t all_panels = size_t(experts) * panels;
  require(
      parts.codes.size() == all_panels * panel_bytes &&
          parts.scales.size() == (row_scales ? all_panels * kPanelOutputs * sizeof(float) : 0) &&
          parts.subscales.size() == all_panels * panel_subscale_bytes &&
          (parts.order.empty() ||
           (tiled() && !whole_rows && parts.order.size() == size_t(experts) * inputs)) &&
          uintptr_t(parts.scales.data()) % alignof(float) == 0,
      "a part of a matrix has the wrong size");
  require(std::ranges::all_of(parts.order, [&](int32_t k) { return k >= 0 && k < inputs; }),
          "the order of a matrix names an input that does not exist");
  codes = parts.codes.data();
  scales = row_scales ? reinterpret_cast<const float*>(parts.scales.data()) : nullptr;
  subscales =
      panel_subscale_bytes ? reinterpret_cast<const int8_t*>(parts.subscales.data()) : nullptr;
  order = parts.order.empty() ? nullptr : parts.order.data();
}

Panels Matrix::slice(int expert, int first_panel, int count) const {
  const size_t panel = size_t(expert) * panels + first_panel;
  return {codes + panel * panel_bytes,
          panel_bytes,
          count,
          padded_inputs,
          scales ? scales + panel * kPanelOutputs : nullptr,
          subscales ? subscales + panel * panel_subscale_bytes : nullptr,
          panel_bytes / padded_inputs,
          grouping};
}

void Matrix::read_row(int output, float* out) const {
  const Panels panel = slice(0, output / kPanelOutputs, 1);
  for (int k = 0; k < padded_inputs; ++k) {
    out[order && k < inputs ? within(order[k], inputs) : k] =
        stored_weight(encoding, panel, output % kPanelOutputs, k);
  }
}

PreparedRows::PreparedRows(Machine& machine, std::span<const Matrix> matrices, int capacity,
                           int bank)
    : machine_(machine),
      inputs_(matrices.empty() ? 0 : matrices.front().inputs),
      capacity_(round_up(capacity, 16)) {
  for (const Matrix& matrix : matrices) {
    require(matrix.inputs == inputs_, "matrices that share an input differ in width");
    const Format::Inputs kind = matrix.format().inputs;
    auto form = std::find_if(forms_.begin(), forms_.end(), [&](const Form& other) {
      return other.kind == kind && other.rotation == matrix.rotation && other.order == matrix.order;
    });
    if (form == forms_.end()) {
      form = forms_.insert(
          form, {kind, false, matrix.rotation, matrix.padded_inputs, matrix.order, 0, nullptr});
    }
    form->with_offsets |= matrix.format().offsets;
    form_of_.push_back(int(form - forms_.begin()));
    if (matrix.format().bits < 8) {
      machine.reserve_scratch(Machine::kKernel, kMaxPanels * kPanelOutputs * matrix.padded_inputs);
    }
  }
  int region = kPreparedRegion + 2 * bank;  // Only bank 0 has more than two matrices.
  for (Form& form : forms_) {
    const size_t n = form.padded_inputs;
    const size_t bytes = input_bytes(form.kind, form.with_offsets, n);
    form.stride = round_up(bytes, 64) | 64;  // An odd number of lines spreads over the cache sets.
    Memory& memory = machine.shared(region++);
    memory.reserve(capacity_ * 8 + (capacity_ + kRowSlack) * form.stride);
    form.memory = &memory;
    machine.reserve_scratch(Machine::kOwn, n * sizeof(float));
  }
}

RowScale PreparedRows::prepare(const Form& form, const float* x, int expert, uint8_t* out,
                               int worker) const {
  if (form.kind == Format::kFloats) {
    std::memcpy(out, x, inputs_ * sizeof(float));
    return {1, 0};
  }
  const Kernels& kernels = machine_.kernels;
  const int n = form.padded_inputs;
  float* work = machine_.scratch<float>(Machine::kOwn, worker);
  if (form.order) {
    const int32_t* order = form.order + size_t(expert) * inputs_;
    for (int k = 0; k < inputs_; ++k) work[k] = x[within(order[k], inputs_)];
    x = work;
  }
  if (n != inputs_) {
    if (x != work) std::copy_n(x, inputs_, work);
    std::fill(work + inputs_, work + n, 0.0f);
    x = work;
  }
  if (form.rotation) {
    kernels.rotate(x, n, form.rotation, work);
    x = work;
  }
  int8_t* codes = reinterpret_cast<int8_t*>(out);
  if (form.kind == Format::kGroupScales) {
    kernels.quantize_groups(x, n, codes, reinterpret_cast<InputGroup*>(out + n));
    return {1, 0};
  }
  if (form.kind == Format::kRunScales) {
    kernels.quantize_runs(x, n, codes, reinterpret_cast<RunGroup*>(out + n));
    return {1, 0};
  }
  const RowScale prepared = kernels.quantize(x, n, codes);
  if (form.with_offsets) kernels.group_offsets(codes, n, reinterpret_cast<int32_t*>(out + n));
  return prepared;
}

void PreparedRows::put(const float* x, std::span<const int32_t> slots,
                       std::span<const int32_t> experts, const float* weights, int worker) const {
  for (const Form& form : forms_) {
    RowScale prepared = {};
    for (size_t i = 0; i < slots.size(); ++i) {
      const int slot = slots[i];
      if (i == 0 || form.order) {
        prepared = prepare(form, x, experts.empty() ? 0 : experts[i], row(form, slot), worker);
      } else {
        std::memcpy(row(form, slot), row(form, slots.front()), form.stride);
      }
      scales(form)[slot] = weights ? prepared.scale * weights[slot] : prepared.scale;
      sums(form)[slot] = prepared.sum;
    }
  }
}

void PreparedRows::prefetch(int first_slot, int rows) const {
  for (const Form& form : forms_) {
    __builtin_prefetch(scales(form) + first_slot);
    __builtin_prefetch(sums(form) + first_slot);
    const size_t bytes = std::min<size_t>(rows * form.stride, 8 << 10);
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(row(form, first_slot) + at);
  }
}

Input PreparedRows::get(int matrix, int first_slot, int rows) const {
  const Form& form = forms_[form_of_[matrix]];
  return {row(form, first_slot), form.stride, rows, scales(form) + first_slot,
          sums(form) + first_slot};
}

void multiply_cached(const Machine& machine, const Matrix& matrix, int expert, const Task& task,
                     const Input& input, const Output& output, const Panels& upcoming, int worker) {
  Output part = output;
  for (int done = 0; done < task.panels;
       done += kMaxPanels, part.data += kMaxPanels * kPanelOutputs) {
    const auto group = [&](int at) {
      return matrix.slice(expert, task.panel + at, std::min(kMaxPanels, task.panels - at));
    };
    const Panels next = done + kMaxPanels < task.panels ? group(done + kMaxPanels) : upcoming;
    // The kernel fetches the next weights, but would wait for their scales and address walks.
    const int count = std::min(next.count, kMaxPanels);
    for (int panel = 0; next.scales && panel < count; ++panel) {
      __builtin_prefetch(next.scales + panel * kPanelOutputs);
    }
    const size_t walked = std::min<size_t>(count * next.stride, 64 << 10);
    for (size_t at = 0; at < walked; at += 4096) __builtin_prefetch(next.data + at);
    machine.kernels.matmul[matrix.encoding]({group(done),
                                             input,
                                             part,
                                             {next.data, next.subscales},
                                             machine.scratch(Machine::kKernel, worker)});
  }
}

void multiply(const Machine& machine, const Matrix& matrix, int expert, const Task& task,
              const Input& input, const Output& output, const Panels& upcoming, int worker) {
  machine.pool.note_read(task.panels * (matrix.panel_bytes + matrix.panel_subscale_bytes));
  multiply_cached(machine, matrix, expert, task, input, output, upcoming, worker);
}

}  // namespace kt
