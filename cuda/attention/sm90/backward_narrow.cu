// The backward for narrow windows on Hopper: one pass, which reads and writes each array once.
//
// A step takes one tile of query rows (backward_narrow_scheduler.cuh). Each key tile that it meets
// has an owner, a warpgroup that holds the tile's dK and dV until the window has slid past. One of
// the owners also makes the rows' dQ, from the gradients of all the tiles' scores.
//
// At head size 128 the registers hold only two key tiles. The owner of the oldest finishes it and
// takes the newest within the same step, while the other makes dQ.

#include "attention/kernels.h"
#include "attention/sm90/backward_narrow_scheduler.cuh"
#include "attention/sm90/loader.cuh"
#include "attention/softmax_backward.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kKey = 0, kValue = 1, kQuery = 0, kOutGrad = 1, kOut = 2;

__host__ __device__ constexpr int CountOwners(int panels) {
  return panels == 1 ? kLiveKeyTiles : 2;
}

struct Params {
  CUtensorMap rows[3], keys[2], query_grad, key_grads[2];
  Problem problem;
  Logits logits;
  StepPlan plan;
};

struct RowScalars {
  float shift[kTileRows], delta[kTileRows];
  int32_t ids[kTileRows];
};

// A step passes its barriers in this order.
struct StageControl {
  Step step;
  float scale;
  ptx::Barrier filled, keys_filled, summarised, scored[kLiveKeyTiles], computed, freed;
};

// And a key tile these, when it retires.
struct SlotControl {
  ptx::Barrier read, staged, freed;
};

// Steps and key tiles are numbered through all of a block's runs, and take their places in turn.
template <typename Mma>
struct Memory {
  static constexpr int kOwners = CountOwners(Mma::kPanels);
  static constexpr int kStages = Mma::kPanels == 1 ? 4 : 2, kSlots = Mma::kPanels == 1 ? 5 : 3;
  static constexpr int kScoredSteps = Mma::kPanels == 1 ? 2 : 1;

  // The tile of `out` makes way for the RowScalars, and those for dQ.
  char rows[kStages][3][Mma::kOwnBytes];
  char keys[kSlots][2][Mma::kOwnBytes];  // dK and dV are staged over them.
  char score_grads[kScoredSteps][kLiveKeyTiles][Mma::kOwnPanelBytes];
  StageControl stages[kStages];
  SlotControl slots[kSlots];
  ptx::Barrier landed;  // For the TileLoader.

  __device__ ptx::SharedAddress Rows(unsigned step, int array) const {
    return ptx::ToShared(rows[step % kStages][array]);
  }
  __device__ ptx::SharedAddress Keys(unsigned tile, int array) const {
    return ptx::ToShared(keys[tile % kSlots][array]);
  }
  __device__ ptx::SharedAddress ScoreGrads(unsigned step, int age) const {
    return ptx::ToShared(score_grads[step % kScoredSteps][age]);
  }
  __device__ RowScalars& Scalars(unsigned step) {
    return *reinterpret_cast<RowScalars*>(rows[step % kStages][kOut]);
  }
  __device__ StageControl& Stage(unsigned step) { return stages[step % kStages]; }
  __device__ SlotControl& Slot(unsigned tile) { return slots[tile % kSlots]; }

  // The whole block runs this.
  __device__ void Init(const Params& params) {
    const int i = threadIdx.x;
    if (i < kStages) {
      StageControl& stage = stages[i];
      stage.filled.Init(kWarpSize), stage.keys_filled.Init(kWarpSize);
      stage.summarised.Init(kTileRows);
      for (ptx::Barrier& scored : stage.scored) scored.Init(kWarpgroupSize);
      stage.computed.Init(kOwners * kWarpgroupSize), stage.freed.Init(1);
    }
    if (i == 0) landed.Init(1);
    if (i < kSlots) {
      slots[i].read.Init(2 * kWarpgroupSize);  // By its owner, and for dQ.
      slots[i].staged.Init(kWarpgroupSize), slots[i].freed.Init(1);
    }
    // No copy writes the unused rows of a tile, and as zeros they add nothing.
    if (params.plan.rows < kTileRows) {
      for (int byte = 16 * i; byte < sizeof(rows); byte += 16 * blockDim.x)
        Vector<float>{}.Store(&rows[0][0][0] + byte);
    }
    ptx::FenceAsyncProxy();
    __syncthreads();  // The barriers and the zeros exist.
  }
};

