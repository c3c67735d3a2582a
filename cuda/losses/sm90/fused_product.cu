// Cross-entropy from hidden states (fused_rows.cuh) on Hopper.
//
// A block multiplies 128 rows by one tile of 256 classes after another, 64 rows to a warpgroup. The
// two blocks of a cluster have different rows and the same classes, so each loads half of the
// embedding's tile for both.

#include "arch/sm90/launch_cluster.cuh"
#include "arch/sm90/panels.cuh"
#include "losses/fused_rows.cuh"

namespace jax_ops::losses {
namespace {

constexpr int kConsumers = 2, kClusterSize = 2, kStages = 4;
constexpr int kBlockRows = kConsumers * kTileRows, kClusterRows = kClusterSize * kBlockRows;
constexpr int kTileClasses = 256, kLoadedClasses = kTileClasses / kClusterSize;
// The epilogue takes so many groups of 16 classes at a time.
constexpr int kGroups = 8, kStagedPanels = 16 * kGroups / kPanelColumns;
// Clusters that run together take this many tiles of rows, which stay in L2.
constexpr int kSectionTiles = 8;

struct Params {
  CUtensorMap hidden, embedding, grad, tail_grad;
  FusedProblem fused;
  int sharers;                 // The rows of one head.
  int owner_tiles, row_tiles;  // Of a cluster's rows: for one head, and in all.
  int tail_column;             // Negative without a tail.
};

struct Memory {
  struct Stage {
    char hidden[kConsumers][kPanelBytes];
    char embedding[kClusterSize][kLoadedClasses * 2 * kPanelColumns];
  } stages[kStages];
  char staged[kConsumers][kStagedPanels][kPanelBytes];
  ptx::Barrier filled[kStages], freed[kStages];
};

struct Job {
  int owner, first_row;  // The cluster's first, among its head's.
  int part, first_tile, end_tile, steps;

  // The whole warp runs this.
  __device__ explicit Job(const Params& params) {
    const FusedProblem& f = params.fused;
    const int cluster = blockIdx.x / kClusterSize, parts = f.args.parts;
    const int section = cluster / parts / kSectionTiles * kSectionTiles,
              rest = cluster - section * parts;
    const int members = min(kSectionTiles, params.row_tiles - section),
              tile = section + rest % members;
    owner = tile / params.owner_tiles, first_row = tile % params.owner_tiles * kClusterRows;
    part = rest / members, steps = CeilDiv(f.args.width, kPanelColumns);
    bool is_wanted = false;
#pragma unroll 4
    for (int i = 0; i < kClusterRows; i += kWarpSize) {
      const int row = min(first_row + i + LaneIndex(), params.sharers - 1);
      is_wanted |= f.IsWanted(owner * params.sharers + row);
    }
    first_tile = Uniform(f.FirstTile(part, kTileClasses));
    end_tile = Uniform(f.FirstTile(part + __any_sync(kAllLanes, is_wanted), kTileClasses));
  }
};

// One lane runs this.
__device__ void Load(const Params& params, const Job& job, Memory& m) {
  const int rank = ptx::ClusterRank();
  RingPlace place;
  for (int tile = job.first_tile; tile < job.end_tile; ++tile) {
    for (int step = 0; step < job.steps; ++step, place.Advance(kStages)) {
      Memory::Stage& stage = m.stages[place.index];
      ptx::Barrier& filled = m.filled[place.index];
      const int column = step * kPanelColumns;
      if (place.lap > 0) m.freed[place.index].Wait(place.lap - 1);
      filled.ArriveAndExpect(sizeof(stage));
      ptx::LoadBox(ptx::ToShared(stage.hidden), &params.hidden,
                   {column, job.first_row + rank * kBlockRows, job.owner, 0, 0}, filled);
      ptx::LoadBoxToCluster<kClusterSize>(
          ptx::ToShared(stage.embedding[rank]), &params.embedding,
          {column, tile * kTileClasses + rank * kLoadedClasses, job.owner, 0, 0}, filled);
    }
  }
}

// Each warp stores its own 16 rows, and so waits for no other.
template <typename T>
__device__ __forceinline__ void StoreGroups(const Params& params, const Job& job, Memory& m,
                                            int warp,
                                            const ptx::ProductSums<kTileClasses / 16>& sums,
                                            int first_group, int tile) {
  const ptx::SharedAddress staged = ptx::ToShared(m.staged[warp / 4]);
  if (LaneIndex() == 0) ptx::WaitForBoxReads();
  __syncwarp();  // The last groups have left.
  StageGroups<kGroups>(staged, [&](int g, uint32_t (&fragments)[4]) {
    PackSums<T>(sums[first_group + g], fragments);
  });
  ptx::FenceAsyncProxy();
  __syncwarp();  // These are written.
  const int row = job.first_row + ptx::ClusterRank() * kBlockRows + 16 * warp;
#pragma unroll
  for (int panel = 0; panel < kStagedPanels; ++panel) {
    const int column = tile * kTileClasses + 16 * first_group + panel * kPanelColumns;
    static_assert(kPanelColumns == kTailClasses);
    const bool is_tail = column == params.tail_column;
    if (LaneIndex() == 0) {
      ptx::StoreBox(staged + panel * kPanelBytes + warp % 4 * 16 * 128,
                    is_tail ? &params.tail_grad : &params.grad,
                    {is_tail ? 0 : column, row, job.owner, 0, 0});
    }
  }
  __syncwarp();
}

template <typename T, bool kHasGrad>
__device__ void Compute(const Params& params, const Job& job, Memory& m, int warp) {
  const int first = job.owner * params.sharers, end = first + params.sharers;
  const int own =
      first + job.first_row + ptx::ClusterRank() * kBlockRows + 16 * warp + LaneIndex() / 4;
  FusedRow<T, kHasGrad> rows[] = {{params.fused, own, end}, {params.fused, own + 8, end}};
  const auto free = [&](int stage) {
    if (LaneIndex() < kClusterSize) m.freed[stage].ArriveInBlock(LaneIndex());
  };
  RingPlace place;
  for (int tile = job.first_tile; tile < job.end_tile; ++tile) {
    ptx::ProductSums<kTileClasses / 16> sums;
    // The first step stands apart, so that the compiler knows that the last tile's sums are spent.
    const auto start_step = [&](bool accumulate) {
      const Memory::Stage& stage = m.stages[place.index];
      const uint32_t a = ptx::PanelDescriptor(ptx::ToShared(stage.hidden[warp / 4]), kPanelBytes);
      const uint32_t b = ptx::PanelDescriptor(ptx::ToShared(stage.embedding), kPanelBytes);
      m.filled[place.index].Wait(place.lap);
      ptx::BeginProducts();
#pragma unroll
      for (int i = 0; i < kPanelColumns / 16; ++i)
        ptx::MultiplyRows<T>(sums, a + 2 * i, b + 2 * i, accumulate || i > 0);
      ptx::CommitProducts();
    };
    start_step(false);
    for (int step = 1; step < job.steps; ++step) {
      const int last = place.index;
      place.Advance(kStages);
      start_step(true);
      ptx::WaitForProducts<1>();
      free(last);
    }
    ptx::WaitForProducts();
    ptx::Pin(sums);
    free(place.index);
    place.Advance(kStages);
#pragma unroll
    for (int group = 0; group < kTileClasses / 16; group += kGroups) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        rows[half].template Add<kGroups>(sums, half, group, tile * kTileClasses);
      if (kHasGrad) StoreGroups<T>(params, job, m, warp, sums, group, tile);
    }
  }
  rows[0].Store(job.part), rows[1].Store(job.part);
  if (kHasGrad && LaneIndex() == 0) ptx::WaitForBoxReads();
}

template <typename T, bool kHasGrad>
__global__ void __launch_bounds__((kConsumers + 1) * kWarpgroupSize, 1)
    ProductKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory*>(PanelMemory());
  if (threadIdx.x < kStages)
    memory.filled[threadIdx.x].Init(1),
        memory.freed[threadIdx.x].Init(kClusterSize * kConsumers * 4);
  ptx::FenceAsyncProxy();
  ptx::SyncCluster();  // Both blocks' barriers exist.
  const int warp = Uniform(WarpIndex());
  if (warp < 4) {
    ptx::ShrinkRegisters<40>();
    if (warp == 0) {
      const Job job(params);
      if (ptx::IsLeader()) Load(params, job, memory);
    }
    __syncwarp();
    ptx::SyncCluster();
  } else {
    ptx::GrowRegisters<232>();
    Compute<T, kHasGrad>(params, Job(params), memory, warp - 4);
    ptx::SyncCluster();  // No block leaves while the other may arrive at its barriers.
  }
}

