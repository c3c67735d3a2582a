// The backward for wide windows on Hopper: all three gradients from five products, in one pass.
//
// A block owns 128 keys, 64 to a warpgroup, and streams tiles of query rows past them, in the order
// of one_pass_scheduler.cuh. Its share of a tile's gradient is added to the tile's sums in its
// turn.
//
// The ranged form also takes segment ids, and visits only the tiles that visits.cuh lists.

#include "attention/kernels.h"
#include "attention/one_pass_scheduler.cuh"
#include "attention/sm90/loader.cuh"
#include "attention/sm90/pair_steps.cuh"
#include "attention/softmax_backward.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

static_assert(kSummedBlockKeys == 2 * kTileRows);
constexpr int kAdders = 3;  // Warps that take steps in turn, because an addition outlasts a step.
constexpr int kKey = 0, kValue = 1, kQuery = 0, kOutGrad = 1;

struct Params {
  CUtensorMap own[2], streamed[2], results[2];
  Problem problem;
  Logits logits;
  KeyBlockPlan plan;
  bool stores[2];
};

// The loading warp finds the listed visits, and tells the other warps through this.
struct VisitMailbox {
  // More than the steps between the loading warp and the slowest adding one.
  static constexpr unsigned kSize = 8;

  Visit visits[kSize];
  ptx::Barrier posted[kSize];

  __device__ void Init() {
    for (ptx::Barrier& barrier : posted) barrier.Init(1);
  }

  __device__ void Post(int step, Visit visit) {
    visits[step % kSize] = visit;
    posted[step % kSize].Arrive();
  }

  __device__ Visit Await(int step) {
    posted[step % kSize].Wait(step / kSize);
    return Read(step);
  }

  // For those who have waited for the step's rows.
  __device__ Visit Read(int step) const { return visits[step % kSize]; }
};

template <typename Mma, Form kForm>
struct Memory {
  static constexpr bool kListed = kForm != Form::kUsual;
  // Beside the scores of 128 rows, the registers do not hold both a mask and its holes.
  static constexpr bool kHoldsMasks = kListed && Mma::kPanels == 1;
  static constexpr int kStages = Mma::kPanels == 1 ? 2 : 3, kRows = 16 * Mma::kGroups;
  static constexpr int kScoreBytes = kTileRows * kRows * sizeof(typename Mma::T);

  char own[2][2][Mma::kOwnBytes];  // By warpgroup, then array.
  char streamed[kStages][2][Mma::kStreamedBytes];
  char score_grads[2][2][kScoreBytes];  // By the step's parity, then warpgroup.
  float query_grad[2][TileSums::kSquare];
  float statistics[kStages][2 * kRows];
  ptx::Barrier landed, own_filled, stage_filled[kStages], stage_freed[kStages];
  ptx::Barrier scores_filled[2], scores_freed[2];
  ptx::Barrier square_filled[2][kAdders], square_freed[2];
  int ticket;
  VisitMailbox mailbox;
  alignas(8) int32_t ids[kListed ? kStages : 1][kRows];
  Mask<Side::kKeys> masks[kHoldsMasks ? 2 * kWarpgroupSize : 1];
  static_assert(VisitMailbox::kSize >= kStages + 3);

  // The whole block runs this.
  __device__ void Init(const Params& params) {
    if (threadIdx.x == 0) ticket = params.plan.DrawTicket(params.problem);
    if (threadIdx.x == kWarpSize) {
      landed.Init(1), own_filled.Init(kWarpSize);
      if (kListed) mailbox.Init();
      for (int i = 0; i < kStages; ++i) {
        stage_filled[i].Init(kListed ? 2 * kWarpSize : kWarpSize);  // Once more for the ids.
        stage_freed[i].Init(2 * kWarpgroupSize);
      }
      for (int i = 0; i < 2; ++i) {
        scores_filled[i].Init(8), scores_freed[i].Init(8), square_freed[i].Init(1);
        for (ptx::Barrier& barrier : square_filled[i]) barrier.Init(4);
        ptx::PrefetchMap(params.own + i), ptx::PrefetchMap(params.streamed + i);
      }
    }
    // No copy writes the unused rows of a tile, and as zeros they add nothing.
    if (params.plan.tiles.rows < kRows) {
      for (int byte = 16 * threadIdx.x; byte < sizeof(streamed); byte += 16 * blockDim.x)
        Vector<float>{}.Store(&streamed[0][0][0] + byte);
    }
    ptx::FenceAsyncProxy();
    __syncthreads();  // The ticket, the barriers and the zeros exist.
  }
};

