// A thread's part of a tile of logits. Indices count from the tile's start.
#pragma once

#include "common/math.cuh"
#include "ensemble/sm80/range_sums.cuh"

namespace jax_ops::ensemble {

template <typename T>
struct Tile {
  using S = Sum<T>;
  static constexpr int N = kVectorSize<T>, kSize = kTileSize<T>;

  int64_t base;  // The element of the whole array at index 0.
  Span<N> span;
  Vector<T> logits[kLoads];

  __device__ Tile(const Params& p, int element, int tile) {
    const int skew = p.Skew<T>(element);
    const int64_t origin = int64_t{tile} * kSize;
    base = element * p.length - skew + origin;
    span = {tile == 0 ? skew : 0, static_cast<int>(min(skew + p.length - origin, int64_t{kSize})),
            p.aligned};
    const T* const first = static_cast<const T*>(p.logits) + base;
    if (span.IsWhole(0) && span.end == kSize) {
#pragma unroll
      for (int load = 0; load < kLoads; ++load)
        logits[load] = Vector<T>::Load(first + IndexOf(load));
    } else {
      // The sigmoid of -inf adds nothing to a sum.
#pragma unroll
      for (int load = 0; load < kLoads; ++load)
        logits[load] = span.Load(first, IndexOf(load), -kInfinity<S>);
    }
  }

  __device__ static int IndexOf(int load) { return (load * kThreads + threadIdx.x) * N; }

  __device__ void PutSigmoids(RangeSums<T>& sums) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      S values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = Sigmoid<S>::ValueOf(logits[load][i]);
      sums.Put(load * kThreads + threadIdx.x, values);
    }
  }

  // For a tile whose slopes all have one scale. Returns this thread's sum of sigmoids.
  template <bool kGradient>
  __device__ S RunEvenly(const Params& p, S scale) const {
    S sum = 0;
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      S gradient[N], vector_sum = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Sigmoid<S> sigmoid(logits[load][i]);
        const S value = kGradient ? sigmoid.value : Sigmoid<S>::ValueOf(logits[load][i]);
        vector_sum = i == 0 ? value : vector_sum + value;
        gradient[i] = scale == 0 ? 0 : scale * sigmoid.slope;
      }
      sum += vector_sum;
      if (kGradient) span.Store(static_cast<T*>(p.logits_grad) + base, IndexOf(load), gradient);
    }
    return sum;
  }

  // Multiplies one vector's scales by its slopes, and stores what lies in `part`.
  __device__ void StoreGradient(const Params& p, const Span<N>& part, int load,
                                S (&scales)[N]) const {
    // Or the compiler unpacks every logit ahead of the caller's loop, in twice the registers.
    Vector<T> x = logits[load];
    if constexpr (Vector<T>::kPaired) {
#pragma unroll
      for (uint32_t& word : x.words) word = ptx::Opaque(word);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (scales[i] != 0) scales[i] *= Sigmoid<S>(x[i]).slope;
    }
    part.Store(static_cast<T*>(p.logits_grad) + base, IndexOf(load), scales);
  }
};

}  // namespace jax_ops::ensemble