int CountRowTiles(const FusedLossArgs& args) {
  return args.rows / args.embedding.repeat * CeilDiv(args.embedding.repeat, kClusterRows);
}

}  // namespace

int CountHopperFusedParts(const FusedLossArgs& args, const Device& device) {
  constexpr int kStartupWidth = 400;  // A block takes as long to start as so much of a product.
  const int tiles = CeilDiv(args.classes, kTileClasses), most = std::min(args.parts, tiles);
  const auto cost = [&](int parts) {
    const int64_t waves =
        CeilDiv(int64_t{CountRowTiles(args)} * parts * kClusterSize, device.multiprocessors);
    return waves * (int64_t{CeilDiv(tiles, parts)} * args.width + kStartupWidth);
  };
  // With fewer parts, more rows than a section's would be in use at once.
  int best = std::min(most, device.multiprocessors / kClusterSize / kSectionTiles + 1);
  for (int parts = best; parts <= most; ++parts) best = cost(parts) < cost(best) ? parts : best;
  return best;
}

cudaError_t LaunchHopperFusedProduct(const FusedLossArgs& args, const Queue& queue) {
  const int sharers = args.embedding.repeat;
  Params params{.fused = FusedProblem(args),
                .sharers = sharers,
                .owner_tiles = CeilDiv(sharers, kClusterRows),
                .row_tiles = CountRowTiles(args),
                .tail_column = args.student.tail_grad ? args.bulk : -1};
  const auto describe = [&](CUtensorMap& map, const void* array, int64_t rows, int64_t columns,
                            int box_rows) {
    const int64_t bytes = 2 * rows * columns;
    return DescribePanels(queue, map, array, {columns, rows, args.rows / sharers, 1, 1},
                          {2 * columns, bytes, bytes, bytes}, {box_rows, 1, 1, 1});
  };
  cudaError_t error = describe(params.hidden, args.hidden, sharers, args.width, kBlockRows);
  if (!error)
    error =
        describe(params.embedding, args.embedding.data, args.classes, args.width, kLoadedClasses);
  if (!error && args.student.grad)
    error = describe(params.grad, args.student.grad, sharers, args.bulk, 16);
  if (!error && args.student.tail_grad)
    error = describe(params.tail_grad, args.student.tail_grad, sharers, kTailClasses, 16);
  if (error) return error;
  const Grid grid{int64_t{params.row_tiles} * args.parts * kClusterSize,
                  (kConsumers + 1) * kWarpgroupSize, sizeof(Memory)};
  return DispatchFusedProduct(args, [&]<typename T, bool kHasGrad>() {
    return LaunchInClusters("sm90/fused_product", ProductKernel<T, kHasGrad>, grid, kClusterSize,
                            queue, params);
  });
}

}  // namespace jax_ops::losses
