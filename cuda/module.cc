// The Python extension: a dictionary from FFI target names to handlers.

#include <nanobind/nanobind.h>

#include "targets.h"

namespace nb = nanobind;

NB_MODULE(_cuda, module) {
  module.def("handlers", [] {
    nb::dict handlers;
    for (const auto& [name, entry] : jax_ops::kTargets) {
      handlers[name] = nb::capsule(reinterpret_cast<void*>(entry));
    }
    return handlers;
  });
}