// With kClears a whole warp runs this, and zeroes the padding. Without, one lane does, faster.
template <bool kClears, typename Mma>
__device__ void Load(const Params& params, Memory<Mma>& m) {
  constexpr int kStages = Memory<Mma>::kStages, kSlots = Memory<Mma>::kSlots;
  constexpr int kArrivals = kClears ? 1 : kWarpSize;
  const Problem& p = params.problem;
  unsigned index = 0, tile = 0;
  int held = 0;  // Key tiles that the last step passed on.
  const auto leads = [] { return !kClears || ptx::IsLeader(); };
  const auto take_stage = [&]() -> StageControl& {
    if (index >= kStages) m.Stage(index).freed.Wait(index / kStages - 1);
    return m.Stage(index);
  };
  TileLoader<Mma> loader(p, m.landed);
  const auto load = [&]<Side kSide>(const TileSource<kSide>& source, Use use,
                                    const CUtensorMap& map, ptx::SharedAddress to,
                                    ptx::Barrier& filled) {
    if constexpr (kClears) {
      loader.Load(source, use, map, to, Mma::kOwnPanelBytes, filled);
    } else {
      LoadTile<Mma, kSide>(p, source, source.first, source.rows, map, to, Mma::kOwnPanelBytes,
                           filled);
    }
  };
  params.plan.ForEachStep(p, [&](const Step& step) {
    // In self-attention, only ids make a token unused.
    const TileSource<Side::kQueries> rows{
        step.sequence, step.head, step.first_row, params.plan.rows, {0, 0}};
    const Use rows_use = kClears ? rows.FindUse(p) : Use::kAll;
    StageControl& stage = take_stage();
    if (leads()) stage.step = step, stage.scale = p.Scale(step.sequence);
#pragma unroll 1
    for (int array = 0; array < 3; ++array)
      load(rows, rows_use, params.rows[array], m.Rows(index, array), stage.filled);
    stage.filled.Arrive(kArrivals);
    if (leads()) {
#pragma unroll 1
      for (int age = step.key_tiles; age < kLiveKeyTiles; ++age)
        stage.scored[age].Arrive(kWarpgroupSize);
    }
#pragma unroll 1
    for (; held < step.key_tiles; ++held, ++tile) {
      const TileSource<Side::kKeys> keys{
          step.sequence, step.head, step.FirstKey(held), kTileRows, {0, 0}};
      const Use use = kClears ? keys.FindUse(p) : Use::kAll;
      if (tile >= kSlots) m.Slot(tile).freed.Wait(tile / kSlots - 1);
#pragma unroll 1
      for (int array = 0; array < 2; ++array)
        load(keys, use, params.keys[array], m.Keys(tile, array), stage.keys_filled);
    }
    stage.keys_filled.Arrive(kArrivals);
    held -= step.retiring, ++index;
  });
  StageControl& stage = take_stage();
  if (leads()) stage.step.key_tiles = 0;
  stage.filled.Arrive(kArrivals);
}

// One lane runs this.
template <typename Mma>
__device__ void Store(const Params& params, Memory<Mma>& m) {
  const Problem& p = params.problem;
  for (unsigned index = 0, tile = 0;; ++index) {
    const int phase = index / Memory<Mma>::kStages;
    StageControl& stage = m.Stage(index);
    stage.filled.Wait(phase);
    const Step step = stage.step;
    if (step.key_tiles == 0) return;
#pragma unroll 1
    for (int age = 0; age < step.retiring; ++age, ++tile) {
      const int key = step.FirstKey(age);
      m.Slot(tile).staged.Wait(tile / Memory<Mma>::kSlots);
#pragma unroll
      for (int array = 0; array < 2; ++array) {
        if ((array == kKey ? p.key_grad : p.value_grad).data && step.Owns(key))
          StoreTile<Mma, Side::kKeys>(p, step, key, params.key_grads[array], m.Keys(tile, array));
      }
      ptx::WaitForBoxReads();
      m.Slot(tile).freed.Arrive();
    }
    stage.computed.Wait(phase);
    if (p.query_grad.data && step.OwnsRows(p)) {
      StoreTile<Mma, Side::kQueries>(p, step, step.first_row, params.query_grad,
                                     m.Rows(index, kOut));
    }
    // Every phase of a barrier must be waited for, and in some steps no owner needs these.
    stage.keys_filled.Wait(phase);
    for (ptx::Barrier& scored : stage.scored) scored.Wait(phase);
    ptx::WaitForBoxReads();
    stage.freed.Arrive();
  }
}

