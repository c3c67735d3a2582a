// The backward for narrow windows on Hopper: one sweep, which reads and writes each array once.
//
// A step takes one tile of query rows (hopper_sliding_steps.cuh). Each of the three key tiles that
// it meets has a warpgroup, which holds that tile's dK and dV until the window has slid past. The
// one with the oldest keys also makes the rows' dQ, from the gradients of all three tiles' scores.

#include "attention/hopper_sliding_steps.cuh"
#include "attention/kernels.h"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kStages = 4, kKeySlots = 5;
constexpr int kComputingThreads = kLiveKeyTiles * kWarpgroupSize;
constexpr int kTileBytes = kTileRows * 128;
constexpr int kKey = 0, kValue = 1, kQuery = 0, kOutGrad = 1, kOut = 2;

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
  ptx::Barrier filled, summarised, scored, computed, freed;
};

struct Memory {
  // The tile of `out` makes way for the RowScalars, and those for dQ.
  char rows[kStages][3][kTileBytes];
  char keys[kKeySlots][2][kTileBytes];             // dK and dV are staged over them.
  char score_grads[2][kLiveKeyTiles][kTileBytes];  // By the step's parity, then the keys' age.
  StageControl stages[kStages];
  ptx::Barrier keys_staged[kKeySlots], keys_freed[kKeySlots];

  __device__ ptx::SharedAddress Rows(unsigned step, int array) const {
    return ptx::ToShared(rows[step % kStages][array]);
  }
  __device__ ptx::SharedAddress Keys(int slot, int array) const {
    return ptx::ToShared(keys[slot][array]);
  }
  __device__ RowScalars& Scalars(unsigned step) {
    return *reinterpret_cast<RowScalars*>(rows[step % kStages][kOut]);
  }
  __device__ StageControl& Stage(unsigned step) { return stages[step % kStages]; }

  // The whole block runs this.
  __device__ void Init(const Params& params) {
    const int i = threadIdx.x;
    if (i < kStages) {
      StageControl& stage = stages[i];
      stage.filled.Init(1), stage.summarised.Init(kTileRows), stage.freed.Init(1);
      stage.scored.Init(kComputingThreads), stage.computed.Init(kComputingThreads);
    }
    if (i < kKeySlots) keys_staged[i].Init(kWarpgroupSize), keys_freed[i].Init(1);
    // No copy writes the unused rows of a tile, and as zeros they add nothing.
    if (params.plan.rows < kTileRows) {
      for (int byte = 16 * i; byte < sizeof(rows); byte += 16 * blockDim.x)
        Vector<float>{}.Store(&rows[0][0][0] + byte);
    }
    ptx::FenceAsyncProxy();
    __syncthreads();  // The barriers and the zeros exist.
  }
};

__device__ int SlotAfter(int slot, int count) {
  return slot + count < kKeySlots ? slot + count : slot + count - kKeySlots;
}

// One lane runs this.
__device__ void Load(const Params& params, Memory& m) {
  unsigned index = 0;
  RingPlace slot;
  int held = 0;  // Key tiles that the last step passed on.
  const auto take_stage = [&]() -> StageControl& {
    if (index >= kStages) m.Stage(index).freed.Wait(index / kStages - 1);
    return m.Stage(index);
  };
  params.plan.ForEachStep(params.problem, [&](const Step& step) {
    StageControl& stage = take_stage();
    stage.step = step;
    stage.filled.ArriveAndExpect(3 * params.plan.rows * 128 +
                                 2 * (step.key_tiles - held) * kTileBytes);
    const int token = params.problem.by_group.Divide(step.first_row);
#pragma unroll 1
    for (int array = 0; array < 3; ++array) {
      ptx::LoadBox(m.Rows(index, array), params.rows + array,
                   {0, 0, step.head, token, step.sequence}, stage.filled);
    }
#pragma unroll 1
    for (; held < step.key_tiles; ++held, slot.Advance(kKeySlots)) {
      if (slot.lap > 0) m.keys_freed[slot.index].Wait(slot.lap - 1);
#pragma unroll
      for (int array = 0; array < 2; ++array) {
        ptx::LoadBox(m.Keys(slot.index, array), params.keys + array,
                     {0, 0, step.head, step.first_key + held * kTileRows, step.sequence},
                     stage.filled);
      }
    }
    held -= step.retiring, ++index;
  });
  StageControl& stage = take_stage();
  stage.step.key_tiles = 0;
  stage.filled.Arrive();
}

