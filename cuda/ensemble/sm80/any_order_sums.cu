// The means of many segments in any order, or the terms of their weighted sum.
//
// A team of lanes owns a model, and reads its logits. If any segment may be long, a first kernel
// sums aligned chunks of three sizes, so that no segment costs more than its two ends and a few
// chunks.

#include <bit>

#include "common/dispatch.cuh"
#include "ensemble/sm80/any_order.cuh"
#include "ensemble/sm80/total.cuh"

namespace jax_ops::ensemble {
namespace {

constexpr int kRadix = 16, kChunk = kLargestChunk / kRadix / kRadix;
constexpr int kOwnModels = 4, kShortest = 4;  // See ShortModelsKernel.
// The chunks of fewer cost no more than finding out whether they are needed.
constexpr int kLeastSparedLogits = 1 << 22;
static_assert(kChunkSums == kThreads + kRadix + 1 && kLongSegment >= 2 * kChunk);

// The sums of the smallest chunks come first, and those of the largest last.
template <typename S>
__device__ S* ChunkSums(const AnyOrderParams& p, int level) {
  const int before = level == 0 ? 0 : level == 1 ? kThreads : kThreads + kRadix;
  return static_cast<S*>(p.any_order.chunk_sums) +
         (int64_t{p.element()} * kChunkSums + before) * p.CountLargestChunks();
}

// Marks the regions that long segments meet, where no plan of tiles has.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    FindLongKernel(const __grid_constant__ AnyOrderParams p) {
  __shared__ unsigned all;
  const int element = blockIdx.x / p.groups;
  const int first = blockIdx.x % p.groups * p.group_size + threadIdx.x * kModelsPerThread;
  if (threadIdx.x == 0) all = 0;
  __syncthreads();  // It is cleared.
#pragma unroll 1
  for (int done = 0; done < p.group_size; done += kModelsAtOnce) {
    if (!HasLong(Adjacent(p, element, first + done, 0).lengths)) continue;
    const Placed models(p, element, first + done, p.Skew<T>(element));
    unsigned regions = 0;
#pragma unroll
    for (int i = 0; i < kModelsPerThread; ++i) {
      const auto region = [&](int index) {
        return min((models.skew + max(models.offsets[i], 0) + index) >> p.region_log2, int64_t{31});
      };
      if (models.lengths[i] > kLongSegment)
        regions |= (2u << region(models.lengths[i])) - (1u << region(0));
    }
    atomicOr(&all, regions);
  }
  __syncthreads();  // Every region is marked.
  if (threadIdx.x == 0) p.any_order.long_regions[blockIdx.x] = all;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) ChunksKernel(const __grid_constant__ AnyOrderParams p) {
  using S = Sum<T>;
  constexpr int N = kChunk / kRadix, kSteps = 4;
  __shared__ S sums[kThreads];
  if (!p.HasWork<T>()) return;
  const uint32_t* const marks = p.any_order.long_regions;
  unsigned regions = marks ? 0 : ~0u;
#pragma unroll 4
  for (int group = threadIdx.x; marks && group < p.groups; group += kThreads)
    regions |= marks[int64_t{p.element()} * p.groups + group];
  if (!__syncthreads_or(regions != 0)) return;

  for (int64_t chunk = p.block(); chunk < p.CountLargestChunks(); chunk += p.element_blocks) {
    if (!__syncthreads_or(regions >> (chunk * kLargestChunk >> p.region_log2) & 1)) continue;
    const T* const logits = static_cast<const T*>(p.logits) + p.IndexOf<T>(chunk * kLargestChunk);
    const Span<N> span = p.SpanFrom<T, N>(chunk * kLargestChunk, kLargestChunk);
#pragma unroll 1
    for (int first = threadIdx.x; first < kRadix * kThreads; first += kSteps * kThreads) {
      Vector<T, N> x[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        x[step] = span.Load(logits, (first + step * kThreads) * N, -kInfinity<S>);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        S sum = 0;
#pragma unroll
        for (int i = 0; i < N; i += 2)
          sum += Sigmoid<S>::ValueOf(x[step][i]) + Sigmoid<S>::ValueOf(x[step][i + 1]);
        sum = LaneSum(sum, kRadix);
        if (first % kRadix == 0) sums[(first + step * kThreads) / kRadix] = sum;
      }
    }
    __syncthreads();  // The smallest chunks are summed.
    const S small = sums[threadIdx.x], middle = LaneSum(small, kRadix);
    const S large = BlockSum(small);  // Its barriers also protect `sums`.
    ChunkSums<S>(p, 0)[chunk * kThreads + threadIdx.x] = small;
    if (threadIdx.x % kRadix == 0)
      ChunkSums<S>(p, 1)[chunk * kRadix + threadIdx.x / kRadix] = middle;
    if (threadIdx.x == 0) ChunkSums<S>(p, 2)[chunk] = large;
  }
}

// One lane's share of a segment's sum, with kLoads vectors in flight.
template <typename T, int kLoads>
class SegmentSum {
 public:
  using S = Sum<T>;
  static constexpr int N = kVectorSize<T>;

