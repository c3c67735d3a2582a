// The traversal that the three portable kernels share.
//
// A block owns a run of consecutive tiles of one head, 16 rows (or keys) to a warp, and streams the
// other side through a ring in shared memory, one step ahead of the products. Where the ring holds
// a tile's whole window, the next tile loads only what is new, so that every byte is read once.
// A warp multiplies only the groups of 16 that its own window touches.
//
// Each kernel has a usual form, and a general one for ranges, masks, a bias and dropout.
#pragma once

#include "attention/head_rows.cuh"
#include "attention/pairs.cuh"
#include "attention/ranges.cuh"
#include "attention/sm80/tiling.cuh"
#include "attention/sm80/warp_mma.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {

struct MainloopParams {
  Problem problem;
  Logits logits;
  Tiling plan;
};

// Where a row's sums do not fit in registers, several blocks take kColumns of them each.
template <typename Mma, int kMostColumns>
struct ColumnSlices {
  static constexpr int kColumns = Mma::kWidth < kMostColumns ? Mma::kWidth : kMostColumns;
  static constexpr int kSlices = Mma::kWidth / kColumns;
  using Sums = typename Mma::template Sums<kColumns>;

  int first_column;

  __device__ void TakeSlice(const Problem& p, const Place& place) {
    first_column = kSlices > 1 ? place.slice / p.splits * kColumns : 0;
  }
  __device__ const char* Columns(const char* group) const {
    return group + first_column * sizeof(typename Mma::T);
  }
};

// A slot of the ring holds one streamed group: two arrays of 16 rows, then three of 16 scalars.
template <typename Mma>
struct Slot {
  static constexpr int kSecondArray = Mma::kGroupBytes;
  static constexpr int kIds = 2 * Mma::kGroupBytes;
  static constexpr int kLse = kIds + 64, kDelta = kLse + 64;
  static constexpr int kBytes = kDelta + 64;
};

// The kGroups consecutive streamed groups that a warp multiplies at once.
template <typename Pass, int kGroups>
struct Chunk {
  using Mma = typename Pass::Mma;
  static constexpr Side kOwn = Pass::kOwn;
  using Steps = Pairs<kOwn, kGroups>;

  const char* ring;
  int slots[kGroups];  // Byte offsets in the ring.
  int first;           // The first streamed index.
  const Place& place;
  bool is_rare;  // It may have large logits, or belong to a refining QueryPass.
  typename Steps::Bits holes, dropped;  // Only in the general form.

  __device__ Steps StepsOf(const Problem& p) const {
    // Opaque, or the compiler would keep every address in registers from chunk to chunk.
    const int own = ptx::Opaque(place.Index(0));
    return {p, ptx::Opaque(place.sequence), ptx::Opaque(place.head), own, own + 8, first};
  }

  __device__ void Drop(const Problem& p, Scores (&weights)[kGroups]) const {
    if (Pass::kGeneral && p.dropout_rate) Steps::Fill(weights, dropped, 0);
  }
  __device__ void UndoDropout(const Problem& p, Scores (&grad)[kGroups]) const {
    if constexpr (Pass::kGeneral) StepsOf(p).UndoDropout(grad, dropped);
  }

  __device__ void AddBias(const MainloopParams& params, Scores (&s)[kGroups]) const {
    if constexpr (Pass::kGeneral) StepsOf(params.problem).AddBias(s, params.logits);
  }

  __device__ void Hide(const Problem& p, const Mask<kOwn>& mask, Scores (&s)[kGroups]) const {
    if (Pass::kGeneral && holes) Steps::Fill(s, holes, -kInfinity<float>);
    const auto ids_of = [&](int g) {
      return reinterpret_cast<const int32_t*>(ring + slots[g] + Slot<Mma>::kIds);
    };
    static_assert(kGroups <= 3);
    const int i = LaneIndex() % 16;
    const bool mixed =
        p.query_ids && mask.IsMixed((LaneIndex() < 16 ? ids_of(0) : ids_of(kGroups / 2))[i],
                                    ids_of(kGroups - 1)[i]);
    mask.Apply(s, first, mixed, ids_of);
  }
};

// The part of a tile's window that is multiplied between two barriers. Positions are in groups.
template <Side kOwn, bool kGeneral>
struct Step {
  using Window = WindowOf<kOwn, kGeneral>;

  int sequence, first;  // The tile.
  Window band;
  int begin = 0, end = 0, window_end;
  int slot = 0;    // Where `begin` is in the ring.
  int load_begin;  // Groups before this are in the ring already.

  __device__ bool EndsTile() const { return end == window_end; }

