// term = t * (log(max(t, eps)) - x), or exp(t) * (t - x) for log targets, summed along each row,
// with the gradients of x and t in the same pass.
//
// A block owns a contiguous tile: one part of a long row, or many whole short rows, whose terms go
// through shared memory. Either way it reads each operand once and writes each gradient once, in
// 16-byte accesses whatever the row length.

#include "common/dispatch.cuh"
#include "common/divmod.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/prefetch.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "kl_div/api.h"

namespace jax_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;
// Tiles start on a multiple of this many elements, so that a warp's accesses fill whole lines.
constexpr int kTileAlignment = 64;

template <typename X, typename T>
constexpr int kWidth = std::max(kVectorSize<X>, kVectorSize<T>);
template <typename X, typename T>
constexpr int kTileSize = kThreads * kLoadsInFlight * kWidth<X, T>;

struct Params : KlDivArgs {
  int64_t tiles;
  bool aligned;
  int64_t lookahead;  // In elements.
  int part_size;      // Long rows only.
  int rows_per_tile;  // Short rows only, as are the next two.
  int lanes_per_row;
  Divisor row_length;
};

template <typename S>
struct Term {
  S value, prediction_slope, target_slope;
};

template <typename T, bool kLogTarget, typename S>
__device__ Term<S> KlTerm(S x, S t, S eps) {
  const S probability = kLogTarget ? exp(t) : t < 0 ? kNaN<S> : t;
  S log_ratio;
  if constexpr (kLogTarget) {
    log_ratio = t - x;
  } else if constexpr (sizeof(T) == 2) {
    // At 16 bits an element, the library's logarithm would be slower than the memory.
    log_ratio = fmaf(FastLog2(fmaxf(t, eps)), static_cast<float>(kLn2), -x);
  } else {
    log_ratio = log(fmax(t, eps)) - x;
  }
  log_ratio = probability == 0 ? 0 : log_ratio;
  const S slope = kLogTarget ? probability * (log_ratio + 1)
                  : t < 0    ? kNaN<S>
                             : log_ratio + (t > eps);
  return {probability * log_ratio, -probability, slope};
}

// Streams elements [begin, end). Gradients are scaled by `cotangent_at(index)`, and each vector's
// terms go to `take_terms(index, terms)`; both indices count from the aligned start of the tile.
template <typename X, typename T, bool kLogTarget, typename Cotangent, typename Take>
__device__ void StreamTile(const Params& p, int64_t begin, int64_t end, Cotangent cotangent_at,
                           Take take_terms) {
  using S = Sum<X>;
  constexpr int N = kWidth<X, T>;
  const int64_t base = begin - begin % kTileAlignment;
  const Span<N> span{static_cast<int>(begin - base), static_cast<int>(end - base), p.aligned};
  const S eps = fmax(static_cast<S>(p.eps), std::numeric_limits<S>::min());

  for (int first = threadIdx.x * N; first < span.end; first += kTileSize<X, T>) {
    Vector<X, N> x[kLoadsInFlight];
    Vector<T, N> t[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int index = first + load * kThreads * N;
      x[load] = span.Load(static_cast<const X*>(p.log_predictions) + base, index);
      // Outside the tile the target probability is zero, and so is the term.
      t[load] =
          span.Load(static_cast<const T*>(p.targets) + base, index, kLogTarget ? -kInfinity<S> : 0);
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int index = first + load * kThreads * N;
      if (index >= span.end) break;
      Term<S> terms[N];
      S values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        terms[i] = KlTerm<T, kLogTarget>(x[load][i], t[load][i], eps);
        values[i] = terms[i].value;
      }
      take_terms(index, values);
      if (p.prediction_grad) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = terms[i].prediction_slope * cotangent_at(index + i);
        span.Store(static_cast<X*>(p.prediction_grad) + base, index, values);
      }
      if (p.target_grad) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = terms[i].target_slope * cotangent_at(index + i);
        span.Store(static_cast<T*>(p.target_grad) + base, index, values);
      }
    }
  }
}

// A block that is summing its rows has no loads in flight, so it asks for a later block's tile.
template <typename X, typename T>
__device__ void PrefetchAhead(const Params& p, int64_t begin) {
  const int64_t first = begin + p.lookahead,
                count = min(int64_t{kTileSize<X, T>}, p.rows * p.classes - first);
  PrefetchBlock(static_cast<const X*>(p.log_predictions) + first, count);
  PrefetchBlock(static_cast<const T*>(p.targets) + first, count);
}

template <typename S>
__device__ S RowCotangent(const Params& p, int64_t row) {
  return p.cotangent.data ? *p.cotangent.At<S>(row) : 1;
}

// Whether one cotangent serves every row, and the gradients already hold its answer.
template <typename S>
__device__ bool NothingToDo(const Params& p) {
  return p.holds_unit_grads && p.cotangent.repeat == p.rows && RowCotangent<S>(p, 0) == 1;
}