  __device__ SegmentSum(const AnyOrderParams& p, Segment segment, int lanes)
      : p_(p), lanes_(lanes), lane_(threadIdx.x & (lanes - 1)) {
    if (segment.length <= kLongSegment) {
      if (segment.length > 0) AddLogits(segment.begin, segment.length);
      return;
    }
    const int64_t end = segment.begin + segment.length;
    int first = CeilDiv(segment.begin, kChunk), last = end / kChunk;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      AddLogits(side ? int64_t{last} * kChunk : segment.begin,
                (side ? end : -segment.begin) & (kChunk - 1));
    }
#pragma unroll 1
    for (int level = 0; level < 3; ++level) {
      const int inner_first = level == 2 ? last : min(RoundUp(first, kRadix), last);
      const int inner_last = max(last / kRadix * kRadix, inner_first);
      AddChunks(level, first, inner_first), AddChunks(level, inner_last, last);
      first = inner_first / kRadix, last = inner_last / kRadix;
    }
  }

  double sum = 0;

 private:
  __device__ void AddLogits(int64_t begin, int count) {
    const int from = begin & (N - 1), to = from + count;
    const T* const logits = static_cast<const T*>(p_.logits) + p_.IndexOf<T>(begin - from);
    const Span<N> span = p_.SpanFrom<T, N>(begin - from, 2 * kLongSegment);
#pragma unroll 1
    for (int first = lane_ * N; first < to; first += kLoads * lanes_ * N) {
      Vector<T> x[kLoads];
#pragma unroll
      for (int load = 0, index = first; load < kLoads; ++load, index += lanes_ * N) {
        if (index < to) x[load] = span.Load(logits, index);
      }
      S parts[N] = {};
#pragma unroll
      for (int load = 0, index = first; load < kLoads; ++load, index += lanes_ * N) {
        if (index >= to) break;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const bool is_inside = static_cast<unsigned>(index + i - from) < count + 0u;
          parts[i] += is_inside ? Sigmoid<S>::ValueOf(x[load][i]) : 0;
        }
      }
      sum += SumStrided<N>(parts, N, 1);
    }
  }

  __device__ void AddChunks(int level, int first, int last) {
    const S* const chunks = ChunkSums<S>(p_, level);
#pragma unroll 1
    for (int i = first + lane_; i < last; i += kRadix / 2 * lanes_)
      sum += SumStrided<kRadix / 2>(chunks + i, last - i, lanes_);
  }

  const AnyOrderParams& p_;
  int lanes_, lane_;
};

