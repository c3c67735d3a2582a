// forward.cu's pass on Hopper: a warpgroup owns 64 query rows (mainloop.cuh).

#include "attention/kernels.h"
#include "attention/sm90/mainloop.cuh"

namespace jax_ops::attention {
namespace {

template <typename WarpgroupMma, Form kForm_, Cache kCache_ = Cache::kContiguous>
struct ForwardBase {
  using Mma = WarpgroupMma;
  static constexpr Form kForm = kForm_;
  static constexpr Side kOwn = Side::kQueries;
  static constexpr int kOwnArrays = 1, kResults = 1, kRoles = 1;
  static constexpr bool kIsBackward = false;
  static constexpr Cache kCache = kCache_;
};

constexpr int kKeys = 0, kValues = 1;

template <typename Pass>
__device__ void LoadSinks(const Work<Pass>& work, float (&sinks)[2]) {
  sinks[0] = sinks[1] = -kInfinity<float>;
  if (!work.p.sinks) return;
  const Place place = work.KeptPlace();
#pragma unroll
  for (int half = 0; half < 2; ++half) sinks[half] = SinkOf(work.p, place, place.Index(half));
}

template <typename Pass>
__device__ void FinishRows(const Work<Pass>& work, const OnlineSoftmax& softmax,
                           const float (&sinks)[2], typename Pass::Mma::ValueSums& out) {
  const Problem& p = work.p;
  OnlineSoftmax::Row rows[2];
  softmax.Finish(rows, p.sinks, sinks);
  const int half = softmax.StoredHalf();
  const Place place = work.KeptPlace();
  if (p.lse && work.Exists(half) && LaneIndex() % 4 < 2) {
    StoreLse(work.params.logits, softmax.StoredOf(rows), p.lse, p.denominators,
             p.FirstStatistic(place.sequence, place.head) + place.Index(half));
  }
  const float scale = Pipeline<Pass>::kIsPaged ? work.job().scales[kValues] : work.KeptScale();
  out.Scale({scale * rows[0].normalizer, scale * rows[1].normalizer});
  work.FinishReading();
  out.Stage(work.Own(0));
}

template <typename Mma, Form kForm, Cache kCache = Cache::kContiguous>
struct ForwardPass : ForwardBase<Mma, kForm, kCache> {
  // As many warpgroups as the registers allow, so that some multiply while others take the softmax.
  static constexpr int kConsumers = Mma::kPanels == 1 && Mma::kGroups == 4 ? 4
                                    : Mma::kValueColumns <= 128            ? 3
                                                                           : 2;
  // Two cannot keep the tensor cores busy that way alone, so each also takes a tile's softmax
  // while the last tile's values are multiplied.
  static constexpr bool kOverlaps = kConsumers == 2;
  // OnlineSoftmax::TryWeigh needs registers for the scores and their weights at once.
  static constexpr bool kTries =
      kForm == Form::kUsual && !kOverlaps && (Mma::kPanels == 1 || Mma::kGroups == 4);
  static constexpr int kBuffers = Mma::kPanels == 1                        ? 2 * kConsumers
                                  : Mma::kPanels == 4                      ? 2
                                  : Mma::kPanels == 2 && Mma::kGroups == 4 ? 5
                                                                           : 4;

