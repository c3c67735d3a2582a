// The means, or their weighted sum, and its gradient, for few models in any order over a few
// megabytes of logits.
//
// A block owns a slice of one batch element. It looks at every model itself, so no launch need come
// before it. A second launch adds up the slices.

#include <bit>

#include "common/dispatch.cuh"
#include "common/divmod.cuh"
#include "ensemble/api.h"
#include "ensemble/sm80/team.cuh"

namespace jax_ops {
namespace ensemble {
namespace {

constexpr int kOwnModels = MostFewModels(4) / MostSmallModels(4), kJoinThreads = 128;

struct Params : StreamEnsembleArgs {
  TeamLayout layout;
  Divisor by_slices, lengths_repeat, offsets_repeat, weights_repeat;
  Divisor by_results;  // Of a batch element.
  int join_lanes_log2;
};

// A model's place in an array that `repeat` batch elements share.
__device__ int64_t EntryOf(const Params& p, const Divisor& repeat, int element, int index) {
  return int64_t{repeat.Divide(element)} * p.models + index;
}

// A thread's models, which lie a block apart: a slice's are mostly neighbours, and so each gets a
// thread of its own. Positions stop at `beyond`, one past the end of the logits.
class OwnModels {
 public:
  struct Model {
    int length, begin, end;
  };

  // Only starts the loads.
  __device__ OwnModels(const Params& p, int element) : p_(p), beyond_(p.length + 1) {
    const auto read = [&](int* values, const Shared& array, const Divisor& repeat) {
      const int32_t* const own =
          static_cast<const int32_t*>(array.data) + EntryOf(p, repeat, element, threadIdx.x);
#pragma unroll
      for (int i = 0, done = 0; i < kOwnModels && done < p.models; ++i, done += blockDim.x) {
        if (done + static_cast<int>(threadIdx.x) < p.models) values[i] = own[done];
      }
    };
    read(lengths_, p.lengths, p.lengths_repeat);
    if (p.offsets.data) read(offsets_, p.offsets, p.offsets_repeat);
  }

  // A barrier must come between this and Next.
  __device__ void CountWarpLogits() const {
    if (p_.offsets.data) return;
#pragma unroll
    for (int i = 0; i < kOwnModels && i * static_cast<int>(blockDim.x) < p_.models; ++i) {
      const int count = __reduce_add_sync(kAllLanes, min(max(lengths_[i], 0), beyond_));
      if (LaneIndex() == 0) WarpCounts()[i * kWarpSize + WarpIndex()] = min(count, beyond_);
    }
  }

  // The whole warp calls this.
  __device__ Model Next() {
    const int length = max(lengths_[0], 0), count = min(length, beyond_);
    unsigned begin = offsets_[0];
    if (!p_.offsets.data) {
      const bool exists = LaneIndex() * kWarpSize < static_cast<int>(blockDim.x);
      const int warp_count = exists ? WarpCounts()[taken_ * kWarpSize + LaneIndex()] : 0;
      begin = reached_ + __reduce_add_sync(kAllLanes, LaneIndex() < WarpIndex() ? warp_count : 0) +
              LaneScan(count) - count;
      reached_ += __reduce_add_sync(kAllLanes, warp_count);
    }
#pragma unroll
    for (int i = 1; i < kOwnModels; ++i)
      lengths_[i - 1] = lengths_[i], offsets_[i - 1] = offsets_[i];
    ++taken_;
    const int first = min(begin, static_cast<unsigned>(beyond_));
    return {length, first, min(first + count, beyond_)};
  }

 private:
  __device__ static int* WarpCounts() {
    __shared__ int counts[kOwnModels * kWarpSize];
    return counts;
  }

  const Params& p_;
  int beyond_, taken_ = 0, reached_ = 0;
  int lengths_[kOwnModels] = {}, offsets_[kOwnModels] = {};
};

template <typename T>
__global__ void __launch_bounds__(MostSmallModels(sizeof(Sum<T>)))
    FewModelsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  const auto [element, slice] = p.by_slices.DivMod(blockIdx.x);
  const S cotangent = p.cotangent.At<S>(element);
  if (p.cotangent.holds_unit_grads && cotangent == 1) return;
  const int length = p.length, origin = slice * p.layout.padded;
  const int size = min(length - origin, p.layout.padded);
  const int64_t base = int64_t{element} * length + origin;
  const BlockTeam<T> team(p.layout, static_cast<const T*>(p.logits) + base, size);
  team.Prefetch();
  OwnModels own(p, element);
  const S* const weights =
      static_cast<const S*>(p.weights.data) + EntryOf(p, p.weights_repeat, element, 0);
  // Only those of the slice's models are read.
  if (const int index = threadIdx.x * (64 / sizeof(S)); p.weights.data && index < p.models)
    ptx::PrefetchToL2(weights + index);
  if (p.means || p.total) team.KeepSigmoids();
  own.CountWarpLogits();
  team.Sync();  // Every sigmoid and count is kept.

