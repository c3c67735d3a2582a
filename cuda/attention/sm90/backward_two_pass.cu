// query_grad.cu's and key_value_grad.cu's passes on Hopper: a warpgroup owns 64 query rows, or 64
// keys (mainloop.cuh).

#include "attention/head_rows.cuh"
#include "attention/kernels.h"
#include "attention/sm90/backward_products.cuh"
#include "attention/sm90/key_value_pairs.cuh"

namespace jax_ops::attention {
namespace {

template <typename Mma, Form kForm, int kConsumers>
struct QueryGradPass : BackwardPass<Mma, kForm, Side::kQueries, kConsumers> {
  static constexpr int kOwnArrays = 2, kResults = 1;
  // A warpgroup that runs on holds a slot, past which the stream could not skip far.
  static constexpr bool kRunsOn = kForm == Form::kUsual && Mma::kPanels < 4;

  // This lane's share of each row's sum of out * out_grad. Shared memory has no room for out.
  __device__ static void AddOutDots(const Work<QueryGradPass>& work, float (&dots)[2]) {
    using Piece = Vector<typename Mma::T>;
    const HeadRows<Side::kQueries> out(work.p, work.p.out, work.place.sequence, work.place.head);
    Piece pieces[2][2 * Mma::kPanels];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 2 * Mma::FirstColumn() + LaneIndex() % 4 * 16;
      const char* const row = out.Row(work.place.Index(half), first);
      const int bytes = work.Exists(half) ? work.p.out.row_bytes - first : 0;
#pragma unroll
      for (int i = 0; i < 2 * Mma::kPanels; ++i)
        pieces[half][i] = 64 * i < bytes ? Piece::Load(row + 64 * i) : Piece{};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 2 * Mma::kPanels; ++i) {
        const int offset = Mma::PieceOffset(work.LocalRow(half), 4 * i + LaneIndex() % 4);
        const Piece grad = Piece::Load(work.OwnBytes(kOwnForGrads) + offset);
#pragma unroll
        for (int e = 0; e < 8; ++e) dots[half] += pieces[half][i][e] * grad[e];
      }
    }
  }