// One lane runs this.
__device__ void Store(const Params& params, Memory& m) {
  const Problem& p = params.problem;
  RingPlace slot;
  for (unsigned index = 0;; ++index) {
    StageControl& stage = m.Stage(index);
    stage.computed.Wait(index / kStages);
    const Step step = stage.step;
    if (step.key_tiles == 0) return;
    const int token = p.by_group.Divide(step.first_row);
    if (p.query_grad.data && step.Owns(token)) {
      ptx::StoreBox(m.Rows(index, kOut), &params.query_grad,
                    {0, 0, step.head, token, step.sequence});
    }
    ptx::WaitForBoxReads();
    stage.freed.Arrive();
#pragma unroll 1
    for (int age = 0; age < step.retiring; ++age, slot.Advance(kKeySlots)) {
      const int key = step.first_key + age * kTileRows;
      m.keys_staged[slot.index].Wait(slot.lap);
#pragma unroll
      for (int array = 0; array < 2; ++array) {
        if (!(array == kKey ? p.key_grad : p.value_grad).data || !step.Owns(key)) continue;
        ptx::StoreBox(m.Keys(slot.index, array), params.key_grads + array,
                      {0, 0, step.head, key, step.sequence});
      }
      ptx::WaitForBoxReads();
      m.keys_freed[slot.index].Arrive();
    }
  }
}

// Two warps make the RowScalars, a thread to a row.
template <typename Mma>
__device__ void Summarise(const Params& params, Memory& m, int local_row) {
  using Piece = Vector<typename Mma::T>;
  const Problem& p = params.problem;
  for (unsigned index = 0;; ++index) {
    StageControl& stage = m.Stage(index);
    stage.filled.Wait(index / kStages);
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
    for (int piece = 0; piece < 8; ++piece) {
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
    const bool stores = exists && step.Owns(p.by_group.Divide(step.first_row));
    ptx::FenceAsyncProxy();
    stage.summarised.Arrive();
    if (stores) p.delta[statistic] = delta;
  }
}

// A computing warpgroup. It takes every third key tile, and passes the barriers of every step.
template <typename Mma>
class KeyOwner {
 public:
  __device__ KeyOwner(const Params& params, Memory& memory, int warp)
      : params_(params), p_(params.problem), m_(memory), warp_(warp % 4), age_(warp / 4) {}

  __device__ void Run() {
    while (AwaitKeys()) {
      const Step& step = stage().step;
      const Place place{step.sequence, step.head, 0,
                        Uniform(step.first_key) + age_ * kTileRows + warp_ * 16};
      Mask<Side::kKeys> mask(p_, Band<Side::kKeys>(p_, 0), place, p_.key_ids,
                             [&](int key) { return p_.Ids<Side::kKeys>(place.sequence)[key]; });
      mask.HideMissing(p_, place);
      const int slot = SlotAfter(oldest_slot_, age_);
      typename Mma::Sums key_grad, value_grad;
      for (;; AwaitStep()) {
        AddStep(mask, slot, key_grad, value_grad);
        if (age_ == 0) StageQueryGrad();
        if (FinishStep()) break;
      }
      key_grad.Scale({p_.scale, p_.scale});
      AwaitComputed(index_ - 1);  // Nothing reads the keys any more.
      key_grad.Stage(m_.Keys(slot, kKey)), value_grad.Stage(m_.Keys(slot, kValue));
      ptx::FenceAsyncProxy();
      m_.keys_staged[slot].Arrive();
    }
  }

 private:
  __device__ StageControl& stage() const { return m_.Stage(index_); }
  __device__ void AwaitStep() const { stage().filled.Wait(index_ / kStages); }
  __device__ void AwaitComputed(unsigned index) const {
    m_.Stage(index).computed.Wait(index / kStages);
  }

  // Passes the steps before the first with this warpgroup's next keys. False if none is left.
  __device__ bool AwaitKeys() {
    for (;; FinishStep()) {
      AwaitStep();
      const int key_tiles = Uniform(stage().step.key_tiles);
      if (age_ < key_tiles) return true;
      if (key_tiles == 0) return stage().computed.Arrive(), false;
      stage().scored.Arrive();
    }
  }

  // Returns whether this warpgroup's keys retire.
  __device__ bool FinishStep() {
    const int retiring = Uniform(stage().step.retiring);
    stage().computed.Arrive();
    ++index_, oldest_slot_ = SlotAfter(oldest_slot_, retiring), age_ -= retiring;
    if (age_ >= 0) return false;
    age_ += kLiveKeyTiles;
    return true;
  }

  __device__ void AddStep(const Mask<Side::kKeys>& mask, int slot, typename Mma::Sums& key_grad,
                          typename Mma::Sums& value_grad) const {
    Scores s[4], grad[4];
    ptx::BeginProducts();
    Mma::StartRowProducts(s, m_.Keys(slot, kKey), m_.Rows(index_, kQuery));
    Mma::StartRowProducts(grad, m_.Keys(slot, kValue), m_.Rows(index_, kOutGrad));
    ptx::CommitProducts();
    stage().summarised.Wait(index_ / kStages);
    ptx::WaitForProducts();
    ptx::Pin(s), ptx::Pin(grad);

    const RowScalars& scalars = m_.Scalars(index_);
    SoftmaxBackward<false>(
        params_.logits, s, grad,
        [&] {
          mask.ApplyToTile(s, Uniform(stage().step.first_row), p_.key_ids,
                           [&] { return scalars.ids; });
        },
        [&](int g, int j, int i) { return ColumnScalar(scalars.shift + 16 * g, j, i); },
        [&](int g, int j, int i) { return ColumnScalar(scalars.delta + 16 * g, j, i); });
    const typename Mma::Weights probabilities(s), score_grads(grad);
    if (index_ >= 2) AwaitComputed(index_ - 2);
    score_grads.Stage(ptx::ToShared(m_.score_grads[index_ % 2][age_]));
    ptx::FenceAsyncProxy();
    stage().scored.Arrive();

    key_grad.Pin(), value_grad.Pin();
    ptx::BeginProducts();
    value_grad.StartAdd(probabilities, m_.Rows(index_, kOutGrad));
    key_grad.StartAdd(score_grads, m_.Rows(index_, kQuery));
    ptx::CommitProducts();
    ptx::WaitForProducts();
    key_grad.Pin(), value_grad.Pin();
  }

  __device__ void StageQueryGrad() const {
    const int key_tiles = Uniform(stage().step.key_tiles);
    typename Mma::Sums query_grad;
    stage().scored.Wait(index_ / kStages);
    query_grad.Pin();
#pragma unroll 1
    for (int age = 0; age < key_tiles; ++age) {
      const uint32_t a =
          ptx::PanelDescriptor(ptx::ToShared(m_.score_grads[index_ % 2][age]), kTileBytes);
      const uint32_t b =
          ptx::PanelDescriptor(m_.Keys(SlotAfter(oldest_slot_, age), kKey), kTileBytes);
      ptx::BeginProducts();
#pragma unroll
      for (int byte = 0; byte < kTileBytes; byte += 16 * 128) {
        ptx::MultiplyTransposed<typename Mma::T, true>(query_grad.blocks[0], a + byte / 16,
                                                       b + byte / 16);
      }
      ptx::CommitProducts();
    }
    ptx::WaitForProducts();
    query_grad.Pin();
    query_grad.Scale({p_.scale, p_.scale});
    query_grad.Stage(m_.Rows(index_, kOut));
    ptx::FenceAsyncProxy();
  }

  const Params& params_;
  const Problem& p_;
  Memory& m_;
  const int warp_;
  int age_;  // Of this warpgroup's keys among the step's: 0 for the oldest.
  int oldest_slot_ = 0;
  unsigned index_ = 0;
};

template <typename Mma>
__global__ void __launch_bounds__(kWarpgroupSize + kComputingThreads, 1)
    SlidingKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory*>(ptx::Pinned(DynamicSharedMemory()));
  memory.Init(params);
  const int warp = Uniform(WarpIndex());
  if (warp < 4) {
    ptx::ShrinkRegisters<32>();
    if (warp >= 2) {
      Summarise<Mma>(params, memory, threadIdx.x % kTileRows);
    } else if (ptx::IsLeader()) {
      warp == 0 ? Load(params, memory) : Store(params, memory);
    }
  } else {
    ptx::GrowRegisters<160>();
    KeyOwner<Mma>(params, memory, warp - 4).Run();
  }
}

}  // namespace

