// term = t * (log(max(t, eps)) - x), or exp(t) * (t - x) for log targets, summed along each row,
// with the gradients of x and t in the same pass.
//
// A block owns a contiguous tile: one part of a long row, or many whole short rows, whose terms go
// through shared memory. Either way it reads each operand once and writes each gradient once, in
// 16-byte accesses whatever the row length.

#include "common/dispatch.cuh"
#include "common/divmod.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "kl_div/api.h"
#include "kl_div/mask.cuh"
#include "kl_div/term.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

template <typename X, typename T>
constexpr int kTileSize = kThreads * kLoadsInFlight * kCommonVectorSize<X, T>;
template <typename X, typename T, bool kMasked>
constexpr int kBlocksPerMultiprocessor = sizeof(X) == sizeof(T) && sizeof(X) < 8 ? 4 - kMasked : 2;
// Eight terms to a vector, each with its own row's scale, take more registers.
template <typename X, typename T, bool kLogTarget, bool kMasked>
constexpr int kShortRowBlocks = kMasked && kLogTarget && sizeof(X) < sizeof(T) ? 1
                                : kMasked                                      ? 2
                                : sizeof(X) + sizeof(T) > 4 ? kBlocksPerMultiprocessor<X, T, false>
                                : kLogTarget                ? 2
                                                            : 3;

struct Params : KlDivArgs {
  int64_t tiles;
  bool aligned;
  int part_size;  // Long rows only, as is the next.
  Divisor by_parts;
  int rows_per_tile;  // Short rows only, as are the rest.
  int lanes_per_row;
  Divisor row_length, where_repeat;
};

// Streams elements [begin, end). Gradients are scaled by `cotangent_at(index)`, and each vector's
// terms go to `take_terms(index, terms, their sum)`. Indices count from the tile's aligned start.
template <typename X, typename T, bool kLogTarget, typename Mask, typename ScaleAt, typename Take>
__device__ void StreamTile(const Params& p, int64_t begin, int64_t end, const Mask& mask,
                           ScaleAt cotangent_at, Take take_terms) {
  using S = Sum<X>;
  constexpr int N = kCommonVectorSize<X, T>;
  const int64_t base = begin & -kLineElements;
  const X* const predictions = static_cast<const X*>(p.log_predictions) + base;
  const T* const targets = static_cast<const T*>(p.targets) + base;
  const KlTerm<T, kLogTarget> term(p.eps);

  const auto visit = [&]<int M>(int index, const Vector<X, M>& x, Vector<T, M> t, uint64_t flags) {
    constexpr bool kMasked = !std::is_same_v<Mask, NoMask>;
    bool included[M] = {};
    if constexpr (kMasked) {
#pragma unroll
      for (int i = 0; i < M; ++i) included[i] = mask.Includes(flags, index, i);
      t = term.Exclude(t, included);
    }
    const auto scale = [&](int i) { return !kMasked || included[i] ? cotangent_at(index + i) : 0; };
    S values[M];
    if (p.sums) take_terms(index, values, term.Values(x, t, values));
    if (p.prediction_grad) {
#pragma unroll
      for (int i = 0; i < M; ++i) values[i] = -term.Probability(t[i]) * scale(i);
      Vector<X, M>::From(values).Store(static_cast<X*>(p.prediction_grad) + base + index);
    }
    if (p.target_grad) {
#pragma unroll
      for (int i = 0; i < M; ++i) values[i] = term.TargetSlope(x[i], t[i]) * scale(i);
      Vector<T, M>::From(values).Store(static_cast<T*>(p.target_grad) + base + index);
    }
  };

  const int first = begin - base, last = max(begin, end) - base;
  const int body_begin = p.aligned ? min((first + N - 1) & -N, last) : last;
  const int body_end = max(last & -N, body_begin);
  for (int start = threadIdx.x * N + body_begin; start < body_end; start += kTileSize<X, T>) {
    Vector<X, N> x[kLoadsInFlight];
    Vector<T, N> t[kLoadsInFlight];
    uint64_t flags[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int index = start + load * kThreads * N;
      if (index >= body_end) continue;
      x[load] = Vector<X, N>::Load(predictions + index);
      t[load] = Vector<T, N>::Load(targets + index);
      flags[load] = mask.template Fetch<N>(index);
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int index = start + load * kThreads * N;
      if (index < body_end) visit(index, x[load], t[load], flags[load]);
    }
  }
  // The elements around the whole vectors go to the last threads, which had the fewest of those.
  const int head = body_begin - first;
#pragma unroll 1
  for (int i = kThreads - 1 - threadIdx.x; i < head + last - body_end; i += kThreads) {
    const int index = i < head ? first + i : body_end + i - head;
    visit(index, Vector<X, 1>::Load(predictions + index), Vector<T, 1>::Load(targets + index),
          mask.template Fetch<1>(index));
  }
}

