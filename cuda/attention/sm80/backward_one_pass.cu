// The portable backward for wide windows: all three gradients from five products, in one pass.
//
// A block owns 128 keys (one_pass_keys.cuh), and takes each tile of rows in two steps, in the order
// of one_pass_scheduler.cuh. The queries' gradient needs every warp's scores, so it is computed a
// step late, and added to the tile's sums in the block's turn.

#include "attention/kernels.h"
#include "attention/sm80/one_pass_keys.cuh"
#include "attention/sm80/stamped_sums.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

using namespace one_pass;

template <typename Mma, bool kGeneral>
class Block {
 public:
  __device__ Block(const Params& params, Memory<Mma>& memory)
      : params_(params),
        p_(params.problem),
        m_(memory),
        job_(memory.job.keys),
        band_(memory.job.band),
        warp_(Uniform(WarpIndex())) {}

  __device__ void Run() {
    const int steps = 2 * Uniform(job_.steps);
    CopyKeys();
    const Range unmasked = FindUnmasked<Side::kKeys, kGeneral>(
        p_, m_.job.template Window<kGeneral>(), m_.job.PlaceOf(Keys::First(warp_)), Keys::kCount);
    if (LaneIndex() == 0) m_.unmasked[warp_] = unmasked;
    if (warp_ == kWarps - 1) FindVisit(0), FindVisit(1);
    ptx::CommitCopies(), ptx::WaitForCopies();
    __syncthreads();  // The keys and the values have landed, and the first visits are known.
    if (steps > 0 && Copies()) CopyStage(0);
    Keys keys(params_, m_, warp_);

#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      ptx::CommitCopies(), ptx::WaitForCopies();
      __syncthreads();  // These rows have landed, and the last step has ended in every warp.
      if (step % 2 && warp_ == kFinder) FindVisit(step / 2 + 2);
      // Half the warps take these in the other order, to multiply while the rest do other things.
      const bool is_late = warp_ >= kWarps / 2;
      if (is_late && step > 0) AddQueryGrad(step - 1);
      if (step + 1 < steps && Copies()) CopyStage(step + 1);
      if (kHasPairs && step < steps) PrefetchSums(step);
      if (step < steps) keys.AddStep(step % 2, FirstRow(step));
      if (!is_late && step > 0) AddQueryGrad(step - 1);
    }
    if (threadIdx.x == 0) params_.plan.Finish();
    keys.Store();
  }

 private:
  static constexpr bool kHasPairs = Memory<Mma>::kHasPairs;
  using Keys = std::conditional_t<kHasPairs, PairKeys<Mma, kGeneral>, WarpKeys<Mma, kGeneral>>;
  using Stage = typename Memory<Mma>::Stage;
  using ScoreRows = typename Memory<Mma>::ScoreRows;
  static constexpr int kRows = Memory<Mma>::kRows;
  // Of a pair, the first warp has time to find visits, and the second copies.
  static constexpr int kFinder = kHasPairs ? 0 : 4;
  static constexpr int kCopiers = kHasPairs ? kThreads / 2 : kThreads;

  __device__ bool HasDropout() const { return kGeneral && p_.dropout_rate; }
  __device__ bool Copies() const { return !kHasPairs || warp_ >= kWarps / 2; }

  __device__ Visit VisitOf(unsigned step) const { return m_.visits[step / 2 % 4]; }
  __device__ TileSums& SumsOf(unsigned step) const {
    return ptx::Opaque(m_.job.sums)[VisitOf(step).tile];
  }
  __device__ int FirstRow(unsigned step) const {
    return VisitOf(step).tile * params_.plan.tiles.rows + step % 2 * kRows;
  }

  // A whole warp calls this.
  __device__ void FindVisit(unsigned index) const {
    if (static_cast<int>(index) >= Uniform(job_.steps)) return;
    int distance = index && p_.visits ? m_.distance : 0;
    const Visit visit = p_.visits ? job_.FindVisit(params_.plan.table, distance)
                                  : job_.VisitInWindow(p_, params_.plan, band_.Reversed(), index);
    __syncwarp();  // The distance has been read.
    // Opaque, or the sm_80 code spills.
    if (ptx::Opaque(LaneIndex()) == 0) m_.visits[index % 4] = visit, m_.distance = distance;
    __syncwarp();  // The distance is written.
  }

  __device__ int FirstKey() const { return m_.job.FirstKey(); }

  __device__ void CopyKeys() const {
    if (const int key = threadIdx.x; key < kSummedBlockKeys) {
      CopyId<Side::kKeys>(p_, job_.sequence, FirstKey() + key, m_.key_ids + key);
      if (HasDropout())
        CopySeed<Side::kKeys>(p_, job_.sequence, job_.head, FirstKey() + key, m_.key_seeds + key);
    }
    const auto is_unused = [&](int key) {
      if (kGeneral) return Ranges<Side::kKeys>(job_.sequence).IsUnused(p_, key);
      return band_.IsUnused(p_, job_.sequence, key);
    };
    const auto copy = [&](const HeadArray& array, char* tile) {
      return TileCopy<Side::kKeys>{{p_, array, job_.sequence, job_.head}, tile};
    };
    CopyTiles<typename Mma::Streamed, kSummedBlockKeys, kThreads, Side::kKeys>(
        FirstKey(), {copy(p_.key, m_.key), copy(p_.value, m_.value())},
        [&](int key) { return (FirstKey() + key < p_.keys) & !is_unused(FirstKey() + key); });
  }

  // Half a tile.
  __device__ void CopyStage(unsigned step) const {
    const int half = step % 2, first = FirstRow(step);
    const int end = min(first + params_.plan.tiles.rows - half * kRows, m_.job.met.end);
    const auto used = FindUsed<Side::kQueries, kRows, kGeneral>(
        p_, job_.sequence, first, {m_.job.met.begin, end}, m_.unmasked[warp_]);
    Stage& stage = m_.stages[half];
    CopyTiles<typename Mma::Streamed, kRows, kCopiers, Side::kQueries>(
        first,
        {{{p_, p_.query, m_.job.query}, stage.query},
         {{p_, p_.out_grad, m_.job.out_grad}, stage.out_grad}},
        [&](int row) { return used >> row & 1; });
    const unsigned lane = ptx::Opaque(LaneIndex());
    if (warp_ == kWarps - 1 && lane < kRows / 2) {
      const int is_delta = lane / (kRows / 4), row = lane % (kRows / 4) * 4;
      ptx::CopyAsync<16>(ptx::ToShared((is_delta ? stage.delta : stage.shift) + row),
                         SumsOf(step).statistics + (2 * is_delta + half) * kRows + row);
    }
    if (const int row = (warp_ - 4) * kWarpSize + lane; p_.query_ids && 0 <= row && row < kRows) {
      CopyId<Side::kQueries>(p_, job_.sequence, min(first + row, end - 1), stage.ids + row);
    }
    if (const int row = (warp_ - 5) * kWarpSize + lane; HasDropout() && 0 <= row && row < kRows)
      CopySeed<Side::kQueries>(p_, job_.sequence, job_.head, first + row, stage.seeds + row);
    if (kGeneral && p_.bias.whole.data) {  // Four threads to a row.
      const unsigned thread = ptx::Opaque(threadIdx.x) % kCopiers;
      static_assert(kCopiers == 4 * kRows);
      PrefetchBias(p_, m_.job.PlaceOf(0), first + thread / 4,
                   FirstKey() + thread % 4 * kSummedBlockKeys / 4);
    }
  }

  // For dQ, a warp takes 32 of the step's rows, and 16 columns. At width 96 the last two rest.
  __device__ bool Rests() const { return kWarps % Mma::kSteps && warp_ >= Mma::kSteps; }
  __device__ static int RowOf(unsigned warp) { return warp / Mma::kSteps * 32; }
  __device__ static int ColumnOf(unsigned warp) { return warp % Mma::kSteps * 16; }
  __device__ float* FirstPiece(unsigned step, unsigned warp) const {
    return SumsOf(step).PieceOf(step % 2 * kRows + RowOf(warp), ColumnOf(warp));
  }

  // The sums of larger heads have often left L2. A lane asks for 128 bytes of them.
  __device__ void PrefetchSums(unsigned step) const {
    if (Rests()) return;
    const unsigned lane = ptx::Opaque(LaneIndex());
    ptx::PrefetchToL2(FirstPiece(step, warp_) + TileSums::PieceOffset(0, lane & 8) + lane % 8 * 32);
  }

  __device__ void AddQueryGrad(unsigned step) const {
    if (Rests()) return;
    const int half = step % 2, lane = kHasPairs ? ptx::Opaque(LaneIndex()) : LaneIndex();
    const unsigned warp = kHasPairs ? ptx::Opaque(warp_) : warp_;
    const int row = RowOf(warp), column = ColumnOf(warp);
    float* const in_tile = FirstPiece(step, warp) + 4 * lane;
    const auto piece = [&](int i) {
      return in_tile + TileSums::PieceOffset(i / 2 * 16, i % 2 * 8);
    };
    StampedSums<4> earlier(piece);
    const ptx::SharedAddress scores =
        Mma::template LaneOfColumns<ScoreRows>(m_.score_grads[half], lane);
    const ptx::SharedAddress keys = Mma::LaneOfRows(m_.key, lane);
    float sums[4][4] = {};
#pragma unroll
    for (int g = 0; g < kWarps; ++g) {
      uint32_t a[4], b[4];
      ptx::LoadMatricesTransposed(b, Mma::SquareOf(keys, g, column / 16));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::LoadMatricesTransposed(
            a, ScoreRows::Along(scores, 2 * row + 32 * i) + 16 * g * ScoreRows::kPitch);
        Mma::MultiplyPair(sums[2 * i], sums[2 * i + 1], a, b);
      }
    }
    earlier.Add(piece, VisitOf(step).turn, sums);
  }

  const Params& params_;
  const Problem& p_;
  Memory<Mma>& m_;
  const KeyBlock& job_;
  const Band<Side::kKeys>& band_;
  const int warp_;
};

