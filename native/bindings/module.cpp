#include "bindings/bindings.h"
#include "ops/limits.h"
#include "ops/matrix.h"
#include "ops/sampling.h"
#include "runtime/cpu.h"
#include "runtime/mapping_guard.h"

namespace kt {
namespace {

std::shared_ptr<Machine> make_machine(const std::string& name,
                                      const std::vector<std::pair<int, int>>& nodes_and_cpus) {
  std::vector<Affinity> affinities;
  for (auto [node, cpu] : nodes_and_cpus) affinities.push_back({node, cpu});
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return std::make_shared<Machine>(*kernels, affinities);
  }
  throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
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
  py::class_<MappingGuard>(module, "MappingGuard")
      .def(py::init([](const py::array& mapping) {
             return std::make_unique<MappingGuard>(mapping.data(), mapping.nbytes());
           }),
           py::keep_alive<1, 2>())
      .def_property_readonly("faulted", &MappingGuard::faulted);
}

}  // namespace
}  // namespace kt

PYBIND11_MODULE(_native, module) {
  kt::bind_weights(module);
  kt::bind_machine(module);
  kt::bind_program(module);
}