// What PairSteps asks of a computing warp.
struct WarpKeys {
  const Problem& p;
  Place place;

  __device__ const Place& job() const { return place; }
  __device__ Place ReadPlace() const { return place; }
  __device__ static Range OwnIndices(const Place& place) { return {place.first, place.first + 16}; }
};

template <typename Mma, Form kForm>
class Block {
 public:
  __device__ Block(const Params& params, Memory<Mma, kForm>& memory)
      : params_(params),
        p_(params.problem),
        m_(memory),
        job_(p_, params.plan, Uniform(memory.ticket), kListed) {}

  // A whole warp runs this.
  __device__ void Load() const {
    TileLoader<Mma> loader(p_, m_.landed);
    const Band<Side::kKeys> band(p_, job_.sequence);
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const TileSource<Side::kKeys, kForm> keys{job_.sequence, job_.head, FirstKey(i / 2),
                                                kTileRows, band};
      loader.Load(keys, keys.FindUse(p_), params_.own[i % 2], ptx::ToShared(m_.own[i / 2][i % 2]),
                  Mma::kOwnPanelBytes, m_.own_filled);
    }
    m_.own_filled.Arrive();
    const int rows = TileRows();
    RingPlace stage;
    for (int step = 0, distance = 0; step < job_.steps; ++step, stage.Advance(kStages)) {
      const Visit visit =
          kListed ? job_.FindVisit(params_.plan.table, distance) : Visit{job_.Tile(step)};
      if (kListed && LaneIndex() == 0) m_.mailbox.Post(step, visit);
      const TileSource<Side::kQueries, kForm> tile{job_.sequence, job_.head, visit.tile * rows,
                                                   rows, band.Reversed()};
      const Use use = tile.FindUse(p_);
      ptx::Barrier& filled = m_.stage_filled[stage.index];
      if (stage.lap > 0) m_.stage_freed[stage.index].Wait(stage.lap - 1);
#pragma unroll 1
      for (int array = 0; array < 2; ++array) {
        loader.Load(tile, use, params_.streamed[array],
                    ptx::ToShared(m_.streamed[stage.index][array]), Mma::kStreamedPanelBytes,
                    filled);
      }
      if (ptx::IsLeader()) {
        filled.Expect(sizeof(m_.statistics[0]));
        ptx::LoadBytes(ptx::ToShared(m_.statistics[stage.index]), SumsOf(visit.tile).statistics,
                       sizeof(m_.statistics[0]), filled);
      }
      filled.Arrive();
      if (kListed) CopyIds(tile.first, m_.ids[stage.index], filled);
    }
    if (kListed) ptx::CommitCopies(), ptx::WaitForCopies();  // None may outlive the warp.
  }

  // One lane runs this.
  __device__ void Add(int adder) const {
    const Band<Side::kQueries> band(p_, job_.sequence);
    for (int step = adder, lap = 0; step < job_.steps; step += kAdders, ++lap) {
      const auto [tile, turn] =
          kListed ? m_.mailbox.Await(step) : job_.VisitInWindow(p_, params_.plan, band, step);
      TileSums& sums = SumsOf(tile);
      if (turn > 0) ptx::AwaitValueForStores(&sums.turn, turn);
#pragma unroll 1
      for (int square = 0; square < 2; ++square) {
        m_.square_filled[square][adder].Wait(lap);
        const ptx::SharedAddress source = ptx::ToShared(m_.query_grad[square]);
        const int bytes = sizeof(float) * kTileRows * ColumnsOf(square);
        turn == 0 ? ptx::StoreBytes(sums.query_grad[square], source, bytes)
                  : ptx::AddFloats(sums.query_grad[square], source, bytes);
        ptx::WaitForBoxReads();
        m_.square_freed[square].Arrive();
      }
      ptx::PublishAfterStores(&sums.turn, turn + 1);
    }
  }

  // The queries' gradient needs both warpgroups' scores. It is computed a step late, so that
  // neither waits for the other, and one's softmax can overlap the other's products.
  __device__ void Compute(int warp) const {
    const int group = warp / 4;
    const Place place{job_.sequence, job_.head, 0, FirstKey(group) + warp % 4 * 16};
    Mask<Side::kKeys> made(p_, Window(p_, job_.sequence), place, HasIds(),
                           [&](int key) { return p_.Ids<Side::kKeys>(job_.sequence)[key]; });
    made.HideMissing(p_, place);
    const auto& mask =
        Memory<Mma, kForm>::kHoldsMasks ? m_.masks[threadIdx.x - kWarpgroupSize] = made : made;
    PairSteps<Side::kKeys, Mma::kGroups, kForm> pairs(p_, job_.sequence,
                                                      WarpKeys::OwnIndices(place));
    const auto own = [&](int array) { return ptx::ToShared(m_.own[group][array]); };
    typename Mma::KeySums key_grad;
    typename Mma::ValueSums value_grad;
    m_.own_filled.Wait(0);
    if (group == 1) PassTurn(group);
    RingPlace stage;
    for (int step = 0; step < job_.steps; ++step, stage.Advance(kStages)) {
      const auto streamed = [&](int array) {
        return ptx::ToShared(m_.streamed[stage.index][array]);
      };
      Scores s[Mma::kGroups], grad[Mma::kGroups];
      m_.stage_filled[stage.index].Wait(stage.lap);
      pairs.Enter(WarpKeys{p_, place}, {FirstRow(step), FirstRow(step) + TileRows()});
      ptx::BeginProducts();
      Mma::StartScores(s, own(kKey), streamed(kQuery));
      ptx::CommitProducts();
      Mma::StartWeightGrads(grad, own(kValue), streamed(kOutGrad));
      ptx::CommitProducts();
      const float* const statistics = m_.statistics[stage.index];
      const ScoredRows rows{job_.sequence, job_.head, FirstRow(step),
                            AnyIsLarge<kRows>(statistics)};
      ptx::WaitForProducts<1>();
      AwaitTurn(group);
      ptx::Pin(s);
      LateSoftmaxBackward<Side::kKeys>(
          p_, params_.logits, rows, s, grad,
          [&] {
            pairs.HideHoles(s);
            mask.ApplyToTile(s, rows.first, HasIds(), [&] { return m_.ids[stage.index]; });
          },
          [&](int g, int j, int i) { return ColumnScalar(statistics + 16 * g, j, i); },
          [&](int g, int j, int i) { return ColumnScalar(statistics + kRows + 16 * g, j, i); },
          [&] { ptx::Pin(s), PassTurn(group); }, [&] { ptx::WaitForProducts(), ptx::Pin(grad); });
      const typename Mma::Weights probabilities(s), score_grads(grad);
      if (step >= 2) m_.scores_freed[step & 1].Wait(step / 2 - 1);
      score_grads.Stage(ptx::ToShared(m_.score_grads[step & 1][group]));
      Announce(m_.scores_filled[step & 1]);

      Scores square[4];
      key_grad.Pin(), value_grad.Pin();
      StartSquare(square, group, step - 1);
      value_grad.StartAdd(probabilities, streamed(kOutGrad));
      key_grad.StartAdd(score_grads, streamed(kQuery));
      ptx::CommitProducts();
      ptx::WaitForProducts<1>();
      ptx::Pin(square);
      if (step > 0) HandOver(square, group, step - 1);
      ptx::WaitForProducts();
      key_grad.Pin(), value_grad.Pin();
      m_.stage_freed[stage.index].Arrive();  // By every lane, for each has read the statistics.
    }
    if (group == 0) AwaitTurn(group);  // No barrier may be left half full.
    Scores square[4];
    StartSquare(square, group, job_.steps - 1);
    ptx::WaitForProducts();
    ptx::Pin(square);
    if (job_.steps > 0) HandOver(square, group, job_.steps - 1);

    key_grad.Scale(p_.Scale(job_.sequence));
    ptx::SyncThreads(1, 2 * kWarpgroupSize);  // Both warpgroups have read the keys.
    key_grad.Stage(own(kKey)), value_grad.Stage(own(kValue));
    ptx::FenceAsyncProxy();
    ptx::SyncThreads(2 + group, kWarpgroupSize);  // The gradients are staged.
    if (warp % 4 != 0 || !ptx::IsLeader()) return;
#pragma unroll
    for (int array = 0; array < 2; ++array) {
      if (!params_.stores[array]) continue;
      StoreTile<Mma, Side::kKeys>(p_, job_, FirstKey(group), params_.results[array], own(array));
    }
    ptx::WaitForBoxReads();
  }

 private:
  static constexpr int kStages = Memory<Mma, kForm>::kStages, kRows = Memory<Mma, kForm>::kRows;
  static constexpr bool kListed = Memory<Mma, kForm>::kListed;
  using Window = std::conditional_t<kListed, Ranges<Side::kKeys>, Band<Side::kKeys>>;

  // Of a square's 64, those that the head may have.
  __device__ static int ColumnsOf(int square) {
    return square && Mma::kPanels == 2 ? Mma::kKeyColumns - kPanelColumns : kPanelColumns;
  }

  __device__ bool HasIds() const { return kListed && p_.query_ids; }
  __device__ int TileRows() const { return params_.plan.tiles.rows; }
  __device__ int FirstKey(int group) const {
    return job_.index * kSummedBlockKeys + group * kTileRows;
  }
  __device__ int FirstRow(int step) const {
    return (kListed ? Uniform(m_.mailbox.Read(step).tile) : job_.Tile(step)) * TileRows();
  }
  __device__ TileSums& SumsOf(int tile) const {
    return params_.plan.tiles.Of(p_, job_.sequence, job_.head)[tile];
  }

  __device__ void CopyIds(int first, int32_t* ids, ptx::Barrier& filled) const {
#pragma unroll 1
    for (int row = ptx::Opaque(LaneIndex()); row < kRows; row += kWarpSize)
      CopyId<Side::kQueries>(p_, job_.sequence, first + min(row, TileRows() - 1), ids + row);
    filled.ArriveAfterCopies();
    __syncwarp();
  }

  // The warpgroups start their softmax in turn. Otherwise they fall into step, and the tensor
  // cores wait for both at once.
  __device__ static void AwaitTurn(int group) { ptx::SyncThreads(4 + group, 2 * kWarpgroupSize); }
  __device__ static void PassTurn(int group) { ptx::ArriveAt(5 - group, 2 * kWarpgroupSize); }

  __device__ static void ArriveAsWarp(ptx::Barrier& barrier) {
    __syncwarp();
    if (LaneIndex() == 0) barrier.Arrive();
  }

  // Arrives, once the tensor cores and TMA can see what the warp has written.
  __device__ static void Announce(ptx::Barrier& barrier) {
    ptx::FenceAsyncProxy();
    ArriveAsWarp(barrier);
  }

  // Begins a batch with a warpgroup's square of the gradient of a step's rows. For step -1 it
  // multiplies the keys to no purpose: a branch here would make the compiler serialise the
  // products.
  __device__ void StartSquare(Scores (&square)[4], int group, int step) const {
    if (step >= 0) m_.scores_filled[step & 1].Wait(step / 2);
    const ptx::SharedAddress keys = ptx::ToShared(m_.own[0][kKey]);
    const ptx::SharedAddress scores = step >= 0 ? ptx::ToShared(m_.score_grads[step & 1]) : keys;
    const int panel = group * Mma::kOwnPanelBytes;
    const uint32_t a =
        ptx::PanelDescriptor(scores + (Mma::kPanels == 1 ? panel : 0), Mma::kOwnPanelBytes);
    const uint32_t b =
        ptx::PanelDescriptor(keys + (Mma::kPanels == 1 ? 0 : panel), Mma::kOwnPanelBytes);
    ptx::BeginProducts();
    ptx::MultiplyTransposed<typename Mma::T, false>(square, a, b);
#pragma unroll
    for (int i = 1; i < kSummedBlockKeys / 16; ++i) {
      const auto offset = [&](int group_bytes) {
        return (i / 4 * group_bytes + i % 4 * 16 * 128) / 16;
      };
      ptx::MultiplyTransposed<typename Mma::T, true>(
          square, a + offset(sizeof(m_.score_grads[0][0])), b + offset(sizeof(m_.own[0])));
    }
    ptx::CommitProducts();
  }

  __device__ void HandOver(const Scores (&square)[4], int group, int step) const {
    ArriveAsWarp(m_.scores_freed[step & 1]);
    if (step > 0) m_.square_freed[group].Wait(step - 1);
    const ptx::SharedAddress first =
        ptx::ToShared(m_.query_grad[group]) + threadIdx.x % kWarpgroupSize * 16;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * i >= ColumnsOf(group)) break;
      ptx::StoreShared(first + i * kWarpgroupSize * 16, Vector<float>::From(square[i / 2][i % 2]));
    }
    Announce(m_.square_filled[group][static_cast<unsigned>(step) % kAdders]);
  }

  const Params& params_;
  const Problem& p_;
  Memory<Mma, kForm>& m_;
  const KeyBlock job_;
};