  __device__ static void Run(Work<ForwardPass>& work) {
    using Tile = typename Work<ForwardPass>::Tile;
    typename Mma::ValueSums out;
    OnlineSoftmax softmax;
    softmax.Reset();
    // Loaded early to hide the latency, except where registers are scarce.
    float sinks[2];
    constexpr bool kLoadsSinksEarly = Mma::kGroups == 4 && kForm == Form::kUsual;
    if (kLoadsSinksEarly) LoadSinks(work, sinks);
    Scores s[Mma::kGroups];
    float shrink[2];
    bool shrinks, is_settled = false;

    const auto start_scores = [&](const Tile& tile) {
      if constexpr (Pipeline<ForwardPass>::kIsFloat8) work.Widen(tile);
      const ptx::SharedAddress keys = work.Await(tile, kKeys);
      ptx::BeginProducts();
      Mma::StartScores(s, work.Own(0), keys);
      ptx::CommitProducts();
      work.DrawDropout(tile);
    };
    const auto finish_scores = [&] {
      ptx::Pin(s);
      if (Pipeline<ForwardPass>::kIsPaged)
        work.params.pool.ScaleScores(s, work.job().scales[kKeys]);
    };
    const auto weigh = [&](const Tile& tile, bool is_first) {
      ptx::Pin(s);
      work.AddOtherHalf(s);
      work.params.logits.template Transform<false>(s, work.job().sequence);
      work.AddBias(tile, s);
      work.Hide(tile, s);
      work.Free(tile, kKeys);
      shrinks = softmax.Update<false>(s, work.params.logits, shrink, is_first);
      // Or the compiler would add them up later, and keep the weights in float32 until then.
      for (float& sum : softmax.sum) sum = BitCast<float>(ptx::Opaque(BitCast<int>(sum)));
      work.Drop(s);
    };
    const auto start_adding = [&](const Tile& tile, const typename Mma::Weights& weights) {
      if (shrinks) out.Scale(shrink);
      const ptx::SharedAddress values = work.Await(tile, kValues);
      out.Pin();
      ptx::BeginProducts();
      out.StartAdd(weights, values);
      ptx::CommitProducts();
    };
    const auto finish_adding = [&](const Tile& tile) {
      ptx::WaitForProducts();
      out.Pin();
      work.Free(tile, kValues);
    };

    Tile tile = work.FirstTile();
    for (int left = work.tiles; left > 0; --left, tile = work.After(tile)) {
      // A warpgroup that overlaps holds a slot, past which the stream could not skip far.
      if (!work.Enter(tile) && !kOverlaps) {
        work.Skip(tile);
        continue;
      }
      start_scores(tile);
      ptx::WaitForProducts();
      finish_scores();
      // Most tiles need no mask and no new shift. Each warp decides that alone, so no product may
      // stand in either branch: a warpgroup must start its products at one instruction.
      typename Mma::Weights weights;
      if (is_settled && work.HidesNothing(tile) &&
          softmax.TryWeigh<typename Mma::T>(s, work.params.logits, weights.fragments)) {
        work.Free(tile, kKeys);
        shrinks = false;
      } else {
        weigh(tile, left == work.tiles);
        weights = typename Mma::Weights(s);
        is_settled =
            kTries && !work.params.logits.transformed && softmax.IsSettled(work.params.logits);
      }
      for (; kOverlaps && left > 1; --left, tile = work.After(tile)) {
        work.Enter(work.After(tile));
        start_scores(work.After(tile));
        start_adding(tile, weights);
        ptx::WaitForProducts<1>();
        if (Pipeline<ForwardPass>::kIsPaged) finish_scores();
        weigh(work.After(tile), false);
        finish_adding(tile);
        ptx::Pin(s);
        weights = typename Mma::Weights(s);
      }
      start_adding(tile, weights);
      finish_adding(tile);
      if (kOverlaps) break;
    }

    if (!kLoadsSinksEarly) LoadSinks(work, sinks);
    FinishRows(work, softmax, sinks, out);
  }
};

// For rows that meet at most two and a half tiles of keys, as when a group of heads shares a window
// of 128. All their scores fit in registers, so they take one batch of products and one softmax.
template <typename Mma>
struct NarrowForwardPass : ForwardBase<Mma, Form::kUsual> {
  static constexpr int kConsumers = 4, kBuffers = 8;
  static constexpr int kHalfTile = kTileRows / 2, kMostStreamed = 5 * kHalfTile;