  __device__ int SlotOf(const Tiling& plan, int group) const {
    const int unwrapped = slot + group - begin;
    return unwrapped < plan.ring_groups ? unwrapped : unwrapped - plan.ring_groups;
  }

  __device__ void EnterTile(const MainloopParams& params, int slice) {
    const Problem& p = params.problem;
    const Range window = band.Union(p, first, 16 * params.plan.warps);
    begin = window.begin / 16;
    window_end = window.begin < window.end ? CeilDiv(window.end, 16) : begin;
    if (p.splits > 1) {
      const int share = CeilDiv(window_end - begin, p.splits);
      begin = min(begin + slice % p.splits * share, window_end);
      window_end = min(begin + share, window_end);
    }
  }

  // Takes as much of the window as fits in the ring beside `previous`, which is still being read.
  __device__ void FitAfter(const Tiling& plan, const Step& previous) {
    const bool overlaps =
        sequence == previous.sequence && previous.begin <= begin && begin <= previous.end;
    load_begin = overlaps ? previous.end : begin;
    slot = previous.SlotOf(plan, overlaps ? begin : previous.end);
    const int free = plan.ring_groups - (previous.end - previous.begin);
    end = min(window_end, min(begin + plan.step_groups, load_begin + free));
  }

  __device__ Step Next(const MainloopParams& params, int slice) const {
    Step next = *this;
    next.begin = end;
    if (EndsTile()) {
      next.first += 16 * params.plan.warps;
      if (next.first >= params.problem.template Count<kOwn>()) {
        next.first = 0;
        next.band = Window(params.problem, ++next.sequence);
      }
      next.EnterTile(params, slice);
    }
    next.FitAfter(params.plan, *this);
    return next;
  }
};

// Whether IsLarge holds for any row that `tiles` tiles of keys meet, from the step's on. The whole
// block calls this.
template <bool kGeneral>
__device__ bool MeetsLargeRows(const MainloopParams& params,
                               const Step<Side::kKeys, kGeneral>& step, int head, int tiles) {
  const Problem& p = params.problem;
  const int tile_size = 16 * params.plan.warps;
  bool any = false;
  for (int sequence = step.sequence, first = step.first; tiles > 0; ++sequence, first = 0) {
    const int count = min(tiles, CeilDiv(p.keys - first, tile_size));
    const Range rows = Band<Side::kKeys>(p, sequence).Union(p, first, count * tile_size);
    const float* const lse = p.lse + p.FirstStatistic(sequence, head);
#pragma unroll 1
    for (int row = rows.begin + threadIdx.x; row < rows.end; row += 8 * blockDim.x) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        any |= IsLarge(lse[min(row + i * static_cast<int>(blockDim.x), rows.end - 1)]);
    }
    tiles -= count;
  }
  return Uniform(__syncthreads_or(any));
}

// Starts to copy the step's new groups into the ring. The whole block takes part.
template <typename Mma, Side kOwn, bool kGeneral>
__device__ void LoadStream(const MainloopParams& params, const Step<kOwn, kGeneral>& step, int head,
                           char* ring) {
  constexpr Side kSide = Other(kOwn);
  const Problem& p = params.problem;
  const auto slot_of = [&](int index) {
    return ring + step.SlotOf(params.plan, index >> 4) * Slot<Mma>::kBytes;
  };
  const HeadRows<kSide> first(p, kSide == Side::kKeys ? p.key : p.query, step.sequence, head);
  const HeadRows<kSide> second(p, kSide == Side::kKeys ? p.value : p.out_grad, step.sequence, head);
  const unsigned lane = ptx::Opaque(LaneIndex());
  // A warp takes a whole group, so that the rows' places in the slot are constants.
#pragma unroll 1
  for (int group = step.load_begin + WarpIndex(); group < step.end; group += params.plan.warps) {
    if (!p.aligned) {
      const ptx::SharedAddress slot = ptx::ToShared(slot_of(16 * group));
      first.template CopyByElements<Mma>(16 * group, lane, slot);
      second.template CopyByElements<Mma>(16 * group, lane, slot + Slot<Mma>::kSecondArray);
      continue;
    }
    const int lane_row = lane / kCopyLanes<Mma>;
    const ptx::SharedAddress slot = ptx::ToShared(slot_of(16 * group)) + lane_row * Mma::kRowBytes;
#pragma unroll 4
    for (int row = 0; row < 16; row += kWarpSize / kCopyLanes<Mma>) {
      const int index = 16 * group + lane_row + row;
      first.template Copy<Mma>(index, lane, slot + row * Mma::kRowBytes);
      second.template Copy<Mma>(index, lane, slot + row * Mma::kRowBytes + Slot<Mma>::kSecondArray);
    }
  }

  if (kSide == Side::kKeys && !p.query_ids) return;
  // Each half of a warp takes one of the groups whose arrays the warp has copied.
#pragma unroll 1
  for (int done = step.load_begin; done < step.end; done += 2 * params.plan.warps) {
    const int index = 16 * (done + WarpIndex() + lane / 16 * params.plan.warps) + lane % 16;
    if (index >= 16 * step.end) continue;
    const char* const scalar = slot_of(index) + lane % 16 * 4;
    CopyId<kSide>(p, step.sequence, index, scalar + Slot<Mma>::kIds);
    if constexpr (kSide == Side::kQueries) {
      CopyStatistic(p, p.lse, step.sequence, head, index, scalar + Slot<Mma>::kLse);
      CopyStatistic(p, p.delta, step.sequence, head, index, scalar + Slot<Mma>::kDelta);
    }
  }
}