template <typename X, typename T, bool kLogTarget>
__global__ void __launch_bounds__(kThreads, sizeof(X) == sizeof(T) && sizeof(X) < 8 ? 3 : 2)
    LongRowsKernel(const Params p) {
  using S = Sum<X>;
  if (NothingToDo<S>(p)) return;
  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const int64_t row = tile / p.parts, part = tile % p.parts;
    const S cotangent = RowCotangent<S>(p, row);
    if (p.holds_unit_grads && cotangent == 1) continue;
    const S scale = cotangent * static_cast<S>(p.grad_scale);

    const int64_t row_begin = row * p.classes, row_end = row_begin + p.classes;
    const int64_t part_begin = row_begin - row_begin % kTileAlignment + part * p.part_size;
    const int64_t begin = min(max(part_begin, row_begin), row_end);
    S sum = 0;
    StreamTile<X, T, kLogTarget>(
        p, begin, min(part_begin + p.part_size, row_end), [&](int) { return scale; },
        [&](int, const auto& terms) {
          S vector_sum = 0;
#pragma unroll
          for (const S term : terms) vector_sum += term;
          sum += vector_sum;
        });
    if (!p.sums) continue;
    sum = BlockSum(sum);
    if (threadIdx.x == 0) static_cast<S*>(p.sums)[tile] = sum;
  }
}

template <typename X, typename T, bool kLogTarget>
__global__ void __launch_bounds__(kThreads, sizeof(X) == sizeof(T) && sizeof(X) < 8 ? 3 : 2)
    ShortRowsKernel(const Params p) {
  using S = Sum<X>;
  S* const terms = reinterpret_cast<S*>(DynamicSharedMemory());
  S* const row_scales = terms + kTileSize<X, T>;
  if (NothingToDo<S>(p)) return;
  const int classes = p.row_length.value();

  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const int64_t first_row = tile * p.rows_per_tile;
    const int rows = min(int64_t{p.rows_per_tile}, p.rows - first_row);
    const int64_t begin = first_row * classes;
    const int skew = begin % kTileAlignment;
    const S scale = p.grad_scale;
    PrefetchAhead<X, T>(p, begin);
    if (p.cotangent.data) {
      for (int row = threadIdx.x; row < rows; row += kThreads) {
        row_scales[row] = RowCotangent<S>(p, first_row + row) * scale;
      }
      __syncthreads();  // Every row's scale is written.
    }
    StreamTile<X, T, kLogTarget>(
        p, begin, begin + rows * classes,
        [&](int index) {
          if (!p.cotangent.data) return scale;
          return row_scales[min(p.row_length.Divide(max(index - skew, 0)), rows - 1)];
        },
        [&](int index, const auto& values) {
          Vector<S, kWidth<X, T>>::From(values).Store(terms + index);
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

template <typename X, typename T, bool kLogTarget>
cudaError_t LaunchTyped(const KlDivArgs& args, cudaStream_t stream) {
  constexpr int kTile = kTileSize<X, T>;
  Params p{args};
  p.aligned = AreAligned(16, p.log_predictions, p.targets, p.prediction_grad, p.target_grad);
  void (*kernel)(Params) = LongRowsKernel<X, T, kLogTarget>;
  size_t shared_bytes = 0;
  if (p.parts == 1 && p.classes <= (kTile - kTileAlignment) / 2) {
    kernel = ShortRowsKernel<X, T, kLogTarget>;
    p.rows_per_tile = (kTile - kTileAlignment) / p.classes;
    p.row_length = Divisor(p.classes);
    p.lanes_per_row = kWarpSize;
    while (p.lanes_per_row > 1 && p.lanes_per_row * p.rows_per_tile > kThreads)
      p.lanes_per_row /= 2;
    p.tiles = CeilDiv(p.rows, p.rows_per_tile);
    shared_bytes = (kTile + p.rows_per_tile) * sizeof(Sum<X>);
  } else {
    const int64_t aligned_length = p.classes + (p.classes % kTileAlignment ? kTileAlignment : 0);
    if (!p.sums) p.parts = CeilDiv(aligned_length, kTile);
    p.part_size = RoundUp(CeilDiv(aligned_length, p.parts), kTileAlignment);
    p.tiles = p.rows * p.parts;
  }
  p.lookahead = int64_t{kTile} * 2 * CurrentDevice().multiprocessors;
  // A launch that will most likely find nothing to do is kept to one wave.
  const int64_t most =
      p.holds_unit_grads ? ResidentBlocks(kernel, kThreads, shared_bytes) : INT_MAX;
  return Launch(kernel, {std::min(p.tiles, most), kThreads, shared_bytes}, stream, p);
}

}  // namespace

cudaError_t LaunchKlDiv(const KlDivArgs& args, cudaStream_t stream) {
  return DispatchFloatPair(args.prediction_type, args.target_type, [&]<typename X, typename T>() {
    return args.log_target ? LaunchTyped<X, T, true>(args, stream)
                           : LaunchTyped<X, T, false>(args, stream);
  });
}

}  // namespace jax_ops