  __device__ static void Run(const Work<NarrowForwardPass>& work) {
    using Tile = typename Work<NarrowForwardPass>::Tile;
    const Logits& logits = work.params.logits;
    OnlineSoftmax softmax;
    softmax.Reset();
    float sinks[2];
    if (work.tiles == 0) {
      typename Mma::ValueSums nothing;
      LoadSinks(work, sinks);
      return FinishRows(work, softmax, sinks, nothing);
    }

    // With fewer than three tiles the last stands in for the others, whose keys are all hidden: a
    // branch among the products would make the compiler serialise them.
    Tile tiles[3] = {work.FirstTile()};
#pragma unroll
    for (int t = 1; t < 3; ++t) {
      tiles[t] = work.After(tiles[t - 1]);
      if (t >= work.tiles) tiles[t].load = tiles[t - 1].load, tiles[t].slot = tiles[t - 1].slot;
    }
    const auto await = [&](int array) {
#pragma unroll
      for (const Tile& tile : tiles) work.Await(tile, array);
    };
    const auto free = [&](int array) {
#pragma unroll
      for (int t = 0; t < 3; ++t) {
        if (t < work.tiles) work.Free(tiles[t], array);
      }
    };
    // Of one outer tile, only the half beside the middle tile is seen.
    const bool starts_late = Uniform(work.FirstMet()) >= tiles[0].first + kHalfTile;
    const Tile middle = tiles[1], outer = starts_late ? tiles[2] : tiles[0],
               halved = starts_late ? tiles[0] : tiles[2];
    const int half_group = starts_late ? 2 : 0, half_bytes = half_group * 16 * 128;

    Scores middle_scores[4], outer_scores[4], half_scores[2];
    const auto for_each_part = [&](auto visit) {
      visit(middle, 0, middle_scores), visit(outer, 0, outer_scores);
      visit(halved, half_group, half_scores);
    };
    await(kKeys);
    ptx::BeginProducts();
    for_each_part([&](const Tile& tile, int group, auto& s) {
      Mma::StartScores(s, work.Own(0), work.Address(tile, kKeys) + group * 16 * 128);
    });
    ptx::CommitProducts();
    ptx::WaitForProducts();

    for_each_part([&](const Tile&, int, auto& s) { ptx::Pin(s); });
    if (logits.transformed)
      for_each_part(
          [&](const Tile&, int, auto& s) { logits.Transform<false>(s, work.job().sequence); });
    for_each_part([&](const Tile& tile, int group, auto& s) { work.HideGroups(tile, group, s); });
    free(kKeys);
    float largest[2] = {-kInfinity<float>, -kInfinity<float>};
    for_each_part([&](const Tile&, int, auto& s) { softmax.Widen(largest, s); });
    softmax.Start(largest, logits);
    if (softmax.HasLargeRows(logits))
      for_each_part([&](const Tile&, int, auto& s) { softmax.Rebase(s, logits); });
    for_each_part([&](const Tile&, int, auto& s) { softmax.Weigh(s, logits); });
    const typename Mma::Weights middle_weights(middle_scores), outer_weights(outer_scores);
    const typename Mma::template WeightsOf<2> half_weights(half_scores);

    typename Mma::ValueSums out;
    LoadSinks(work, sinks);
    await(kValues);
    out.Pin();
    ptx::BeginProducts();
    out.StartAdd(middle_weights, work.Address(middle, kValues));
    out.StartAdd(outer_weights, work.Address(outer, kValues));
    out.StartAdd(half_weights, work.Address(halved, kValues) + half_bytes);
    ptx::CommitProducts();
    ptx::WaitForProducts();
    out.Pin();
    free(kValues);
    FinishRows(work, softmax, sinks, out);
  }
};

}  // namespace

cudaError_t LaunchHopperForward(const AttentionArgs& args, const Queue& queue) {
  return DispatchForm(args, [&]<typename H, Form kForm>() {
    const auto launch = [&]<typename Pass>(const char* name = "sm90/forward") {
      return LaunchPipeline<Pass>(name, args, {args.query}, {args.key, args.value}, {args.out},
                                  queue);
    };
    if constexpr (H::kPanels == 1 && kForm == Form::kUsual) {
      using Narrow = NarrowForwardPass<WarpgroupMma<H>>;
      if (KeyReach(args, Narrow::kHalfTile) <= Narrow::kMostStreamed)
        return launch.template operator()<Narrow>("sm90/forward_narrow");
    }
    if constexpr (H::kPanels == 2 || (H::kPanels == 1 && kForm == Form::kUsual)) {
      using Wide = ForwardPass<WarpgroupMma<H, 8>, std::min(kForm, Form::kRanged)>;
      if (SuitsLongTiles(args)) return launch.template operator()<Wide>();
    }
    return launch.template operator()<ForwardPass<WarpgroupMma<H>, kForm>>();
  });
}

cudaError_t LaunchHopperPagedForward(const DecodeArgs& paged, const Queue& queue) {
  const AttentionArgs args = WithLengthsAsOffsets(paged);
  return DispatchPanels(args, [&]<typename H>() {
    if constexpr (H::kHalves == 1) {
      const auto launch = [&]<typename Mma>() {
        const auto pass = paged.table.is_float8
                              ? LaunchPipeline<ForwardPass<Mma, Form::kUsual, Cache::kPagedFloat8>>
                              : LaunchPipeline<ForwardPass<Mma, Form::kUsual, Cache::kPaged>>;
        return pass("sm90/forward", args, {args.query}, {args.key, args.value}, {args.out}, queue,
                    &paged.table);
      };
      if constexpr (H::kPanels <= 2) {
        if (SuitsLongTiles(args)) return launch.template operator()<WarpgroupMma<H, 8>>();
      }
      return launch.template operator()<WarpgroupMma<H>>();
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::attention
