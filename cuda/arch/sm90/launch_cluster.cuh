// Launches in thread-block clusters, for the Hopper kernels.
#pragma once

#include "common/launch.cuh"

namespace jax_ops {

// Calls `use(config)` with the kernel made ready for clusters of `size` blocks, up to 16.
template <typename Args, typename Use>
cudaError_t WithClusterConfig(void (*kernel)(Args), Grid grid, int size, cudaStream_t stream,
                              Use use) {
  if (const cudaError_t error = AllowSharedMemory(kernel, grid.shared_bytes)) return error;
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  if (error) return error;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  return use(cudaLaunchConfig_t{dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes, stream,
                                &cluster, 1});
}

// How many such clusters the whole GPU runs at once; 0 if it cannot run one.
template <typename Args>
int ResidentClusters(const Queue& queue, void (*kernel)(Args), Grid grid, int size) {
  if (queue.planned) return queue.EstimateResidentBlocks(grid.threads, grid.shared_bytes) / size;
  int clusters = 0;
  WithClusterConfig(kernel, grid, size, nullptr, [&](const cudaLaunchConfig_t& config) {
    return cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
  });
  return clusters;
}

template <typename Args>
cudaError_t LaunchInClusters(const char* name, void (*kernel)(Args), Grid grid, int size,
                             const Queue& queue, const Args& args) {
  if (queue.planned) return queue.Plan(name, grid);
  if (queue.loads_only) return LoadKernel(kernel);
  return WithClusterConfig(kernel, grid, size, queue.stream, [&](const cudaLaunchConfig_t& config) {
    return cudaLaunchKernelEx(&config, kernel, args);
  });
}

}  // namespace jax_ops
