// The shared memory of a Hopper kernel, and the four warps that move data through it.
//
// Own tiles go to the consumers, the computing warpgroups, in turn through a pool of buffers: one
// warp loads them, one chooses them and loads their ids and statistics, and one stores the results
// that are staged over them. The fourth streams the other side's two arrays through a ring, and
// frees a slot when every own tile that meets it has done so.
#pragma once

#include "attention/pairs.cuh"
#include "attention/sm90/exchange.cuh"
#include "attention/sm90/float8_tiles.cuh"
#include "attention/sm90/loader.cuh"
#include "attention/sm90/paged_keys.cuh"
#include "attention/sm90/scheduler.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {

inline constexpr int kMaxSlots = 16, kMaxBuffers = 8;

// Byte offsets of a side's segment ids, dropout seeds and statistics. Only rows in the backward
// have statistics.
struct ScalarLayout {
  int first, stride;                                      // From one tile's to the next.
  int ids, seeds;                                         // In a tile's.
  static constexpr int kLse = 0, kDelta = 4 * kTileRows;  // For own rows, kDelta holds lse_grad.
};

struct PipelineParams {
  CUtensorMap own[2], streamed[2], results[2];
  Problem problem;
  Logits logits;
  Schedule schedule;
  bool stores[2];
  bool holds_window;  // The ring has room for all that an own tile meets.
  Divisor slots;
  int bias_bytes;                      // For each computing warp.
  int ring, control, biases, inboxes;  // Byte offsets. The buffers come first.
  ScalarLayout own_scalars, streamed_scalars;
  int scalar_mask;  // A streamed tile's number, masked by this, says where its scalars are.
  TiledPool pool;
};

// What a warpgroup is told about an own tile.
struct alignas(16) Job {
  int sequence, head, first;
  int tiles;  // Streamed ones; negative when there are no more jobs.
  int lower, upper;
  int first_streamed, first_load;
  uint32_t drop_limit;  // Only with kChangesWeights, as is the next.
  float kept_scale;
  float scales[2];  // Of a pool's keys, and its values.
};

// A wait sees only the parity of a phase, so it must not start two phases early. There are
// therefore twice as many barriers for arrivals as there are places to arrive in.
template <int kBuffers>
struct PipelineControl {
  Job jobs[kBuffers];
  RunMailbox mailbox;
  ptx::Barrier slot_filled[2 * kMaxSlots], slot_freed[kMaxSlots];
  ptx::Barrier job_ready[2 * kMaxBuffers], job_staged[kBuffers], buffer_freed[kBuffers];
  ptx::Barrier streamed_landed;  // For the TileLoader.
  int loads_started;
  bool is_mixed[kBuffers];  // A job's window holds padding, or more than one document.
};

template <typename Mma, int kBuffers>
struct Float8Control : PipelineControl<kBuffers> {
  Float8Tiles<Mma, kMaxSlots> float8;
};

// A Pass has Mma, kForm, kOwn, kConsumers, kBuffers, kIsBackward, kCache, kOwnArrays, kResults
// and kRoles, the warpgroups that make up a consumer and so share each of its own tiles.
// A narrow one also has kMostStreamed, the most keys that a tile meets, and is told which jobs need
// their ids compared.
template <typename Pass>
class Pipeline {
 public:
  using Mma = typename Pass::Mma;
  static constexpr Side kOwn = Pass::kOwn, kStreamed = Other(kOwn);
  static constexpr int kBufferBytes = Pass::kOwnArrays * Mma::kOwnBytes;
  // A tile's scalars come and go with the array that the pass uses first (forward) or frees last.
  static constexpr int kArrayWithScalars = Pass::kIsBackward;
  template <Side kSide>
  static constexpr bool kHasStatistics = kSide == Side::kQueries && Pass::kIsBackward;
  static constexpr bool kIsNarrow = requires { Pass::kMostStreamed; };
  static constexpr bool kIsPaged = Pass::kCache != Cache::kContiguous;
  static constexpr bool kIsFloat8 = Pass::kCache == Cache::kPagedFloat8;
  static constexpr Form kForm = Pass::kForm;
  static constexpr int kWarpgroups = Pass::kConsumers * Pass::kRoles;  // Those that compute.
  static constexpr int kInboxes = Mma::kHalves > 1 || Pass::kRoles > 1 ? 4 * kWarpgroups : 0;
  using OwnRuns = Runs<kOwn, kIsNarrow>;
  using Control = std::conditional_t<kIsFloat8, Float8Control<Mma, Pass::kBuffers>,
                                     PipelineControl<Pass::kBuffers>>;
  static_assert(Pass::kConsumers <= kMaxConsumers && Pass::kBuffers <= kMaxBuffers);

