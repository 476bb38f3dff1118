// ktrt._native. The types are described in ktrt/_native.pyi.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/limits.h"
#include "ops/ops.h"
#include "ops/sampling.h"
#include "quantize/int4.h"
#include "runtime/cpu.h"
#include "runtime/mapping_guard.h"

namespace py = pybind11;

namespace kt {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;

// A view, never a copy: a program keeps these pointers.
template <class T>
std::span<const T> view(const py::array& array) {
  require(array.flags() & py::array::c_style, "an array is not contiguous");
  require(sizeof(T) == 1 || array.dtype().equal(py::dtype::of<T>()), "an array has the wrong type");
  return {static_cast<const T*>(array.data()), size_t(array.nbytes()) / sizeof(T)};
}

template <class T>
std::span<const T> view_if_any(const std::optional<py::array>& array) {
  return array ? view<T>(*array) : std::span<const T>();
}

std::shared_ptr<Machine> make_machine(const std::string& name,
                                      const std::vector<std::pair<int, int>>& nodes_and_cpus) {
  std::vector<Seat> seats;
  for (auto [node, cpu] : nodes_and_cpus) seats.push_back({node, cpu});
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return std::make_shared<Machine>(*kernels, seats);
  }
  throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
}

// Recording may grow the machine's working memory, so it must not overlap another program's run.
template <class... Arguments>
auto recording(void (*operation)(Program&, Arguments...)) {
  return [operation](Program& program, Arguments... arguments) {
    const std::lock_guard lock(program.machine().busy);
    operation(program, arguments...);
  };
}

