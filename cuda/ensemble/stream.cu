// mean[m] = sum(sigmoid(segment m)) / length[m], and in the same pass the gradient of the means'
// weighted sum, for segments that follow one another.
//
// A block owns 16 KB of logits, whatever the lengths, so the time does not depend on how they
// fall. It reads them once and writes their gradient once. A last kernel finishes the models that
// span tiles.

#include "common/dispatch.cuh"
#include "common/prefetch.cuh"
#include "ensemble/tile_plan.cuh"

namespace jax_ops {
namespace ensemble {
namespace {

constexpr int kLoads = kEnsembleTileBytes / 16 / kThreads;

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

// One tile, as one thread sees it. Indices count from the tile's start.
template <typename T>
class TileWork {
 public:
  using S = Sum<T>;
  static constexpr int N = kVectorSize<T>, kSize = kTileSize<T>;

  __device__ TileWork(const Params& p, int64_t element, int64_t tile)
      : p_(p), element_(element), record_(element * p.tiles + tile), origin_(tile * kSize) {
    const int skew = p.Skew<T>(element);
    limit_ = skew + p.length - origin_;
    base_ = element * p.length - skew + origin_;
    span_ = {tile == 0 ? skew : 0, static_cast<int>(min(limit_, int64_t{kSize})), p.aligned};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      logits_[load] = span_.Load(static_cast<const T*>(p.logits) + base_, IndexOf(load));
    }
    // A block that is summing has no loads in flight, so it asks for a later block's tile.
    const int64_t ahead = base_ + p.lookahead;
    PrefetchBlock(static_cast<const T*>(p.logits) + ahead,
                  min(int64_t{kSize}, p.batch * p.length - ahead));
  }

  __device__ void Run() {
    const TileStart start = p_.tile_starts[record_];
    const int64_t begin = start.position - origin_;
    if (start.length > 0 && begin + start.length >= span_.end) return RunOneModel(start, begin);
    const int64_t covered = p_.tile_starts[(element_ + 1) * p_.tiles - 1].position - origin_;
    RunManyModels(start, begin, min(max(covered, int64_t{span_.begin}), int64_t{span_.end}));
  }

 private:
  __device__ static int IndexOf(int load) { return (load * kThreads + threadIdx.x) * N; }

  // What the slope of each of a model's sigmoids is multiplied by.
  __device__ S ScaleOf(int model, int64_t begin, int length) const {
    if (length == 0 || begin + length > limit_) return 0;
    return p_.Cotangent<S>(element_) * p_.weights.At<S>(element_, p_.models)[model] / length;
  }

  // Takes the sum of the part of a model that lies in this tile.
  __device__ void Deliver(int model, int64_t begin, int length, S sum) const {
    if (length == 0 || begin + length > limit_) return;
    S* const mean = static_cast<S*>(p_.means) + element_ * p_.models + model;
    if (begin < 0) {
      static_cast<S*>(p_.tile_heads)[record_] = sum;
    } else {
      *mean = begin + length <= kSize ? sum / length : sum;
    }
  }

  __device__ void RunOneModel(const TileStart& start, int64_t begin) const {
    const S scale = p_.logits_grad ? ScaleOf(start.model, begin, start.length) : 0;
    S sum = 0;
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int index = IndexOf(load);
      S values[N], slopes[N], vector_sum = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Sigmoid<S> sigmoid(logits_[load][i]);
        values[i] = sigmoid.value, slopes[i] = sigmoid.slope;
      }
      if (span_.begin > 0 || span_.end < kSize) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = span_.Holds(index + i) ? values[i] : 0;
      }
#pragma unroll
      for (const S value : values) vector_sum += value;
      sum += vector_sum;
      if (!p_.logits_grad) continue;
#pragma unroll
      for (S& slope : slopes) slope = scale == 0 ? 0 : scale * slope;
      span_.Store(static_cast<T*>(p_.logits_grad) + base_, index, slopes);
    }
    if (!p_.means) return;
    sum = BlockSum(sum);
    if (threadIdx.x == 0) Deliver(start.model, begin, start.length, sum);
  }

  // Takes the models a block's worth at a time, until they reach `covered`.
  __device__ void RunManyModels(const TileStart& start, int64_t first_begin, int covered) const {
    __shared__ RangeSums<T> range_sums;
    __shared__ int ends[kThreads];
    __shared__ S scales[kThreads];
    int length = p_.LengthOf(element_, start.model + threadIdx.x);
    if (p_.means) {
      __syncthreads();  // The last tile's sums have been read.
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        S values[N];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = Sigmoid<S>(logits_[load][i]).value;
        range_sums.Put(IndexOf(load) / N, values);
      }
    }

    int reached = span_.begin;
    for (int model = start.model + threadIdx.x; reached < covered;) {
      const bool is_first = model == start.model;
      const int share = is_first ? first_begin + length - reached : min(length, kSize);
      // Its barriers also publish range_sums, and protect the last ends and scales.
      const Scan<int> scan = BlockScan(share);
      const int from = reached + scan.before, to = min(from + share, span_.end);
      const int64_t begin = is_first ? first_begin : from;
      if (p_.means && from < to) Deliver(model, begin, length, range_sums.Of(from, to));
      const Span<N> part{reached, min(reached + scan.total, span_.end), p_.aligned};
      if (p_.logits_grad) {
        ends[threadIdx.x] = from + share;
        scales[threadIdx.x] = from < to ? ScaleOf(model, begin, length) : 0;
        __syncthreads();  // Every end and scale is written.
        StoreGradient(part, ends, scales);
      }
      reached = part.end;
      if (reached < covered) length = p_.LengthOf(element_, model += kThreads);
    }

    if (!p_.logits_grad || reached >= span_.end) return;
    const S zeros[N] = {};
    for (int load = 0; load < kLoads; ++load) {
      Span<N>{reached, span_.end, p_.aligned}.Store(static_cast<T*>(p_.logits_grad) + base_,
                                                    IndexOf(load), zeros);
    }
  }

  __device__ void StoreGradient(const Span<N>& part, const int* ends, const S* scales) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int index = IndexOf(load);
      if (index + N <= part.begin || index >= part.end) continue;
      int model = 0;
