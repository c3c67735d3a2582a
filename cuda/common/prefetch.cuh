#pragma once

#include "common/types.h"
#include "ptx/sm80.cuh"

namespace jax_ops {

// The whole block asks for `count` elements, which may be none, to be brought into L2.
template <typename T>
__device__ void PrefetchBlock(const T* first, int64_t count) {
  constexpr int kPerRequest = 64 / sizeof(T);
#pragma unroll 1
  for (int i = threadIdx.x * kPerRequest; i < count; i += blockDim.x * kPerRequest) {
    ptx::PrefetchToL2(first + i);
  }
}

}  // namespace jax_ops
