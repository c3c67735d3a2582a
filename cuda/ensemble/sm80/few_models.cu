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

// The models that one thread places, from `first` on.
template <typename S>
struct OwnModels {
  int lengths[kOwnModels] = {}, offsets[kOwnModels] = {};
  S weights[kOwnModels] = {};

  __device__ OwnModels(const Params& p, int element, int first) {
    if (first >= p.models) return;
    const auto read = [&]<typename V>(V* values, const Shared& array, const Divisor& repeat) {
      if (!array.data) return;
      const V* const own = static_cast<const V*>(array.data) + EntryOf(p, repeat, element, first);
#pragma unroll
      for (int i = 0; i < kOwnModels; ++i) {
        if (i < p.models - first) values[i] = own[i];
      }
    };
    read(lengths, p.lengths, p.lengths_repeat), read(offsets, p.offsets, p.offsets_repeat);
    read(weights, p.weights, p.weights_repeat);
  }

  __device__ int64_t CountLogits() const {
    int64_t count = 0;
#pragma unroll
    for (const int length : lengths) count += max(length, 0);
    return count;
  }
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
  const int first = threadIdx.x * kOwnModels;
  const OwnModels<S> own(p, element, first);
  team.Prefetch();
  if (p.means || p.total) team.KeepSigmoids();

  S* const parts = static_cast<S*>(p.slice_sums) + slice;
  const auto put_part = [&](int index, S sum) {
    if (p.means) parts[(int64_t{element} * p.models + index) * p.slices] = sum;
  };
  S terms = 0;
  const unsigned beyond = length + 1u;
  unsigned offset =
      p.offsets.data ? 0 : min(BlockScan<kWarpSize>(own.CountLogits()).before, int64_t{beyond});
#pragma unroll
  for (int i = 0; i < kOwnModels && first + i < p.models; ++i) {
    const unsigned count = max(own.lengths[i], 0);
    if (p.offsets.data) offset = min(static_cast<unsigned>(own.offsets[i]), beyond);
    const unsigned next = min(offset + count, beyond);
    const auto place = [&](int position) { return min(max(position - origin, 0), size); };
    const int begin = place(offset), end = next < beyond ? place(next) : begin;
    const S sum = count > 0 && next == beyond ? kNaN<S> : 0;
    S share = 0;
    if (begin < end) share = own.weights[i] / count;
    if (begin == end) put_part(first + i, sum);
    team.KeepModel(first + i, {begin, end, share});
    terms += sum, offset = next;
  }
  team.Sync();  // Every sigmoid and model is kept.

  // The slice's models are mostly neighbours, so here each gets a thread of its own.
#pragma unroll 1
  for (int index = threadIdx.x; index - LaneIndex() < p.models; index += blockDim.x) {
    const auto [begin, end, share] = index < p.models ? team.ModelAt(index) : PlacedModel<S>{};
    if (begin < end && (p.means || p.total)) {
      const S sum = team.SumSigmoids(begin, end);
      put_part(index, sum), terms += share * sum;
    }
    if (p.logits_grad) team.PutModel(index, index < p.models, {begin, end, cotangent * share});
  }
  if (p.total) {
    terms = team.Total(terms);
    if (threadIdx.x == 0) parts[int64_t{element} * p.slices] = terms;
  }
  if (p.logits_grad) team.StoreGradient(static_cast<T*>(p.logits_grad) + base);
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
