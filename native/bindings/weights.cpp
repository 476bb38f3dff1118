// Matrices, and the rounding that makes them.
#include "bindings/bindings.h"
#include "ops/matrix.h"
#include "quantize/int4.h"
#include "quantize/trellis.h"
#include "runtime/cpu.h"

namespace kt {
namespace {

template <class T>
std::span<const T> view_if_any(const std::optional<py::array>& array) {
  return array ? view<T>(*array) : std::span<const T>();
}

// The converter treats weights with the kernels that treat inputs.
void bind_conversion(py::module_& module) {
  using Floats = py::array_t<float, py::array::c_style>;
  module.def(
      "rotate_rows",
      [](Floats x, int block) {
        require(x.ndim() == 2 && (block == 64 || block == 128) && x.shape(1) % block == 0,
                "the block does not divide the rows");
        float* data = x.mutable_data();
        const py::ssize_t size = x.size(), width = x.shape(1);
        const py::gil_scoped_release unlocked;
        for (py::ssize_t at = 0; at < size; at += width) {
          usable_kernels().back()->rotate(data + at, int(width), block, data + at);
        }
      },
      py::arg().noconvert(), py::arg());
  module.def("quantize_rows", [](const Floats& x) {
    require(x.ndim() == 2 && x.shape(1) % kTileInputs == 0, "rows must be whole tiles");
    const py::ssize_t rows = x.shape(0), width = x.shape(1);
    py::array_t<int8_t> codes({rows, width});
    py::array_t<float> scales(rows);
    const float* from = x.data();
    int8_t* code = codes.mutable_data();
    float* scale = scales.mutable_data();
    {
      const py::gil_scoped_release unlocked;
      for (py::ssize_t row = 0; row < rows; ++row, from += width, code += width) {
        scale[row] = usable_kernels().back()->quantize(from, int(width), code).scale;
      }
    }
    return std::pair(codes, scales);
  });
  static constexpr auto error_model = [](const Floats& x, const std::optional<Floats>& feedback,
                                         const std::optional<Floats>& importance) {
    require(x.ndim() == 2 && x.shape(1) % kTileInputs == 0, "rows must be whole tiles");
    require((!feedback || feedback->size() == x.shape(1) * x.shape(1)) &&
                (!importance || importance->size() == x.shape(1)),
            "the error model does not fit the rows");
    return ErrorModel{feedback ? feedback->data() : nullptr,
                      importance ? importance->data() : nullptr};
  };
  module.def("round_int4", [](const Floats& x, const std::optional<Floats>& feedback,
                              const std::optional<Floats>& importance) {
    const ErrorModel model = error_model(x, feedback, importance);
    const py::ssize_t rows = x.shape(0), width = x.shape(1);
    py::array_t<int8_t> codes({rows, width}), subscales({rows, width / kGroupInputs});
    py::array_t<float> scales(rows);
    const Int4Matrix out = {codes.mutable_data(), subscales.mutable_data(), scales.mutable_data()};
    {
      const py::gil_scoped_release unlocked;
      round_int4(*usable_kernels().back(), x.data(), int(rows), int(width), model, out);
    }
    return std::tuple(codes, subscales, scales);
  });
  module.def("round_trellis", [](const Floats& x, const std::optional<Floats>& feedback,
                                 const std::optional<Floats>& importance,
                                 const std::vector<int8_t>& levels) {
    const ErrorModel model = error_model(x, feedback, importance);
    const py::ssize_t rows = x.shape(0), width = x.shape(1);
    require(rows % kPanelOutputs == 0, "rows must be whole panels");
    require(levels.size() >= 8 && levels.size() % 4 == 0 && levels[1] < 0 && levels.end()[-2] > 0 &&
                std::ranges::adjacent_find(levels, std::greater_equal()) == levels.end(),
            "not possible levels");
    py::array_t<uint8_t> indices({rows, width});
    py::array_t<float> scales(rows);
    const TrellisMatrix out = {indices.mutable_data(), scales.mutable_data()};
    {
      const py::gil_scoped_release unlocked;
      round_trellis(*usable_kernels().back(), x.data(), int(rows), int(width), model, levels, out);
    }
    return std::pair(indices, scales);
  });
  module.def("round_groups", [](const Floats& x, const std::optional<Floats>& feedback,
                                const std::optional<Floats>& importance, int lowest, int highest,
                                int group, bool half_scales, const std::vector<float>& peak_codes) {
    const ErrorModel model = error_model(x, feedback, importance);
    const py::ssize_t rows = x.shape(0), width = x.shape(1);
    require(group > 0 && group % kGroupInputs == 0 && width % group == 0 && lowest >= -128 &&
                highest <= 127 && !peak_codes.empty(),
            "not a possible grid");
    py::array_t<int8_t> codes({rows, width});
    py::array_t<float> scales({rows, width / group});
    int8_t* code = codes.mutable_data();
    float* scale = scales.mutable_data();
    {
      const py::gil_scoped_release unlocked;
      round_groups(*usable_kernels().back(), x.data(), int(rows), int(width), model,
                   {lowest, highest, group, half_scales, peak_codes}, code, scale);
    }
    return std::pair(codes, scales);
  });
}

}  // namespace

void bind_weights(py::module_& module) {
  bind_conversion(module);
  py::enum_<Encoding> encodings(module, "Encoding");
  for (int k = 0; k < kEncodingCount; ++k) encodings.value(kFormats[k].name, Encoding(k));
  py::enum_<Grouping::Offset>(module, "Offset")
      .value("centre", Grouping::kCentre)
      .value("zero", Grouping::kZero)
      .value("minimum", Grouping::kMinimum)
      .value("two_level", Grouping::kTwoLevel);
  py::class_<Grouping>(module, "Grouping").def(py::init(&make_grouping));
  using Part = const std::optional<py::array>&;
  py::class_<Matrix>(module, "Matrix")
      .def(py::init([](Encoding encoding, int experts, int outputs, int inputs, int rotation,
                       Part codes, Part scales, Part subscales, Part order,
                       std::optional<Grouping> grouping) {
             return Matrix(encoding, experts, outputs, inputs, rotation,
                           {view_if_any<uint8_t>(codes), view_if_any<uint8_t>(scales),
                            view_if_any<uint8_t>(subscales), view_if_any<int32_t>(order)},
                           grouping.value_or(Grouping{}));
           }),
           py::keep_alive<1, 7>(), py::keep_alive<1, 8>(), py::keep_alive<1, 9>(),
           py::keep_alive<1, 10>());
}

}  // namespace kt
