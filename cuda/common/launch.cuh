// The one way to launch a kernel. The CPU emulator replaces this file.
#pragma once

#include <cuda_runtime.h>

#include "common/queue.h"

namespace jax_ops {

// Asking for a kernel's attributes is CUDA's documented way to load it.
template <typename Args>
cudaError_t LoadKernel(void (*kernel)(Args)) {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, kernel);
}

// Always raises the limit to the device's own, so that launches from two threads cannot disagree.
template <typename Args>
cudaError_t AllowSharedMemory(void (*kernel)(Args), size_t bytes) {
  if (bytes <= 32 * 1024) return cudaSuccess;
  cudaFuncAttributes attributes;
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              CurrentDevice().shared_bytes_per_block - attributes.sharedSizeBytes);
}

// How many such blocks the whole GPU runs at once.
template <typename Args>
int ResidentBlocks(const Queue& queue, void (*kernel)(Args), int threads, size_t shared_bytes = 0) {
  if (queue.planned) return queue.EstimateResidentBlocks(threads, shared_bytes);
  int blocks = 1;
  AllowSharedMemory(kernel, shared_bytes);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes);
  return std::max(blocks, 1) * queue.device.multiprocessors;
}

// `name` is what jax_ops.explain prints.
template <typename Args>
cudaError_t Launch(const char* name, void (*kernel)(Args), Grid grid, const Queue& queue,
                   Args args) {
  if (queue.planned) return queue.Plan(name, grid);
  if (queue.loads_only) return LoadKernel(kernel);
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (const cudaError_t error = AllowSharedMemory(kernel, grid.shared_bytes)) return error;
  void* parameters[] = {&args};
  return cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), parameters,
                          grid.shared_bytes, queue.stream);
}

// The block's Grid::shared_bytes.
__device__ inline char* DynamicSharedMemory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

}  // namespace jax_ops
