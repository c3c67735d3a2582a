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
static_assert(kChunkSums == kThreads + kRadix + 1 && kLongSegment >= 2 * kChunk);

// The sums of the smallest chunks come first, and those of the largest last.
template <typename S>
__device__ S* ChunkSums(const AnyOrderParams& p, int level) {
  const int before = level == 0 ? 0 : level == 1 ? kThreads : kThreads + kRadix;
  return static_cast<S*>(p.any_order.chunk_sums) +
         (int64_t{p.element()} * kChunkSums + before) * p.CountLargestChunks();
}

template <typename T>
__global__ void __launch_bounds__(kThreads) ChunksKernel(const __grid_constant__ AnyOrderParams p) {
  using S = Sum<T>;
  constexpr int N = kChunk / kRadix, kSteps = 4;
  __shared__ S sums[kThreads];
  if (!p.HasWork<T>()) return;
  bool has_long = p.ignores_order;
  for (int group = threadIdx.x; !p.ignores_order && group < p.groups; group += kThreads)
    has_long |= p.any_order.has_long[int64_t{p.element()} * p.groups + group];
  if (!__syncthreads_or(has_long)) return;

  for (int64_t chunk = p.block(); chunk < p.CountLargestChunks(); chunk += p.element_blocks) {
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

// One lane's share of a segment's sum.
template <typename T>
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
    for (int i = first + lane_; i < last; i += kLoads * lanes_)
      sum += SumStrided<kLoads>(chunks + i, last - i, lanes_);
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
    const Sum<T> whole = LaneSum(SegmentSum<T>(p, shared, lanes).sum, lanes);
    if (LaneIndex() == owner && !is_short) sum = whole;
  }
  return sum;
}

template <typename T, bool kByLane>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 && !kByLane ? 4 : 3)
    ModelsKernel(const __grid_constant__ AnyOrderParams p) {
  using S = Sum<T>;
  if (!p.HasWork<T>()) return;
  const int element = p.element(), teams = kThreads / p.lanes, team = threadIdx.x / p.lanes;
  const bool leads = threadIdx.x == team * p.lanes + 0u;
  int model = p.block() * teams + team;
  int offset = p.OffsetOf(element, model), length = p.LengthOf(element, model);
  double total = 0;
  for (int next; model - team < p.models; model = next) {
    const Segment segment = p.Place<T>(offset, length);
    next = model + p.element_blocks * teams;
    offset = p.OffsetOf(element, next), length = p.LengthOf(element, next);
    const S weight = p.total && segment.length > 0 ? p.weights.At<S>(element, p.models)[model] : 0;
    const S sum = kByLane ? SumByLane<T>(p, segment)
                          : LaneSum(SegmentSum<T>(p, segment, p.lanes).sum, p.lanes);
    const S mean = segment.is_valid ? sum / max(segment.length, 1) : kNaN<S>;
    if (!leads || model >= p.models) continue;
    if (p.means) static_cast<S*>(p.means)[int64_t{element} * p.models + model] = mean;
    total += weight * mean;
  }
  if (!p.total) return;
  total = BlockSum(total);
  if (threadIdx.x == 0) static_cast<S*>(p.any_order.terms)[blockIdx.x] = total;
}

}  // namespace

cudaError_t LaunchAnyOrderSums(Params& given, const Queue& queue) {
  AnyOrderParams p{given};
  // Two vectors each, of a segment of the mean length.
  p.lanes = std::bit_ceil<unsigned>(
      std::clamp<int64_t>(p.length * SizeOf(p.type) / 32 / p.models, 1, kWarpSize));
  return DispatchFloat(p.type, [&]<typename T>() {
    cudaError_t error = p.LaunchWave("sm80/chunks", ChunksKernel<T>, p.CountLargestChunks(), queue);
    if (error) return error;
    error = p.LaunchWave("sm80/any_order_sums",
                         p.lanes == 1 ? ModelsKernel<T, true> : ModelsKernel<T, false>,
                         std::min(CeilDiv(p.models, kThreads / p.lanes), kMostTerms), queue);
    given.element_blocks = p.element_blocks;
    return error;
  });
}

}  // namespace jax_ops::ensemble