// Of a few logits, by one thread.
template <typename T>
__device__ Sum<T> SumFew(const AnyOrderParams& p, Segment segment) {
  using S = Sum<T>;
  const T* const logits = static_cast<const T*>(p.logits) + p.IndexOf<T>(segment.begin);
  S sum = 0;
#pragma unroll 1
  for (int first = 0; first < segment.length; first += 4) {
    T x[4];
    S values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = logits[min(first + i, segment.length - 1)];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = first + i < segment.length ? Sigmoid<S>::ValueOf(static_cast<S>(x[i])) : 0;
    sum += SumStrided<4>(values, 4, 1);
  }
  return sum;
}

// The sum of each lane's own segment. The whole warp calls this.
template <typename T>
__device__ Sum<T> SumByLane(const AnyOrderParams& p, Segment segment) {
  const bool is_short = segment.length <= kWarpSize;
  Sum<T> sum = is_short ? SumFew<T>(p, segment) : 0;
  unsigned rest = __ballot_sync(kAllLanes, !is_short);
  // The whole warp takes a rare long one, which would otherwise hold it up.
  const bool is_rare = __popc(rest) <= 4;
  const int lanes = is_rare ? kWarpSize : 1;
#pragma unroll 1
  for (; rest; rest &= is_rare ? rest - 1 : 0) {
    const int owner = is_rare ? __ffs(rest) - 1 : LaneIndex();
    const Segment shared{__shfl_sync(kAllLanes, segment.begin, owner),
                         __shfl_sync(kAllLanes, is_short ? 0 : segment.length, owner)};
    const Sum<T> whole = LaneSum(SegmentSum<T, 2>(p, shared, lanes).sum, lanes);
    if (LaneIndex() == owner && !is_short) sum = whole;
  }
  return sum;
}

// The models of a block's batch element, from their operands to their results.
template <typename T>
class Models {
 public:
  using S = Sum<T>;
  struct Model {
    int offset, length;
    S weight;
  };

  __device__ explicit Models(const AnyOrderParams& p)
      : p_(p),
        offsets_(p.offsets.At<int32_t>(p.element(), p.models)),
        lengths_(p.lengths.At<int32_t>(p.element(), p.models)),
        weights_(p.weights.At<S>(p.element(), p.models)) {}

  __device__ bool Has(unsigned index) const { return index < static_cast<unsigned>(p_.models); }

  __device__ Model Read(unsigned index) const {
    if (!Has(index)) return {};
    return {offsets_[index], lengths_[index], p_.total ? weights_[index] : 0};
  }

  __device__ Segment Place(const Model& model) const {
    return p_.Place<T>(model.offset, model.length);
  }

  // Stores its mean if that is wanted, and returns its term of the total.
  __device__ S Finish(unsigned index, const Model& model, S sum) const {
    const S mean = model.length <= 0 ? 0 : Place(model).is_valid ? sum / model.length : kNaN<S>;
    if (p_.means && Has(index))
      static_cast<S*>(p_.means)[int64_t{p_.element()} * p_.models + index] = mean;
    return model.length > 0 ? model.weight * mean : 0;
  }

  // The whole block calls this.
  __device__ void StoreTerms(double terms) const {
    if (!p_.total) return;
    terms = BlockSum(terms);
    if (threadIdx.x == 0) static_cast<S*>(p_.any_order.terms)[blockIdx.x] = terms;
  }

 private:
  const AnyOrderParams& p_;
  const int32_t *offsets_, *lengths_;
  const S* weights_;
};