  S* const parts = static_cast<S*>(p.slice_sums) + slice;
  S terms = 0;
#pragma unroll 1
  for (int index = threadIdx.x; index - LaneIndex() < p.models; index += blockDim.x) {
    const auto model = own.Next();
    const int begin = max(model.begin - origin, 0), end = min(model.end - origin, size);
    S sum = model.length > 0 && model.end > length ? kNaN<S> : 0;
    PlacedModel<S> placed{};
    if (begin < end && model.end <= length) {
      const S weight = p.weights.data ? weights[index] : 0;
      if (p.means || p.total) sum = team.SumSigmoids(begin, end);
      placed = {begin, end, weight / model.length};
    }
    terms += placed.scale * sum, placed.scale *= cotangent;
    if (p.means && index < p.models) parts[(int64_t{element} * p.models + index) * p.slices] = sum;
    if (p.logits_grad) team.PutModel(index, index < p.models, placed);
  }
  if (p.total) {
    terms = team.Total(terms);
    if (threadIdx.x == 0) parts[int64_t{element} * p.slices] = terms;
  }
  if (p.logits_grad) team.StoreGradient(static_cast<T*>(p.logits_grad) + base, 0, size);
}

// A few lanes finish each mean, or each total.
template <typename S>
__global__ void __launch_bounds__(kJoinThreads) JoinSlicesKernel(const __grid_constant__ Params p) {
  const int lanes = 1 << p.join_lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int64_t last = p.batch * p.by_results.value() - 1;
  const int64_t own = (int64_t{blockIdx.x} * kJoinThreads + threadIdx.x) >> p.join_lanes_log2;
  const int result = min(own, last);
  const auto [element, index] = p.by_results.DivMod(result);
  const int32_t* const lengths = static_cast<const int32_t*>(p.lengths.data);
  const int length = p.means ? lengths[EntryOf(p, p.lengths_repeat, element, index)] : 1;
  const S* const parts = static_cast<const S*>(p.slice_sums) + int64_t{result} * p.slices;
  const S sum = LaneSum(AddStrided(S{0}, parts, lane, p.slices, lanes), lanes);
  if (lane == 0 && own <= last)
    static_cast<S*>(p.means ? p.means : p.total)[result] = sum / max(length, 1);
}

}  // namespace
}  // namespace ensemble

cudaError_t LaunchFewModels(const StreamEnsembleArgs& args, const Queue& queue) {
  using namespace ensemble;
  return DispatchFloat(args.type, [&]<typename T>() {
    Params p{args, BlockTeam<T>::LayOut(CeilDiv(args.length, args.slices), args.models)};
    p.slices = CeilDiv(p.length, p.layout.padded);
    p.by_slices = Divisor(p.slices), p.by_results = Divisor(p.means ? p.models : 1);
    p.lengths_repeat = Divisor(p.lengths.repeat), p.offsets_repeat = Divisor(p.offsets.repeat);
    p.weights_repeat = Divisor(p.weights.repeat);
    p.join_lanes_log2 = std::bit_width<unsigned>(std::min(CeilDiv(p.slices, 4), kWarpSize) - 1);
    const int threads = std::min(std::max(p.layout.padded / kRun, RoundUp(p.models, kWarpSize)),
                                 MostSmallModels(sizeof(Sum<T>)));
    const cudaError_t error =
        Launch("sm80/few_models", FewModelsKernel<T>,
               {p.batch * p.slices, threads, static_cast<size_t>(p.layout.bytes)}, queue, p);
    if (error || !(p.means || p.total)) return error;
    const int64_t lanes = p.batch * p.by_results.value() << p.join_lanes_log2;
    return Launch("sm80/join_slices", JoinSlicesKernel<Sum<T>>,
                  {CeilDiv(lanes, kJoinThreads), kJoinThreads}, queue, p);
  });
}

}  // namespace jax_ops
