// What the Hopper kernels share beyond their pipeline: a computing warpgroup's view of it, the
// kernel around a Pass, and its launch.
#pragma once

#include <bit>
#include <initializer_list>

#include "arch/sm90/launch_cluster.cuh"
#include "attention/sm90/pair_steps.cuh"
#include "attention/sm90/pipeline.cuh"
#include "attention/softmax_backward.cuh"

namespace jax_ops::attention {

// One own tile and its window, as a warp of the warpgroup that owns it sees them.
template <typename Pass>
class Work {
 public:
  using Mma = typename Pass::Mma;
  static constexpr Side kOwn = Pass::kOwn;

  // The groups of a tile that this block takes through the softmax: all of them, but in the
  // backward of half a head (backward_products.cuh).
  static constexpr int kShare = Mma::kGroups / (Pass::kIsBackward ? Mma::kHalves : 1);
  using Share = Scores[kShare];
  using ShareWeights = typename Mma::template WeightsOf<kShare>;
  __device__ static int FirstOfShare() {
    return kShare < Mma::kGroups ? ptx::ClusterRank() * kShare : 0;
  }

  // A streamed tile. Its two arrays are consecutive loads.
  struct Tile {
    int load, slot, first;
  };

  const PipelineParams& params;
  const Problem& p;
  const Place place;
  const int tiles;

  __device__ Work(const Pipeline<Pass>& pipeline, const Job& job, int buffer, int warp,
                  int& exchanges)
      : params(pipeline.params),
        p(pipeline.p),
        place{job.sequence, job.head, 0, job.first + warp % 4 * 16},
        tiles(Uniform(job.tiles)),
        pipeline_(pipeline),
        buffer_(buffer),
        warp_(warp),
        exchanges_(exchanges),
        first_met_(Band<kOwn>(job.lower, job.upper).Of(p, job.first).begin),
        is_mixed_(pipeline.IsMixed(buffer)),
        first_tile_{Uniform(job.first_load), 0, Uniform(job.first_streamed)},
        mask_(p, WindowOf(job), place, ReadsIds(),
              [&](int index) {
                return OwnScalar<int32_t>(params.own_scalars.ids, max(index - job.first, 0));
              }),
        pairs_(p, job.sequence, OwnIndices(job)) {
    first_tile_.slot = params.slots.DivMod(first_tile_.load).remainder;
  }

  // The row of the own tile that holds the lane's own index, and whether that index exists.
  __device__ int LocalRow(int half) const { return warp_ % 4 * 16 + LaneIndex() / 4 + 8 * half; }
  __device__ bool Exists(int half) const {
    return LocalRow(half) < params.schedule.own_rows.value() &&
           KeptPlace().Index(half) < p.Count<kOwn>();
  }

  __device__ const char* OwnBytes(int array) const {
    return pipeline_.Buffer(buffer_) + array * Mma::kOwnBytes;
  }
  __device__ ptx::SharedAddress Own(int array) const { return ptx::ToShared(OwnBytes(array)); }

  template <typename T>
  __device__ T OwnScalar(int offset, int row) const {
    return reinterpret_cast<const T*>(pipeline_.OwnScalars(buffer_) + offset)[row];
  }

  __device__ int FirstMet() const { return first_met_; }
  __device__ Tile FirstTile() const { return first_tile_; }
  __device__ Tile After(const Tile& tile) const {
    return {tile.load + 2, SlotOf(tile, 2), tile.first + params.schedule.streamed_rows.value()};
  }

  __device__ ptx::SharedAddress Address(const Tile& tile, int array) const {
    return pipeline_.Slot(SlotOf(tile, array));
  }
  __device__ ptx::SharedAddress Await(const Tile& tile, int array) const {
    pipeline_.WaitForLoad(tile.load + array);
    return Address(tile, array);
  }
  // Every 8-bit tile needs this before its products. It takes both arrays at once, since the
  // weights leave no registers for it later.
  __device__ void Widen(const Tile& tile) const {
#pragma unroll 1
    for (int array = 0; array < 2; ++array)
      pipeline_.control().float8.Widen(tile.load + array, SlotOf(tile, array), Await(tile, array));
  }
  __device__ void Free(const Tile& tile, int array) const {
    pipeline_.FreeSlot(SlotOf(tile, array), array, ReadsIds() || pipeline_.HasSeeds());
  }