  const PipelineParams& params;
  const Problem& p;

  __device__ explicit Pipeline(const PipelineParams& params)
      : params(params), p(params.problem), memory_(PanelMemory()) {}

  __device__ char* Buffer(int index) const { return memory_ + index * kBufferBytes; }
  __device__ ptx::SharedAddress Slot(int index) const {
    return ptx::ToShared(memory_) + params.ring + index * Mma::kStreamedBytes;
  }
  __device__ Control& control() const {
    return *reinterpret_cast<Control*>(memory_ + params.control);
  }
  // The computing warps are those from 4 on.
  __device__ ptx::SharedAddress BiasOf(int warp) const {
    return ptx::ToShared(memory_) + params.biases + (warp - 4) * params.bias_bytes;
  }
  __device__ Inbox* Inboxes() const { return reinterpret_cast<Inbox*>(memory_ + params.inboxes); }
  __device__ char* OwnScalars(int buffer) const { return ScalarsAt(params.own_scalars, buffer); }
  __device__ char* StreamedScalars(int load) const {
    return ScalarsAt(params.streamed_scalars, load >> 1 & params.scalar_mask);
  }
  __device__ void WaitForLoad(unsigned load) const {
    control().slot_filled[load % (2 * kMaxSlots)].Wait(load / (2 * kMaxSlots));
  }
  __device__ void WaitForJob(unsigned job) const {
    control().job_ready[job % (2 * kMaxBuffers)].Wait(job / (2 * kMaxBuffers));
  }

  __device__ bool HasSeeds() const { return kChangesWeights<kForm> && p.dropout_rate; }
  __device__ bool IsMixed(int buffer) const {
    return kIsNarrow && p.query_ids && Uniform(control().is_mixed[buffer]);
  }

  // The whole warp calls this. Lanes that have read a tile's scalars each arrive for themselves:
  // racecheck does not follow an order that passes through one lane.
  __device__ void FreeSlot(int slot, int array, bool reads_scalars) const {
    const bool by_lanes =
        array == kArrayWithScalars && (kHasStatistics<kStreamed> || reads_scalars);
    __syncwarp();
    if (by_lanes || LaneIndex() == 0) control().slot_freed[slot].Arrive(by_lanes ? 1 : kWarpSize);
  }

  // The whole block runs this.
  __device__ void Init() const {
    Control& c = control();
    const int i = threadIdx.x;
    if (i < 2 * kMaxSlots)
      c.slot_filled[i].Init(i % 2 == kArrayWithScalars && HasScalars<kStreamed>() ? 2 * kWarpSize
                                                                                  : kWarpSize);
    if (i < kMaxSlots) c.slot_freed[i].Init(kFreeingArrivals);
    if (i < 2 * kMaxBuffers) c.job_ready[i].Init(JobArrivals());
    if (i < Pass::kBuffers) c.job_staged[i].Init(kConsumerSize), c.buffer_freed[i].Init(1);
    if (i == 0) c.loads_started = 0, c.streamed_landed.Init(1), c.mailbox.Init();
    if constexpr (kIsFloat8) c.float8.Init();
    if (kInboxes && i < kInboxes) Inboxes()[i].Init(Mma::kHalves > 1 ? 1 : kWarpSize);
    if (i >= kWarpSize && i < kWarpSize + 2) ptx::PrefetchMap(params.streamed + i % 2);
    if (i >= 2 * kWarpSize && i < 2 * kWarpSize + Pass::kOwnArrays)
      ptx::PrefetchMap(params.own + i % 2);
    // No copy writes the unused rows of a streamed tile, and as zeros they add nothing.
    if (params.schedule.streamed_rows.value() < 16 * Mma::kGroups) {
      for (int byte = params.ring + 16 * i; byte < params.control; byte += 16 * blockDim.x)
        Vector<float>{}.Store(memory_ + byte);
    }
    ptx::FenceAsyncProxy();
    Mma::kHalves > 1 ? ptx::SyncCluster() : __syncthreads();  // The barriers and the zeros exist.
  }

