// Reductions across threads. The order of the operations is fixed, so results are repeatable.
#pragma once

#include <type_traits>

#include "common/types.h"

namespace jax_ops {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int LaneIndex() { return threadIdx.x % kWarpSize; }
__device__ inline int WarpIndex() { return threadIdx.x / kWarpSize; }

// Tells the compiler that every lane has this value, so that it can branch and address by the warp.
__device__ inline int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The sum over each aligned group of `lanes` lanes (a power of two), in all of them.
template <typename T>
__device__ T LaneSum(T value, int lanes = kWarpSize) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    if (step < lanes) value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

// The same for the maximum, which ignores NaN.
template <typename T>
__device__ T LaneMax(T value, int lanes = kWarpSize) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    if constexpr (std::is_integral_v<T>) {
      if (step < lanes) value = max(value, __shfl_xor_sync(kAllLanes, value, step));
    } else {
      if (step < lanes) value = fmax(value, __shfl_xor_sync(kAllLanes, value, step));
    }
  }
  return value;
}

// The sum over the block, in every thread.
template <typename T>
__device__ T BlockSum(T value) {
  __shared__ T warp_sums[kWarpSize];
  value = LaneSum(value);
  __syncthreads();  // An earlier call's sums have been read.
  if (LaneIndex() == 0) warp_sums[WarpIndex()] = value;
  __syncthreads();  // Every warp's sum is written.
  return LaneSum(LaneIndex() < static_cast<int>(blockDim.x) / kWarpSize ? warp_sums[LaneIndex()]
                                                                        : T{0});
}

template <typename T>
struct Scan {
  T before, total;
};

// The sum of the integers of this lane and those before it.
template <typename T>
__device__ T LaneScan(T value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (LaneIndex() >= step) value += below;
  }
  return value;
}

// The sum of the integers of the threads before this one, and of the whole block of kWarps. With
// kWarpSize for those, the block may have any number.
template <int kWarps, typename T>
__device__ Scan<T> BlockScan(T value) {
  __shared__ T warp_sums[kWarps];
  const T inclusive = LaneScan(value);
  __syncthreads();  // An earlier call's sums have been read.
  if (LaneIndex() == kWarpSize - 1) warp_sums[WarpIndex()] = inclusive;
  __syncthreads();  // Every warp's sum is written.
  Scan<T> scan{inclusive - value, 0};
  if constexpr (kWarps == kWarpSize) {
    const T own =
        LaneIndex() < static_cast<int>(blockDim.x) / kWarpSize ? warp_sums[LaneIndex()] : 0;
    const T sum = LaneScan(own);
    scan.before += __shfl_sync(kAllLanes, sum - own, WarpIndex());
    scan.total = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  } else {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < WarpIndex()) scan.before += warp_sums[warp];
      scan.total += warp_sums[warp];
    }
  }
  return scan;
}

// The same for the maximum of integers, which is never taken to be below 0.
template <int kWarps, typename T>
__device__ Scan<T> BlockMaxScan(T value) {
  __shared__ T warp_maxima[kWarps];
  // A lane with none so far below it gets its own value back.
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2)
    value = max(value, __shfl_up_sync(kAllLanes, value, step));
  const T below = __shfl_up_sync(kAllLanes, value, 1);
  __syncthreads();  // An earlier call's maxima have been read.
  if (LaneIndex() == kWarpSize - 1) warp_maxima[WarpIndex()] = value;
  __syncthreads();  // Every warp's maximum is written.
  Scan<T> scan{LaneIndex() > 0 ? max(below, T{0}) : 0, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < WarpIndex()) scan.before = max(scan.before, warp_maxima[warp]);
    scan.total = max(scan.total, warp_maxima[warp]);
  }
  return scan;
}

}  // namespace jax_ops