// Rounds to TF32 what this thread copied for the step.
template <typename Mma, Side kOwn, bool kGeneral>
__device__ void RoundStream(const MainloopParams& params, const Step<kOwn, kGeneral>& step,
                            char* ring) {
  const unsigned lane = ptx::Opaque(LaneIndex());
#pragma unroll 1
  for (int group = step.load_begin + WarpIndex(); group < step.end; group += params.plan.warps) {
    char* const first = ring + step.SlotOf(params.plan, group) * Slot<Mma>::kBytes +
                        lane / kCopyLanes<Mma> * Mma::kRowBytes + lane % kCopyLanes<Mma> * 16;
    // The second array's 16 rows follow the first's.
#pragma unroll 4
    for (int row = 0; row < 32; row += kWarpSize / kCopyLanes<Mma>) {
#pragma unroll
      for (int byte = 0; byte < Mma::kDataBytes; byte += kCopyLanes<Mma> * 16) {
        auto piece = Vector<uint32_t>::Load(first + row * Mma::kRowBytes + byte);
        Mma::RoundIfTf32(piece.words);
        piece.Store(first + row * Mma::kRowBytes + byte);
      }
    }
  }
}

// Zeroes one row of a group, shared among `lanes` lanes.
template <typename Mma>
__device__ void ClearRow(char* group, int row, int lane, int lanes) {
#pragma unroll 1
  for (int byte = 16 * lane; byte < Mma::kDataBytes; byte += 16 * lanes)
    Vector<float>{}.Store(group + row * Mma::kRowBytes + byte);
}

// Zeroes the unused rows (Band::IsUnused) among those that this warp copied for the step.
template <typename Mma, Side kOwn, bool kGeneral>
__device__ void ClearStream(const MainloopParams& params, const Step<kOwn, kGeneral>& step,
                            char* ring) {
  const Problem& p = params.problem;
  const int lane = ptx::Opaque(LaneIndex()), row = lane % 16;
  __syncwarp();  // Every lane's copies have landed.
#pragma unroll 1
  for (int group = step.load_begin + WarpIndex(); group < step.end; group += params.plan.warps) {
    char* const slot = ring + step.SlotOf(params.plan, group) * Slot<Mma>::kBytes;
    const int token = p.Locate<Other(kOwn)>(16 * group + row).quotient;
    if (step.band.Reversed().MeetsNothing(p, token) ||
        (p.query_ids && reinterpret_cast<const int32_t*>(slot + Slot<Mma>::kIds)[row] < 0))
      ClearRow<Mma>(slot + lane / 16 * Slot<Mma>::kSecondArray, row, 0, 1);
  }
}

// The same for a warp's own rows of two arrays.
template <typename Mma, Side kOwn>
__device__ void ClearOwn(const Mask<kOwn>& mask, char* own) {
  const int lane = ptx::Opaque(LaneIndex());
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (mask.IsUnused(i % 2)) ClearRow<Mma>(own, lane / 4 + 8 * i, lane % 4, 4);
  }
  __syncwarp();  // The zeros are written.
}

// Starts to copy a warp's own 16 rows of one array.
template <typename Mma, Side kOwn>
__device__ void LoadOwn(const Problem& p, const HeadArray& array, const Place& place, char* group) {
  if (place.first >= p.Count<kOwn>()) return;
  const unsigned lane = ptx::Opaque(LaneIndex());
  const HeadRows<kOwn> rows(p, array, place.sequence, place.head);
  if (!p.aligned) return rows.template CopyByElements<Mma>(place.first, lane, ptx::ToShared(group));
#pragma unroll 4
  for (int done = 0; done < 16; done += kWarpSize / kCopyLanes<Mma>) {
    const int row = done + lane / kCopyLanes<Mma>;
    rows.template Copy<Mma>(place.first + row, lane, ptx::ToShared(group) + row * Mma::kRowBytes);
  }
}