  __device__ void Skip(const Tile& tile) const {
#pragma unroll
    for (int array = 0; array < 2; ++array) Await(tile, array), Free(tile, array);
  }

  // Calls `visit(tile)` for each tile that is not all holes, and skips the others.
  __device__ __forceinline__ void ForEachTile(auto visit) {
    Tile tile = FirstTile();
    for (int left = tiles; left > 0; --left, tile = After(tile)) {
      if (!Enter(tile)) {
        Skip(tile);
        continue;
      }
      visit(tile);
    }
  }

  // The statistic at `offset`, for the streamed row of score [g][j][i] of the share.
  __device__ float Statistic(const Tile& tile, int offset, int g, int j, int i) const {
    return ColumnScalar(pipeline_.StreamedScalars(tile.load) + offset + 64 * (FirstOfShare() + g),
                        j, i);
  }

  __device__ float Shift(const Tile& tile, int g, int j, int i) const {
    return BackwardShift(Statistic(tile, ScalarLayout::kLse, g, j, i));
  }

  // Reading this again spares registers.
  __device__ const Job& job() const { return pipeline_.control().jobs[buffer_]; }
  __device__ Place ReadPlace() const {
    return {job().sequence, job().head, 0, job().first + ptx::Opaque(warp_) % 4 * 16};
  }
  __device__ Place KeptPlace() const { return Pass::kForm == Form::kUsual ? place : ReadPlace(); }
  __device__ Range OwnIndices(const Job& job) const {
    return {job.first, job.first + params.schedule.own_rows.value()};
  }
  __device__ int StreamEnd() const {
    return job().first_streamed + job().tiles * params.schedule.streamed_rows.value();
  }
  __device__ ptx::SharedAddress BiasMemory() const { return pipeline_.BiasOf(ptx::Opaque(warp_)); }

  __device__ Exchange Twin() const { return {pipeline_.Inboxes()[warp_ - 4], exchanges_}; }
  // Starts a turn.
  __device__ Handover Partner() const { return {pipeline_.Inboxes() + warp_ % 4 * 2, exchanges_}; }
  __device__ int Role() const { return (warp_ / 4 - 1) % Pass::kRoles; }

  // Completes sums over the head's columns.
  __device__ void AddOtherHalf(auto& scores) const {
    if constexpr (Mma::kHalves > 1) Twin().Send(scores), Twin().AddReceived(scores);
  }

  // See PairSteps.
  __device__ bool Enter(const Tile& tile) {
    return pairs_.Enter(*this, IndicesOf(tile), FirstOfShare());
  }
  __device__ void DrawDropout(const Tile& tile) {
    const char* const own = pipeline_.OwnScalars(buffer_) + params.own_scalars.seeds;
    pairs_.DrawDropout(p, own + 4 * LocalRow(0),
                       pipeline_.StreamedScalars(tile.load) + params.streamed_scalars.seeds,
                       job().drop_limit);
  }
  __device__ void AddBias(const Tile& tile, Share& s) { pairs_.AddBias(*this, IndicesOf(tile), s); }
  __device__ void Drop(Share& weights) const { pairs_.Drop(p, weights); }
  __device__ void UndoDropout(Share& grad) const { pairs_.UndoDropout(p, grad, job().kept_scale); }
  __device__ float KeptScale() const { return kChangesWeights<Pass::kForm> ? job().kept_scale : 1; }

  __device__ bool HasLargeRows(const Tile& tile) const {
    return AnyIsLarge<16 * Mma::kGroups>(pipeline_.StreamedScalars(tile.load) + ScalarLayout::kLse);
  }

  __device__ void Hide(const Tile& tile, Share& s) const {
    const int first = 16 * FirstOfShare();
    pairs_.HideHoles(s);
    mask_.ApplyToTile(s, tile.first + first, ReadsIds(), [&] { return Ids(tile) + first; });
  }
  // In the usual form.
  __device__ bool HidesNothing(const Tile& tile) const {
    return mask_.template SparesTile<kShare>(tile.first, ReadsIds(), [&] { return Ids(tile); });
  }
  // For the tile's groups from `first` on, in a pass that is told which windows need their ids.
  template <int kCount>
  __device__ void HideGroups(const Tile& tile, int first, Scores (&s)[kCount]) const {
    mask_.Apply(s, tile.first + 16 * first, ReadsIds(),
                [&](int g) { return Ids(tile) + 16 * (first + g); });
  }