// Two warps make the RowScalars, a thread to a row.
template <typename Mma>
__device__ void Summarise(const Params& params, Memory<Mma>& m, int local_row) {
  using Piece = Vector<typename Mma::T>;
  const Problem& p = params.problem;
  for (unsigned index = 0;; ++index) {
    StageControl& stage = m.Stage(index);
    stage.filled.Wait(index / Memory<Mma>::kStages);
    const Step& step = stage.step;
    if (step.key_tiles == 0) return;
    // A row that is unused, or past the end, has the last one's id and zeros for statistics.
    const int row = min(step.first_row + min(local_row, params.plan.rows - 1), p.rows() - 1);
    const bool exists = row == step.first_row + local_row;
    const int64_t statistic = p.FirstStatistic(step.sequence, step.head) + row;
    const float lse = p.lse[statistic], lse_grad = p.lse_grad ? p.lse_grad[statistic] : 0;
    const int32_t id =
        p.query_ids ? p.Ids<Side::kQueries>(step.sequence)[p.by_group.Divide(row)] : 0;
    float dots[2] = {};
#pragma unroll 1
    for (int piece = 0; piece < 8 * Mma::kPanels; ++piece) {
      const int offset = Mma::PieceOffset(local_row, piece);
      const auto out = ptx::LoadShared<Piece>(m.Rows(index, kOut) + offset);
      const auto grad = ptx::LoadShared<Piece>(m.Rows(index, kOutGrad) + offset);
#pragma unroll
      for (int e = 0; e < 8; ++e) dots[e % 2] += out[e] * grad[e];
    }
    const float delta = dots[0] + dots[1] - lse_grad;
    ptx::SyncThreads(1, kTileRows);  // Both warps have read out.
    RowScalars& scalars = m.Scalars(index);
    scalars.shift[local_row] = exists ? BackwardShift(lse) : 0;
    scalars.delta[local_row] = exists ? delta : 0;
    scalars.ids[local_row] = id;
    const bool stores = exists && step.OwnsRows(p);
    ptx::FenceAsyncProxy();
    stage.summarised.Arrive();
    if (stores) p.delta[statistic] = delta;
  }
}

// A computing warpgroup. The owners take key tiles in turn, and each passes through every step.
template <typename Mma>
class KeyOwner {
 public:
  __device__ KeyOwner(const Params& params, Memory<Mma>& memory, int warp)
      : params_(params), p_(params.problem), m_(memory), warp_(warp % 4), tile_(warp / 4) {}

  __device__ void Run() {
    Await(stage().filled);
    for (; FindKeys(); tile_ += kOwners) {
      const Step& step = stage().step;
      const Place place{step.sequence, step.head, 0, Uniform(step.FirstKey(age())) + warp_ * 16};
      Mask<Side::kKeys> mask(p_, Band<Side::kKeys>(p_, 0), place, p_.key_ids,
                             [&](int key) { return p_.Ids<Side::kKeys>(place.sequence)[key]; });
      mask.HideMissing(p_, place);
      typename Mma::KeySums key_grad;
      typename Mma::ValueSums value_grad;
      Await(stage().keys_filled);
      for (;; NextStep()) {
        AddStep(mask, key_grad, value_grad);
        // With two owners, the oldest tile's may have a second to take.
        if (age() == (kTakesTwo ? min(1, key_tiles() - 1) : 0)) StageQueryGrad();
        if (age() < retiring()) break;
      }
      SlotControl& slot = m_.Slot(tile_);
      slot.read.Arrive();
      key_grad.Scale(Scale());
      AwaitEarlierStep(1);  // Its dQ reads these keys too, and another owner may still be on it.
      slot.read.Wait(tile_ / Memory<Mma>::kSlots);
      key_grad.Stage(m_.Keys(tile_, kKey)), value_grad.Stage(m_.Keys(tile_, kValue));
      ptx::FenceAsyncProxy();
      slot.staged.Arrive();
    }
  }

