// The portable backward for wide windows: all three gradients from five products, in one pass.
//
// A block owns 128 keys, 16 to a warp, and takes each tile of rows in two steps, in the order of
// one_pass_scheduler.cuh. The queries' gradient needs every warp's scores, so it is computed a step
// late, and added to the tile's sums in the block's turn.

#include "attention/kernels.h"
#include "attention/one_pass_scheduler.cuh"
#include "attention/sm80/wide_tiles.cuh"
#include "attention/softmax_backward.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kWarps = kSummedBlockKeys / 16, kThreads = kWarps * kWarpSize;

struct Params {
  Problem problem;
  Logits logits;
  KeyBlockPlan plan;
};

template <typename Mma>
struct Memory {
  static constexpr int kRows = TileSums::kSquare / Mma::kWidth;  // To a step.
  using ScoreRows = PaddedRows<2 * kRows>;                       // One for each key.

  struct Stage {
    char query[kRows * Mma::kRowBytes], out_grad[kRows * Mma::kRowBytes];
    float shift[kRows], delta[kRows];
    int32_t ids[kRows];
  };

  char key[kSummedBlockKeys * Mma::kRowBytes];
  Stage stages[2];  // Each of these is by the step's parity.
  char score_grads[2][kSummedBlockKeys * ScoreRows::kPitch];
  int32_t key_ids[kSummedBlockKeys];
  KeyBlock job;  // Here, to spare registers.

  // The values pass through here on their way to the registers.
  __device__ char* value() { return reinterpret_cast<char*>(stages + 1); }
  static_assert(sizeof(Stage) + sizeof(score_grads) >= sizeof(key));
};

template <typename Mma>
class Block {
 public:
  __device__ Block(const Params& params, Memory<Mma>& memory)
      : params_(params),
        p_(params.problem),
        m_(memory),
        job_(memory.job),
        warp_(Uniform(WarpIndex())),
        band_(p_, job_.sequence) {}

