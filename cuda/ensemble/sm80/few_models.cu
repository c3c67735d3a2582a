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

constexpr int kJoinThreads = 128;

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

template <typename S>
struct Model {
  int length = 0, offset = 0;
  S weight = 0;

  __device__ Model(const Params& p, int element, int index) {
    if (index >= p.models) return;
    const auto read = [&]<typename V>(V& value, const Shared& array, const Divisor& repeat) {
      const int64_t at = EntryOf(p, repeat, element, index);
      if (array.data) value = static_cast<const V*>(array.data)[at];
    };
    read(length, p.lengths, p.lengths_repeat), read(offset, p.offsets, p.offsets_repeat);
    read(weight, p.weights, p.weights_repeat);
  }

  __device__ static void Prefetch(const Params& p, int element, int index) {
    if (index >= p.models) return;
    const auto fetch = [&](size_t size, const Shared& array, const Divisor& repeat) {
      const int64_t at = EntryOf(p, repeat, element, index);
      if (array.data) ptx::PrefetchToL2(static_cast<const char*>(array.data) + at * size);
    };
    fetch(4, p.lengths, p.lengths_repeat), fetch(4, p.offsets, p.offsets_repeat);
    fetch(sizeof(S), p.weights, p.weights_repeat);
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
  Model<S> next(p, element, threadIdx.x);
  team.Prefetch();
  Model<S>::Prefetch(p, element, blockDim.x + threadIdx.x * 8);  // Those of the later rounds.
  if (p.means || p.total) team.KeepSigmoids();
  team.Sync();  // Every sigmoid is kept.

  S* const parts = static_cast<S*>(p.slice_sums) + slice;
  S terms = 0;
  int64_t reached = 0;
#pragma unroll 1
  for (int done = 0; done < p.models; done += blockDim.x) {
    const int index = done + threadIdx.x;
    const Model<S> model = next;
    next = Model<S>(p, element, index + blockDim.x);
    const int count = max(model.length, 0);
    int64_t offset = model.offset;
    if (!p.offsets.data) {
      const Scan<int64_t> scan = BlockScan<kWarpSize>(int64_t{count});
      offset = reached + scan.before, reached += scan.total;
    }
    const bool is_valid = count == 0 || (offset >= 0 && offset + count <= length);
    const auto place = [&](int position) { return min(max(position - origin, 0), size); };
    const bool has_logits = is_valid && count > 0;
    const int begin = has_logits ? place(offset) : 0, end = has_logits ? place(offset + count) : 0;
    S share = 0, sum = is_valid ? 0 : kNaN<S>;
    if (begin < end) {
      share = model.weight / count;
      if (p.means || p.total) sum = team.SumSigmoids(begin, end);
    }
    if (p.logits_grad) team.PutModel(index, index < p.models, begin, end, cotangent * share);
    if (p.means && index < p.models) parts[(int64_t{element} * p.models + index) * p.slices] = sum;
    terms += share * sum;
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
  const int length = p.means ? Model<S>(p, element, index).length : 1;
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