 private:
  static constexpr int kOwners = Memory<Mma>::kOwners, kStages = Memory<Mma>::kStages;
  static constexpr bool kTakesTwo = kOwners < kLiveKeyTiles;

  __device__ StageControl& stage() const { return m_.Stage(index_); }
  __device__ int key_tiles() const { return Uniform(stage().step.key_tiles); }
  __device__ int retiring() const { return Uniform(stage().step.retiring); }
  __device__ int age() const { return tile_ - oldest_; }  // 0 for the step's first key tile.
  __device__ float Scale() const { return stage().scale; }
  __device__ void Await(ptx::Barrier& of_stage) const { of_stage.Wait(index_ / kStages); }

  __device__ void AwaitEarlierStep(unsigned distance) const {
    if (index_ >= distance)
      m_.Stage(index_ - distance).computed.Wait((index_ - distance) / kStages);
  }

  __device__ void NextStep() {
    oldest_ += retiring();
    stage().computed.Arrive();
    ++index_;
    Await(stage().filled);
  }

  // Moves on to the first step that meets this owner's tile. False if there is none.
  __device__ bool FindKeys() {
    for (; key_tiles() > 0; NextStep()) {
      if (age() < key_tiles()) return true;
    }
    return false;
  }

  __device__ void AddStep(const Mask<Side::kKeys>& mask, typename Mma::KeySums& key_grad,
                          typename Mma::ValueSums& value_grad) const {
    Scores s[4], grad[4];
    ptx::BeginProducts();
    Mma::StartScores(s, m_.Keys(tile_, kKey), m_.Rows(index_, kQuery));
    Mma::StartWeightGrads(grad, m_.Keys(tile_, kValue), m_.Rows(index_, kOutGrad));
    ptx::CommitProducts();
    Await(stage().summarised);
    const RowScalars& scalars = m_.Scalars(index_);
    const bool any_large = AnyIsLarge<kTileRows>(scalars.shift);
    ptx::WaitForProducts();
    ptx::Pin(s), ptx::Pin(grad);

    const Step& step = stage().step;
    SoftmaxBackward<false, Side::kKeys>(
        p_, params_.logits, {step.sequence, step.head, step.first_row, any_large}, s, grad,
        [&] {
          mask.ApplyToTile(s, Uniform(step.first_row), p_.key_ids, [&] { return scalars.ids; });
        },
        [&](int g, int j, int i) { return ColumnScalar(scalars.shift + 16 * g, j, i); },
        [&](int g, int j, int i) { return ColumnScalar(scalars.delta + 16 * g, j, i); });
    const typename Mma::Weights probabilities(s), score_grads(grad);
    AwaitEarlierStep(Memory<Mma>::kScoredSteps);  // The last that used this place.
    score_grads.Stage(m_.ScoreGrads(index_, age()));
    ptx::FenceAsyncProxy();
    stage().scored[age()].Arrive();

    key_grad.Pin(), value_grad.Pin();
    ptx::BeginProducts();
    value_grad.StartAdd(probabilities, m_.Rows(index_, kOutGrad));
    key_grad.StartAdd(score_grads, m_.Rows(index_, kQuery));
    ptx::CommitProducts();
    ptx::WaitForProducts();
    key_grad.Pin(), value_grad.Pin();
  }

  __device__ void StageQueryGrad() const {
    const int tiles = key_tiles(), retired = retiring();
    const float scale = Scale();
    typename Mma::KeySums query_grad;
    query_grad.Pin();
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      const uint32_t a = ptx::PanelDescriptor(m_.ScoreGrads(index_, i), Mma::kOwnPanelBytes);
      const uint32_t b = ptx::PanelDescriptor(m_.Keys(oldest_ + i, kKey), Mma::kOwnPanelBytes);
      Await(stage().scored[i]);
      ptx::BeginProducts();
#pragma unroll
      for (int byte = 0; byte < Mma::kOwnPanelBytes; byte += 16 * 128) {
        ptx::MultiplyTransposed<typename Mma::T, true>(query_grad.blocks[0], a + byte / 16,
                                                       b + byte / 16);
      }
      ptx::CommitProducts();
      if (kTakesTwo) {  // The newest tile's scores come only once the oldest has retired.
        ptx::WaitForProducts();
        if (i < retired) m_.Slot(oldest_ + i).read.Arrive();
      }
    }
    ptx::WaitForProducts();
    query_grad.Pin();
#pragma unroll 1
    for (int i = 0; !kTakesTwo && i < retired; ++i) m_.Slot(oldest_ + i).read.Arrive();
    query_grad.Scale(scale);
    query_grad.Stage(m_.Rows(index_, kOut));
    ptx::FenceAsyncProxy();
  }

  const Params& params_;
  const Problem& p_;
  Memory<Mma>& m_;
  const int warp_;
  unsigned tile_;                    // The key tile that it owns, or will own next.
  unsigned index_ = 0, oldest_ = 0;  // The step, and its first key tile.
};