  __device__ void Run() {
    CopyKeys();
    int distance = 0;
    Visit next = job_.steps > 0 ? NextVisit(distance) : Visit{}, visit{};
    CopyStage(next.tile, 0);
    ptx::CommitCopies(), ptx::WaitForCopies();
    __syncthreads();  // The keys and the values have landed.
    key_.Load(m_.key + warp_ * Mma::kGroupBytes),
        value_.Load(m_.value() + warp_ * Mma::kGroupBytes);
    key_grad_.Clear(), value_grad_.Clear();

    // `visit` is that of the step before, whose queries' gradient is due.
    const int steps = 2 * Uniform(job_.steps);
#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      const int half = step % 2;
      const Visit ended = visit;
      if (half) visit = next;
      if (half && visit.turn > 0 && threadIdx.x == 0)
        ptx::AwaitValue(&SumsOf(visit.tile).turn, visit.turn);
      ptx::CommitCopies(), ptx::WaitForCopies();
      __syncthreads();  // These rows have landed, and the last step has ended in every warp.
      if (half && step > 1) EndTurn(ended);
      const int tile = next.tile;
      if (step + 1 < steps) {
        if (half) next = NextVisit(distance);
        CopyStage(next.tile, !half);
      }
      // Half the warps take these in the other order, to multiply during the rest's softmax.
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        if (part == warp_ / 4) {
          if (step < steps) AddStep(tile, half);
        } else if (step > 0) {
          AddQueryGrad(visit, !half);
        }
      }
    }
    __syncthreads();  // The last sums are written.
    if (steps > 0) EndTurn(visit);
    if (threadIdx.x == 0) params_.plan.Finish();

    const auto store = [&](const HeadArray& array, const Sums& sums, float scale) {
      if (array.data)
        HeadRows<Side::kKeys>(p_, array, job_.sequence, job_.head)
            .Store<T>(sums, place().first, {scale, scale});
    };
    store(p_.key_grad, key_grad_, p_.Scale(job_.sequence)), store(p_.value_grad, value_grad_, 1);
  }

 private:
  using T = typename Mma::T;
  using Sums = typename Mma::template Sums<Mma::kWidth>;
  using Stage = typename Memory<Mma>::Stage;
  static constexpr int kRows = Memory<Mma>::kRows, kGroups = kRows / 16;
  using ScoreRows = typename Memory<Mma>::ScoreRows;
  static constexpr int kScoreRowBytes = ScoreRows::kPitch;

  __device__ TileSums& SumsOf(int tile) const {
    return params_.plan.tiles.Of(p_, job_.sequence, job_.head)[tile];
  }

  __device__ Visit NextVisit(int& distance) const {
    if (p_.visits) {
      const Visit visit = job_.FindVisit(params_.plan.table, distance);
      return {Uniform(visit.tile), visit.turn};
    }
    return job_.VisitInWindow(p_, params_.plan, band_.Reversed(), distance++);
  }

  // By another warp than the one that waits for turns, since both take a trip to L2.
  __device__ void EndTurn(Visit visit) const {
    if (threadIdx.x == kWarpSize) ptx::Publish(&SumsOf(visit.tile).turn, visit.turn + 1);
  }

  __device__ int FirstKey() const { return job_.index * kSummedBlockKeys; }
  __device__ Place place() const { return {job_.sequence, job_.head, 0, FirstKey() + 16 * warp_}; }

  __device__ void CopyKeys() const {
    if (threadIdx.x < kSummedBlockKeys)
      CopyId<Side::kKeys>(p_, job_.sequence, FirstKey() + threadIdx.x, m_.key_ids + threadIdx.x);
    CopyTiles<Mma, kSummedBlockKeys, kThreads, Side::kKeys>(
        p_, place(), FirstKey(), {{p_.key, m_.key}, {p_.value, m_.value()}}, [&](int key) {
          return (FirstKey() + key < p_.keys) &
                 !band_.IsUnused(p_, job_.sequence, FirstKey() + key);
        });
  }

  // Half a tile. The rows that the window leaves out include all unused ones but padding.
  __device__ void CopyStage(int tile, int half) const {
    const RowTiles& tiles = params_.plan.tiles;
    const int first = tile * tiles.rows + half * kRows;
    const int rows = min(tiles.rows - half * kRows, p_.rows() - first);
    const Range met = band_.Union(p_, FirstKey(), kSummedBlockKeys);
    Stage& stage = m_.stages[half];
    CopyTiles<Mma, kRows, kThreads, Side::kQueries>(
        p_, place(), first, {{p_.query, stage.query}, {p_.out_grad, stage.out_grad}}, [&](int row) {
          const bool is_met = (met.begin - first <= row) & (row < min(met.end - first, rows));
          if (!(is_met & (p_.query_ids != nullptr))) return is_met;
          return p_.Ids<Side::kQueries>(job_.sequence)[p_.by_group.Divide(first + row)] >= 0;
        });
    const int lane = ptx::Opaque(LaneIndex()), row = warp_ % 2 * kWarpSize + lane;
    if (row >= kRows) return;
    const float* const statistic = SumsOf(tile).statistics + half * kRows + row;
    if (warp_ / 2 == 1) ptx::CopyAsync<4>(ptx::ToShared(stage.shift + row), statistic);
    if (warp_ / 2 == 2) ptx::CopyAsync<4>(ptx::ToShared(stage.delta + row), statistic + 2 * kRows);
    if (warp_ / 2 == 3)
      CopyId<Side::kQueries>(p_, job_.sequence, first + min(row, rows - 1), stage.ids + row);
  }

  __device__ void AddStep(int tile, int half) {
    const Stage& stage = m_.stages[half];
    int groups[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) groups[g] = g * Mma::kGroupBytes;
    Scores s[kGroups], grad[kGroups];
    KeyMma::template RowProducts<Side::kKeys, Mma::kSteps>(s, key_, stage.query, groups);
    Mma::template RowProducts<Side::kKeys>(grad, value_, stage.out_grad, groups);
    const ScoredRows rows{job_.sequence, job_.head, tile * params_.plan.tiles.rows + half * kRows,
                          AnyIsLarge<kRows>(stage.shift)};
    SoftmaxBackward<false, Side::kKeys>(
        p_, params_.logits, rows, s, grad,
        [&] { HideAtEdges(p_, band_, place(), m_.key_ids + 16 * warp_, s, rows.first, stage.ids); },
        [&](int g, int j, int i) { return ColumnScalar(stage.shift + 16 * g, j, i); },
        [&](int g, int j, int i) { return ColumnScalar(stage.delta + 16 * g, j, i); });
    const ptx::SharedAddress staged = ptx::ToShared(m_.score_grads[half]) +
                                      (16 * warp_ + LaneIndex() / 4) * kScoreRowBytes +
                                      LaneIndex() % 4 * 4;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      uint32_t fragments[4];
      PackSums<T>(grad[g], fragments);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::StoreShared(staged + i % 2 * 8 * kScoreRowBytes + 32 * g + i / 2 * 16, fragments[i]);
      value_grad_.Add(s[g], stage.out_grad + groups[g]);
      key_grad_.Add(grad[g], stage.query + groups[g]);
    }
  }

  // A warp takes 32 of the step's rows, and 16 columns.
  __device__ void AddQueryGrad(Visit visit, int half) const {
    const int row = warp_ / Mma::kSteps * 32, column = warp_ % Mma::kSteps * 16;
    float* const in_tile = SumsOf(visit.tile).PieceOf(half * kRows + row, column) + 4 * LaneIndex();
    const auto piece = [&](int i) {
      return in_tile + TileSums::PieceOffset(i / 2 * 16, i % 2 * 8);
    };
    Vector<float> earlier[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (visit.turn > 0) earlier[i] = earlier[i].Load(piece(i));
    }
    const ptx::SharedAddress scores =
        Mma::template LaneOfColumns<ScoreRows>(m_.score_grads[half]) + 2 * row;
    const ptx::SharedAddress keys = Mma::LaneOfRows(m_.key) + 2 * column;
    float sums[4][4] = {};
#pragma unroll
    for (int g = 0; g < kWarps; ++g) {
      uint32_t a[4], b[4];
      ptx::LoadMatricesTransposed(b, keys + g * Mma::kGroupBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::LoadMatricesTransposed(a, scores + g * 16 * kScoreRowBytes + 32 * i);
        Mma::MultiplyPair(sums[2 * i], sums[2 * i + 1], a, b);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[i][e] += earlier[i][e];
      Vector<float>::From(sums[i]).StoreGlobal(piece(i));
    }
  }

  // At head size 128 the registers hold only the values.
  using KeyMma = typename Mma::template LeanIf<(Mma::kWidth > 64)>;

  const Params& params_;
  const Problem& p_;
  Memory<Mma>& m_;
  const KeyBlock& job_;
  const int warp_;
  const Band<Side::kKeys> band_;
  typename KeyMma::OwnRows key_;
  typename Mma::OwnRows value_;
  Sums key_grad_, value_grad_;
};