  // Makes the rows' delta, and writes it.
  __device__ static void SumDelta(Work<QueryGradPass>& work, const ScoredRows& rows,
                                  const float (&shift)[2], float (&delta)[2]) {
    const Problem& p = work.p;
    const bool is_all = p.query_pass == QueryPass::kDeltaOnly;
    // A narrow window is bound by memory, and at head size 128 two more products cost less than
    // reading out.
    if (is_all || (Mma::kPanels == 2 && work.params.holds_window)) {
      auto tile = work.FirstTile();
      for (int left = work.tiles; left > 0; --left, tile = work.After(tile)) {
        if (!work.Enter(tile)) {
          if (is_all) work.Skip(tile);
          continue;
        }
        typename Work<QueryGradPass>::Share s, grad;
        MultiplyPairs<true>(work, tile, s, grad, [] {});
        AddToDelta<kChangesWeights<kForm>>(
            p, work.params.logits, rows, s, grad, [&] { work.AddBias(tile, s); },
            [&] { work.Hide(tile, s); }, shift, delta);
        if (is_all) work.Free(tile, kStreamedForGrads), work.Free(tile, kStreamedForScores);
      }
    } else {
      AddOutDots(work, delta);
    }
    // With half a head, the twin has the other columns of out, or the other share of each tile.
    Scores dots[1] = {{{delta[0], delta[1]}}};
    work.AddOtherHalf(dots);
    delta[0] = dots[0][0][0], delta[1] = dots[0][0][1];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      delta[half] = LaneSum(delta[half], 4) -
                    work.template OwnScalar<float>(ScalarLayout::kDelta, work.LocalRow(half));
      if (work.Exists(half) && LaneIndex() % 4 == 0) DeltaOf(work, half) = delta[half];
    }
  }

  __device__ static float& DeltaOf(const Work<QueryGradPass>& work, int half) {
    const Place& place = work.place;
    return work.p.delta[work.p.FirstStatistic(place.sequence, place.head) + place.Index(half)];
  }

  __device__ static void Run(Work<QueryGradPass>& work) {
    const Problem& p = work.p;
    const bool refines = p.query_pass == QueryPass::kGradientOnly;
    float shift[2], delta[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shift[half] =
          BackwardShift(work.template OwnScalar<float>(ScalarLayout::kLse, work.LocalRow(half)));
      delta[half] = refines && work.Exists(half) ? DeltaOf(work, half) : 0;
    }
    const ScoredRows rows{work.job().sequence, work.job().head, work.place.first,
                          AnyIsLarge(shift)};
    if (!refines) SumDelta(work, rows, shift, delta);
    if (p.query_pass == QueryPass::kDeltaOnly) return;

    typename Mma::KeySums query_grad;
    if (kRunsOn && work.params.stores[0] && !refines) {
      AddWithoutWaiting(work, rows, shift, delta, query_grad);
    } else {
      Add(work, rows, shift, delta, query_grad);
    }
    query_grad.Scale(p.Scale(work.job().sequence));
    work.FinishReading();
    query_grad.Stage(work.Own(0));
  }

  // The next tile's products follow a tile's last one at once.
  __device__ static void AddWithoutWaiting(Work<QueryGradPass>& work, const ScoredRows& rows,
                                           const float (&shift)[2], const float (&delta)[2],
                                           auto& query_grad) {
    if constexpr (kRunsOn) {
      auto tile = work.FirstTile(), last = tile;
      for (int left = work.tiles; left > 0; --left, last = tile, tile = work.After(tile)) {
        Scores s[Mma::kGroups], grad[Mma::kGroups];
        const auto free_last = [&] {
          ptx::WaitForProducts<2>();
          if (left < work.tiles) work.Free(last, kStreamedForScores);
        };
        Differentiate</*kWithGrads=*/true, /*kKeepsArray=*/false>(
            work, tile, s, grad, rows, free_last, [&](int, int, int i) { return shift[i / 2]; },
            [&](int, int, int i) { return delta[i / 2]; });
        const typename Mma::Weights weights(grad);
        query_grad.Pin();
        ptx::BeginProducts();
        query_grad.StartAdd(weights, work.Address(tile, kStreamedForScores));
        ptx::CommitProducts();
      }
      ptx::WaitForProducts();
      query_grad.Pin();
      if (work.tiles > 0) work.Free(last, kStreamedForScores);
    }
  }

  __device__ static void Add(Work<QueryGradPass>& work, const ScoredRows& rows,
                             const float (&shift)[2], const float (&delta)[2], auto& query_grad) {
    const bool refines = work.p.query_pass == QueryPass::kGradientOnly;
    auto tile = work.FirstTile();
    for (int left = work.tiles; left > 0; --left, tile = work.After(tile)) {
      if (!work.params.stores[0] || !work.Enter(tile)) {
        work.Skip(tile);
        continue;
      }
      typename Work<QueryGradPass>::Share s, grad;
      Differentiate</*kWithGrads=*/true, /*kKeepsArray=*/false>(
          work, tile, s, grad, rows, [] {}, [&](int, int, int i) { return shift[i / 2]; },
          [&](int, int, int i) { return delta[i / 2]; });
      // With this written out twice, ptxas takes the warps of half a head for divergent.
#pragma unroll 1
      for (bool is_last = !refines;; is_last = true) {
        const typename Work<QueryGradPass>::ShareWeights weights(grad);
        query_grad.Pin();
        ptx::BeginProducts();
        StartAdd(work, query_grad, weights, work.Address(tile, kStreamedForScores));
        ptx::CommitProducts();
        ptx::WaitForProducts();
        query_grad.Pin();
        if (is_last) break;
        KeepRoundingError<typename Mma::T>(grad);
      }
      work.Free(tile, kStreamedForScores);
    }
  }
};

// Half a head's registers hold only one of the two gradients.
template <typename Mma, Form kForm, int kConsumers, bool kKeyGrad, bool kValueGrad>
struct KeyValueGradPass : BackwardPass<Mma, kForm, Side::kKeys, kConsumers> {
  static constexpr int kOwnArrays = 1 + kKeyGrad;
  static constexpr int kResults = kKeyGrad + kValueGrad;

