// forward.cu's pass on Hopper: a warpgroup owns 64 query rows (hopper_kernel.cuh).

#include "attention/hopper_kernel.cuh"
#include "attention/kernels.h"

namespace jax_ops::attention {
namespace {

template <typename WarpgroupMma>
struct ForwardPass {
  using Mma = WarpgroupMma;
  static constexpr Side kOwn = Side::kQueries;
  // As many warpgroups as the registers allow, so that some multiply while others take the softmax.
  static constexpr int kConsumers = Mma::kPanels == 1 ? 4 : Mma::kPanels == 2 ? 3 : 2;
  // Two cannot keep the tensor cores busy that way alone, so each also takes a tile's softmax
  // while the last tile's values are multiplied.
  static constexpr bool kOverlaps = kConsumers == 2;
  static constexpr int kBuffers = Mma::kPanels == 1   ? 8
                                  : Mma::kPanels == 4 ? 2
                                  : Mma::kGroups == 4 ? 5
                                                      : 4;
  static constexpr int kOwnArrays = 1, kResults = 1;
  static constexpr bool kIsBackward = false;
  static constexpr int kKeys = 0, kValues = 1;

  __device__ static void Run(const Work<ForwardPass>& work) {
    using Tile = typename Work<ForwardPass>::Tile;
    const Problem& p = work.p;
    typename Mma::Sums out;
    OnlineSoftmax softmax;
    softmax.Reset();
    // Loaded early to hide the latency, except where windows are long and registers scarce.
    float sinks[2];
    const auto load_sinks = [&] {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        sinks[half] = SinkOf(p, work.place, work.place.Index(half));
    };
    if (Mma::kGroups == 4) load_sinks();
    Scores s[Mma::kGroups];
    float shrink[2];
    bool shrinks;

    const auto start_scores = [&](const Tile& tile) {
      const ptx::SharedAddress keys = work.Await(tile, kKeys);
      ptx::BeginProducts();
      Mma::StartRowProducts(s, work.Own(0), keys);
      ptx::CommitProducts();
    };
    const auto weigh = [&](const Tile& tile, bool is_first) {
      ptx::Pin(s);
      work.params.logits.template Transform<false>(s);
      work.Hide(tile, s);
      work.Free(tile, kKeys);
      shrinks = softmax.Update<false>(s, work.params.logits, shrink, is_first);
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
      start_scores(tile);
      ptx::WaitForProducts();
      weigh(tile, left == work.tiles);
      typename Mma::Weights weights(s);
      for (; kOverlaps && left > 1; --left, tile = work.After(tile)) {
        start_scores(work.After(tile));
        start_adding(tile, weights);
        ptx::WaitForProducts<1>();
        weigh(work.After(tile), false);
        finish_adding(tile);
        ptx::Pin(s);
        weights = typename Mma::Weights(s);
      }
      start_adding(tile, weights);
      finish_adding(tile);
      if (kOverlaps) break;
    }

    if (Mma::kGroups > 4) load_sinks();
    const OnlineSoftmax::Row rows[] = {softmax.Finish(0, sinks[0]), softmax.Finish(1, sinks[1])};
    // Each row has four lanes, so two of them can take one logarithm each.
    const int half = LaneIndex() % 2;
    if (p.lse && work.Exists(half) && LaneIndex() % 4 < 2) {
      p.lse[p.FirstStatistic(work.place.sequence, work.place.head) + work.place.Index(half)] =
          (half ? rows[1] : rows[0]).Lse();
    }
    out.Scale({rows[0].normalizer, rows[1].normalizer});
    work.FinishReading();
    out.Stage(work.Own(0));
  }
};

}  // namespace

cudaError_t LaunchHopperForward(const AttentionArgs& args, cudaStream_t stream) {
  return DispatchPanels(args, [&]<typename T, int kPanels>() {
    const auto launch = [&]<int kGroups>() {
      return LaunchPipeline<ForwardPass<WarpgroupMma<T, kPanels, kGroups>>>(
          args, {args.query}, {args.key, args.value}, {args.out}, stream);
    };
    // Tiles of 128 keys run faster, but waste more at the window's edges.
    if constexpr (kPanels == 2) {
      if (std::min<int64_t>(args.left + args.right, args.keys) >= 1000)
        return launch.template operator()<8>();
    }
    return launch.template operator()<4>();
  });
}

}  // namespace jax_ops::attention