bool FitsHopperSlidingBackward(const AttentionArgs& args) {
  // Every token then sees itself, so no tile is left out of the steps.
  return args.queries == args.keys && !args.query_offset.data &&
         std::max(args.key.row_bytes, args.value.row_bytes) <= 128 &&
         KeyReach(args, kTileRows) <= kLiveKeyTiles * kTileRows;
}

cudaError_t LaunchHopperSlidingBackward(const AttentionArgs& args, cudaStream_t stream) {
  const StepPlan plan(args, CurrentDevice().multiprocessors);
  Params params{.problem = Problem(args), .logits = Logits(args), .plan = plan};
  cudaError_t error = cudaSuccess;
  const auto describe = [&](CUtensorMap* maps, std::initializer_list<HeadArray> arrays, Side side) {
    const int rows = side == Side::kQueries ? plan.rows : kTileRows;
    if (!error) error = DescribeArrays(maps, args, arrays, side, rows);
  };
  describe(params.rows, {args.query, args.out_grad, args.out}, Side::kQueries);
  describe(params.keys, {args.key, args.value}, Side::kKeys);
  describe(&params.query_grad, {args.query_grad}, Side::kQueries);
  describe(params.key_grads, {args.key_grad, args.value_grad}, Side::kKeys);
  if (error) return error;
  const Grid grid{plan.teams * args.kv_heads, kWarpgroupSize + kComputingThreads, sizeof(Memory)};
  return DispatchPanels(args, [&]<typename T, int>() {
    return Launch(SlidingKernel<WarpgroupMma<T, 1>>, grid, stream, params);
  });
}

}  // namespace jax_ops::attention
