#pragma once

#include "ensemble/sm80/segments.cuh"

namespace jax_ops::ensemble {

// A tile's sigmoids with the sums of aligned runs of them, so that one thread can sum any range
// in a few steps. Differences of prefix sums would be shorter, but they cancel and spread NaN.
template <typename T>
struct RangeSums {
  using S = Sum<T>;
  static constexpr int N = kVectorSize<T>, kVectors = kTileSize<T> / N;
  alignas(16) S singles[kTileSize<T>];
  alignas(16) S vectors[kVectors];
  S octets[kVectors / 8], warps[kVectors / 32];

  __device__ void Put(unsigned vector, const S (&values)[N]) {
    Vector<S, N>::From(values).Store(singles + vector * N);
    vectors[vector] = Total(values);
  }

  // The whole warp calls this, when it has Put its vectors. A lane sums eight of them.
  __device__ void SumRuns() {
    static_assert(4 * kLoads <= kWarpSize);
    const unsigned lane = threadIdx.x % (4 * kLoads);
    const unsigned octet = lane / 4 * (kThreads / 8) + threadIdx.x / kWarpSize * 4 + lane % 4;
    __syncwarp();  // The warp's vectors are written.
    const S sum = Total(Vector<S, 8>::Load(vectors + 8 * octet).words), run = LaneSum(sum, 4);
    if (LaneIndex() >= 4 * kLoads) return;
    octets[octet] = sum;
    if (lane % 4 == 0) warps[octet / 4] = run;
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

 private:
  template <int kCount>
  __device__ static S Total(const S (&values)[kCount]) {
    S sum = values[0] + values[1];
#pragma unroll
    for (int i = 2; i < kCount; i += 2) sum += values[i] + values[i + 1];
    return sum;
  }
};

}  // namespace jax_ops::ensemble
