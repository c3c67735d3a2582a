// The bias's gradient (bias_sums.cuh) on Hopper, for a bias with a row for each query.
//
// Two warpgroups own 64 tokens each of a tile of 64 keys. The four arrays of each use come through
// a ring, and one more warp adds a note with all else that the use needs. L2's bandwidth bounds the
// pass, so the two blocks of a cluster take neighbouring keys, and each loads half the rows for
// both.

#include "arch/sm90/launch_cluster.cuh"
#include "attention/bias_sums.cuh"
#include "attention/kernels.h"
#include "attention/sm90/tiles.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kConsumers = 2, kConsumerWarps = 4 * kConsumers, kClusterSize = kConsumers;
constexpr int kTokens = kConsumers * kTileRows, kThreads = (kConsumerWarps + 2) * kWarpSize;
static_assert(kTokens == kBiasTileTokens && kTileRows == kBiasTileKeys);

struct Params {
  CUtensorMap rows[2], keys[2];  // For the scores, and then for their weights' gradients.
  Problem problem;
  Logits logits;
  BiasTiling tiling;
};

struct Note {
  BiasRow rows[kTokens];
  BiasUse use;  // Its sequence is negative after the last.
  int is_whole;
};

template <typename Mma>
struct Memory {
  static constexpr int kStages = 4 / Mma::kPanels;

  struct Stage {
    char rows[kConsumers][2][Mma::kOwnBytes], keys[2][Mma::kStreamedBytes];
  } stages[kStages];
  Note notes[kStages];
  ptx::Barrier filled[kStages], freed[kStages], note_written[kStages], note_read[kStages];
};

// A whole warp runs each of the next two.
template <typename Mma>
__device__ void LoadStages(const Params& params, const BiasTile& tile, Memory<Mma>& m) {
  const int rank = ptx::ClusterRank();
  RingPlace place;
  tile.ForEachUse([&](const BiasUse& use) {
    auto& stage = m.stages[place.index];
    ptx::Barrier& filled = m.filled[place.index];
    if (ptx::IsLeader()) {
      if (place.lap > 0) m.freed[place.index].Wait(place.lap - 1);
      filled.ArriveAndExpect(sizeof(stage));
#pragma unroll
      for (int i = 0; i < 2 * Mma::kPanels; ++i) {
        const int array = i % 2, column = i / 2 * kPanelColumns, byte = i / 2 * kPanelBytes;
        ptx::LoadBox(ptx::ToShared(stage.keys[array]) + byte, &params.keys[array],
                     {column, 0, use.head, tile.first_key, use.sequence}, filled);
        ptx::LoadBoxToCluster<kClusterSize>(
            ptx::ToShared(stage.rows[rank][array]) + byte, &params.rows[array],
            {column, use.member, use.head, use.first_token + rank * kTileRows, use.sequence},
            filled);
      }
    }
    __syncwarp();
    place.Advance(m.kStages);
  });
}

template <typename Mma>
__device__ void WriteNotes(const Problem& p, const BiasTile& tile, Memory<Mma>& m) {
  RingPlace place;
  const auto write = [&](const BiasUse& use, bool is_whole, auto copy) {
    Note& note = m.notes[place.index];
    if (place.lap > 0) m.note_read[place.index].Wait(place.lap - 1);
    copy(note.rows);
    m.note_written[place.index].ArriveAfterCopies();
    if (LaneIndex() == 0) note.use = use, note.is_whole = is_whole;
    m.note_written[place.index].Arrive();
    place.Advance(m.kStages);
  };
  tile.ForEachUse([&](const BiasUse& use) {
    write(use, tile.IsWhole(use), [&](BiasRow* rows) {
#pragma unroll
      for (int done = 0; done < kTokens; done += kWarpSize) {
        const int local = done + LaneIndex();
        const int64_t row = BiasRow::IndexOf(p, use, local);
        ptx::CopyAsync<8>(ptx::ToShared(&rows[local].denominator), p.denominators + row);
        ptx::CopyAsync<4>(ptx::ToShared(&rows[local].delta), p.delta + row);
      }
    });
  });
  write({.sequence = -1}, false, [](BiasRow*) {});
  ptx::CommitCopies();
  ptx::WaitForCopies();  // A warp must not exit with copies in flight.
}

