// Keys and values in float8_e4m3fn, widened to the 16-bit type of the queries. That is exact.
#pragma once

#include "arch/sm80/ptx.cuh"
#include "common/vector.cuh"

namespace jax_ops::attention {

// Bytes kLow and kHigh of the word.
template <typename T, int kLow, int kHigh>
__device__ uint32_t WidenPair(uint32_t word) {
  const Vector<__half, 2> pair{{ptx::WidenFloat8<kLow, kHigh>(word)}};
  return std::is_same_v<T, __half> ? pair.words[0] : PackPair<T>(pair[0], pair[1]);
}

template <typename T>
__device__ Vector<T> WidenEight(uint2 bytes) {
  return {{WidenPair<T, 0, 1>(bytes.x), WidenPair<T, 2, 3>(bytes.x), WidenPair<T, 0, 1>(bytes.y),
           WidenPair<T, 2, 3>(bytes.y)}};
}

}  // namespace jax_ops::attention