template <typename Mma>
__global__ void __launch_bounds__((1 + Memory<Mma>::kOwners) * kWarpgroupSize, 1)
    NarrowBackwardKernel(const __grid_constant__ Params params) {
  constexpr int kOwners = Memory<Mma>::kOwners;
  auto& memory = *reinterpret_cast<Memory<Mma>*>(PanelMemory());
  memory.Init(params);
  const bool has_padding =
      Uniform(params.problem.query_ids && params.plan.MeetsPadding(params.problem));
  const int warp = Uniform(WarpIndex());
  if (warp < 4) {
    ptx::ShrinkRegisters<kOwners == 2 ? 40 : 32>();
    if (warp >= 2) {
      Summarise(params, memory, threadIdx.x % kTileRows);
    } else if (warp == 0 && has_padding) {
      Load</*kClears=*/true>(params, memory);
    } else if (ptx::IsLeader()) {
      warp == 0 ? Load</*kClears=*/false>(params, memory) : Store(params, memory);
    }
  } else {
    ptx::GrowRegisters<kOwners == 2 ? 232 : 160>();
    KeyOwner<Mma>(params, memory, warp - 4).Run();
  }
}

}  // namespace

bool FitsHopperNarrowBackward(const AttentionArgs& args, const Device& device) {
  const int panels = CeilDiv(std::max(args.key.row_bytes, args.value.row_bytes), 128);
  // With no group, every step of three key tiles retires the oldest, so two owners are enough.
  const int most_tiles = args.group == 1 ? kLiveKeyTiles : CountOwners(panels);
  // A block with one or two key tiles takes mostly its neighbours' steps, and a group has many.
  const int64_t key_tiles = int64_t{args.batch} * args.kv_heads * CeilDiv(args.keys, kTileRows);
  const bool pays = args.group <= 2 || key_tiles > 2 * device.multiprocessors;
  // In self-attention every token sees itself, so the steps leave out no tile.
  return args.queries == args.keys && !args.query_offset.data && panels <= 2 && pays &&
         (KeyReach(args, kTileRows) <= most_tiles * kTileRows ||
          args.keys <= CountOwners(panels) * kTileRows);
}

cudaError_t LaunchHopperNarrowBackward(const AttentionArgs& args, const Queue& queue) {
  const StepPlan plan(args, queue.device.multiprocessors);
  Params params{.problem = Problem(args), .logits = Logits(args), .plan = plan};
  cudaError_t error = cudaSuccess;
  const auto describe = [&](CUtensorMap* maps, std::initializer_list<HeadArray> arrays, Side side) {
    const int rows = side == Side::kQueries ? plan.rows : kTileRows;
    if (!error) error = DescribeArrays(queue, maps, args, arrays, side, rows);
  };
  describe(params.rows, {args.query, args.out_grad, args.out}, Side::kQueries);
  describe(params.keys, {args.key, args.value}, Side::kKeys);
  describe(&params.query_grad, {args.query_grad}, Side::kQueries);
  describe(params.key_grads, {args.key_grad, args.value_grad}, Side::kKeys);
  if (error) return error;
  return DispatchPanels(args, [&]<typename H>() {
    if constexpr (H::kPanels <= 2) {
      using Mma = WarpgroupMma<H>;
      const Grid grid{plan.teams * args.kv_heads, (1 + CountOwners(H::kPanels)) * kWarpgroupSize,
                      sizeof(Memory<Mma>)};
      return Launch("sm90/backward_narrow", NarrowBackwardKernel<Mma>, grid, queue, params);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::attention
