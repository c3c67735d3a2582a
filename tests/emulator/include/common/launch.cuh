// Stands in for cuda/common/launch.cuh.
#pragma once

#include <cuda_runtime.h>

#include "common/grid.h"

namespace jax_ops {

// A small GPU, so that blocks loop over several tiles even in small tests.
inline Device CurrentDevice() { return {.multiprocessors = 3}; }

template <typename Args>
int ResidentBlocks(void (*)(Args), int, size_t = 0) {
  return 2 * CurrentDevice().multiprocessors;
}

template <typename Args>
cudaError_t Launch(void (*kernel)(Args), Grid grid, cudaStream_t, Args args) {
  return emulator::RunGrid(grid, [&] { kernel(args); });
}

inline char* DynamicSharedMemory() { return emulator::SharedMemory(); }

}  // namespace jax_ops