template <typename Mma, Form kForm>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    OnePassKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory<Mma, kForm>*>(PanelMemory());
  memory.Init(params);
  const Block<Mma, kForm> block(params, memory);
  const int warp = Uniform(WarpIndex());
  if (warp < 4) {
    ptx::ShrinkRegisters<24>();
    if (warp == 0) return block.Load();
    if (!ptx::IsLeader()) return;
    block.Add(warp - 1);
    if (warp == 1) params.plan.Finish();
  } else {
    ptx::GrowRegisters<240>();
    block.Compute(warp - 4);
  }
}

template <typename Mma, Form kForm>
cudaError_t LaunchOnePass(const AttentionArgs& args, const Queue& queue) {
  Params params{.problem = Problem(args),
                .logits = Logits(args),
                .plan = KeyBlockPlan(args, queue.device.multiprocessors, LeastSectionHeads(args))};
  cudaError_t error =
      DescribeArrays(queue, params.own, args, {args.key, args.value}, Side::kKeys, kTileRows);
  if (!error)
    error = DescribeArrays(queue, params.streamed, args, {args.query, args.out_grad},
                           Side::kQueries, params.plan.tiles.rows);
  if (!error)
    error = DescribeArrays(queue, params.results, args, {args.key_grad, args.value_grad},
                           Side::kKeys, kTileRows);
  params.stores[kKey] = args.key_grad.data, params.stores[kValue] = args.value_grad.data;
  const Grid grid{params.plan.CountBlocks(args), 3 * kWarpgroupSize, sizeof(Memory<Mma, kForm>)};
  return error ? error
               : Launch("sm90/backward_one_pass", OnePassKernel<Mma, kForm>, grid, queue, params);
}

}  // namespace

cudaError_t LaunchHopperOnePassBackward(const AttentionArgs& args, const Queue& queue) {
  return DispatchColumns(args, [&]<typename H>() {
    if constexpr (H::kPanels <= 2) {
      using Mma = WarpgroupMma<H, 8 / H::kPanels>;
      return args.visits ? LaunchOnePass<Mma, Form::kRanged>(args, queue)
                         : LaunchOnePass<Mma, Form::kUsual>(args, queue);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::attention
