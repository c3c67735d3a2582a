// Pooling and its gradient as one operation: each result sums a box of the source.
//
// Forward, the box is the window, and the sum is divided by the window's count. Backward, the box
// is the outputs whose windows hold the element, each weighted by one over its count. Counts
// factor by axis, so both sums separate. Nothing is ever subtracted from a running sum, so a NaN
// or a huge value reaches only the results whose boxes hold it.
#pragma once

#include "common/dispatch.cuh"
#include "common/divmod.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/vector.cuh"
#include "pooling/kernels.h"

namespace jax_ops::pooling {

struct Taps {
  int first, count;
};

struct Axis : PoolAxis {
  static constexpr int step = 1;  // From one tap to the next.

  Divisor by_stride;
  int sources, results;
  int counted_begin, counted_end;  // The positions that count in the divisor.
  int most_taps;
  bool overlaps;

  Axis(const AvgPool3dArgs& args, int index) : PoolAxis(args.axes[index]), by_stride(stride) {
    sources = args.backward ? output : input;
    results = args.backward ? input : output;
    counted_begin = args.count_include_pad ? -pad_low : 0;
    counted_end = input + (args.count_include_pad ? pad_high : 0);
    most_taps = MostTaps(args.backward), overlaps = Overlaps(args.backward);
  }

  template <bool kBackward>
  __host__ __device__ Taps TapsOf(int result) const {
    if constexpr (kBackward) {
      const int padded = result + pad_low;
      const int first = padded < kernel ? 0 : by_stride.Divide(padded - kernel) + 1;
      return {first, max(min(by_stride.Divide(padded) + 1, output) - first, 0)};
    } else {
      const int start = result * stride - pad_low;
      return {max(start, 0), min(start + kernel, input) - max(start, 0)};
    }
  }

  // The sources of consecutive results.
  template <bool kBackward>
  __host__ __device__ Taps TapsOf(Taps results) const {
    const int first = TapsOf<kBackward>(results.first).first;
    const Taps last = TapsOf<kBackward>(results.first + results.count - 1);
    return {first, max(min(last.first + last.count, sources) - first, 0)};
  }

  __host__ __device__ int Count(int window) const {
    const int start = window * stride - pad_low;
    return min(start + kernel, counted_end) - max(start, counted_begin);
  }

  __host__ __device__ bool IsWhole(int window) const { return Count(window) == kernel; }

  // 0 unless every window has the same.
  int CommonCount() const {
    return output == 1 || (IsWhole(0) && IsWhole(output - 1)) ? Count(0) : 0;
  }

  // The most sources that `count` consecutive results can need.
  int64_t Reach(int64_t count, bool backward) const {
    const int64_t reach =
        backward ? (count + kernel - 2) / stride + 1 : (count - 1) * stride + kernel;
    return std::min<int64_t>(reach, sources);
  }
};

template <typename Axis>
struct GatherOver {
  const void* source;
  void* result;
  int64_t volumes;
  int channels;
  Axis depth, height, width;
  Real divisor{0};  // Where every window has the same; 0 otherwise.
  bool uniform;
  int source_row, result_row, source_plane, result_plane;
  int64_t column_bytes, row_bytes, plane_bytes;  // In the source.

  explicit GatherOver(const AvgPool3dArgs& args)
      : source(args.source),
        result(args.result),
        volumes(args.volumes),
        channels(args.channels),
        depth(args, 0),
        height(args, 1),
        width(args, 2),
        source_row(width.sources * channels),
        result_row(width.results * channels),
        source_plane(height.sources * source_row),
        result_plane(height.results * result_row),
        column_bytes(int64_t{channels} * SizeOf(args.type)),
        row_bytes(column_bytes * width.sources),
        plane_bytes(row_bytes * height.sources) {
    const double count = 1.0 * depth.CommonCount() * height.CommonCount() * width.CommonCount();
    divisor = Real(args.divisor_override != 0 ? args.divisor_override : count);
    uniform = divisor.wide != 0;
  }

  template <typename T>
  bool MovesVectors() const {
    return channels % kVectorSize<T> == 0 && AreAligned(16, source, result);
  }

  // Backward, a source is multiplied by the Weight of each axis, and by UniformWeight.
  template <typename S>
  __device__ S Weight(const Axis& axis, int source) const {
    return uniform ? S{1} : Reciprocal(static_cast<S>(axis.Count(min(source, axis.sources - 1))));
  }

  template <typename S>
  __device__ S UniformWeight() const {
    return uniform ? 1 / divisor.As<S>() : S{1};
  }

  // Forward, a sum is divided by PlaneDivisor times DepthDivisor.
  template <typename S>
  __device__ S PlaneDivisor(int h, int w) const {
    if (uniform) return divisor.As<S>();
    return static_cast<S>(height.Count(h)) * static_cast<S>(width.Count(w));
  }

  template <typename S>
  __device__ S DepthDivisor(int d) const {
    return uniform ? S{1} : static_cast<S>(depth.Count(d));
  }
};

using Gather = GatherOver<Axis>;

// A window of noise sums to far less than its partial sums, so float32 input is totalled wider.
template <typename T>
using Total = std::conditional_t<sizeof(T) == 2, float, double>;

// Corrected wherever the result is fine enough to tell: the mean of ones must be one.
template <typename T>
__device__ Sum<T> Divide(Sum<T> sum, Sum<T> divisor) {
  const Sum<T> inverse = Reciprocal(divisor), quotient = sum * inverse;
  if (sizeof(T) == 2) return quotient;
  const Sum<T> remainder = fma(-quotient, divisor, sum);
  return remainder == remainder ? fma(remainder, inverse, quotient) : quotient;
}

}  // namespace jax_ops::pooling
