// delta = sum(out * dOut) - dLse,  dS = P * (dOut V^T - delta),  dQ = scale * dS K.
//
// A warp owns 16 query rows and streams keys and values (mainloop.cuh). For a narrow window it
// reads Q, K, V, out and dOut once each, and writes dQ.

#include "attention/kernels.h"
#include "attention/sm80/mainloop.cuh"
#include "attention/softmax_backward.cuh"

namespace jax_ops::attention {
namespace {

template <typename WarpMma, bool kIsGeneral>
struct QueryGradPass : ColumnSlices<WarpMma, WarpMma::kExact                    ? 64
                                             : sizeof(typename WarpMma::T) == 4 ? 128
                                                                                : 256> {
  using Mma = WarpMma;
  using T = typename Mma::T;
  static constexpr Side kOwn = Side::kQueries;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr int kOwnArrays = 2;
  static constexpr int kChunkGroups = Mma::kExact || Mma::kWidth > 64 || kGeneral ? 1
                                      : Mma::kIsFloat                             ? 2
                                                                                  : 3;
  static constexpr int kMinBlocks = 1;

  typename Mma::OwnRows query, out_grad;
  typename QueryGradPass::Sums query_grad;
  float shift[2], delta[2];

  __device__ static bool Runs(const Problem& p, QueryPass pass) {
    return (Mma::kIsFloat ? QueryPass::kWhole : p.query_pass) == pass;
  }

  __device__ static void Prefetch(const Problem& p, const Place& place, char* own) {
    LoadOwn<Mma, kOwn>(p, p.query, place, own);
    LoadOwn<Mma, kOwn>(p, p.out_grad, place, own + Mma::kGroupBytes);
    // Begin reads these straight from global memory, since shared memory has no room for them.
    const int row = place.first + LaneIndex() / 2;
    const HeadRows<kOwn> out(p, p.out, place.sequence, place.head);
    for (int byte = LaneIndex() % 2 * 64; byte < out.Bytes(row); byte += 128) {
      ptx::PrefetchToL2(out.Row(row) + byte);
    }
    if (row < p.rows())
      ptx::PrefetchToL2(p.lse + p.FirstStatistic(place.sequence, place.head) + row);
  }

  // This lane's share of each row's sum of out * out_grad.
  __device__ void AddOutDots(const Problem& p, const Place& place, const char* own) {
    constexpr int kPieces = Mma::kDataBytes / 64;
    const HeadRows<kOwn> out(p, p.out, place.sequence, place.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int local = LaneIndex() / 4 + 8 * half, row = place.first + local;
      const char* const grads = own + Mma::kGroupBytes + local * Mma::kRowBytes;
      const int bytes = p.aligned ? out.Bytes(row) : 0;
#pragma unroll 1
      for (int byte = bytes + LaneIndex() % 4 * sizeof(T); byte < out.Bytes(row);
           byte += 4 * sizeof(T))
        delta[half] +=
            static_cast<float>(out.Element<T>(row, byte)) * Vector<T, 1>::Load(grads + byte)[0];
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int byte = piece * 64 + LaneIndex() % 4 * 16;
        const auto o = byte < bytes ? Vector<T>::Load(out.Row(row) + byte) : Vector<T>{};
        const auto g = Vector<T>::Load(grads + byte);
#pragma unroll
        for (int i = 0; i < kVectorSize<T>; ++i) delta[half] += o[i] * g[i];
      }
    }
  }

  // Joins the lanes' shares of delta, and writes it.
  __device__ void FinishDelta(const Problem& p, const Place& place) {
    const int64_t statistics = p.FirstStatistic(place.sequence, place.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place.Index(half);
      delta[half] = LaneSum(delta[half], 4);
      if (p.lse_grad && row < p.rows()) delta[half] -= p.lse_grad[statistics + row];
      if (row < p.rows() && LaneIndex() % 4 == 0 && place.slice == 0)
        p.delta[statistics + row] = delta[half];
    }
  }

  __device__ void Begin(const Problem& p, const Place& place, const char* own) {
    this->TakeSlice(p, place);
    const int64_t statistics = p.FirstStatistic(place.sequence, place.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place.Index(half);
      shift[half] = row < p.rows() ? BackwardShift(p.lse[statistics + row]) : 0;
      delta[half] =
          row < p.rows() && Runs(p, QueryPass::kGradientOnly) ? p.delta[statistics + row] : 0;
    }
    if (Runs(p, QueryPass::kWhole)) AddOutDots(p, place, own), FinishDelta(p, place);
    query.Load(own);
    out_grad.Load(own + Mma::kGroupBytes);
    query_grad.Clear();
  }

  __device__ bool IsRare(const Problem& p) const {
    return !Runs(p, QueryPass::kWhole) || AnyIsLarge(shift);
  }

  template <int kGroups>
  __device__ __forceinline__ void Visit(const MainloopParams& params,
                                        const Chunk<QueryGradPass, kGroups>& chunk,
                                        const Mask<kOwn>& mask) {
    const Problem& p = params.problem;
    const bool is_delta_only = chunk.is_rare && Runs(p, QueryPass::kDeltaOnly);
    if (!p.query_grad.data && !is_delta_only) return;
    const Place& place = chunk.place;
    const ScoredRows rows{place.sequence, place.head, place.first,
                          chunk.is_rare && AnyIsLarge(shift)};
    Scores s[kGroups], grad[kGroups];
    Mma::template RowProducts<kOwn>(s, query, chunk.ring, chunk.slots);
    Mma::template RowProducts<kOwn>(grad, out_grad, chunk.ring + Slot<Mma>::kSecondArray,
                                    chunk.slots);
    chunk.UndoDropout(p, grad);
    const auto add_bias = [&] { chunk.AddBias(params, s); };
    const auto hide = [&] { chunk.Hide(p, mask, s); };
    if (is_delta_only)
      return AddToDelta<kGeneral>(p, params.logits, rows, s, grad, add_bias, hide, shift, delta);
    SoftmaxBackward<Mma::kExact, kOwn, kGeneral>(
        p, params.logits, rows, s, grad, hide, [&](int, int, int i) { return shift[i / 2]; },
        [&](int, int, int i) { return delta[i / 2]; }, add_bias);
    const auto add = [&] {
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        query_grad.Add(grad[g], this->Columns(chunk.ring + chunk.slots[g]));
    };
    add();
    if (chunk.is_rare && Runs(p, QueryPass::kGradientOnly)) KeepRoundingError<T>(grad), add();
  }

  __device__ void End(const MainloopParams& params, const Place& place) {
    const Problem& p = params.problem;
    if (Runs(p, QueryPass::kDeltaOnly)) FinishDelta(p, place);
    if (!p.query_grad.data) return;
    const float scale = p.Scale(place.sequence);
    HeadRows<kOwn>(p, p.query_grad, place.sequence, place.head)
        .Store<T>(query_grad, place.first, {scale, scale}, this->first_column);
  }
};

}  // namespace

cudaError_t LaunchQueryGrad(const AttentionArgs& args, const Queue& queue) {
  return DispatchMma(args, [&]<typename Mma, bool kGeneral>() {
    using Pass =
        QueryGradPass<typename Mma::template LeanIf<kGeneral && (Mma::kWidth >= 256)>, kGeneral>;
    return LaunchMainloop<Pass>("sm80/query_grad", args, queue);
  });
}

}  // namespace jax_ops::attention