template <typename Mma>
__global__ void __launch_bounds__(kThreads, 1)
    OnePassKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory<Mma>*>(DynamicSharedMemory());
  if (WarpIndex() == 0) {
    const int ticket = Uniform(LaneIndex() ? 0 : params.plan.DrawTicket(params.problem));
    const KeyBlock job(params.problem, params.plan, ticket, params.problem.visits);
    if (LaneIndex() == 0) memory.job = job;
  }
  __syncthreads();  // The job is written.
  Block<Mma>(params, memory).Run();
}

}  // namespace

cudaError_t LaunchOnePassBackward(const AttentionArgs& args, const Queue& queue) {
  return DispatchWideMma<64, 128>(args, [&]<typename Mma>() {
    static_assert(sizeof(Memory<Mma>) <= kPortableSharedBytes);
    // Its steps are slow, so waiting for turns costs it more than missing L2.
    const KeyBlockPlan plan(args, queue.device.multiprocessors, /*least_section_heads=*/32);
    const Params params{Problem(args), Logits(args), plan};
    const Grid grid{params.plan.CountBlocks(args), kThreads, sizeof(Memory<Mma>)};
    return Launch("sm80/backward_one_pass", OnePassKernel<Mma>, grid, queue, params);
  });
}

}  // namespace jax_ops::attention
