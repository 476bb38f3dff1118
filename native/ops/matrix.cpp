#include "ops/matrix.h"

#include <unistd.h>

#include <bit>
#include <cstring>

namespace kt {

Matrix::Matrix(Encoding encoding, int experts, int outputs, int inputs, int rotation,
               std::span<const uint8_t> code_bytes, std::span<const uint8_t> scale_bytes,
               std::span<const uint8_t> subscale_bytes)
    : encoding(encoding), experts(experts), outputs(outputs), inputs(inputs), rotation(rotation) {
  require(encoding >= kInt8 && encoding <= kF32, "not an encoding of weights");
  require(experts > 0 && experts <= 1 << 16 && outputs > 0 && outputs <= 1 << 24 && inputs > 0 &&
              inputs <= kMaxInputs,
          "a matrix is empty or too large");
  panels = divide_up(outputs, kPanelOutputs);
  padded_inputs = tiled() ? int(round_up(inputs, kTileInputs)) : inputs;
  require(rotation == 0 ||
              (tiled() && (rotation == 64 || rotation == 128) && padded_inputs % rotation == 0),
          "a rotation does not fit its matrix");
  constexpr size_t kBits[] = {8, 4, 16, 32};
  panel_bytes = padded_inputs * kBits[encoding] * kPanelOutputs / 8;
  const size_t all_panels = size_t(experts) * panels;
  require(code_bytes.size() == all_panels * panel_bytes &&
              scale_bytes.size() == (tiled() ? all_panels * kPanelOutputs * sizeof(float) : 0) &&
              subscale_bytes.size() == (encoding == kInt4 ? code_bytes.size() / 16 : 0) &&
              uintptr_t(scale_bytes.data()) % alignof(float) == 0,
          "a part of a matrix has the wrong size");
  codes = code_bytes.data();
  scales = tiled() ? reinterpret_cast<const float*>(scale_bytes.data()) : nullptr;
  subscales = encoding == kInt4 ? reinterpret_cast<const int8_t*>(subscale_bytes.data()) : nullptr;
}

Panels Matrix::slice(int expert, int first_panel, int count) const {
  const size_t panel = size_t(expert) * panels + first_panel;
  return {codes + panel * panel_bytes,
          panel_bytes,
          count,
          padded_inputs,
          scales ? scales + panel * kPanelOutputs : nullptr,
          subscales ? subscales + panel * (panel_bytes / 16) : nullptr,
          panel_bytes / padded_inputs};
}

void Matrix::read_row(int output, float* out) const {
  const Panels panel = slice(0, output / kPanelOutputs, 1);
  const int lane = output % kPanelOutputs;
  for (int k = 0; k < padded_inputs; ++k) {
    if (encoding == kInt8) {
      out[k] = (panel.data[k / 4 * 64 + lane * 4 + k % 4] - 128) * panel.scales[lane];
    } else if (encoding == kInt4) {
      const int code = (panel.data[k / 8 * 64 + lane * 4 + k % 4] >> (k & 4) & 15) - 8;
      out[k] = code * panel.subscales[k / 64 * 32 + lane * 2 + k / 32 % 2] * panel.scales[lane];
    } else if (encoding == kBf16) {
      uint16_t high;
      std::memcpy(&high, panel.data + (k * kPanelOutputs + lane) * sizeof high, sizeof high);
      out[k] = std::bit_cast<float>(uint32_t(high) << 16);
    } else {
      std::memcpy(out + k, panel.data + (k * kPanelOutputs + lane) * sizeof *out, sizeof *out);
    }
  }
}

PreparedRows::PreparedRows(Machine& machine, std::span<const Matrix> matrices, int capacity)
    : machine_(machine), inputs_(matrices.front().inputs), capacity_(round_up(capacity, 16)) {
  for (const Matrix& matrix : matrices) {
    require(matrix.inputs == inputs_, "matrices that share an input differ in width");
    auto form = std::find_if(forms_.begin(), forms_.end(), [&](const Form& other) {
      return other.quantized == matrix.tiled() && other.rotation == matrix.rotation;
    });
    if (form == forms_.end()) {
      form = forms_.insert(
          form, {matrix.tiled(), false, matrix.rotation, matrix.padded_inputs, 0, nullptr});
    }
    form->with_offsets |= matrix.encoding == kInt4;
    form_of_.push_back(int(form - forms_.begin()));
    if (matrix.encoding == kInt4) {
      machine.reserve_scratch(Machine::kKernel, kMaxPanels * 2 * matrix.panel_bytes);
    }
  }
  int region = kPreparedRegion;
  for (Form& form : forms_) {
    const size_t n = form.padded_inputs;
    const size_t bytes = !form.quantized     ? n * sizeof(float)
                         : form.with_offsets ? n + n / kGroupInputs * sizeof(int32_t)
                                             : n;
    form.stride = round_up(bytes, 64) | 64;  // An odd number of lines spreads over the cache sets.
    Memory& memory = machine.shared(region++);
    memory.reserve(capacity_ * 8 + (capacity_ + kRowSlack) * form.stride);
    form.memory = &memory;
    machine.reserve_scratch(Machine::kOwn, n * sizeof(float));
  }
}

void PreparedRows::put(const float* x, std::span<const int32_t> slots, const float* weights,
                       int worker) const {
  const Kernels& kernels = machine_.kernels;
  for (const Form& form : forms_) {
    uint8_t* first = row(form, slots.front());
    RowScale prepared = {1, 0};
    if (form.quantized) {
      const int n = form.padded_inputs;
      float* work = machine_.scratch<float>(Machine::kOwn, worker);
      const float* from = x;
      if (n != inputs_) {
        std::fill(std::copy_n(x, inputs_, work), work + n, 0.0f);
        from = work;
      }
      if (form.rotation) {
        kernels.rotate(from, n, form.rotation, work);
        from = work;
      }
      int8_t* codes = reinterpret_cast<int8_t*>(first);
      prepared = kernels.quantize(from, n, codes);
      if (form.with_offsets) kernels.group_offsets(codes, n, reinterpret_cast<int32_t*>(first + n));
    } else {
      std::memcpy(first, x, inputs_ * sizeof(float));
    }
    for (int32_t slot : slots) {
      if (slot != slots.front()) std::memcpy(row(form, slot), first, form.stride);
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

void multiply(const Machine& machine, const Matrix& matrix, int expert, const Task& task,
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

std::pair<std::vector<const void*>, std::vector<int>> page_owners(const Matrix& matrix,
                                                                  const Pool& pool) {
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  std::vector<const void*> pages;
  std::vector<int> owners;
  const auto add_part = [&](const void* data, size_t panel_bytes) {
    if (!data) return;
    const uintptr_t begin = uintptr_t(data);
    const size_t bytes = panel_bytes * matrix.panels * matrix.experts;
    for (uintptr_t page = begin / page_bytes * page_bytes; page < begin + bytes;
         page += page_bytes) {
      const uintptr_t middle = std::clamp(page + page_bytes / 2, begin, begin + bytes - 1);
      const int panel = int((middle - begin) / panel_bytes % matrix.panels);
      int node = 0;
      while (pool.share_start(node + 1, matrix.panels) <= panel) ++node;
      pages.push_back(reinterpret_cast<const void*>(page));
      owners.push_back(node);
    }
  };
  add_part(matrix.codes, matrix.panel_bytes);
  add_part(matrix.subscales, matrix.panel_bytes / 16);
  return {std::move(pages), std::move(owners)};
}

}  // namespace kt