  __device__ static void Run(Work<KeyValueGradPass>& work) {
    typename Mma::KeySums key_grad;
    typename Mma::ValueSums value_grad;
    auto tile = work.FirstTile();  // Through ForEachTile, the forms with a bias would spill.
    for (int left = work.tiles; left > 0; --left, tile = work.After(tile)) {
      if (!work.Enter(tile)) {
        work.Skip(tile);
        continue;
      }
      typename Work<KeyValueGradPass>::Share s, grad;
      if (!kKeyGrad) memset(grad, 0, sizeof(grad));
      ScoredRows rows{work.job().sequence, work.job().head, tile.first + 16 * work.FirstOfShare()};
      Differentiate<kKeyGrad, kValueGrad>(
          work, tile, s, grad, rows, [&] { rows.any_large = work.HasLargeRows(tile); },
          [&](int g, int j, int i) { return work.Shift(tile, g, j, i); },
          [&](int g, int j, int i) { return work.Statistic(tile, ScalarLayout::kDelta, g, j, i); });
      work.Drop(s);
      const typename Work<KeyValueGradPass>::ShareWeights probabilities(kValueGrad ? s : grad),
          score_grads(kKeyGrad ? grad : s);

      const auto pin = [&] {
        if (kKeyGrad) key_grad.Pin();
        if (kValueGrad) value_grad.Pin();
      };
      pin();
      ptx::BeginProducts();
      if (kValueGrad)
        StartAdd(work, value_grad, probabilities, work.Address(tile, kStreamedForGrads));
      if (kKeyGrad) StartAdd(work, key_grad, score_grads, work.Address(tile, kStreamedForScores));
      ptx::CommitProducts();
      ptx::WaitForProducts();
      pin();
      if (kValueGrad) work.Free(tile, kStreamedForGrads);
      work.Free(tile, kStreamedForScores);
    }
    key_grad.Scale(work.p.Scale(work.job().sequence));
    if (kChangesWeights<kForm>) value_grad.Scale(work.KeptScale());
    work.FinishReading();
    if (kKeyGrad) key_grad.Stage(work.Own(0));
    if (kValueGrad) value_grad.Stage(work.Own(kResults - 1));
  }
};

}  // namespace

cudaError_t LaunchHopperQueryGrad(const AttentionArgs& args, const Queue& queue) {
  return DispatchForm(args, [&]<typename H, Form kForm>() {
    return LaunchPipeline<QueryGradPass<WarpgroupMma<H>, kForm, H::kPanels == 1 ? 3 : 2>>(
        "sm90/query_grad", args, {args.query, args.out_grad}, {args.value, args.key},
        {args.query_grad}, queue);
  });
}

cudaError_t LaunchHopperKeyValueGrad(const AttentionArgs& args, const Queue& queue) {
  return DispatchForm(args, [&]<typename H, Form kForm>() {
    const auto launch = [&]<int kConsumers, bool kKeyGrad, bool kValueGrad>(
                            std::initializer_list<HeadArray> results) {
      return LaunchPipeline<
          KeyValueGradPass<WarpgroupMma<H>, kForm, kConsumers, kKeyGrad, kValueGrad>>(
          "sm90/key_value_grad", args, {args.key, args.value}, {args.out_grad, args.query}, results,
          queue);
    };
    if constexpr (H::kPanels <= 2) {
      return launch.template operator()<H::kPanels == 1 ? 3 : 2, true, true>(
          {args.key_grad, args.value_grad});
    } else if constexpr (H::kHalves == 1) {
      return LaunchPipeline<KeyValuePairPass<WarpgroupMma<H>, kForm>>(
          "sm90/key_value_grad", args, {args.key, args.value}, {args.out_grad, args.query},
          {args.value_grad, args.key_grad}, queue);
    } else {
      cudaError_t error = cudaSuccess;
      if (args.key_grad.data) error = launch.template operator()<2, true, false>({args.key_grad});
      if (!error && args.value_grad.data)
        error = launch.template operator()<2, false, true>({args.value_grad});
      return error;
    }
  });
}

}  // namespace jax_ops::attention
