// The Python extension: the FFI handlers, and their plans. plan.py and device.py name the fields.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ffi/targets.h"

namespace jax_ops {
namespace {

namespace nb = nanobind;

using Buffers = std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>>;
using Attributes = std::map<std::string, std::variant<int64_t, double>>;

// In the order of DType.
constexpr std::string_view kTypeNames[] = {"float16", "bfloat16", "float32",      "float64",
                                           "int32",   "bool",     "float8_e4m3fn"};
static_assert(std::size(kTypeNames) == static_cast<int>(DType::kOther));

std::vector<Call::Buffer> WithNoData(const Buffers& buffers) {
  std::vector<Call::Buffer> described;
  for (const auto& [name, type, shape] : buffers) {
    const auto index = std::ranges::find(kTypeNames, type) - kTypeNames;
    described.push_back({name, Call::kNoData, static_cast<DType>(index), shape});
  }
  return described;
}

nb::tuple PlanCall(std::string_view name, const Buffers& operands, const Buffers& results,
                   const Attributes& attributes, const std::tuple<int, int, size_t>& device) {
  const auto target = std::ranges::find(kTargets, name, &Target::name);
  if (target == std::end(kTargets)) throw nb::key_error("no such target");
  const auto [architecture, multiprocessors, shared_bytes] = device;
  Plan plan;
  Call call({.queue = {{architecture, multiprocessors, shared_bytes}},
             .plan = &plan,
             .operands = WithNoData(operands),
             .results = WithNoData(results),
             .attribute = [&](std::string_view key) -> Call::Attribute {
               const auto found = attributes.find(std::string(key));
               if (found == attributes.end()) return std::monostate();
               return std::visit([](auto value) -> Call::Attribute { return value; },
                                 found->second);
             }});
  const Status status = target->handler(call);

  nb::list launches, workspace, extents;
  for (const auto& [kernel, grid] : plan.launches)
    launches.append(nb::make_tuple(kernel, grid.blocks, grid.threads, grid.shared_bytes));
  for (const auto& [buffer, axes, type] : plan.workspace)
    workspace.append(nb::make_tuple(buffer, axes, kTypeNames[static_cast<int>(type)]));
  for (const Extent& e : plan.extents)
    extents.append(nb::make_tuple(e.axis, e.base, e.along, e.step));
  return nb::make_tuple(status.message, plan.why_xla_is_faster, launches, workspace, extents);
}

}  // namespace

NB_MODULE(_cuda, module) {
  module.attr("has_hopper_kernels") = kHasHopperKernels;
  module.attr("architectures") = JAX_OPS_ARCHITECTURES;
  module.attr("cuda_version") = CUDART_VERSION;
  module.def("handlers", [] {
    nb::dict handlers;
    for (const Target& target : kTargets)
      handlers[target.name] = nb::capsule(reinterpret_cast<void*>(target.entry));
    return handlers;
  });
  module.def("plan", PlanCall);
  module.def("describe_device", [](int ordinal) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    const std::optional<Device> device = DescribeDevice(ordinal);
    if (!device) return nb::make_tuple(nb::none(), driver);
    return nb::make_tuple(nb::make_tuple(device->architecture, device->multiprocessors,
                                         device->shared_bytes_per_block),
                          driver);
  });
}

}  // namespace jax_ops