template <int kGroups, typename Pass, Side kOwn, bool kGeneral>
__device__ __forceinline__ void VisitChunk(const MainloopParams& params,
                                           const Step<kOwn, kGeneral>& step, const char* ring,
                                           int group, const Place& place, const Mask<kOwn>& mask,
                                           bool has_holes, Pass& pass, bool is_rare) {
  using Mma = typename Pass::Mma;
  Chunk<Pass, kGroups> chunk{.ring = ring, .first = 16 * group, .place = place, .is_rare = is_rare};
  if constexpr (kGeneral) {
    const auto steps = chunk.StepsOf(params.problem);
    if (has_holes) {
      chunk.holes = steps.Holes();
      if (!__any_sync(kAllLanes, chunk.holes != steps.kAll)) return;
    }
    chunk.dropped = steps.Dropped();
  }
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    chunk.slots[g] = step.SlotOf(params.plan, group + g) * Slot<Mma>::kBytes;
  }
  pass.Visit(params, chunk, mask);
}

// Rows of 256 bytes leave room for only one block on a multiprocessor, so that block is larger.
template <typename Pass>
inline constexpr int kMostWarps = Pass::Mma::kDataBytes == 256 ? 2 * kUsualWarps : kUsualWarps;

// A Pass holds a warp's registers for one tile, and has:
//   Mma, kOwn, kGeneral, kOwnArrays, kChunkGroups, kMinBlocks, and ColumnSlices as its base
//   Prefetch(problem, place, own): starts to copy the warp's own rows to shared memory at `own`
//   Begin(problem, place, own), then Visit(params, chunk, mask) for each chunk, then End(...)
// The queries' backward also has IsRare(problem), which sets Chunk::is_rare.
template <typename Pass>
__global__ void __launch_bounds__(32 * kMostWarps<Pass>, Pass::kMinBlocks)
    MainloopKernel(const __grid_constant__ MainloopParams params) {
  using Mma = typename Pass::Mma;
  constexpr Side kOwn = Pass::kOwn;
  using Step = attention::Step<kOwn, Pass::kGeneral>;
  constexpr bool kIsBackward = Pass::kOwnArrays == 2;
  constexpr int kOwnBytes = Pass::kOwnArrays * Mma::kGroupBytes;
  const Problem& p = params.problem;
  const Tiling& plan = params.plan;
  const int warp = Uniform(WarpIndex());
  char* const own = DynamicSharedMemory() + warp * kOwnBytes;
  char* const ring = DynamicSharedMemory() + plan.warps * kOwnBytes;

  // Heads vary fastest: blocks that run together then read neighbouring bytes. Under a causal
  // mask the last queries have the most work, so they go first.
  const int head = blockIdx.x % p.kv_heads, slice = blockIdx.x / p.kv_heads % plan.slices;
  int team = blockIdx.x / p.kv_heads / plan.slices;
  if (kOwn == Side::kQueries) team = plan.teams - 1 - team;
  const int64_t tiles = p.batch * plan.tiles_per_sequence;
  const int first_tile = team * tiles / plan.teams;
  int tiles_left = (team + 1) * tiles / plan.teams - first_tile;
  const auto place_of = [&](const Step& step) {
    return Place{step.sequence, ptx::Opaque(head), slice, step.first + 16 * warp};
  };

  Step step{.sequence = -1};
  {
    const Step nothing = step;
    step.sequence = first_tile / plan.tiles_per_sequence;
    step.first = first_tile % plan.tiles_per_sequence * 16 * plan.warps;
    step.band = typename Step::Window(p, step.sequence);
    step.EnterTile(params, slice);
    step.FitAfter(plan, nothing);
  }
  Pass::Prefetch(p, place_of(step), own);
  LoadStream<Mma>(params, step, head, ring);

  bool is_rare = false;
  if constexpr (kOwn == Side::kKeys) is_rare = MeetsLargeRows(params, step, head, tiles_left);
  for (; tiles_left > 0; --tiles_left) {
    const Place place = place_of(step);
    const bool has_rows = place.first < p.Count<kOwn>();
    const Mask<kOwn> mask(p, step.band, place, p.query_ids, [&](int index) {
      return p.Ids<kOwn>(place.sequence)[p.Locate<kOwn>(index).quotient];
    });
    bool has_holes = false;
    if constexpr (Pass::kGeneral) has_holes = step.band.HasHoles(p, place.first, 16);
    const Range window = step.band.Union(p, place.first, 16);
    const int window_end = has_rows && window.begin < window.end ? CeilDiv(window.end, 16) : 0;
    const auto prefetch_next_tile = [&] {
      if (tiles_left == 1) return;
      Place next = place;
      next.first += 16 * plan.warps;
      if (next.first - 16 * warp >= p.Count<kOwn>())
        next = {place.sequence + 1, place.head, slice, 16 * warp};
      __syncwarp();  // Every lane has read the own rows that these replace.
      Pass::Prefetch(p, next, own);
    };

    Pass pass;
    for (bool starts_tile = true, ends_tile = false; !ends_tile; starts_tile = false) {
      ptx::CommitCopies();
      ptx::WaitForCopies();
      if constexpr (Mma::kIsFloat && !Mma::kExact) RoundStream<Mma>(params, step, ring);
      if (p.may_have_unused) ClearStream<Mma>(params, step, ring);
      __syncthreads();  // This step's groups have landed, and the last step's have been read.
      ends_tile = step.EndsTile();
      Step next = step;
      bool must_load = !ends_tile || tiles_left > 1;
      if (must_load) next = step.Next(params, slice);
      const auto load_next = [&] {
        if (must_load) LoadStream<Mma>(params, next, ptx::Opaque(head), ring);
        must_load = false;
      };
      // A step of float32 is so many copies that a warp stalls starting them. The first four,
      // one on each scheduler, therefore multiply a chunk first.
      constexpr bool kStaggers = Mma::kIsFloat && Mma::kResident && Pass::kChunkGroups > 1;
      if (!kStaggers || warp / 4) load_next();
      if (starts_tile) {
        // The forward's own rows reach only their scores, and the mask replaces those.
        if (kIsBackward && p.may_have_unused) ClearOwn<Mma>(mask, own);
        if (has_rows) pass.Begin(p, place, own);
        if constexpr (kIsBackward && kOwn == Side::kQueries) is_rare = has_rows && pass.IsRare(p);
        if (Mma::kResident) prefetch_next_tile();
      }

      int group = max(window.begin / 16, step.begin);
      const int end = min(window_end, step.end);
      // A loop of their own keeps their branches out of the usual one, where registers allow.
      constexpr bool kApart =
          kIsBackward && (Pass::kChunkGroups > 1 || (kOwn == Side::kQueries && !Pass::kGeneral));
      if constexpr (kApart) {
#pragma unroll 1
        for (; is_rare && group < end; ++group)
          VisitChunk<1>(params, step, ring, group, place, mask, has_holes, pass, true);
      }
      for (; group + Pass::kChunkGroups <= end; group += Pass::kChunkGroups) {
        VisitChunk<Pass::kChunkGroups>(params, step, ring, group, place, mask, has_holes, pass,
                                       !kApart && is_rare);
        if (kStaggers) load_next();
      }
      if (kStaggers) load_next();
      if constexpr (Pass::kChunkGroups > 1) {
#pragma unroll 1
        for (; group < end; ++group)
          VisitChunk<1>(params, step, ring, group, place, mask, has_holes, pass, false);
      }
      step = next;
    }
    if (!Mma::kResident) prefetch_next_tile();
    if (has_rows) pass.End(params, place);
  }
}

