// The traversal that the three Hopper kernels share: sweep.cuh's, with the copy engine doing the
// loads and stores, and mbarriers where that has block barriers.
//
// A block stays on its multiprocessor and takes one item after another. An item is a tile of 64 own
// rows (or keys) for each of two computing warpgroups. In the third warpgroup, one warp streams the
// other side through a ring, and one warp for each computing warpgroup loads its own tiles and
// stores its results, which are staged over them.
#pragma once

#include "attention/hopper_tiles.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {

inline constexpr int kConsumers = 2;
inline constexpr int kItemRows = kConsumers * kTileRows;
inline constexpr int kMaxRingSlots = 8, kMaxOwnStages = 2;

struct PipelineParams {
  CUtensorMap own[3], streamed[2], results[2];
  Problem problem;
  Logits logits;
  bool stores[2];
  Divisor ring_slots, own_stages, by_heads, by_items;  // Items to a sequence and head.
  // With `teams`, each block takes consecutive items of one head, and the ring keeps what the next
  // item needs too. With none, the blocks take items in turn, which keeps wide windows in L2.
  int teams;
};

// Only query rows in the backward have more than the ids; other tiles get no room for the rest.
struct TileScalars {
  int32_t ids[kTileRows];
  float lse[kTileRows];
  float delta[kTileRows];  // For the pass that computes delta, lse_grad.
};

struct PipelineControl {
  ptx::Barrier filled[kMaxRingSlots], released[kMaxRingSlots];
  ptx::Barrier own_filled[kConsumers][kMaxOwnStages], staged[kConsumers][kMaxOwnStages];
};

// One streamed tile of each of two arrays.
template <Side kOwn>
struct Streamed {
  const char *first_array, *second_array;
  const TileScalars& scalars;
  int first;   // The first streamed index.
  bool mixed;  // See Mask::IsMixed.

  __device__ void Hide(const Mask<kOwn>& mask, Scores (&s)[4]) const {
    mask.Apply(s, first, mixed, [&](int g) { return scalars.ids + 16 * g; });
  }
};

// The block's items. Every warp walks them alike, and so agrees on what is where in the ring.
template <Side kOwn>
struct Items {
  int index, stride, left;
  int sequence, head, first;
  Band<kOwn> band;
  // Streamed tiles from `load_begin` to `end` are new to the ring. Tile j is load number base + j.
  int load_begin, end = 0, base = 0;

  __device__ explicit Items(const PipelineParams& params) {
    const Problem& p = params.problem;
    const int64_t per_head = p.batch * params.by_items.value();
    if (params.teams) {
      const auto [team, own_head] = params.by_heads.DivMod(blockIdx.x);
      const int begin = team * per_head / params.teams;
      index = begin * p.kv_heads + own_head, stride = p.kv_heads;
      left = (team + 1) * per_head / params.teams - begin;
    } else {
      // Under a causal mask the last queries have the most work, so they go first.
      const int items = per_head * p.kv_heads, blocks = gridDim.x, block = blockIdx.x;
      index = kOwn == Side::kQueries ? items - 1 - block : block;
      stride = kOwn == Side::kQueries ? -blocks : blocks;
      left = CeilDiv(items - block, blocks);
    }
    Enter(params, false);
  }

  // Whether the next item goes on from this one's window.
  __device__ bool Continues(const PipelineParams& params) const {
    return params.teams && left > 1 && first + kItemRows < params.problem.template Count<kOwn>();
  }

  __device__ void Next(const PipelineParams& params) {
    const bool continues = Continues(params);
    index += stride;
    if (--left > 0) Enter(params, continues);
  }

  __device__ static Range InTiles(Range range) {
    return {range.begin / kTileRows, CeilDiv(range.end, kTileRows)};
  }

 private:
  __device__ void Enter(const PipelineParams& params, bool continues) {
    const auto [rest, own_head] = params.by_heads.DivMod(index);
    const auto [own_sequence, item] = params.by_items.DivMod(rest);
    sequence = own_sequence, head = own_head, first = item * kItemRows;
    if (!continues) band = Band<kOwn>(params.problem, sequence);
    const Range window = InTiles(band.Union(params.problem, first, kItemRows));
    load_begin = continues ? end : window.begin;
    base += end - load_begin;
    end = window.end;
  }
};