void bind_machine(py::module_& module) {
  module.def("usable_kernels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  py::class_<Machine, std::shared_ptr<Machine>>(module, "Machine")
      .def(py::init(&make_machine))
      .def("sample",
           [](Machine& machine, const py::array& logits, float temperature, int top_k, float top_p,
              float min_p, double uniform) {
             require(logits.size() > 0 && uniform >= 0 && top_p >= 0 && min_p <= 1, "bad sampling");
             return sample(machine.kernels, view<float>(logits), {temperature, top_k, top_p, min_p},
                           uniform);
           })
      .def("read_rate",
           [](Machine& machine, const std::vector<py::array>& arrays, int streams, int prefetch) {
             std::vector<std::span<const uint8_t>> regions;
             for (const py::array& array : arrays) regions.push_back(view<uint8_t>(array));
             return read_rate(machine, regions, streams, prefetch);
           })
      .def("int8_peak", &int8_peak, Unlocked())
      .def(
          "place",
          [](Machine& machine, const Matrix& matrix, const std::vector<int>& system_nodes,
             bool move) {
            require(int(system_nodes.size()) == machine.pool.nodes(), "each node needs a number");
            auto [pages, wanted] = page_owners(matrix, machine.pool);
            for (int& node : wanted) node = system_nodes[node];
            const std::vector<int> found = place_pages(pages, move ? wanted : std::vector<int>());
            std::map<std::pair<int, int>, size_t> counts;
            for (size_t i = 0; i < found.size(); ++i) ++counts[{wanted[i], std::max(found[i], -1)}];
            return counts;
          },
          Unlocked());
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

void bind_data(py::module_& module) {
  py::class_<MappingGuard>(module, "MappingGuard")
      .def(py::init([](const py::array& mapping) {
             return std::make_unique<MappingGuard>(mapping.data(), mapping.nbytes());
           }),
           py::keep_alive<1, 2>())
      .def_property_readonly("faulted", &MappingGuard::faulted);
  module.attr("PAGE_TOKENS") = kPageTokens;
  py::enum_<Encoding>(module, "Encoding")
      .value("int8", kInt8)
      .value("int4", kInt4)
      .value("int4_exact", kExact)
      .value("bf16", kBf16)
      .value("f32", kF32)
      .value("f16", kF16)
      .value("byte", kByte);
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
  py::class_<Tensor, TensorPtr>(module, "Tensor")
      .def(py::init([](int capacity, int width, bool outputs_only) {
        return std::make_shared<Tensor>(capacity, width,
                                        outputs_only ? Extent::kOutputs : Extent::kTokens);
      }))
      .def("array", [](const py::object& self) {
        const Tensor& tensor = self.cast<const Tensor&>();
        return py::array_t<float>({tensor.capacity, tensor.width},
                                  {tensor.stride * sizeof(float), sizeof(float)}, tensor.row(0),
                                  self);
      });
  py::class_<KvCache, std::shared_ptr<KvCache>>(module, "KvCache")
      .def(py::init<int, int, int, Encoding>())
      .def_static("page_bytes", &KvCache::page_bytes);
  py::class_<RowCache, std::shared_ptr<RowCache>>(module, "RowCache")
      .def(py::init<int, int, Encoding>())
      .def_static("page_bytes", &RowCache::page_bytes);
  py::class_<SlotStates, std::shared_ptr<SlotStates>>(module, "SlotStates")
      .def(py::init<int, size_t>())
      .def("copy", &SlotStates::copy, Unlocked());
  module.def("delta_state_floats", &delta_state_floats);
}

void bind_program(py::module_& module) {
  using SpanFields = std::tuple<int, int, int, std::vector<int32_t>, int, std::vector<int32_t>>;
  py::class_<Program>(module, "Program")
      .def(py::init<std::shared_ptr<Machine>, int>())
      .def(
          "run",
          [](Program& program, std::vector<int32_t> tokens, std::vector<SpanFields> fields) {
            std::vector<Span> spans;
            for (auto& [start, count, outputs, pages, slot, draft_slots] : fields) {
              spans.push_back(
                  {start, count, outputs, std::move(pages), slot, std::move(draft_slots)});
            }
            program.run(Batch(std::move(tokens), std::move(spans)));
          },
          Unlocked())
      .def("take_profile", &Program::take_profile, Unlocked())
      .def("embed", recording(embed), py::keep_alive<1, 2>())
      .def(
          "rms_norm",
          [](Program& program, TensorPtr x, const py::array& weight, float eps, TensorPtr out) {
            rms_norm(program, x, view<float>(weight), eps, out);
          },
          py::keep_alive<1, 3>())
      .def(
          "add_bias",
          [](Program& program, TensorPtr x, const py::array& bias, TensorPtr out) {
            add_bias(program, x, view<float>(bias), out);
          },
          py::keep_alive<1, 3>())
      .def("combine", recording(combine))
      .def("rope_angles", recording(rope_angles))
      .def("rope", recording(rope))
      .def("keep_outputs", recording(keep_outputs))
      .def("top_k", recording(top_k))
      .def("weigh_chosen", recording(weigh_chosen))
      .def("watch", recording(watch))
      .def("centre", recording(centre))
      .def("sigmoid", recording(sigmoid))
      .def("gelu", recording(gelu))
      .def("join", recording(join))
      .def("times", recording(times))
      .def("linear_by_head", recording(linear_by_head), py::keep_alive<1, 3>())
      .def("latent_attention",
           [](Program& program, TensorPtr query, TensorPtr turned_query, TensorPtr latent,
              TensorPtr turned_key, TensorPtr selected, std::shared_ptr<RowCache> cache,
              float scale, TensorPtr out) {
             recording(latent_attention)(
                 program, {query, turned_query, latent, turned_key, selected}, cache, scale, out);
           })
      .def("select_tokens",
           [](Program& program, TensorPtr query, TensorPtr key, TensorPtr weights,
              std::shared_ptr<RowCache> cache, TensorPtr selected, TensorPtr first_scores) {
             recording(select_tokens)(program, {query, key, weights}, cache, selected,
                                      first_scores);
           })
      .def(
          "convolve",
          [](Program& program, TensorPtr x, const py::array& taps,
             std::shared_ptr<SlotStates> states,
             TensorPtr out) { recording(convolve)(program, x, view<float>(taps), states, out); },
          py::keep_alive<1, 3>())
      .def(
          "delta_rule",
          [](Program& program, TensorPtr mixed, TensorPtr decays, TensorPtr strengths,
             const py::array& rates, const py::array& bias, int key_dim,
             std::shared_ptr<SlotStates> states, TensorPtr out) {
            recording(delta_rule)(program,
                                  {mixed, decays, strengths, view<float>(rates), view<float>(bias)},
                                  key_dim, states, out);
          },
          py::keep_alive<1, 5>(), py::keep_alive<1, 6>())
      .def("linear", recording(linear), py::keep_alive<1, 4>())
      .def("experts", recording(experts), py::keep_alive<1, 5>(), py::keep_alive<1, 6>(),
           py::keep_alive<1, 7>())
      .def("attention", recording(attention));
}

}  // namespace
}  // namespace kt

PYBIND11_MODULE(_native, module) {
  kt::bind_data(module);
  kt::bind_machine(module);
  kt::bind_conversion(module);
  kt::bind_program(module);
}
