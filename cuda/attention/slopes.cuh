// For pairs of warps, of which one makes the probabilities and the other their gradients.
//
// A slope takes a probability's gradient, less delta, to the score's. It is the probability, times
// the derivative of any cap. Slopes travel through shared memory, in a warp's pieces of 16 bytes.
#pragma once

#include "attention/softmax_backward.cuh"

namespace jax_ops::attention {

// Calls `visit(address, values)` for the lane's pieces, of which the first is at `first`.
template <typename Array>
__device__ void ForEachPiece(ptx::SharedAddress first, Array& s, auto visit) {
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(s)) / 16; ++i)
    visit(first + i * 16 * kWarpSize, s[i / 2][i % 2]);
}

// ToProbabilities. A cap's derivatives wait at `get_place()` for StoreSlopes, to spare registers.
template <Side kOwn, bool kMayHaveBias = false, int kGroups, typename AddBias = NoBias>
__device__ __forceinline__ void StartSlopes(const Problem& p, const Logits& logits,
                                            const ScoredRows& rows, Scores (&s)[kGroups],
                                            auto get_place, auto hide, auto shift,
                                            AddBias add_bias = {}) {
  const auto capped = [&] {
    ForEachPiece(get_place(), s, [](ptx::SharedAddress address, const float (&tanh)[4]) {
      Vector<float> slopes;
      for (int e = 0; e < 4; ++e) slopes.words[e] = fmaf(-tanh[e], tanh[e], 1);
      ptx::StoreShared(address, slopes);
    });
  };
  ToProbabilities<false, kOwn, kMayHaveBias>(p, logits, rows, s, capped, add_bias, hide, shift);
}

template <int kGroups>
__device__ void StorePieces(ptx::SharedAddress place, const Scores (&s)[kGroups]) {
  ForEachPiece(place, s, [](ptx::SharedAddress address, const float (&values)[4]) {
    ptx::StoreShared(address, Vector<float>::From(values));
  });
}

template <int kGroups>
__device__ void StoreSlopes(const Logits& logits, ptx::SharedAddress place,
                            const Scores (&probabilities)[kGroups]) {
  if (!logits.capped) return StorePieces(place, probabilities);
  ForEachPiece(place, probabilities, [](ptx::SharedAddress address, const float (&values)[4]) {
    auto slopes = ptx::LoadShared<Vector<float>>(address);
    for (int e = 0; e < 4; ++e) slopes.words[e] *= values[e];
    ptx::StoreShared(address, slopes);
  });
}

template <int kGroups>
__device__ void ApplySlopes(ptx::SharedAddress place, Scores (&grad)[kGroups]) {
  ForEachPiece(place, grad, [](ptx::SharedAddress address, float (&values)[4]) {
    const auto slopes = ptx::LoadShared<Vector<float>>(address);
    for (int e = 0; e < 4; ++e) values[e] *= slopes[e];
  });
}

}  // namespace jax_ops::attention