  // A whole warp runs each of the next four.
  __device__ void LoadStream() const {
    const int rows = params.schedule.streamed_rows.value();
    TileLoader<Mma> loader(p, control().streamed_landed);
    RingPlace slot;
    Pieces pieces;
    unsigned load = 0;
    for (OwnRuns run(p, params.schedule, control().mailbox); run.Follow();) {
      const Range stream = run.Stream();
      const Band<kStreamed> band = run.band.Reversed();
      for (int tile = stream.begin; tile < stream.end; ++tile) {
        const int visitors = run.CountVisitors(tile);
        const TileSource<kStreamed, kForm> source{run.sequence, run.head, tile * rows, rows, band};
        if constexpr (kIsPaged) pieces.Enter(params.pool, source, tile == stream.begin);
        Use use = Use::kAll;
#pragma unroll 1
        for (int array = 0; array < 2; ++array, ++load, slot.Advance(params.slots.value())) {
          // The forward's keys reach only scores, and the mask replaces those.
          if (IsDoubtful(run, source) && array == !Pass::kIsBackward) use = source.FindUse(p);
          ptx::Barrier& filled = control().slot_filled[load % (2 * kMaxSlots)];
          if (slot.lap > 0) control().slot_freed[slot.index].Wait(slot.lap - 1);
          __syncwarp();  // Every lane has seen that phase end before the next one can.
          if (ptx::IsLeader()) {
            control().slot_freed[slot.index].Arrive(kFreeingArrivals - kConsumerSize * visitors);
            atomicExch(&control().loads_started, load + 1);
            if constexpr (kIsFloat8) control().float8.Reset(slot.index);
          }
          loader.Load(InPool(source, array, pieces), use, params.streamed[array], Slot(slot.index),
                      Mma::kStreamedPanelBytes, filled);
          filled.Arrive();
          if (array == kArrayWithScalars && HasScalars<kStreamed>())
            CopyScalars<kStreamed>(run, tile * rows, rows, StreamedScalars(load), filled);
        }
      }
    }
    ptx::CommitCopies();
    ptx::WaitForCopies();  // A warp must not exit with copies in flight.
  }

  __device__ void LoadOwnTiles() const {
    const int rows = params.schedule.own_rows.value();
    unsigned job = 0, run_load = 0;
    for (OwnRuns run(p, params.schedule, control().mailbox); run.Follow();) {
      run_load -= 2 * run.Stream().begin;
      for (int i = 0; i < run.tiles; ++i, ++job) {
        const int first = (run.first_tile + i) * rows;
        const Range window = run.WindowOf(i);
        const bool is_idle = window.begin == window.end;
        ptx::Barrier& ready = TakeBuffer(job);
#pragma unroll 1
        for (int array = 0; array < Pass::kOwnArrays; ++array) {
          const auto tile = ptx::ToShared(Buffer(BufferOf(job))) + array * Mma::kOwnBytes;
          if (ptx::IsLeader()) {
            LoadTile<Mma, kOwn>(p, run, is_idle ? p.Count<kOwn>() : first, rows, params.own[array],
                                tile, Mma::kOwnPanelBytes, ready);
          }
        }
        const int first_load = is_idle ? 0 : run_load + 2 * window.begin;
        // A warpgroup that is far ahead of the stream would wait for the wrong phase.
        while (first_load - Uniform(LaneIndex() ? 0 : atomicAdd(&control().loads_started, 0)) >
               kMaxSlots / 2)
          __nanosleep(100);
        if (ptx::IsLeader()) {
          Job& posted = control().jobs[BufferOf(job)];
          posted.sequence = run.sequence, posted.head = run.head, posted.first = first;
          posted.tiles = window.end - window.begin;
          posted.lower = run.band.lower, posted.upper = run.band.upper;
          posted.first_streamed = window.begin * params.schedule.streamed_rows.value();
          posted.first_load = first_load;
          if (kChangesWeights<kForm>) posted.kept_scale = DropoutScale(p, run.sequence);
          for (int array = 0; kIsPaged && array < 2; ++array)
            posted.scales[array] = params.pool.ScaleOf(array, p, run.sequence, run.head);
          if (HasSeeds()) posted.drop_limit = DropLimit(p, run.sequence);
        }
        ready.Arrive();
        __syncwarp();
      }
      run_load += 2 * run.Stream().end;
    }
#pragma unroll 1
    for (int i = 0; i < Pass::kConsumers; ++i, ++job) {
      ptx::Barrier& ready = TakeBuffer(job);
      if (LaneIndex() > 0) continue;
      control().jobs[BufferOf(job)].tiles = -1;
      ready.Arrive(JobArrivals());
    }
  }