template <typename Pass>
cudaError_t LaunchMainloop(const char* name, const AttentionArgs& args, const Queue& queue) {
  using Mma = typename Pass::Mma;
  constexpr Side kOwn = Pass::kOwn;
  const Problem p(args);
  Tiling plan = ChooseTiling(args,
                             {kOwn, Pass::kOwnArrays * Mma::kGroupBytes, Slot<Mma>::kBytes,
                              Pass::kChunkGroups, kMostWarps<Pass>},
                             queue.device);
  const int slices = Pass::kSlices * p.splits;
  const int threads = kWarpSize * plan.warps;
  const int64_t team_size = int64_t{p.kv_heads} * slices;
  plan.slices = slices;
  plan.teams = p.batch * plan.tiles_per_sequence;
  if (plan.keeps_window) {
    const int resident = ResidentBlocks(queue, MainloopKernel<Pass>, threads, plan.shared_bytes);
    // Filling the ring at the start of a run costs about one more tile.
    plan.teams = CountRuns(plan.teams, team_size, resident, 1, INT_MAX);
  }
  return Launch(name, MainloopKernel<Pass>, {plan.teams * team_size, threads, plan.shared_bytes},
                queue, MainloopParams{p, Logits(args), plan});
}

}  // namespace jax_ops::attention