#pragma unroll
      for (int step = kThreads / 2; step > 0; step /= 2)
        model += ends[model + step - 1] <= index ? step : 0;
      int end = ends[model];
      S gradient[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        while (end <= index + i && model < kThreads - 1) end = ends[++model];
        gradient[i] = scales[model] == 0 ? 0 : scales[model] * Sigmoid<S>(logits_[load][i]).slope;
      }
      part.Store(static_cast<T*>(p_.logits_grad) + base_, index, gradient);
    }
  }

  const Params& p_;
  int64_t element_, record_, origin_, base_;
  int64_t limit_;  // Where the batch element's logits end.
  Span<N> span_;
  Vector<T> logits_[kLoads];
};

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 2)
    TilesKernel(const __grid_constant__ Params p) {
  if (p.cotangent.repeat == p.batch && p.IsDone<Sum<T>>(0)) return;
  const int64_t tiles = p.tiles - 1;
  for (int64_t index = blockIdx.x; index < p.batch * tiles; index += gridDim.x) {
    const int64_t element = index / tiles;
    if (!p.IsDone<Sum<T>>(element)) TileWork<T>(p, element, index - element * tiles).Run();
  }
}

// A thread looks at each tile. If a model enters it from the tile before, where it began, that
// model is finished here: by the thread if it also ends here, and otherwise by the whole warp.
template <typename T>
__global__ void __launch_bounds__(kThreads) SpanningModelsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  const int64_t record = int64_t{blockIdx.x} * kThreads + threadIdx.x, element = record / p.tiles;
  const int64_t origin = (record - element * p.tiles) * kTileSize<T>;
  const TileStart start = element < p.batch ? p.tile_starts[record] : TileStart{};
  const int64_t end = start.position + start.length;
  const bool enters = start.length > 0 && origin - kTileSize<T> <= start.position &&
                      start.position < origin && end <= p.Skew<T>(element) + p.length;
  const int tiles = enters ? CeilDiv(end - origin, kTileSize<T>) : 0;
  const S* const heads = static_cast<const S*>(p.tile_heads) + record;

  double sum = 0;
  const bool is_short = tiles <= 8;
#pragma unroll
  for (int tile = 0; tile < 8; ++tile) sum += is_short && tile < tiles ? heads[tile] : 0;
  for (unsigned owners = __ballot_sync(kAllLanes, !is_short); owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1, count = __shfl_sync(kAllLanes, tiles, owner);
    double shared_sum = 0;
    for (int first = LaneIndex(); first < count; first += 32 * kWarpSize) {
      S parts[32];
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        parts[i] =
            first + i * kWarpSize < count ? heads[owner - LaneIndex() + first + i * kWarpSize] : 0;
      }
      S sum_of_parts = 0;
#pragma unroll
      for (const S part : parts) sum_of_parts += part;
      shared_sum += sum_of_parts;
    }
    shared_sum = LaneSum(shared_sum);
    if (LaneIndex() == owner) sum = shared_sum;
  }
  if (!enters) return;
  S& mean = static_cast<S*>(p.means)[element * p.models + start.model];
  mean = static_cast<S>(mean + sum) / start.length;
}

}  // namespace
}  // namespace ensemble

cudaError_t LaunchStreamEnsemble(const StreamEnsembleArgs& args, cudaStream_t stream) {
  using namespace ensemble;
  Params p{args};
  p.aligned = AreAligned(16, p.logits, p.logits_grad);
  return DispatchFloat(p.type, [&]<typename T>() {
    p.lookahead = int64_t{kTileSize<T>} * 4 * CurrentDevice().multiprocessors;
    if (const cudaError_t error = LaunchTilePlan<T>(p, stream)) return error;
    // A launch that will most likely find nothing to do is kept to one wave.
    const int64_t most = p.holds_unit_grad ? ResidentBlocks(TilesKernel<T>, kThreads) : INT_MAX;
    const cudaError_t error =
        Launch(TilesKernel<T>, {std::min(p.batch * (p.tiles - 1), most), kThreads}, stream, p);
    if (error || !p.means) return error;
    return Launch(SpanningModelsKernel<T>, {CeilDiv(p.batch * p.tiles, kThreads), kThreads}, stream,
                  p);
  });
}

}  // namespace jax_ops