  // Zeroes the own tiles' unused rows (Band::IsUnused). The forward has no need: its own rows reach
  // only their scores, and the mask replaces those.
  __device__ void ClearUnused() const {
    if (!p.may_have_unused) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!mask_.IsUnused(half)) continue;
      const ptx::SharedAddress row = Own(Role()) + LocalRow(half) * 128 + LaneIndex() % 4 * 32;
#pragma unroll 1
      for (int byte = 0; byte < Pipeline<Pass>::kBufferBytes / Pass::kRoles;
           byte += Mma::kOwnPanelBytes)
        ptx::StoreShared(row + byte, Vector<float>{}),
            ptx::StoreShared(row + byte + 16, Vector<float>{});
    }
    ptx::FenceAsyncProxy();
    SyncWarpgroup();  // The zeros are written.
  }

  // Goes between the last product and the staging of results over the own tiles.
  __device__ void FinishReading() const { SyncWarpgroup(); }

 private:
  __device__ void SyncWarpgroup() const { ptx::SyncThreads(warp_ / 4, kWarpgroupSize); }

  __device__ static auto WindowOf(const Job& job) {
    if constexpr (kTakesRanges<Pass::kForm>) {
      return Ranges<kOwn>(job.sequence);
    } else {
      return Band<kOwn>(job.lower, job.upper);
    }
  }
  __device__ Range IndicesOf(const Tile& tile) const { return {tile.first, After(tile).first}; }

  __device__ bool ReadsIds() const {
    return Pipeline<Pass>::kIsNarrow ? is_mixed_ : p.query_ids != nullptr;
  }
  __device__ const int32_t* Ids(const Tile& tile) const {
    return reinterpret_cast<const int32_t*>(pipeline_.StreamedScalars(tile.load) +
                                            params.streamed_scalars.ids);
  }

  __device__ int SlotOf(const Tile& tile, int array) const {
    const int slot = tile.slot + array, slots = params.slots.value();
    return array == 0 || slot < slots ? slot : slot - slots;
  }

  const Pipeline<Pass>& pipeline_;
  int buffer_, warp_;
  int& exchanges_;
  int first_met_;
  bool is_mixed_;
  Tile first_tile_;
  Mask<kOwn> mask_;
  PairSteps<kOwn, kShare, Pass::kForm> pairs_;
};

// Pass::Run(work) takes a warpgroup through one own tile, and stages result i over own array i.
template <typename Pass>
__global__ void __launch_bounds__((Pipeline<Pass>::kWarpgroups + 1) * kWarpgroupSize, 1)
    PipelineKernel(const __grid_constant__ PipelineParams params) {
  constexpr int kConsumers = Pass::kConsumers, kWarpgroups = Pipeline<Pass>::kWarpgroups;
  const Pipeline<Pass> pipeline(params);
  pipeline.Init();
  const int warp = Uniform(WarpIndex());
  if (warp < 4) {
    ptx::ShrinkRegisters<kWarpgroups == 2 ? 40 : 32>();
    if (warp == 0) return pipeline.LoadStream();
    if (warp == 1) return pipeline.LoadOwnTiles();
    if (warp == 2) return pipeline.StoreResults();
    pipeline.LeadAndLoadScalars();
  } else {
    ptx::GrowRegisters<kWarpgroups == 2 ? 232 : kWarpgroups == 3 ? 160 : 112>();
    RingPlace buffer{(warp / 4 - 1) / Pass::kRoles};
    int exchanges = 0;
    for (int index = buffer.index;;
         index += kConsumers, buffer.Advance(Pass::kBuffers, kConsumers)) {
      pipeline.WaitForJob(index);
      const Job job = pipeline.control().jobs[buffer.index];
      const bool is_last = Uniform(job.tiles) < 0;
      if (!is_last) {
        Work<Pass> work(pipeline, job, buffer.index, warp, exchanges);
        if (Pass::kIsBackward) work.ClearUnused();
        Pass::Run(work);
      }
      if (kChangesWeights<Pass::kForm>) ptx::WaitForCopies();  // Of a skipped tile's bias.
      ptx::FenceAsyncProxy();
      pipeline.control().job_staged[buffer.index].Arrive();
      if (is_last) break;
    }
    if (Pass::Mma::kHalves > 1) Exchange(pipeline.Inboxes()[warp - 4], exchanges).AwaitTwin();
  }
}

