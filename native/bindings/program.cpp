// The operations, and the buffers and caches that they work on.
#include "bindings/bindings.h"
#include "ops/ops.h"

namespace kt {
namespace {

// Recording may grow the machine's working memory, so it must not overlap another program's run.
template <class... Arguments>
auto recording(void (*operation)(Program&, Arguments...)) {
  return [operation](Program& program, Arguments... arguments) {
    const std::lock_guard lock(program.machine().busy);
    operation(program, arguments...);
  };
}

void bind_buffers(py::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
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
  py::class_<Cache, std::shared_ptr<Cache>>(module, "Cache")
      .def("views", [](const py::object& self, int block) {
        std::vector<py::array_t<uint8_t>> arrays;
        for (auto view : self.cast<const Cache&>().views(block))
          arrays.emplace_back(view.size(), view.data(), self);
        return arrays;
      });
  py::class_<KvCache, Cache, std::shared_ptr<KvCache>>(module, "KvCache")
      .def(py::init<int, int, int, int, Encoding>())
      .def_static("page_bytes", &KvCache::page_bytes);
  py::class_<RowCache, Cache, std::shared_ptr<RowCache>>(module, "RowCache")
      .def(py::init<int, int, int, Encoding>())
      .def_static("page_bytes", &RowCache::page_bytes);
  py::class_<SlotStates, Cache, std::shared_ptr<SlotStates>>(module, "SlotStates")
      .def(py::init<int, size_t>());
  module.def("delta_state_floats", &delta_state_floats);
}

}  // namespace

void bind_program(py::module_& module) {
  bind_buffers(module);
  using SpanFields = std::tuple<int, int, int, decltype(Span::tables), int, std::vector<int32_t>>;
  py::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu);
  py::class_<Program>(module, "Program")
      .def(py::init<std::shared_ptr<Machine>, int>())
      .def(
          "run",
          [](Program& program, std::vector<int32_t> tokens, std::vector<SpanFields> fields) {
            std::vector<Span> spans;
            for (auto& [start, count, outputs, tables, slot, draft_slots] : fields) {
              spans.push_back(
                  {start, count, outputs, std::move(tables), slot, std::move(draft_slots)});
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
      .def("concat", recording(concat))
      .def("times", recording(times))
      .def("linear_by_head", recording(linear_by_head), py::keep_alive<1, 3>())
      .def("latent_attention",
           [](Program& program, TensorPtr query, TensorPtr q_rope, TensorPtr latent,
              TensorPtr k_rope, TensorPtr selected, std::shared_ptr<RowCache> cache, float scale,
              TensorPtr out) {
             recording(latent_attention)(program, {query, q_rope, latent, k_rope, selected}, cache,
                                         scale, out);
           })
      .def("select_tokens",
           [](Program& program, TensorPtr query, TensorPtr key, TensorPtr weights,
              std::shared_ptr<RowCache> cache, TensorPtr selected, TensorPtr first_scores) {
             recording(select_tokens)(program, {query, key, weights}, cache, selected,
                                      first_scores);
           })
      .def(
          "conv_silu",
          [](Program& program, TensorPtr x, const py::array& weight,
             std::shared_ptr<SlotStates> states,
             TensorPtr out) { recording(conv_silu)(program, x, view<float>(weight), states, out); },
          py::keep_alive<1, 3>())
      .def(
          "delta_rule",
          [](Program& program, TensorPtr mixed, TensorPtr dt, TensorPtr beta,
             const py::array& negative_a, const py::array& bias, int key_dim,
             std::shared_ptr<SlotStates> states, TensorPtr out) {
            recording(delta_rule)(program,
                                  {mixed, dt, beta, view<float>(negative_a), view<float>(bias)},
                                  key_dim, states, out);
          },
          py::keep_alive<1, 5>(), py::keep_alive<1, 6>())
      .def("linear", recording(linear), py::keep_alive<1, 4>())
      .def("experts", recording(experts), py::keep_alive<1, 5>(), py::keep_alive<1, 6>(),
           py::keep_alive<1, 7>())
      .def("attention", recording(attention));
}

}  // namespace kt
