// delta = sum(out * dOut) - dLse,  dS = P * (dOut V^T - delta),  dQ = scale * dS K.
//
// A warp owns 16 query rows and streams keys and values (sweep.cuh). For a narrow window it reads
// Q, K, V, out and dOut once each, and writes dQ.

#include "attention/kernels.h"
#include "attention/sweep.cuh"

namespace jax_ops::attention {
namespace {

template <typename WarpMma>
struct QueryGradPass : ColumnSlices<WarpMma, WarpMma::kExact                    ? 64
                                             : sizeof(typename WarpMma::T) == 4 ? 128
                                                                                : 256> {
  using Mma = WarpMma;
  using T = typename Mma::T;
  static constexpr Side kOwn = Side::kQueries;
  static constexpr int kOwnArrays = 2;
  static constexpr int kChunkGroups = Mma::kExact || Mma::kWidth > 64 ? 1 : Mma::kIsFloat ? 2 : 3;
  static constexpr int kMinBlocks = 1;

  typename Mma::OwnRows query, out_grad;
  typename QueryGradPass::Sums query_grad;
  float shift[2], delta[2];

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

  __device__ void Begin(const Problem& p, const Place& place, const char* own) {
    this->TakeSlice(p, place);
    constexpr int kPieces = Mma::kDataBytes / 64;
    const HeadRows<kOwn> out(p, p.out, place.sequence, place.head);
    const int64_t statistics = p.FirstStatistic(place.sequence, place.head);
    float dots[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int local = LaneIndex() / 4 + 8 * half, row = place.first + local;
      shift[half] = row < p.rows() ? BackwardShift(p.lse[statistics + row]) : 0;
      const char* const grads = own + Mma::kGroupBytes + local * Mma::kRowBytes;
      const int bytes = p.aligned ? out.Bytes(row) : 0;
#pragma unroll 1
      for (int byte = bytes + LaneIndex() % 4 * sizeof(T); byte < out.Bytes(row);
           byte += 4 * sizeof(T))
        dots[half] +=
            static_cast<float>(out.Element<T>(row, byte)) * Vector<T, 1>::Load(grads + byte)[0];
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int byte = piece * 64 + LaneIndex() % 4 * 16;
        const auto o = byte < bytes ? Vector<T>::Load(out.Row(row) + byte) : Vector<T>{};
        const auto g = Vector<T>::Load(grads + byte);
#pragma unroll
        for (int i = 0; i < kVectorSize<T>; ++i) dots[half] += o[i] * g[i];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place.Index(half);
      delta[half] = LaneSum(dots[half], 4);
      if (p.lse_grad && row < p.rows()) delta[half] -= p.lse_grad[statistics + row];
      if (row < p.rows() && LaneIndex() % 4 == 0 && place.slice == 0)
        p.delta[statistics + row] = delta[half];
    }
    query.Load(own);
    out_grad.Load(own + Mma::kGroupBytes);
    query_grad.Clear();
  }

  template <int kGroups>
  __device__ void Visit(const SweepParams& params, const Chunk<Mma, kOwn, kGroups>& chunk,
                        const Mask<kOwn>& mask) {
    if (!params.problem.query_grad.data) return;
    Scores s[kGroups], grad[kGroups];
    Mma::RowProducts(s, query, chunk.ring, chunk.slots);
    Mma::RowProducts(grad, out_grad, chunk.ring + Slot<Mma>::kSecondArray, chunk.slots);
    SoftmaxBackward<Mma::kExact>(
        params.logits, s, grad, [&] { chunk.Hide(params.problem, mask, s); },
        [&](int, int, int i) { return shift[i / 2]; },
        [&](int, int, int i) { return delta[i / 2]; });
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      query_grad.Add(grad[g], this->Columns(chunk.ring + chunk.slots[g]));
  }

  __device__ void End(const SweepParams& params, const Place& place) const {
    const Problem& p = params.problem;
    if (!p.query_grad.data) return;
    HeadRows<kOwn>(p, p.query_grad, place.sequence, place.head)
        .Store<T>(query_grad, place.first, {p.scale, p.scale}, this->first_column);
  }
};

}  // namespace

cudaError_t LaunchQueryGrad(const AttentionArgs& args, cudaStream_t stream) {
  return DispatchMma(args,
                     [&]<typename Mma>() { return LaunchSweep<QueryGradPass<Mma>>(args, stream); });
}

}  // namespace jax_ops::attention
