// Pooling and its gradient as one operation: each result sums a box of the source.
//
// Forward, the box is the window, and the sum is divided by the window's count. Backward, the box
// is the outputs whose windows hold the element, each weighted by one over its count. Counts
// factor by axis, so both sums separate. Nothing is ever subtracted from a running sum, so a NaN
// or a huge value reaches only the results whose boxes hold it.
#pragma once

#include "avg_pool3d/api.h"
#include "common/dispatch.cuh"
#include "common/divmod.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/vector.cuh"

namespace jax_ops::pooling {

struct Taps {
  int first, count;
};

struct Axis : PoolAxis {
  Divisor by_stride;
  int sources, results;
  int counted_begin, counted_end;  // The positions that count in the divisor.
  int most_taps;
  bool overlaps;  // Whether neighbouring results share sources.

  Axis(const AvgPool3dArgs& args, int index) : PoolAxis(args.axes[index]), by_stride(stride) {
    sources = args.backward ? output : input;
    results = args.backward ? input : output;
    counted_begin = args.count_include_pad ? -pad_low : 0;
    counted_end = input + (args.count_include_pad ? pad_high : 0);
    most_taps = std::min(args.backward ? CeilDiv(kernel, stride) : kernel, sources);
    overlaps = results > 1 && (args.backward ? kernel > 1 : kernel > stride);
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

  __host__ __device__ int Count(int window) const {
    const int start = window * stride - pad_low;
    return min(start + kernel, counted_end) - max(start, counted_begin);
  }

  // The most sources that `count` consecutive results can need.
  int64_t Reach(int64_t count, bool backward) const {
    const int64_t reach =
        backward ? (count + kernel - 2) / stride + 1 : (count - 1) * stride + kernel;
    return std::min<int64_t>(reach, sources);
  }
};

struct Gather {
  const void* source;
  void* result;
  int64_t volumes;
  int channels;
  Axis depth, height, width;
  double divisor;  // Where every window has the same; 0 otherwise.
  bool uniform;
  int source_row, result_row, source_plane, result_plane;

  explicit Gather(const AvgPool3dArgs& args)
      : source(args.source),
        result(args.result),
        volumes(args.volumes),
        channels(args.channels),
        depth(args, 0),
        height(args, 1),
        width(args, 2),
        divisor(1),
        source_row(width.sources * channels),
        result_row(width.results * channels),
        source_plane(height.sources * source_row),
        result_plane(height.results * result_row) {
    for (const Axis* axis : {&depth, &height, &width}) {
      const bool all_whole =
          axis->Count(0) == axis->kernel && axis->Count(axis->output - 1) == axis->kernel;
      divisor *= all_whole || axis->output == 1 ? axis->Count(0) : 0;
    }
    if (args.divisor_override != 0) divisor = args.divisor_override;
    uniform = divisor != 0;
  }

  // What a source is multiplied by, for one axis.
  template <bool kBackward, typename S>
  __device__ S Weight(const Axis& axis, int source_index) const {
    return kBackward && !uniform ? Reciprocal(static_cast<S>(axis.Count(source_index))) : S{1};
  }

  // What a sum is divided by is PlaneDivisor times DepthDivisor.
  template <bool kBackward, typename S>
  __device__ S PlaneDivisor(int h, int w) const {
    if (uniform) return divisor;
    return kBackward ? S{1} : static_cast<S>(height.Count(h)) * static_cast<S>(width.Count(w));
  }

  template <bool kBackward, typename S>
  __device__ S DepthDivisor(int d) const {
    return kBackward || uniform ? S{1} : static_cast<S>(depth.Count(d));
  }
};

// A true division wherever the result is fine enough to tell: the mean of ones must be one.
template <typename T>
__device__ Sum<T> Divide(Sum<T> sum, Sum<T> divisor) {
  return sizeof(T) == 2 ? sum * Reciprocal(divisor) : sum / divisor;
}

// Long sums run in stretches of this many terms, so that float32 does not drift.
inline constexpr int kStretch = 36;

template <typename S, int N>
__device__ void MoveInto(S (&totals)[N], S (&stretch)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] += stretch[i], stretch[i] = 0;
}

// Sums along depth, for N columns that one thread follows through consecutive results. Where the
// boxes are at most kDepth planes deep, each plane is summed once, however many boxes hold it.
template <bool kBackward, typename S, int N, int kDepth>
class DepthMarch {
 public:
  // `add_plane(z, weight, sums)` adds `weight` times source plane z's sums to `sums`.
  template <typename AddPlane>
  __device__ void Sum(const Gather& g, int result, AddPlane add_plane, S (&sums)[N]) {
    const Taps taps = g.depth.TapsOf<kBackward>(result);
    const bool remembers = g.depth.most_taps <= kDepth;
#pragma unroll
    for (S& sum : sums) sum = 0;
#pragma unroll 1
    for (int z = remembers ? max(next_, taps.first) : taps.first; z < taps.first + taps.count;
         ++z) {
      S plane[N] = {};
      add_plane(z, g.Weight<kBackward, S>(g.depth, z), plane);
#pragma unroll
      for (int i = 0; i < N; ++i) {
#pragma unroll
        for (int r = kDepth - 1; r > 0; --r) latest_[r][i] = latest_[r - 1][i] + plane[i];
        latest_[0][i] = plane[i] + (remembers || z == taps.first ? 0 : latest_[0][i]);
      }
      next_ = z + 1;
      if (!remembers && z % kStretch == kStretch - 1) MoveInto(sums, latest_[0]);
    }
    const int slot = remembers || taps.count == 0 ? taps.count - 1 : 0;
#pragma unroll
    for (int r = 0; r < kDepth; ++r) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (r == slot) sums[i] += latest_[r][i];
    }
  }

 private:
  S latest_[kDepth][N] = {};  // [r]: the sum of the last r + 1 planes.
  int next_ = 0;
};

// How many results a thread marches through. Short marches make more blocks, and long ones sum
// fewer planes twice.
inline int ChooseMarch(const Gather& g, int64_t marchers, int64_t resident_marchers) {
  const int results = g.depth.results;
  const int ramp = g.depth.overlaps ? CeilDiv(g.depth.kernel, g.depth.stride) : 1;
  int best = results;
  double best_cost = kInfinity<double>;
  for (int chunks = 1; chunks <= results; chunks += CeilDiv(chunks, 8)) {
    const int march = CeilDiv(results, chunks);
    // The last wave leaves the GPU about half empty.
    const double waves = 1.0 * marchers * CeilDiv(results, march) / resident_marchers;
    const double cost = (std::max(waves, 1.0) + 0.5) * (march + ramp - 0.5);
    if (cost < best_cost) best = march, best_cost = cost;
  }
  return best;
}

// The three kernels. avg_pool3d.cu chooses among them.
cudaError_t LaunchColumns(const AvgPool3dArgs& args, cudaStream_t stream);
bool FitsRows(const AvgPool3dArgs& args);
cudaError_t LaunchRows(const AvgPool3dArgs& args, cudaStream_t stream);
cudaError_t LaunchWindows(const AvgPool3dArgs& args, cudaStream_t stream);

}  // namespace jax_ops::pooling
