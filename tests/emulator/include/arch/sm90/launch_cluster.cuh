// Stands in for cuda/arch/sm90/launch_cluster.cuh.
#pragma once

#include "common/launch.cuh"

namespace jax_ops {

// The kernel that asks shares static memory between blocks, which the emulator cannot address.
template <typename Args>
int ResidentClusters(const Queue& queue, void (*)(Args), Grid grid, int size) {
  return queue.planned ? queue.EstimateResidentBlocks(grid.threads, grid.shared_bytes) / size : 0;
}

template <typename Args>
cudaError_t LaunchInClusters(const char* name, void (*kernel)(Args), Grid grid, int size,
                             const Queue& queue, const Args& args) {
  if (queue.planned) return queue.Plan(name, grid);
  return emulator::RunGrid(grid, [&] { kernel(args); }, size);
}

}  // namespace jax_ops