template <typename Mma, bool kGeneral>
__global__ void __launch_bounds__(kThreads, 1)
    OnePassKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory<Mma>*>(DynamicSharedMemory());
  if (threadIdx.x == 0) memory.ticket = params.plan.DrawTicket(params.problem);
  __syncthreads();  // The ticket is written.
  // By every warp: with a branch for one, ptxas takes them all for divergent from here on.
  const Job job(params, Uniform(memory.ticket), kGeneral);
  if (threadIdx.x == 0) memory.job = job;
  __syncthreads();  // The job is written.
  Block<Mma, kGeneral>(params, memory).Run();
}

}  // namespace

cudaError_t LaunchOnePassBackward(const AttentionArgs& args, const Queue& queue) {
  return DispatchWideMma<64, 128, /*kHasEveryForm=*/true>(
      args, [&]<typename Padded, bool kGeneral>() {
        using Mma = std::conditional_t<(Padded::kWidth > 64), typename Padded::Swizzled, Padded>;
        static_assert(sizeof(Memory<Mma>) <= kPortableSharedBytes);
        // Its steps are slow, so waiting for turns costs it more than missing L2.
        const KeyBlockPlan plan(args, queue.device.multiprocessors, /*least_section_heads=*/32);
        const Params params{Problem(args), Logits(args), plan};
        const Grid grid{params.plan.CountBlocks(args), kThreads, sizeof(Memory<Mma>)};
        return Launch("sm80/backward_one_pass", OnePassKernel<Mma, kGeneral>, grid, queue, params);
      });
}

}  // namespace jax_ops::attention
