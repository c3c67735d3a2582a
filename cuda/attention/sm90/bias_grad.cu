// The bias's gradient (bias_sums.cuh) on Hopper, for a bias with a row for each query.
//
// Two warpgroups own 64 tokens each of a tile of 64 keys. One more warp loads the four arrays of
// each use through a ring.

#include "attention/bias_sums.cuh"
#include "attention/kernels.h"
#include "attention/sm90/tiles.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kConsumers = 2, kConsumerWarps = 4 * kConsumers;

struct Params {
  CUtensorMap rows[2], keys[2];  // For the scores, and then for their weights' gradients.
  Problem problem;
  Logits logits;
  BiasTiling tiling;
};

template <typename Mma>
struct Memory {
  static constexpr int kStages = 4 / Mma::kPanels;

  struct Stage {
    char rows[kConsumers][2][Mma::kOwnBytes], keys[2][Mma::kStreamedBytes];
  } stages[kStages];
  ptx::Barrier filled[kStages], freed[kStages];
};

// A whole warp runs this.
template <typename Mma>
__device__ void Load(const Params& params, const BiasTile& tile, Memory<Mma>& m) {
  RingPlace place;
  tile.ForEachUse([&](const BiasUse& use) {
    auto& stage = m.stages[place.index];
    ptx::Barrier& filled = m.filled[place.index];
    if (ptx::IsLeader()) {
      if (place.lap > 0) m.freed[place.index].Wait(place.lap - 1);
      filled.ArriveAndExpect(sizeof(stage));
#pragma unroll
      for (int i = 0; i < 2 * Mma::kPanels; ++i) {
        const int array = i % 2, panel = i / 2;
        const auto load = [&](char* to, const CUtensorMap& map, int member, int token) {
          ptx::LoadBox(ptx::ToShared(to) + panel * kPanelBytes, &map,
                       {panel * kPanelColumns, member, use.head, token, use.sequence}, filled);
        };
        load(stage.keys[array], params.keys[array], 0, tile.first_key);
#pragma unroll
        for (int group = 0; group < kConsumers; ++group) {
          load(stage.rows[group][array], params.rows[array], use.member,
               use.first_token + group * kTileRows);
        }
      }
    }
    __syncwarp();
    place.Advance(m.kStages);
  });
}

template <typename Mma>
__device__ void Compute(const Params& params, const BiasTile& tile, Memory<Mma>& m, int group) {
  const Problem& p = params.problem;
  BiasSums<4> sums(p, params.logits, tile);
  RingPlace place;
  tile.ForEachUse([&](const BiasUse& use) {
    const auto& stage = m.stages[place.index];
    Scores s[4], grad[4];
    sums.Prepare(use);
    m.filled[place.index].Wait(place.lap);
    ptx::BeginProducts();
    Mma::StartScores(s, ptx::ToShared(stage.rows[group][0]), ptx::ToShared(stage.keys[0]));
    Mma::StartWeightGrads(grad, ptx::ToShared(stage.rows[group][1]), ptx::ToShared(stage.keys[1]));
    ptx::CommitProducts();
    ptx::WaitForProducts();
    ptx::Pin(s), ptx::Pin(grad);
    if (LaneIndex() == 0) m.freed[place.index].Arrive();
    sums.Add<false>(use, s, grad);
    place.Advance(m.kStages);
  });
  ForEachSum<4>([&](int g, int j, int i) {
    const int token = sums.LocalToken(i / 2), key = tile.first_key + ColumnOf(g, j, i);
    if (tile.first_token + token < p.queries && key < p.keys)
      tile.Gradient()[token * p.bias.token_stride + key] = sums.sums[g][j][i];
  });
}

template <typename Mma>
__global__ void __launch_bounds__((kConsumerWarps + 1) * kWarpSize, 1)
    BiasGradKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory<Mma>*>(PanelMemory());
  if (threadIdx.x < memory.kStages)
    memory.filled[threadIdx.x].Init(1), memory.freed[threadIdx.x].Init(kConsumerWarps);
  ptx::FenceAsyncProxy();
  __syncthreads();  // The barriers exist.
  const BiasTile tile(params.problem, params.tiling);
  const int warp = Uniform(WarpIndex());
  warp == kConsumerWarps ? Load(params, tile, memory) : Compute(params, tile, memory, warp / 4);
}

}  // namespace

cudaError_t LaunchHopperBiasGrad(const AttentionArgs& args, const Queue& queue) {
  Params params{.problem = Problem(args),
                .logits = Logits(args),
                .tiling = {args, kConsumers * kTileRows, kTileRows}};
  cudaError_t error = DescribeArrays(queue, params.rows, args, {args.query, args.out_grad},
                                     Side::kQueries, kTileRows, /*of_one_head=*/true);
  if (!error)
    error =
        DescribeArrays(queue, params.keys, args, {args.key, args.value}, Side::kKeys, kTileRows);
  if (error) return error;
  return DispatchPanels(args, [&]<typename H>() {
    if constexpr (H::kPanels <= 2) {
      using Mma = WarpgroupMma<H>;
      const Grid grid{params.tiling.blocks, (kConsumerWarps + 1) * kWarpSize, sizeof(Memory<Mma>)};
      return Launch("sm90/bias_grad", BiasGradKernel<Mma>, grid, queue, params);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::attention