template <typename Mma>
__device__ void Compute(const Params& params, const BiasTile& tile, Memory<Mma>& m, int group) {
  const Problem& p = params.problem;
  BiasSums<4> sums(p, params.logits, tile);
  for (RingPlace place;; place.Advance(m.kStages)) {
    const int index = Uniform(place.index);
    const Note& note = m.notes[index];
    m.note_written[index].Wait(place.lap);
    const BiasUse use = note.use;
    if (Uniform(use.sequence) < 0) break;
    const BiasRow rows[] = {note.rows[sums.LocalToken(0)], note.rows[sums.LocalToken(1)]};
    sums.Prepare(use, note.is_whole);
    m.note_read[index].Arrive();

    const auto& stage = m.stages[index];
    Scores s[4], grad[4];
    m.filled[index].Wait(place.lap);
    ptx::BeginProducts();
    Mma::StartScores(s, ptx::ToShared(stage.rows[group][0]), ptx::ToShared(stage.keys[0]));
    Mma::StartWeightGrads(grad, ptx::ToShared(stage.rows[group][1]), ptx::ToShared(stage.keys[1]));
    ptx::CommitProducts();
    ptx::WaitForProducts();
    ptx::Pin(s), ptx::Pin(grad);
    if (LaneIndex() < kClusterSize) m.freed[index].ArriveInBlock(LaneIndex());
    sums.Add<false>(use, rows, s, grad);
  }
  sums.Store(tile);
}

template <typename Mma>
__global__ void __launch_bounds__(kThreads, 1)
    BiasGradKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory<Mma>*>(PanelMemory());
  if (const int i = threadIdx.x; i < memory.kStages) {
    memory.filled[i].Init(1), memory.freed[i].Init(kClusterSize * kConsumerWarps);
    memory.note_written[i].Init(2 * kWarpSize),
        memory.note_read[i].Init(kConsumerWarps * kWarpSize);
  }
  ptx::FenceAsyncProxy();
  ptx::SyncCluster();  // Both blocks' barriers exist.
  const BiasTile tile(params.problem, params.tiling);
  const int warp = Uniform(WarpIndex());
  if (warp < kConsumerWarps) Compute(params, tile, memory, warp / 4);
  if (warp == kConsumerWarps) LoadStages(params, tile, memory);
  if (warp > kConsumerWarps) WriteNotes(params.problem, tile, memory);
  __syncwarp();
  ptx::SyncCluster();  // No block leaves while the other may arrive at its barriers.
}

}  // namespace

cudaError_t LaunchHopperBiasGrad(const AttentionArgs& args, const Queue& queue) {
  Params params{.problem = Problem(args),
                .logits = Logits(args),
                .tiling = {args, kTokens, kTileRows, kClusterSize}};
  cudaError_t error = DescribeArrays(queue, params.rows, args, {args.query, args.out_grad},
                                     Side::kQueries, kTileRows, /*of_one_head=*/true);
  if (!error)
    error =
        DescribeArrays(queue, params.keys, args, {args.key, args.value}, Side::kKeys, kTileRows);
  if (error) return error;
  return DispatchPanels(args, [&]<typename H>() {
    if constexpr (H::kPanels <= 2) {
      using Mma = WarpgroupMma<H>;
      const Grid grid{params.tiling.blocks, kThreads, sizeof(Memory<Mma>)};
      return LaunchInClusters("sm90/bias_grad", BiasGradKernel<Mma>, grid, kClusterSize, queue,
                              params);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::attention