// Lays out shared memory, and returns its size.
template <typename Pass>
size_t LayOut(PipelineParams& params, int slots) {
  using Memory = Pipeline<Pass>;
  params.slots = Divisor(slots);
  params.scalar_mask = std::bit_ceil<unsigned>(CeilDiv(slots, 2)) - 1;
  params.ring = Pass::kBuffers * Memory::kBufferBytes;
  params.control = params.ring + slots * Pass::Mma::kStreamedBytes;
  int end = params.control + sizeof(typename Memory::Control);
  const auto take_scalars = [&](bool has_statistics, int rows, int count) {
    const int ids = has_statistics ? ScalarLayout::kDelta + 4 * rows : 0;
    const int seeds = ids + (params.problem.query_ids ? 4 * rows : 0);
    const int stride = seeds + (params.problem.dropout_rate ? 4 * rows : 0);
    end += count * stride;
    return ScalarLayout{end - count * stride, stride, ids, seeds};
  };
  params.own_scalars =
      take_scalars(Memory::template kHasStatistics<Pass::kOwn>, kTileRows, Pass::kBuffers);
  params.streamed_scalars = take_scalars(Memory::template kHasStatistics<Memory::kStreamed>,
                                         16 * Pass::Mma::kGroups, params.scalar_mask + 1);
  params.biases = end, params.bias_bytes = StagedBias<Pass::kOwn>::CountBytes(params.problem.bias);
  params.inboxes = end + 4 * Memory::kWarpgroups * params.bias_bytes;
  return params.inboxes + Memory::kInboxes * sizeof(Inbox);
}

template <typename Pass>
cudaError_t LaunchPipeline(const char* name, const AttentionArgs& args,
                           std::initializer_list<HeadArray> own,
                           std::initializer_list<HeadArray> streamed,
                           std::initializer_list<HeadArray> results, const Queue& queue,
                           const PageTable* table = nullptr) {
  constexpr Side kOwn = Pass::kOwn;
  constexpr int kStreamedRows = 16 * Pass::Mma::kGroups, kHalves = Pass::Mma::kHalves;
  PipelineParams params{.problem = Problem(args), .logits = Logits(args)};
  const Device& device = queue.device;
  int slots = kMaxSlots;
  while (LayOut<Pass>(params, slots) > device.shared_bytes_per_block) --slots;
  const Schedule& schedule = params.schedule =
      Schedule(args, kOwn, kTileRows, kStreamedRows, Pass::kConsumers, slots / 2, kHalves,
               device.multiprocessors);
  params.holds_window =
      WindowSpan(args, kOwn, schedule.own_rows.value(), kStreamedRows) < slots / 2;

  const int own_rows = schedule.own_rows.value();
  cudaError_t error = DescribeArrays(queue, params.own, args, own, kOwn, own_rows);
  if (table) params.pool = TiledPool(*table, kStreamedRows);
  if (!error)
    error = table ? params.pool.Describe(queue, params.streamed, args)
                  : DescribeArrays(queue, params.streamed, args, streamed, Other(kOwn),
                                   schedule.streamed_rows.value());
  if (!error) error = DescribeArrays(queue, params.results, args, results, kOwn, own_rows);
  if (error) return error;
  std::ranges::transform(results, params.stores,
                         [](const HeadArray& x) { return x.data != nullptr; });
  const Grid grid{schedule.blocks * kHalves, (Pipeline<Pass>::kWarpgroups + 1) * kWarpgroupSize,
                  LayOut<Pass>(params, slots)};
  if (kHalves > 1)
    return LaunchInClusters(name, PipelineKernel<Pass>, grid, kHalves, queue, params);
  return Launch(name, PipelineKernel<Pass>, grid, queue, params);
}

}  // namespace jax_ops::attention