template <typename Pass>
class Pipeline {
 public:
  using Mma = typename Pass::Mma;
  static constexpr Side kOwn = Pass::kOwn, kStreamed = Other(kOwn);
  static constexpr int kOwnBytes = Pass::kOwnArrays * Mma::kTileBytes,
                       kSlotBytes = 2 * Mma::kTileBytes;
  template <Side kSide>
  static constexpr int kScalarBytes =
      kSide == Side::kQueries && Pass::kIsBackward ? sizeof(TileScalars) : sizeof(TileScalars::ids);

  static constexpr size_t SharedBytes(int own_stages, int ring_slots) {
    return kConsumers * own_stages * (kOwnBytes + kScalarBytes<kOwn>)+ring_slots *
           (kSlotBytes + kScalarBytes<kStreamed>)+sizeof(PipelineControl);
  }

  // With no static shared memory before it, the dynamic memory is aligned as panels must be.
  __device__ explicit Pipeline(const PipelineParams& params)
      : params_(params),
        p_(params.problem),
        own_(DynamicSharedMemory()),
        ring_(own_ + kConsumers * params.own_stages.value() * kOwnBytes),
        control_(
            *reinterpret_cast<PipelineControl*>(ring_ + params.ring_slots.value() * kSlotBytes)) {}

  __device__ void InitBarriers() const {
    for (int slot = 0; slot < kMaxRingSlots; ++slot) {
      control_.filled[slot].Init(HasScalars<kStreamed>() ? 1 + kWarpSize : 1);
      control_.released[slot].Init(kConsumers * 4);
    }
    for (int i = 0; i < kConsumers * kMaxOwnStages; ++i) {
      control_.own_filled[i / kMaxOwnStages][i % kMaxOwnStages].Init(
          HasScalars<kOwn>() ? 1 + kWarpSize : 1);
      control_.staged[i / kMaxOwnStages][i % kMaxOwnStages].Init(kWarpgroupSize);
    }
    ptx::FenceAsyncProxy();
  }

  // A whole warp runs this.
  __device__ void Stream() const {
    for (Items<kOwn> item(params_); item.left > 0; item.Next(params_)) {
      for (int tile = item.load_begin; tile < item.end; ++tile) {
        const auto [lap, slot] = params_.ring_slots.DivMod(item.base + tile);
        if (lap > 0) control_.released[slot].Wait(lap - 1);
        if (LaneIndex() == 0) {
          control_.filled[slot].ArriveAndExpect(kSlotBytes);
          ForEachPanel<kStreamed, 2>(item, tile * kTileRows, ring_ + slot * kSlotBytes,
                                     [&](int array, auto address, const auto& corner) {
                                       ptx::LoadBox(address, &params_.streamed[array], corner,
                                                    control_.filled[slot]);
                                     });
        }
        if (HasScalars<kStreamed>()) {
          CopyScalars<kStreamed>(item, tile * kTileRows, StreamedScalars(slot),
                                 control_.filled[slot]);
        }
        __syncwarp();
      }
    }
    ptx::CommitCopies();
    ptx::WaitForCopies();  // A warp must not exit with copies in flight.
  }

  // A whole warp runs this for each computing warpgroup.
  __device__ void Serve(int consumer) const {
    const int stages = params_.own_stages.value();
    const bool leads = LaneIndex() == 0;
    Items<kOwn> loading(params_), storing(params_);
    for (int turn = 0; storing.left > 0; ++turn) {
      const auto [lap, stage] = params_.own_stages.DivMod(turn);
      const auto for_each_panel = [&]<int kArrays>(const Items<kOwn>& item, auto visit) {
        if (leads)
          ForEachPanel<kOwn, kArrays>(item, item.first + consumer * kTileRows,
                                      OwnTiles(consumer, stage), visit);
      };
      if (turn >= stages) {
        control_.staged[consumer][stage].Wait(lap - 1);
        for_each_panel.template operator()<Pass::kResults>(
            storing, [&](int array, auto address, const auto& corner) {
              if (params_.stores[array]) ptx::StoreBox(address, &params_.results[array], corner);
            });
        storing.Next(params_);
        ptx::WaitForBoxReads();
        __syncwarp();
      }
      if (loading.left == 0) continue;
      ptx::Barrier& filled = control_.own_filled[consumer][stage];
      if (leads) filled.ArriveAndExpect(kOwnBytes);
      for_each_panel.template operator()<Pass::kOwnArrays>(
          loading, [&](int array, auto address, const auto& corner) {
            ptx::LoadBox(address, &params_.own[array], corner, filled);
          });
      if (HasScalars<kOwn>()) {
        CopyScalars<kOwn>(loading, loading.first + consumer * kTileRows,
                          OwnScalars(consumer, stage), filled);
      }
      loading.Next(params_);
      if (loading.left == 0 || stages > 1) continue;
      // With one stage the next load cannot start before this item ends, so bring it as far as L2.
      for_each_panel.template operator()<Pass::kOwnArrays>(
          loading, [&](int array, auto, const auto& corner) {
            ptx::PrefetchBox(&params_.own[array], corner);
          });
    }
  }