// The whole block runs this, on an array that may be null.
template <typename T>
__device__ void StoreZeros(void* array, int64_t begin, int64_t end) {
#pragma unroll 1
  for (int64_t i = begin + threadIdx.x; array && i < end; i += kThreads)
    static_cast<T*>(array)[i] = static_cast<T>(0.f);
}

template <typename X, typename T, bool kLogTarget, bool kMasked>
__global__ void __launch_bounds__(kThreads, kMasked&& kLogTarget
                                                ? 2
                                                : kBlocksPerMultiprocessor<X, T, kMasked>)
    LongRowsKernel(const __grid_constant__ Params p) {
  using S = Sum<X>;
  if (p.cotangent.IsAllDone<S>(p.rows)) return;
  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const int64_t row = p.by_parts.DivideWide(tile);
    const int64_t part = tile - row * p.parts;
    const S cotangent = p.cotangent.At<S>(row);
    if (p.cotangent.holds_unit_grads && cotangent == 1) continue;
    const S scale = cotangent * static_cast<S>(p.grad_scale);

    const int64_t row_begin = row * p.classes, row_end = row_begin + p.classes;
    const int64_t part_begin = (row_begin & -kLineElements) + part * p.part_size;
    const int64_t begin = min(max(part_begin, row_begin), row_end);
    const int64_t end = min(part_begin + p.part_size, row_end);
    if (kMasked && !p.where_has_classes && !*p.where.At<bool>(row)) {
      StoreZeros<X>(p.prediction_grad, begin, end), StoreZeros<T>(p.target_grad, begin, end);
      StoreZeros<S>(p.sums, tile, tile + 1);
      continue;
    }
    const std::conditional_t<kMasked, PartMask, NoMask> mask(p, row,
                                                             (begin & -kLineElements) - row_begin);
    S sum = 0;
    StreamTile<X, T, kLogTarget>(
        p, begin, end, mask, [&](int) { return scale; },
        [&](int, const auto&, S vector_sum) { sum += vector_sum; });
    if (!p.sums) continue;
    sum = BlockSum(sum);
    if (threadIdx.x == 0) static_cast<S*>(p.sums)[tile] = sum;
  }
}

