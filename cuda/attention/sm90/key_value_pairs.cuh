// The pass over keys for heads of 136 to 256, where a warpgroup's registers hold only one gradient.
//
// Two warpgroups share 64 keys. The first makes the probabilities, and from them dV. The second
// makes their gradients, is handed the slopes (slopes.cuh), and makes dK. No product is made twice.
#pragma once

#include "attention/slopes.cuh"
#include "attention/sm90/backward_products.cuh"

namespace jax_ops::attention {

// Its results are dV and then dK, since each is staged over the own array that its warpgroup read.
template <typename Mma, Form kForm>
struct KeyValuePairPass : BackwardPass<Mma, kForm, Side::kKeys, 1> {
  static constexpr int kRoles = 2, kBuffers = 1, kOwnArrays = 2, kResults = 2;
  using PairWork = Work<KeyValuePairPass>;
  using Tile = typename PairWork::Tile;

  __device__ static void Run(PairWork& work) {
    if (work.Role() == kOwnForScores) {
      typename Mma::ValueSums value_grad;
      work.ForEachTile([&](const Tile& tile) { AddToValueGrad(work, tile, value_grad); });
      work.FinishReading();
      value_grad.Stage(work.Own(kOwnForScores));
    } else {
      typename Mma::KeySums key_grad;
      work.ForEachTile([&](const Tile& tile) { AddToKeyGrad(work, tile, key_grad); });
      key_grad.Scale(work.p.Scale(work.job().sequence));
      work.FinishReading();
      key_grad.Stage(work.Own(kOwnForGrads));
    }
  }

  __device__ static void AddToValueGrad(PairWork& work, const Tile& tile, auto& value_grad) {
    Scores s[Mma::kGroups];
    const ptx::SharedAddress queries = work.Await(tile, kStreamedForScores);
    ptx::BeginProducts();
    Mma::StartScores(s, work.Own(kOwnForScores), queries);
    ptx::CommitProducts();
    const ScoredRows rows{work.job().sequence, work.job().head, tile.first,
                          work.HasLargeRows(tile)};
    ptx::WaitForProducts();
    ptx::Pin(s);
    const Handover partner = work.Partner();
    StartSlopes<Side::kKeys>(
        work.p, work.params.logits, rows, s, [&] { return partner.AwaitEmpty(); },
        [&] { work.Hide(tile, s); },
        [&](int g, int j, int i) { return work.Shift(tile, g, j, i); });
    work.Free(tile, kStreamedForScores);
    Add(work, tile, kStreamedForGrads, s, value_grad, [&] {
      StoreSlopes(work.params.logits, partner.AwaitEmpty(), s);
      partner.Fill();
    });
  }

  __device__ static void AddToKeyGrad(PairWork& work, const Tile& tile, auto& key_grad) {
    Scores grad[Mma::kGroups];
    const ptx::SharedAddress cotangent = work.Await(tile, kStreamedForGrads);
    ptx::BeginProducts();
    Mma::StartWeightGrads(grad, work.Own(kOwnForGrads), cotangent);
    ptx::CommitProducts();
    work.Await(tile, kStreamedForScores);
    ptx::WaitForProducts();
    ptx::Pin(grad);
    work.Free(tile, kStreamedForGrads);
    ForEachSum<Mma::kGroups>([&](int g, int j, int i) {
      grad[g][j][i] -= work.Statistic(tile, ScalarLayout::kDelta, g, j, i);
    });
    const Handover partner = work.Partner();
    ApplySlopes(partner.AwaitFull(), grad);
    partner.Empty();
    Add(work, tile, kStreamedForScores, grad, key_grad, [] {});
  }

  // Adds weights * the streamed array, and frees that. Calls `meanwhile()` during the product.
  __device__ static void Add(PairWork& work, const Tile& tile, int array,
                             const Scores (&unrounded)[Mma::kGroups], auto& sums, auto meanwhile) {
    const typename Mma::Weights weights(unrounded);
    const ptx::SharedAddress streamed = work.Await(tile, array);
    sums.Pin();
    ptx::BeginProducts();
    sums.StartAdd(weights, streamed);
    ptx::CommitProducts();
    meanwhile();
    ptx::WaitForProducts();
    sums.Pin();
    work.Free(tile, array);
  }
};

}  // namespace jax_ops::attention
