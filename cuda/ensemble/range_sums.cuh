#pragma once

#include "ensemble/tile_plan.cuh"

namespace jax_ops::ensemble {

// A tile's sigmoids with the sums of aligned runs of them, so that one thread can sum any range
// in a few steps. Differences of prefix sums would be shorter, but they cancel and spread NaN.
template <typename T>
struct RangeSums {
  using S = Sum<T>;
  static constexpr int N = kVectorSize<T>, kVectors = kTileSize<T> / N;
  alignas(16) S singles[kTileSize<T>];
  S vectors[kVectors], octets[kVectors / 8], warps[kVectors / 32];

  // The whole warp calls this, for consecutive vectors.
  __device__ void Put(int vector, const S (&values)[N]) {
    Vector<S, N>::From(values).Store(singles + vector * N);
    S sum = 0;
#pragma unroll
    for (const S value : values) sum += value;
    vectors[vector] = sum;
    sum = LaneSum(sum, 8);
    if (vector % 8 == 0) octets[vector / 8] = sum;
    sum += __shfl_xor_sync(kAllLanes, sum, 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 16);
    if (vector % 32 == 0) warps[vector / 32] = sum;
  }

  __device__ S Of(unsigned begin, unsigned end) const {
    S sum = 0;
    const auto trim = [&]<int kRadix>(const S* level) {
      const unsigned inner_begin = min(RoundUp(begin, kRadix), end);
      const unsigned inner_end = max(end / kRadix * kRadix, inner_begin);
#pragma unroll
      for (int i = 0; i < kRadix - 1; ++i) {
        sum += (begin + i < inner_begin ? level[begin + i] : 0) +
               (inner_end + i < end ? level[inner_end + i] : 0);
      }
      begin = inner_begin / kRadix, end = inner_end / kRadix;
    };
    trim.template operator()<N>(singles);
    trim.template operator()<8>(vectors);
    trim.template operator()<4>(octets);
    for (; begin < end; ++begin) sum += warps[begin];
    return sum;
  }
};

}  // namespace jax_ops::ensemble