template <typename X, typename T, bool kLogTarget, bool kMasked>
__global__ void __launch_bounds__(kThreads, kShortRowBlocks<X, T, kLogTarget, kMasked>)
    ShortRowsKernel(const __grid_constant__ Params p) {
  using S = Sum<X>;
  S* const terms = reinterpret_cast<S*>(DynamicSharedMemory());
  S* const row_scales = terms + kTileSize<X, T>;
  if (p.cotangent.IsAllDone<S>(p.rows)) return;
  const int classes = p.row_length.value();

  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const int64_t first_row = tile * p.rows_per_tile;
    const int rows = min(int64_t{p.rows_per_tile}, p.rows - first_row);
    const int64_t begin = first_row * classes;
    const int skew = begin % kLineElements;
    const S scale = p.grad_scale;
    if (p.cotangent.values.data) {
      for (int row = threadIdx.x; row < rows; row += kThreads) {
        row_scales[row] = p.cotangent.At<S>(first_row + row) * scale;
      }
      __syncthreads();  // Every row's scale is written.
    }
    const std::conditional_t<kMasked, RowsMask, NoMask> mask(p, p.row_length, p.where_repeat,
                                                             first_row, skew);
    StreamTile<X, T, kLogTarget>(
        p, begin, begin + rows * classes, mask,
        [&](int index) {
          if (!p.cotangent.values.data) return scale;
          return row_scales[min(p.row_length.Divide(max(index - skew, 0)), rows - 1)];
        },
        [&]<int M>(int index, const S(&values)[M], S) {
          Vector<S, M>::From(values).Store(terms + index);
        });
    __syncthreads();  // Every term is written, and the scales have been read.
    if (!p.sums) continue;

    const int lane = threadIdx.x % p.lanes_per_row, rows_at_once = kThreads / p.lanes_per_row;
    for (int done = 0; done < rows; done += rows_at_once) {
      const int row = done + threadIdx.x / p.lanes_per_row;
      S sum = 0;
      if (row < rows) {
#pragma unroll 8
        for (int i = lane; i < classes; i += p.lanes_per_row)
          sum += terms[skew + row * classes + i];
      }
      sum = LaneSum(sum, p.lanes_per_row);
      if (row < rows && lane == 0) static_cast<S*>(p.sums)[first_row + row] = sum;
    }
    __syncthreads();  // The terms have been read before the next tile overwrites them.
  }
}

template <typename X, typename T, bool kLogTarget, bool kMasked>
cudaError_t LaunchTyped(const KlDivArgs& args, const Queue& queue) {
  constexpr int kTile = kTileSize<X, T>;
  static_assert(kTile * std::min(sizeof(X), sizeof(T)) == kKlTileBytes);
  static_assert(kLineElements == kKlTileAlignment);
  Params p{args};
  p.aligned = AreAligned(16, p.log_predictions, p.targets, p.prediction_grad, p.target_grad);
  void (*kernel)(Params) = LongRowsKernel<X, T, kLogTarget, kMasked>;
  const char* name = "sm80/long_rows";
  size_t shared_bytes = 0;
  if (p.parts == 1 && p.classes <= (kTile - kLineElements) / 2) {
    kernel = ShortRowsKernel<X, T, kLogTarget, kMasked>, name = "sm80/short_rows";
    p.rows_per_tile = (kTile - kLineElements) / p.classes;
    p.row_length = Divisor(p.classes);
    p.where_repeat = Divisor(std::min<int64_t>(p.where.repeat, RowsMask::kLongestRepeat));
    p.lanes_per_row = kWarpSize;
    while (p.lanes_per_row > 1 && p.lanes_per_row * p.rows_per_tile > kThreads)
      p.lanes_per_row /= 2;
    p.tiles = CeilDiv(p.rows, p.rows_per_tile);
    shared_bytes = (kTile + p.rows_per_tile) * sizeof(Sum<X>);
  } else {
    const int64_t aligned_length = p.classes + (p.classes % kLineElements ? kLineElements : 0);
    if (!p.sums) p.parts = CeilDiv(aligned_length, kTile);
    p.part_size = RoundUp(CeilDiv(aligned_length, p.parts), kLineElements);
    p.by_parts = Divisor(p.parts);
    p.tiles = p.rows * p.parts;
  }
  // A launch that will most likely find nothing to do is kept to one wave.
  const int64_t most = p.cotangent.holds_unit_grads
                           ? ResidentBlocks(queue, kernel, kThreads, shared_bytes)
                           : INT_MAX;
  return Launch(name, kernel, {std::min(p.tiles, most), kThreads, shared_bytes}, queue, p);
}

}  // namespace

cudaError_t LaunchKlDiv(const KlDivArgs& args, const Queue& queue) {
  return DispatchFloatPair(args.prediction_type, args.target_type, [&]<typename X, typename T>() {
    const auto launch = [&]<bool kMasked>() {
      return args.log_target ? LaunchTyped<X, T, true, kMasked>(args, queue)
                             : LaunchTyped<X, T, false, kMasked>(args, queue);
    };
    return args.where.data ? launch.template operator()<true>()
                           : launch.template operator()<false>();
  });
}

}  // namespace jax_ops