  // A whole warpgroup runs this.
  __device__ void Compute(int consumer) const {
    int released = 0, arrived = 0;  // Counts of loads.
    const auto await = [&](int load) {
      const auto [lap, slot] = params_.ring_slots.DivMod(load);
      if (load >= arrived) control_.filled[slot].Wait(lap), arrived = load + 1;
      return slot;
    };
    // Tiles that only the other warpgroup reads are released too, and in order.
    const auto release_before = [&](int load) {
      for (; released < load; ++released) {
        const int slot = await(released);
        __syncwarp();  // Every lane has read the slot's scalars.
        if (LaneIndex() == 0) control_.released[slot].Arrive();
      }
    };

    int turn = 0;
    for (Items<kOwn> item(params_); item.left > 0; item.Next(params_), ++turn) {
      const int first = item.first + consumer * kTileRows;
      const Place place{item.sequence, item.head, 0, first + WarpIndex() % 4 * 16};
      Range window{item.end, item.end};
      if (first < p_.Count<kOwn>()) window = item.InTiles(item.band.Union(p_, first, kTileRows));
      const int kept = item.Continues(params_)
                           ? item.band.Of(p_, first + kItemRows).begin / kTileRows
                           : item.end;
      release_before(item.base + min(window.begin, kept));

      const auto [lap, stage] = params_.own_stages.DivMod(turn);
      char* const own = OwnTiles(consumer, stage);
      control_.own_filled[consumer][stage].Wait(lap);
      const TileScalars& own_scalars = OwnScalars(consumer, stage);
      const Mask<kOwn> mask(p_, item.band, place,
                            [&](int index) { return own_scalars.ids[index % kTileRows]; });
      Pass pass(p_, place, own, own_scalars);
      for (int tile = window.begin; tile < window.end; ++tile) {
        const int slot = await(item.base + tile);
        const char* const tiles = ring_ + slot * kSlotBytes;
        const TileScalars& scalars = StreamedScalars(slot);
        const bool mixed = p_.query_ids && mask.IsMixed(scalars.ids[LaneIndex()],
                                                        scalars.ids[LaneIndex() + kWarpSize]);
        pass.Visit(params_, own, {tiles, tiles + Mma::kTileBytes, scalars, tile * kTileRows, mixed},
                   mask);
        release_before(item.base + min(tile + 1, kept));
      }
      ptx::SyncThreads(1 + consumer, kWarpgroupSize);  // Every warp has read the own tiles.
      pass.End(p_, place, own);
      ptx::FenceAsyncProxy();
      control_.staged[consumer][stage].Arrive();
      release_before(item.base + min(item.end, kept));
    }
  }

 private:
  template <Side kSide>
  __device__ bool HasScalars() const {
    return (kSide == Side::kQueries && Pass::kIsBackward) || p_.query_ids;
  }

  __device__ char* OwnTiles(int consumer, int stage) const {
    return own_ + (stage * kConsumers + consumer) * kOwnBytes;
  }

  __device__ TileScalars& StreamedScalars(int slot) const {
    return *reinterpret_cast<TileScalars*>(reinterpret_cast<char*>(&control_ + 1) +
                                           slot * kScalarBytes<kStreamed>);
  }

  __device__ TileScalars& OwnScalars(int consumer, int stage) const {
    char* const first = reinterpret_cast<char*>(&StreamedScalars(params_.ring_slots.value()));
    return *reinterpret_cast<TileScalars*>(first +
                                           (stage * kConsumers + consumer) * kScalarBytes<kOwn>);
  }

  // Calls `visit(array, shared address, corner)` for the tiles of kArrays arrays at `tiles`.
  template <Side kSide, int kArrays, typename Visit>
  __device__ void ForEachPanel(const Items<kOwn>& item, int first, const char* tiles,
                               Visit visit) const {
    const int token = p_.Locate<kSide>(first).quotient;
#pragma unroll
    for (int i = 0; i < kArrays * Mma::kPanels; ++i) {
      const ptx::Corner corner = {i % Mma::kPanels * 64, 0, item.head, token, item.sequence};
      visit(i / Mma::kPanels, ptx::ToShared(tiles) + i * ptx::kPanelBytes, corner);
    }
  }

