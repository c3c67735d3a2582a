// dV = P^T dOut,  dK = scale * dS^T Q, summed over the query heads of each group.
//
// A warp owns 16 keys and streams query rows (mainloop.cuh), so its scores are transposed. For a
// narrow window it reads Q, K, V and dOut once each, and writes dK and dV.

#include "attention/kernels.h"
#include "attention/sm80/mainloop.cuh"
#include "attention/softmax_backward.cuh"

namespace jax_ops::attention {
namespace {

template <typename WarpMma, bool kIsGeneral>
struct KeyValueGradPass : ColumnSlices<WarpMma, WarpMma::kExact ? 64 : 128> {
  using Mma = WarpMma;
  using T = typename Mma::T;
  static constexpr Side kOwn = Side::kKeys;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr int kOwnArrays = 2;
  static constexpr int kChunkGroups = Mma::kExact || Mma::kWidth > 64 || kGeneral ? 1
                                      : Mma::kIsFloat                             ? 2
                                                                                  : 3;
  static constexpr int kMinBlocks = 1;

  typename Mma::OwnRows key, value;
  typename KeyValueGradPass::Sums key_grad, value_grad;

  __device__ static void Prefetch(const Problem& p, const Place& place, char* own) {
    LoadOwn<Mma, kOwn>(p, p.key, place, own);
    LoadOwn<Mma, kOwn>(p, p.value, place, own + Mma::kGroupBytes);
  }

  __device__ void Begin(const Problem& p, const Place& place, const char* own) {
    key.Load(own);
    value.Load(own + Mma::kGroupBytes);
    key_grad.Clear();
    value_grad.Clear();
    this->TakeSlice(p, place);
  }

  template <int kGroups>
  __device__ __forceinline__ void Visit(const MainloopParams& params,
                                        const Chunk<KeyValueGradPass, kGroups>& chunk,
                                        const Mask<kOwn>& mask) {
    const ScoredRows rows{chunk.place.sequence, chunk.place.head, chunk.first, chunk.is_rare};
    Scores s[kGroups], grad[kGroups];
    Mma::template RowProducts<kOwn>(s, key, chunk.ring, chunk.slots);
    Mma::template RowProducts<kOwn>(grad, value, chunk.ring + Slot<Mma>::kSecondArray, chunk.slots);
    chunk.UndoDropout(params.problem, grad);
    const auto statistic = [&](int array, int g, int j, int i) {
      return ColumnScalar(chunk.ring + chunk.slots[g] + array, j, i);
    };
    SoftmaxBackward<Mma::kExact, kOwn, kGeneral>(
        params.problem, params.logits, rows, s, grad, [&] { chunk.Hide(params.problem, mask, s); },
        [&](int g, int j, int i) { return BackwardShift(statistic(Slot<Mma>::kLse, g, j, i)); },
        [&](int g, int j, int i) { return statistic(Slot<Mma>::kDelta, g, j, i); },
        [&] { chunk.AddBias(params, s); });
    chunk.Drop(params.problem, s);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const char* queries = this->Columns(chunk.ring + chunk.slots[g]);
      value_grad.Add(s[g], queries + Slot<Mma>::kSecondArray);
      key_grad.Add(grad[g], queries);
    }
  }

  __device__ void End(const MainloopParams& params, const Place& place) const {
    const Problem& p = params.problem;
    if (p.key_grad.data) {
      const float scale = p.Scale(place.sequence);
      HeadRows<kOwn>(p, p.key_grad, place.sequence, place.head)
          .Store<T>(key_grad, place.first, {scale, scale}, this->first_column);
    }
    if (p.value_grad.data) {
      const float scale = kGeneral ? DropoutScale(p, place.sequence) : 1;
      HeadRows<kOwn>(p, p.value_grad, place.sequence, place.head)
          .Store<T>(value_grad, place.first, {scale, scale}, this->first_column);
    }
  }
};

}  // namespace

cudaError_t LaunchKeyValueGrad(const AttentionArgs& args, const Queue& queue) {
  return DispatchMma(args, [&]<typename Mma, bool kGeneral>() {
    using Pass =
        KeyValueGradPass<typename Mma::template LeanIf<kGeneral && (Mma::kWidth >= 128)>, kGeneral>;
    return LaunchMainloop<Pass>("sm80/key_value_grad", args, queue);
  });
}

}  // namespace jax_ops::attention