  __device__ void LeadAndLoadScalars() const {
    OwnRuns run(p, params.schedule, control().mailbox);
    if (run.HasTeams() && !HasScalars<kOwn>()) return;
    const int rows = params.schedule.own_rows.value();
    for (unsigned job = 0; run.template Lead<kTakesRanges<kForm>>();) {
      for (int i = 0; HasScalars<kOwn>() && i < run.tiles; ++i, ++job) {
        const int first = (run.first_tile + i) * rows;
        bool is_needed = true;
        if constexpr (kIsNarrow)
          is_needed = !IsInOneDocument<Pass::kMostStreamed>(p, run.sequence, run.band, first, rows);
        ptx::Barrier& ready = TakeBuffer(job);
        if (is_needed) CopyScalars<kOwn>(run, first, rows, OwnScalars(BufferOf(job)), ready);
        if (kIsNarrow && LaneIndex() == 0) {
          control().is_mixed[BufferOf(job)] = is_needed;
          ready.Arrive(is_needed ? 1 : 1 + kWarpSize);
        }
      }
    }
    ptx::CommitCopies();
    ptx::WaitForCopies();
  }

  __device__ void StoreResults() const {
    if (!ptx::IsLeader()) return;
    for (RingPlace buffer;; buffer.Advance(Pass::kBuffers)) {
      control().job_staged[buffer.index].Wait(buffer.lap);
      const Job job = control().jobs[buffer.index];
      if (job.tiles < 0) return;
#pragma unroll
      for (int array = 0; array < Pass::kResults; ++array) {
        if (!params.stores[array]) continue;
        const auto tile = ptx::ToShared(Buffer(buffer.index)) + array * Mma::kOwnBytes;
        StoreTile<Mma, kOwn>(p, job, job.first, params.results[array], tile);
      }
      ptx::WaitForBoxReads();
      control().buffer_freed[buffer.index].Arrive();
    }
  }

 private:
  static constexpr int kConsumerSize = Pass::kRoles * kWarpgroupSize;
  // One for each thread of each visitor, and the rest from the loading warp.
  static constexpr int kFreeingArrivals = kConsumerSize * kMaxRunTiles + 1;

  // Whether the tile may have unused rows. A pool has no padding, so its ends tell.
  __device__ bool IsDoubtful(const OwnRuns& run, const TileSource<kStreamed, kForm>& tile) const {
    if (!kIsPaged) return tile.first + tile.rows > run.first_doubtful;
    return tile.band.MeetsNothing(p, tile.first) |
           tile.band.MeetsNothing(p, tile.first + tile.rows - 1);
  }

  __device__ auto InPool(const TileSource<kStreamed, kForm>& source, int array,
                         Pieces pieces) const {
    if constexpr (kIsPaged) {
      return PagedTileSource<Pass::kCache>{source, params.pool, array, pieces};
    } else {
      return source;
    }
  }

  __device__ int JobArrivals() const {
    return HasScalars<kOwn>() ? 2 * kWarpSize + kIsNarrow : kWarpSize;
  }

  __device__ static int BufferOf(unsigned job) { return job % Pass::kBuffers; }

  // Waits until the job's buffer is free, and returns the job's barrier.
  __device__ ptx::Barrier& TakeBuffer(unsigned job) const {
    if (job >= Pass::kBuffers) control().buffer_freed[BufferOf(job)].Wait(job / Pass::kBuffers - 1);
    __syncwarp();  // Every lane has seen that phase end before the next one can.
    return control().job_ready[job % (2 * kMaxBuffers)];
  }

  __device__ char* ScalarsAt(const ScalarLayout& layout, int index) const {
    return memory_ + layout.first + index * layout.stride;
  }

  template <Side kSide>
  __device__ bool HasScalars() const {
    return kHasStatistics<kSide> || p.query_ids || HasSeeds();
  }

  template <Side kSide>
  __device__ void CopyScalars(const OwnRuns& run, int first, int rows, char* scalars,
                              ptx::Barrier& filled) const {
    const ScalarLayout& layout = kSide == kOwn ? params.own_scalars : params.streamed_scalars;
#pragma unroll 1
    for (int done = 0; done < (kSide == kOwn ? kTileRows : 16 * Mma::kGroups); done += kWarpSize) {
      const int i = done + ptx::Opaque(LaneIndex());
      // An unused row repeats the last one's id, and has zeros for statistics.
      CopyId<kSide>(p, run.sequence, first + min(i, rows - 1), scalars + layout.ids + 4 * i);
      if (HasSeeds())
        CopySeed<kSide>(p, run.sequence, run.head, first + i, scalars + layout.seeds + 4 * i);
      if constexpr (kHasStatistics<kSide>) {
        const int row = i < rows ? first + i : p.rows();
        CopyStatistic(p, p.lse, run.sequence, run.head, row, scalars + ScalarLayout::kLse + 4 * i);
        CopyStatistic(p, kSide == kOwn ? p.lse_grad : p.delta, run.sequence, run.head, row,
                      scalars + ScalarLayout::kDelta + 4 * i);
      }
    }
    filled.ArriveAfterCopies();
    __syncwarp();
  }

  char* memory_;
};

}  // namespace jax_ops::attention
