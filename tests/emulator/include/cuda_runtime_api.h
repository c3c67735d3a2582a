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
  emulatorErrorDeadlock,
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == emulatorErrorDeadlock           ? "some threads missed a barrier"
         : error == cudaErrorIllegalAddress       ? "illegal address"
         : error == cudaErrorInvalidConfiguration ? "invalid launch configuration"
                                                  : "invalid argument";
}

enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};

inline cudaError_t cudaDriverGetVersion(int* version) {
  return *version = CUDART_VERSION, cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal);

struct EmulatedIndex {
  unsigned x;
};

inline thread_local EmulatedIndex threadIdx, blockIdx, blockDim, gridDim;
