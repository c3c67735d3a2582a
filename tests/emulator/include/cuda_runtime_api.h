// The part of CUDA's host API that the handlers use.
#pragma once

#include <cstdint>

#define CUDART_VERSION 13000
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static thread_local

using cudaStream_t = struct EmulatedStream*;

enum cudaError_t {
  cudaSuccess,
  cudaErrorIllegalAddress,
  cudaErrorInsufficientDriver,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidValue,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  emulatorErrorDivergentBarrier,
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == emulatorErrorDivergentBarrier   ? "some threads missed a barrier"
         : error == cudaErrorIllegalAddress       ? "illegal address"
         : error == cudaErrorInvalidConfiguration ? "invalid launch configuration"
                                                  : "invalid argument";
}

// Each is the answer, for a GPU so small that blocks loop over several tiles even in small tests.
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor = 8,
  cudaDevAttrComputeCapabilityMinor = 6,
  cudaDevAttrMultiProcessorCount = 3,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 99 * 1024,
};

inline cudaError_t cudaDriverGetVersion(int* version) {
  return *version = CUDART_VERSION, cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute, cudaSuccess;
}

struct EmulatedIndex {
  unsigned x;
};

inline thread_local EmulatedIndex threadIdx, blockIdx, blockDim, gridDim;
