// Which block of a Hopper kernel takes which own tiles, and which streamed tiles those meet.
//
// A block stays on its multiprocessor and takes one run after another. A run is consecutive own
// tiles of one head, which share one stream: each tile of the other side is loaded once for it.
#pragma once

#include "arch/sm90/ptx.cuh"
#include "attention/id_bounds.cuh"
#include "attention/ranges.cuh"

namespace jax_ops::attention {

inline constexpr int kMaxRunTiles = kWarpSize, kMaxConsumers = 4;

struct Schedule {
  // A tile holds whole tokens, so with a group size such as 7 its last rows are unused.
  Divisor own_rows, streamed_rows;
  Divisor own_tiles, heads;  // To a sequence.
  int blocks;                // The two that share a head over 256 count as one.
  int halves_log2;

  // Where the ring can hold what later own tiles share with earlier ones, runs are long. A team
  // has a block for each head, so that blocks which run together read neighbouring bytes.
  int teams = 0;
  Shares shares;

  // Otherwise a run has one tile for each computing warpgroup, and the blocks take runs in turn.
  // The heads are cut into sections, whose streams stay in L2. In the last the longest runs go
  // first, and each other goes the opposite way to the next: lengths that never jump even out the
  // blocks.
  int run_tiles, runs_per_head, runs, last_section;
  Divisor section_heads, last_section_heads, section_runs;

  Schedule() = default;
  Schedule(const AttentionArgs& args, Side own, int tile_rows, int streamed_tile_rows,
           int consumers, int ring_tiles, int halves, int all_multiprocessors);

  __device__ int Block() const { return blockIdx.x >> halves_log2; }
};

// Consecutive own tiles of one head.
struct Run {
  int sequence, head, first_tile, tiles;
};

// Without teams, one warp chooses each run and finds its windows, a run ahead of the two that load.
struct RunMailbox {
  Run run;
  Range windows[kMaxConsumers];
  int first_doubtful;
  ptx::Barrier written, read;

  __device__ void Init() { written.Init(kWarpSize), read.Init(2 * kWarpSize); }
};

// The streamed tiles that hold these indices.
__device__ inline Range InTiles(const Schedule& schedule, Range indices) {
  const Divisor& size = schedule.streamed_rows;
  return {size.Divide(indices.begin), size.Divide(indices.end + size.value() - 1)};
}

// Fills the mailbox. A whole warp runs it.
template <Side kOwn, bool kMayHaveRanges>
class RunSender {
 public:
  __device__ RunSender(const Problem& p, const Schedule& schedule, RunMailbox& mailbox)
      : p_(p), schedule_(schedule), mailbox_(mailbox) {}

  __device__ void Send(int round) const {
    if (round > 0) mailbox_.read.Wait(round - 1);
    const Run run = RunAt(Draw(round));
    __syncwarp();  // This warp's own lanes have read the last run.
    if (Lane() == 0) mailbox_.run = run;
    __syncwarp();  // The run is written. Reading it from there spares registers.
#pragma unroll 1
    for (int i = 0; i < Uniform(mailbox_.run.tiles); ++i) {
      const Range window =
          FindWindow((Uniform(mailbox_.run.first_tile) + i) * schedule_.own_rows.value());
      if (Lane() == 0) mailbox_.windows[i] = window;
    }
    __syncwarp();  // The windows are written.
    if (Uniform(mailbox_.run.tiles) > 0) JoinWindows();
    mailbox_.written.Arrive();
  }

 private:
  __device__ static int Lane() { return ptx::Opaque(LaneIndex()); }

  __device__ int Draw(int round) const {
    // Back and forth, so that no block always gets the longest run of a round.
    if (!p_.runs_drawn || round == 0)
      return round * schedule_.blocks +
             (round & 1 ? schedule_.blocks - 1 - schedule_.Block() : schedule_.Block());
    // Each block's last draw finds no run, so the counter is back at 0 for the next launch.
    return schedule_.blocks + Uniform(Lane() ? 0 : atomicInc(p_.runs_drawn, schedule_.runs - 1));
  }

  __device__ Run RunAt(int index) const {
    const int section = min(schedule_.section_runs.Divide(index), schedule_.last_section);
    const Divisor& heads =
        section < schedule_.last_section ? schedule_.section_heads : schedule_.last_section_heads;
    const auto [run, member] = heads.DivMod(index - section * schedule_.section_runs.value());
    const auto [sequence, head] =
        schedule_.heads.DivMod(section * schedule_.section_heads.value() + member);
    // Under a causal mask the last queries and the first keys have the most work.
    const bool is_from_end = ((schedule_.last_section - section) & 1) != (kOwn == Side::kQueries);
    const int first = (is_from_end ? schedule_.runs_per_head - 1 - run : run) * schedule_.run_tiles;
    const int tiles = min(schedule_.run_tiles, schedule_.own_tiles.value() - first);
    return {sequence, head, first, index < schedule_.runs ? tiles : 0};
  }

  // What the ranges and the ids leave the own tile from index `first` on.
  __device__ Range FindWindow(int first) const {
    using Window = std::conditional_t<kMayHaveRanges, Ranges<kOwn>, Band<kOwn>>;
    const int sequence = Uniform(mailbox_.run.sequence), rows = schedule_.own_rows.value();
    Range met = Window(p_, sequence).Union(p_, first, rows);
    if (p_.id_bounds) met = TrimToDocuments<kOwn>(p_, sequence, {first, first + rows}, met);
    return met.begin < met.end ? InTiles(schedule_, met) : Range{INT_MAX, 0};
  }

