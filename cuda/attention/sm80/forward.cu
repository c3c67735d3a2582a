// out = softmax(scale * Q K^T) V over each row's window, and the rows' log-sum-exp.
//
// A warp owns 16 query rows and streams keys and values (mainloop.cuh). For a narrow window it
// moves Q, K, V and the result once each.

#include "attention/kernels.h"
#include "attention/sm80/mainloop.cuh"
#include "attention/sm80/merge.cuh"

namespace jax_ops::attention {
namespace {

template <typename WarpMma, bool kIsGeneral>
struct ForwardPass : ColumnSlices<WarpMma, !WarpMma::kExact ? 256
                                           : kIsGeneral     ? 64
                                                            : 128> {
  using Mma = WarpMma;
  using T = typename Mma::T;
  static constexpr Side kOwn = Side::kQueries;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr int kOwnArrays = 1;
  // Three groups divide the nine that a window of 128 keys touches.
  static constexpr int kChunkGroups = Mma::kExact || Mma::kWidth > 128 ? 1 : kGeneral ? 2 : 3;
  static constexpr int kMinBlocks = Mma::kDataBytes == 128 ? 3 - kGeneral : 1;

  typename Mma::OwnRows query;
  typename ForwardPass::Sums out;
  OnlineSoftmax softmax;

  __device__ static void Prefetch(const Problem& p, const Place& place, char* own) {
    LoadOwn<Mma, kOwn>(p, p.query, place, own);
  }

  __device__ void Begin(const Problem& p, const Place& place, const char* own) {
    this->TakeSlice(p, place);
    query.Load(own);
    out.Clear();
    softmax.Reset();
  }

  template <int kGroups>
  __device__ void Visit(const MainloopParams& params, const Chunk<ForwardPass, kGroups>& chunk,
                        const Mask<kOwn>& mask) {
    Scores s[kGroups];
    Mma::template RowProducts<kOwn>(s, query, chunk.ring, chunk.slots);
    params.logits.Transform<Mma::kExact>(s, chunk.place.sequence);
    chunk.AddBias(params, s);
    chunk.Hide(params.problem, mask, s);
    float shrink[2];
    if (softmax.Update<Mma::kExact>(s, params.logits, shrink)) out.Scale(shrink);
    chunk.Drop(params.problem, s);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      out.Add(s[g], this->Columns(chunk.ring + chunk.slots[g] + Slot<Mma>::kSecondArray));
    }
  }

  __device__ void End(const MainloopParams& params, const Place& place) const {
    const Problem& p = params.problem;
    const bool is_split = p.splits > 1;
    const int split = is_split ? place.slice % p.splits : 0, first_column = this->first_column;
    const int64_t statistics =
        p.FirstStatistic(place.sequence, place.head) * p.splits + int64_t{split} * p.rows();
    OnlineSoftmax::Row rows[2];
    softmax.Finish(rows, p.sinks && split == 0,
                   {SinkOf(p, place, place.Index(0)), SinkOf(p, place, place.Index(1))});
    if constexpr (kGeneral) {
      for (OnlineSoftmax::Row& row : rows) row.normalizer *= DropoutScale(p, place.sequence);
    }
    const int stored = place.Index(softmax.StoredHalf());
    if ((is_split || p.lse) && first_column == 0 && stored < p.rows() && LaneIndex() % 4 < 2) {
      StoreLse(params.logits, softmax.StoredOf(rows), is_split ? p.split_lse : p.lse,
               is_split ? p.split_denominators : p.denominators, statistics + stored);
    }
    if (!is_split) {
      return HeadRows<kOwn>(p, p.out, place.sequence, place.head)
          .Store<T>(out, place.first, {rows[0].normalizer, rows[1].normalizer}, first_column);
    }
    const int width = p.out.row_bytes / sizeof(T);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place.Index(half);
      out.Store(half, rows[half].normalizer,
                p.split_out + (statistics + row) * width + first_column,
                row < p.rows() ? width - first_column : 0);
    }
  }
};

struct MergeParams {
  Problem problem;
  Logits logits;
};

// A block owns a row.
template <typename T, bool kFromLse>
__global__ void __launch_bounds__(32 * kMostMergeWarps)
    MergeKernel(const __grid_constant__ MergeParams params) {
  const Problem& p = params.problem;
  const int row = blockIdx.x % p.rows(), head = blockIdx.x / p.rows() % p.kv_heads;
  const int sequence = blockIdx.x / p.rows() / p.kv_heads;
  const int width = p.out.row_bytes / sizeof(T);
  const int64_t first = p.FirstStatistic(sequence, head) * p.splits + row;
  const auto denominator_of = [&](int split) -> Denominator {
    const int64_t index = first + int64_t{split} * p.rows();
    if constexpr (!kFromLse) return p.split_denominators[index];
    return {p.split_lse[index] * static_cast<float>(kLog2E), 1};
  };
  MergeRow<T>(p, params.logits, sequence, head, row, p.splits, denominator_of,
              [&](int split) { return p.split_out + (first + int64_t{split} * p.rows()) * width; });
}

}  // namespace

cudaError_t LaunchForward(const AttentionArgs& args, const Queue& queue) {
  return DispatchMma(args, [&]<typename Mma, bool kGeneral>() {
    const cudaError_t error =
        LaunchMainloop<ForwardPass<Mma, kGeneral>>("sm80/forward", args, queue);
    if (error || args.splits == 1) return error;
    const Grid grid = MergeGrid(int64_t{args.batch} * args.kv_heads * args.rows(), args.splits);
    using T = typename Mma::T;
    return Launch("sm80/merge_splits",
                  args.split_lse ? MergeKernel<T, true> : MergeKernel<T, false>, grid, queue,
                  MergeParams{Problem(args), Logits(args)});
  });
}

}  // namespace jax_ops::attention
