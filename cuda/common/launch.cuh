// The one way to launch a kernel. The CPU emulator replaces this file.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "common/grid.h"

namespace jax_ops {

// With JAX_OPS_PORTABLE=1, describes the least capable supported GPU instead of this one.
// A failed query leaves the defaults, and the launch that follows reports the cause.
inline Device CurrentDevice() {
  int ordinal = 0;
  cudaGetDevice(&ordinal);
  const auto attribute = [&](cudaDeviceAttr name, int value) {
    cudaDeviceGetAttribute(&value, name, ordinal);
    return value;
  };
  Device device;
  device.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, 1);
  const char* portable = std::getenv("JAX_OPS_PORTABLE");
  if (portable && std::strcmp(portable, "1") == 0) return device;
  device.shared_bytes_per_block =
      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, kPortableSharedBytes);
  device.is_hopper = attribute(cudaDevAttrComputeCapabilityMajor, 0) == 9;
  return device;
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
int ResidentBlocks(void (*kernel)(Args), int threads, size_t shared_bytes = 0) {
  int blocks = 1;
  AllowSharedMemory(kernel, shared_bytes);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes);
  return std::max(blocks, 1) * CurrentDevice().multiprocessors;
}

template <typename Args>
cudaError_t Launch(void (*kernel)(Args), Grid grid, cudaStream_t stream, Args args) {
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (const cudaError_t error = AllowSharedMemory(kernel, grid.shared_bytes)) return error;
  void* parameters[] = {&args};
  return cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), parameters,
                          grid.shared_bytes, stream);
}

// The block's Grid::shared_bytes.
__device__ inline char* DynamicSharedMemory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

}  // namespace jax_ops