  template <Side kSide>
  __device__ void CopyScalars(const Items<kOwn>& item, int first, TileScalars& scalars,
                              ptx::Barrier& filled) const {
#pragma unroll 1
    for (int i = LaneIndex(); i < kTileRows; i += kWarpSize) {
      CopyId<kSide>(p_, item.sequence, first + i, scalars.ids + i);
      if constexpr (kSide == Side::kQueries && Pass::kIsBackward) {
        CopyStatistic(p_, p_.lse, item.sequence, item.head, first + i, scalars.lse + i);
        CopyStatistic(p_, kSide == kOwn ? p_.lse_grad : p_.delta, item.sequence, item.head,
                      first + i, scalars.delta + i);
      }
    }
    filled.ArriveAfterCopies();
  }

  const PipelineParams& params_;
  const Problem& p_;
  char *own_, *ring_;
  PipelineControl& control_;
};

// A Pass holds a warpgroup's registers for one tile, and has:
//   Mma, kOwn, kOwnArrays, kResults, kIsBackward
//   Pass(problem, place, own, own scalars), Visit(params, own, streamed, mask) for each tile, and
//   End(problem, place, own), which stages result i over own tile i
template <typename Pass>
__global__ void __launch_bounds__((kConsumers + 1) * kWarpgroupSize, 1)
    PipelineKernel(const __grid_constant__ PipelineParams params) {
  const Pipeline<Pass> pipeline(params);
  if (threadIdx.x == 0) pipeline.InitBarriers();
  __syncthreads();  // The barriers exist.
  // Through a shuffle, so that the compiler knows that the whole warp branches alike.
  const int warp = __shfl_sync(kAllLanes, WarpIndex(), 0);
  if (warp < 4) {
    ptx::ShrinkRegisters<40>();
    if (warp == kConsumers) pipeline.Stream();
    if (warp < kConsumers) pipeline.Serve(warp);
  } else {
    ptx::GrowRegisters<232>();
    pipeline.Compute(warp / 4 - 1);
  }
}

template <typename Pass>
cudaError_t LaunchPipeline(const AttentionArgs& args, const HeadArray (&own)[Pass::kOwnArrays],
                           const HeadArray (&streamed)[2],
                           const HeadArray (&results)[Pass::kResults], cudaStream_t stream) {
  constexpr Side kOwn = Pass::kOwn, kStreamed = Other(kOwn);
  PipelineParams params{.problem = Problem(args), .logits = Logits(args)};
  const Problem& p = params.problem;
  cudaError_t error = cudaSuccess;
  const auto describe = [&](CUtensorMap& map, const HeadArray& array, Side side) {
    if (!error && array.data) error = MakeTensorMap(map, args, array, side);
    return array.data != nullptr;
  };
  for (int i = 0; i < Pass::kOwnArrays; ++i) describe(params.own[i], own[i], kOwn);
  for (int i = 0; i < 2; ++i) describe(params.streamed[i], streamed[i], kStreamed);
  for (int i = 0; i < Pass::kResults; ++i)
    params.stores[i] = describe(params.results[i], results[i], kOwn);
  if (error) return error;

  const Device device = CurrentDevice();
  const auto fits = [&](int stages, int slots) {
    return Pipeline<Pass>::SharedBytes(stages, slots) <= device.shared_bytes_per_block;
  };
  // A second own stage is worth more than a fifth slot.
  const int stages = fits(2, 4) ? 2 : 1;
  int slots = kMaxRingSlots;
  while (!fits(stages, slots)) --slots;
  params.own_stages = Divisor(stages), params.ring_slots = Divisor(slots);
  params.by_heads = Divisor(p.kv_heads),
  params.by_items = Divisor(CeilDiv(p.Count<kOwn>(), kItemRows));

  const int per_head = p.batch * params.by_items.value();
  int64_t blocks = std::min<int64_t>(int64_t{per_head} * p.kv_heads, device.multiprocessors);
  // A warpgroup holds its whole window while it waits for the last tile of it.
  if (WindowSpan(args, kOwn, kTileRows, kTileRows) < slots) {
    params.teams = CountRuns(per_head, p.kv_heads, device.multiprocessors, 1, INT_MAX);
    blocks = int64_t{params.teams} * p.kv_heads;
  }
  const Grid grid{blocks, (kConsumers + 1) * kWarpgroupSize,
                  Pipeline<Pass>::SharedBytes(stages, slots)};
  return Launch(PipelineKernel<Pass>, grid, stream, params);
}

}  // namespace jax_ops::attention