  __device__ int FindFirstDoubtful(Range stream) const {
    const int sequence = Uniform(mailbox_.run.sequence);
    if (!kMayHaveRanges || !p_.key_ranges || p_.query_ids)
      return FirstDoubtful<Other(kOwn)>(p_, sequence, stream);
    const int rows = schedule_.own_rows.value(), first = mailbox_.run.first_tile * rows;
    return Ranges<kOwn>(sequence).SurelyMetUpTo(p_, stream.begin, first,
                                                first + mailbox_.run.tiles * rows - 1);
  }

  // Widens them until no end falls from one to the next, and no gap is left between them.
  __device__ void JoinWindows() const {
    const int lane = Lane(), tiles = Uniform(mailbox_.run.tiles);
    Range window{INT_MAX, 0}, stream = window;
    int reached = 0;
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      const Range own = mailbox_.windows[i];
      stream = {min(stream.begin, own.begin), max(stream.end, own.end)};
      if (i >= lane) window.begin = min(window.begin, own.begin);
      if (i < lane) reached = stream.end;
      if (i == lane) window.end = stream.end;
    }
    stream.begin = min(stream.begin, stream.end);
    window.begin = reached > 0 ? min(window.begin, reached) : stream.begin;
    __syncwarp();  // The windows have been read.
    if (lane < tiles) mailbox_.windows[lane] = {window.begin, max(window.begin, window.end)};
    const int size = schedule_.streamed_rows.value();
    const int first_doubtful =
        FindFirstDoubtful({Uniform(stream.begin * size), Uniform(stream.end * size)});
    if (lane == 0) mailbox_.first_doubtful = first_doubtful;
  }

  const Problem& p_;
  const Schedule& schedule_;
  RunMailbox& mailbox_;
};

// The block's runs. A whole warp walks them, and lane i describes a run's own tile i.
// kOnlyTeams leaves out the code for the other kind of schedule.
template <Side kOwn, bool kOnlyTeams>
class Runs : public Run {
 public:
  Band<kOwn> band;
  Range window;  // The lane's own tile's streamed tiles. Neither end ever falls from lane to lane.
  int first_doubtful;  // See FirstDoubtful.

  __device__ Runs(const Problem& p, const Schedule& schedule, RunMailbox& mailbox)
      : p_(p), schedule_(schedule), mailbox_(mailbox) {
    if (HasTeams()) next_ = Share().begin;
  }

  __device__ bool HasTeams() const { return kOnlyTeams || schedule_.teams; }

  // Each moves to the next run, or returns false. One warp leads, and two follow.
  __device__ bool Follow() {
    if (HasTeams()) return NextOfTeam();
    mailbox_.written.Wait(next_++);
    if (!ReadMailbox()) return false;
    first_doubtful = Uniform(mailbox_.first_doubtful);
    mailbox_.read.Arrive();
    return true;
  }
  template <bool kMayHaveRanges>
  __device__ bool Lead() {
    if (HasTeams()) return NextOfTeam();
    RunSender<kOwn, kMayHaveRanges>(p_, schedule_, mailbox_).Send(next_++);
    __syncwarp();  // The windows are written.
    return ReadMailbox();
  }

  // The streamed tiles of the whole run. Some own tile meets each of them.
  __device__ Range Stream() const { return {WindowOf(0).begin, WindowOf(kWarpSize - 1).end}; }

  __device__ Range WindowOf(int own_tile) const {
    return {__shfl_sync(kAllLanes, window.begin, own_tile),
            __shfl_sync(kAllLanes, window.end, own_tile)};
  }

  __device__ int CountVisitors(int tile) const {
    return __popc(
        __ballot_sync(kAllLanes, LaneIndex() < tiles && window.begin <= tile && tile < window.end));
  }

 private:
  __device__ Range Share() const {
    return schedule_.shares.Of(schedule_.heads.Divide(schedule_.Block()));
  }

  __device__ bool NextOfTeam() {
    const auto [quotient, tile] = schedule_.own_tiles.DivMod(next_);
    sequence = quotient, head = schedule_.heads.DivMod(schedule_.Block()).remainder,
    first_tile = tile;
    tiles = min(min(kMaxRunTiles, schedule_.own_tiles.value() - tile), Share().end - next_);
    if (tiles == 0) return false;
    next_ += tiles;
    const int rows = schedule_.own_rows.value();
    band = Band<kOwn>(p_, sequence);
    window = InTiles(schedule_, band.Union(p_, (tile + min(LaneIndex(), tiles - 1)) * rows, rows));
    first_doubtful = p_.may_have_unused ? 0 : INT_MAX;
    return true;
  }

  __device__ bool ReadMailbox() {
    const Run& run = mailbox_.run;
    tiles = Uniform(run.tiles);
    if (tiles == 0) return false;
    sequence = Uniform(run.sequence), head = Uniform(run.head),
    first_tile = Uniform(run.first_tile);
    band = Band<kOwn>(p_, sequence);
    window = mailbox_.windows[min(LaneIndex(), tiles - 1)];
    return true;
  }

  const Problem& p_;
  const Schedule& schedule_;
  RunMailbox& mailbox_;
  int next_ = 0;
};

}  // namespace jax_ops::attention