// A lane has several models at once, with the logits of the shortest all in flight. Its models lie
// far apart, so that a stretch of longer ones is spread over the blocks.
template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    ShortModelsKernel(const __grid_constant__ AnyOrderParams p) {
  using S = Sum<T>;
  if (!p.HasWork<T>()) return;
  const Models<T> models(p);
  const T* const logits = static_cast<const T*>(p.logits) + p.element() * p.length;
  const unsigned stride = p.element_blocks * kThreads;
  double total = 0;
  for (unsigned first = p.block() * kThreads + threadIdx.x; models.Has(first - threadIdx.x);
       first += kOwnModels * stride) {
    typename Models<T>::Model own[kOwnModels];
#pragma unroll
    for (int i = 0; i < kOwnModels; ++i) own[i] = models.Read(first + i * stride);
    T x[kOwnModels][kShortest];
    unsigned longer = 0;  // A bit for each model.
#pragma unroll
    for (int i = 0; i < kOwnModels; ++i) {
      const int length = models.Place(own[i]).length;
      longer |= (length > kShortest) << i;
#pragma unroll
      for (int j = 0; j < kShortest; ++j)
        x[i][j] = j < length ? logits[int64_t{own[i].offset} + j] : T(-kInfinity<S>);
    }
    S terms = 0;
#pragma unroll
    for (int i = 0; i < kOwnModels; ++i) {
      S sum = 0;
#pragma unroll
      for (const T logit : x[i]) sum += Sigmoid<S>::ValueOf(static_cast<S>(logit));
      if (!(longer >> i & 1)) terms += models.Finish(first + i * stride, own[i], sum);
    }
#pragma unroll 1
    for (; __any_sync(kAllLanes, longer); longer &= longer - 1) {
      const unsigned index = longer ? first + (__ffs(longer) - 1) * stride : p.models;
      const auto model = models.Read(index);
      terms += models.Finish(index, model, SumByLane<T>(p, models.Place(model)));
    }
    total += terms;
  }
  models.StoreTerms(total);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    ModelsKernel(const __grid_constant__ AnyOrderParams p) {
  if (!p.HasWork<T>()) return;
  const Models<T> models(p);
  const unsigned teams = kThreads / p.lanes, team = threadIdx.x / p.lanes;
  const unsigned stride = p.element_blocks * teams;
  unsigned index = p.block() * teams + team;
  double total = 0;
  for (auto next = models.Read(index); models.Has(index - team); index += stride) {
    const auto model = next;
    next = models.Read(index + stride);
    const Sum<T> sum = LaneSum(SegmentSum<T, kLoads>(p, models.Place(model), p.lanes).sum, p.lanes);
    if (threadIdx.x == team * p.lanes) total += models.Finish(index, model, sum);
  }
  models.StoreTerms(total);
}

}  // namespace

cudaError_t LaunchAnyOrderSums(Params& given, const Queue& queue) {
  AnyOrderParams p{given};
  p.region_log2 = std::bit_width<uint64_t>((p.CountLargestChunks() - 1) / 32 * kLargestChunk |
                                           (kLargestChunk - 1));
  // Two vectors each, of a segment of the mean length.
  p.lanes = std::bit_ceil<unsigned>(
      std::clamp<int64_t>(p.length * SizeOf(p.type) / 32 / p.models, 1, kWarpSize));
  if (p.ignores_order && p.batch * p.length < kLeastSparedLogits)
    p.any_order.long_regions = nullptr;
  return DispatchFloat(p.type, [&]<typename T>() {
    cudaError_t error = cudaSuccess;
    if (p.ignores_order && p.any_order.long_regions)
      error = Launch("sm80/find_long", FindLongKernel<T>, {p.batch * p.groups, kThreads}, queue, p);
    if (!error) error = p.LaunchWave("sm80/chunks", ChunksKernel<T>, p.CountLargestChunks(), queue);
    if (error) return error;
    const bool is_short = p.lanes == 1;
    const int at_once = is_short ? kThreads * kOwnModels : kThreads / p.lanes;
    error = p.LaunchWave("sm80/any_order_sums", is_short ? ShortModelsKernel<T> : ModelsKernel<T>,
                         std::min(CeilDiv(p.models, at_once), kMostTerms), queue);
    given.element_blocks = p.element_blocks;
    return error;
  });
}

}  // namespace jax_ops::ensemble
