// Sums over tiles.
#pragma once

#include "common/launch.cuh"
#include "common/math.cuh"
#include "ensemble/sm80/segments.cuh"

namespace jax_ops::ensemble {

// The pairwise sum of every `stride`-th of `count` values, at most kParts of them.
template <int kParts, typename S>
__device__ S SumStrided(const S* values, int count, int stride) {
  if constexpr (kParts == 1) {
    return count > 0 ? *values : 0;
  } else {
    const int half = kParts / 2 * stride;
    return SumStrided<kParts / 2>(values, count, stride) +
           SumStrided<kParts / 2>(values + half, count - half, stride);
  }
}

constexpr int kTotalThreads = 1024;

// A block adds up the terms of one batch element.
template <typename T>
__global__ void __launch_bounds__(kTotalThreads) TotalKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  constexpr int kParts = 16;
  const int64_t element = blockIdx.x;
  const bool in_order = p.IsInOrder(element);
  const int64_t end = p.ignores_order ? 0 : p.tile_starts[(element + 1) * p.tiles - 1].position;
  const S* const terms =
      in_order ? static_cast<const S*>(p.tile_heads) + element * p.tiles
               : static_cast<const S*>(p.any_order.terms) + element * p.element_blocks;
  const int count = in_order ? p.tiles - 1 : p.element_blocks, threads = blockDim.x;
  double sum = 0;
#pragma unroll 1
  for (int64_t first = threadIdx.x; first < count; first += kParts * threads)
    sum += SumStrided<kParts>(terms + first, count - first, threads);
  sum = BlockSum(sum);
  if (threadIdx.x == 0)
    static_cast<S*>(p.total)[element] =
        in_order && end > p.Skew<T>(element) + p.length ? kNaN<S> : sum;
}

template <typename T>
cudaError_t LaunchTotal(const Params& p, const Queue& queue) {
  const int threads = std::min<int64_t>(RoundUp(CeilDiv(p.tiles, 8), kWarpSize), kTotalThreads);
  return Launch("sm80/total", TotalKernel<T>, {p.batch, threads}, queue, p);
}

}  // namespace jax_ops::ensemble
