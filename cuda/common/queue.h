// Where launches go: to a CUDA stream, or into a plan.
//
// A kernel's tiles follow from its template arguments, so the launcher below it chooses them. To
// plan, the same launcher runs against a described device. It then makes no CUDA call.
#pragma once

#include <climits>
#include <vector>

#include "common/device.h"
#include "common/grid.h"

namespace jax_ops {

struct PlannedLaunch {
  const char* kernel;
  Grid grid;
};

struct Queue {
  Device device;
  cudaStream_t stream = nullptr;
  std::vector<PlannedLaunch>* planned = nullptr;  // Null to launch.
  bool loads_only = false;  // Each kernel is loaded onto the GPU, and none is started.

  cudaError_t Plan(const char* kernel, Grid grid) const {
    planned->push_back({kernel, grid});
    return grid.blocks > INT_MAX ? cudaErrorInvalidConfiguration : cudaSuccess;
  }

  // Only the driver knows a kernel's registers, so a plan's grids can be larger than the real ones.
  int EstimateResidentBlocks(int threads, size_t shared_bytes) const {
    const size_t by_memory = device.shared_bytes_per_block / std::max<size_t>(shared_bytes, 1);
    return std::max<int>(std::min<size_t>(by_memory, 1024 / threads), 1) * device.multiprocessors;
  }
};

}  // namespace jax_ops
