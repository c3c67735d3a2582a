// What the two backward passes share: their shape, and their products on a streamed tile.
//
// With half a head (exchange.cuh), each block completes half of the tile's scores, its share, and
// the two then swap their rounded weights. Far fewer bytes travel than if both completed all.
#pragma once

#include "attention/sm90/mainloop.cuh"

namespace jax_ops::attention {

template <typename WarpgroupMma, Form kForm_, Side kOwn_, int kConsumers_>
struct BackwardPass {
  using Mma = WarpgroupMma;
  static constexpr Form kForm = kForm_;
  static constexpr Side kOwn = kOwn_;
  static constexpr bool kIsBackward = true;
  static constexpr Cache kCache = Cache::kContiguous;
  static constexpr int kConsumers = kConsumers_, kRoles = 1;
  static constexpr int kBuffers = Mma::kPanels == 1 ? 6 : Mma::kPanels == 2 ? 3 : 2;
};

// Scores come from the queries and keys, and their weights' gradients from the cotangent and the
// values. The stream brings the latter first, because it is freed first.
inline constexpr int kOwnForScores = 0, kOwnForGrads = 1;
inline constexpr int kStreamedForGrads = 0, kStreamedForScores = 1;

// Makes this block's share of the scores, and with kWithGrads of their weights' gradients. Calls
// `meanwhile()` while the tensor cores work.
template <bool kWithGrads, typename Pass, typename Share>
  requires(Pass::Mma::kHalves == 1 && kWithGrads)
__device__ void MultiplyPairs(Work<Pass>& work, const typename Work<Pass>::Tile& tile, Share& s,
                              Share& grad, auto meanwhile) {
  using Mma = typename Pass::Mma;
  const ptx::SharedAddress for_grads = work.Await(tile, kStreamedForGrads);
  const ptx::SharedAddress for_scores = work.Await(tile, kStreamedForScores);
  ptx::BeginProducts();
  Mma::StartWeightGrads(grad, work.Own(kOwnForGrads), for_grads);
  Mma::StartScores(s, work.Own(kOwnForScores), for_scores);
  ptx::CommitProducts();
  meanwhile();
  work.DrawDropout(tile);
  ptx::WaitForProducts();
  ptx::Pin(s);
  ptx::Pin(grad), work.UndoDropout(grad);
}

// Waits for a product over half a head, keeps this block's share, and sends the twin the other.
template <int kSent, int kShare>
__device__ void Scatter(const auto& work, Scores (&whole)[2 * kShare], Scores (&kept)[kShare]) {
  ptx::WaitForProducts();
  ptx::Pin(whole);
  const bool is_first = work.FirstOfShare() == 0;
  Scores sent[kShare];
  ForEachSum<kShare>([&](int g, int j, int i) {
    kept[g][j][i] = is_first ? whole[g][j][i] : whole[kShare + g][j][i];
    sent[g][j][i] = is_first ? whole[kShare + g][j][i] : whole[g][j][i];
  });
  work.Twin().template Send<kSent>(sent);
}

// The first product travels while the second is made.
template <bool kWithGrads, typename Pass, typename Share>
  requires(Pass::Mma::kHalves == 2)
__device__ void MultiplyPairs(Work<Pass>& work, const typename Work<Pass>::Tile& tile, Share& s,
                              Share& grad, auto meanwhile) {
  using Mma = typename Pass::Mma;
  Scores whole[Mma::kGroups];
  if constexpr (kWithGrads) {
    const ptx::SharedAddress for_grads = work.Await(tile, kStreamedForGrads);
    ptx::BeginProducts();
    Mma::StartWeightGrads(whole, work.Own(kOwnForGrads), for_grads);
    ptx::CommitProducts();
    Scatter<0>(work, whole, grad);
  }
  const ptx::SharedAddress for_scores = work.Await(tile, kStreamedForScores);
  ptx::BeginProducts();
  Mma::StartScores(whole, work.Own(kOwnForScores), for_scores);
  ptx::CommitProducts();
  meanwhile();
  Scatter<kWithGrads * sizeof(grad)>(work, whole, s);
  if constexpr (kWithGrads) {
    work.Twin().AddReceived(grad, s);
  } else {
    work.Await(tile, kStreamedForGrads);
    work.Twin().AddReceived(s);
  }
}

// Makes this block's share of a tile's probabilities `s`, and with kWithGrads of their scores'
// gradients. `meanwhile()` may complete `rows`. Frees the array for the gradients, unless
// kKeepsArray. `shift` and `delta` take (g, j, i).
template <bool kWithGrads, bool kKeepsArray, typename Pass, typename Share>
__device__ __forceinline__ void Differentiate(Work<Pass>& work,
                                              const typename Work<Pass>::Tile& tile, Share& s,
                                              Share& grad, const ScoredRows& rows, auto meanwhile,
                                              auto shift, auto delta) {
  using Mma = typename Pass::Mma;
  const auto hide = [&] { work.Hide(tile, s); };
  if constexpr (Mma::kPanels < 4 && !kChangesWeights<Pass::kForm>) {
    // The exponentials overlap the second product.
    const ptx::SharedAddress for_grads = work.Await(tile, kStreamedForGrads);
    const ptx::SharedAddress for_scores = work.Await(tile, kStreamedForScores);
    ptx::BeginProducts();
    Mma::StartScores(s, work.Own(kOwnForScores), for_scores);
    ptx::CommitProducts();
    Mma::StartWeightGrads(grad, work.Own(kOwnForGrads), for_grads);
    ptx::CommitProducts();
    meanwhile();
    ptx::WaitForProducts<1>();
    ptx::Pin(s);
    LateSoftmaxBackward<Pass::kOwn>(
        work.p, work.params.logits, rows, s, grad, hide, shift, delta, [&] { ptx::Pin(s); },
        [&] { ptx::WaitForProducts(), ptx::Pin(grad); });
    if (!kKeepsArray) work.Free(tile, kStreamedForGrads);
  } else {
    MultiplyPairs<kWithGrads>(work, tile, s, grad, meanwhile);
    if (!kKeepsArray) work.Free(tile, kStreamedForGrads);
    SoftmaxBackward<false, Pass::kOwn, kChangesWeights<Pass::kForm>>(
        work.p, work.params.logits, rows, s, grad, hide, shift, delta,
        [&] { work.AddBias(tile, s); });
  }
}

// Starts to add weights * streamed over the whole tile, from the weights of this block's share.
template <typename Pass, typename Weights>
__device__ void StartAdd(const Work<Pass>& work, auto& sums, const Weights& weights,
                         ptx::SharedAddress streamed) {
  if constexpr (Pass::Mma::kHalves == 1) {
    sums.StartAdd(weights, streamed);
  } else {
    constexpr int kGroupBytes = 16 * 2 * kPanelColumns;
    const int first = work.FirstOfShare();
    work.Twin().Send(weights.fragments);
    ptx::BeginProducts();
    sums.StartAdd(weights, streamed + first * kGroupBytes);
    ptx::CommitProducts();
    Weights others = weights;
    work.Twin().Receive(others.fragments);
    ptx::BeginProducts();
    sums.StartAdd(others, streamed + (Work<Pass>::kShare - first) * kGroupBytes);
  }
}

}  // namespace jax_ops::attention
