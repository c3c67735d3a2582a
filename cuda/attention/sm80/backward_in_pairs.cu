// The two backward passes for wide windows at 16-bit head sizes over 128, where one warp's
// registers hold neither both gradients nor both own arrays.
//
// A pair of warps owns 16 rows or keys. The first keeps the array that gives scores, and hands the
// second the slopes (slopes.cuh). The second starts the copies meanwhile, and keeps the array that
// gives the probabilities' gradients. Then they take dV and dK, or each half of dQ.

#include "attention/kernels.h"
#include "attention/slopes.cuh"
#include "attention/sm80/wide_masks.cuh"
#include "attention/sm80/wide_tiles.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kPairs = 4, kWarps = 2 * kPairs, kThreads = kWarps * kWarpSize;
constexpr int kOwnRows = 16 * kPairs, kGroups = 2, kRows = 16 * kGroups;

template <Side kOwn>
using Params = TileParams<kOwn, kOwnRows>;

template <typename Mma, Side kOwn>
struct Memory {
  static constexpr int kStreamedBytes = kRows * Mma::Streamed::kPitch;

  union {
    char streamed[2][2][kStreamedBytes];     // By the step's parity, then array.
    char own[2][kOwnRows * Mma::kRowBytes];  // On their way to the registers.
  };
  Vector<float> handed[kPairs][2 * kGroups][kWarpSize];
  // What every step needs, here to spare registers and arithmetic.
  char* first_streamed[2];
  Place tile;
  Band<kOwn> band;
  alignas(8) Range unmasked[kPairs];
  // Of the own rows, or of the streamed ones by the step's parity.
  alignas(16) float lse[kOwnRows], delta[kOwnRows];
  int32_t own_ids[kOwnRows], streamed_ids[2][kRows];
  static_assert(kOwnRows == 2 * kRows);
};

template <typename Mma, Side kOwn>
class Block {
 public:
  __device__ Block(const Params<kOwn>& params, Memory<Mma, kOwn>& memory)
      : params_(params),
        p_(params.problem),
        m_(memory),
        tile_(params.PlaceOfBlock()),
        role_(Uniform(WarpIndex() / kPairs)),
        pair_(Uniform(WarpIndex() % kPairs)),
        band_(p_, tile_.sequence) {}

  __device__ void Run() {
    Range met = params_.FindStream(band_, tile_);
    if (kOwnsRows && !p_.query_grad.data) met.end = 0;
    LoadOwnRows();
    sums_.Clear();
    if (role_) CopyStage({met.begin, met.end}, 0);
#pragma unroll 1
    for (int first = met.begin, stage = 0; first < met.end; first += kRows, stage ^= 1) {
      ptx::CommitCopies(), ptx::WaitForCopies();
      __syncthreads();  // These rows have landed, and the last step has ended in every warp.
      if (role_ && first + kRows < met.end) CopyStage({first + kRows, met.end}, stage ^ 1);
      Scores s[kGroups];
      Multiply(s, stage);
      role_ ? ToScoreGrads(s, stage) : ToWeights(s, stage, first);
      const char* const streamed = m_.streamed[stage][!kOwnsRows && !role_];
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        sums_.Add(s[g], streamed + 16 * g * Mma::Streamed::kPitch + FirstColumn() * sizeof(T));
    }
    ptx::CommitCopies(), ptx::WaitForCopies();  // With no steps, the first are still in flight.

    const HeadArray& result = kOwnsRows ? p_.query_grad : role_ ? p_.key_grad : p_.value_grad;
    if (!result.data) return;
    const float scale = !kOwnsRows && !role_ ? 1 : p_.Scale(m_.tile.sequence);
    HeadRows<kOwn>(p_, result, m_.tile.sequence, m_.tile.head)
        .template Store<T>(sums_, place().first, {scale, scale}, FirstColumn());
  }

 private:
  using T = typename Mma::T;
  static constexpr Side kStreamed = Other(kOwn);
  static constexpr bool kOwnsRows = kOwn == Side::kQueries;
  static constexpr int kColumns = kOwnsRows ? Mma::kWidth / 2 : Mma::kWidth;

  __device__ int FirstColumn() const { return kOwnsRows ? role_ * kColumns : 0; }
  __device__ Place place() const {
    return {m_.tile.sequence, m_.tile.head, 0, m_.tile.first + 16 * pair_};
  }

  // The array for the scores, or that for their weights' gradients.
  template <Side kSide>
  __device__ const HeadArray& ArrayOf(int role) const {
    if (kSide == Side::kQueries) return role ? p_.out_grad : p_.query;
    return role ? p_.value : p_.key;
  }
  template <Side kSide>
  __device__ HeadRows<kSide> RowsOf(int role) const {
    return {p_, ArrayOf<kSide>(role), tile_.sequence, tile_.head};
  }

  // The second warps call this. Rows from `range.end` on become zeros, as does padding.
  __device__ void CopyStage(Range range, int stage) const {
    const int lane = ptx::Opaque(LaneIndex()), index = range.begin + lane;
    const auto used = FindUsed<kStreamed, kRows, false>(p_, m_.tile.sequence, range.begin, range,
                                                        m_.unmasked[pair_]);
    const auto copy = [&](int array) {
      return TileCopy<kStreamed>{{p_, ArrayOf<kStreamed>(array), m_.first_streamed[array]},
                                 m_.streamed[stage][array]};
    };
    CopyTiles<typename Mma::Streamed, kRows, kThreads / 2, kStreamed>(
        range.begin, {copy(0), copy(1)}, [&](int row) { return used >> row & 1; });
    if (pair_ == 2) CopyId<kStreamed>(p_, m_.tile.sequence, index, m_.streamed_ids[stage] + lane);
    if (!kOwnsRows && pair_ < 2) {
      CopyStatistic(p_, pair_ ? p_.delta : p_.lse, m_.tile.sequence, m_.tile.head, index,
                    (pair_ ? m_.delta : m_.lse) + stage * kRows + lane);
    }
  }

  __device__ void LoadOwnRows() {
    CopyTiles<typename Mma::Own, kOwnRows, kThreads, kOwn>(
        tile_.first, {{RowsOf<kOwn>(0), m_.own[0]}, {RowsOf<kOwn>(1), m_.own[1]}}, [&](int row) {
          const int index = tile_.first + row;
          return index < p_.Count<kOwn>() && !band_.IsUnused(p_, tile_.sequence, index);
        });
    if (threadIdx.x < kOwnRows)
      CopyId<kOwn>(p_, tile_.sequence, tile_.first + threadIdx.x, m_.own_ids + threadIdx.x);
    if (threadIdx.x == 0) m_.tile = tile_, m_.band = band_;
    if (LaneIndex() == 0 && !pair_) m_.first_streamed[role_] = RowsOf<kStreamed>(role_).Row(0);
    ptx::CommitCopies(), ptx::WaitForCopies();
    __syncthreads();  // The own rows have landed.
    const Range unmasked = FindUnmasked<kOwn, false>(p_, band_, place(), 16);
    if (LaneIndex() == 0 && role_) m_.unmasked[pair_] = unmasked;
    if constexpr (kOwnsRows) SumDelta();
    const ptx::SharedAddress rows =
        Mma::template LaneOfRows<typename Mma::Own>(m_.own[role_]) + pair_ * Mma::kGroupBytes;
#pragma unroll
    for (int step = 0; step < Mma::kSteps; ++step) ptx::LoadMatrices(own_[step], rows + 32 * step);
    __syncthreads();  // They have been read.
  }

  // A warp takes a row at a time, and lane i keeps its row i.
  __device__ void SumDelta() const {
    constexpr int kEach = kOwnRows / kWarps;
    const HeadRows<kOwn> out(p_, p_.out, tile_.sequence, tile_.head);
    const int first = WarpIndex() * kEach, byte = 16 * LaneIndex();
    float delta = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = tile_.first + first + i;
      const auto value = byte < out.Bytes(row) ? Vector<T>::Load(out.Row(row, byte)) : Vector<T>{};
      const auto grad = Vector<T>::Load(m_.own[1] + (first + i) * Mma::kRowBytes + byte);
      float dot = 0;
#pragma unroll
      for (int e = 0; e < kVectorSize<T>; ++e) dot += value[e] * grad[e];
      dot = LaneSum(dot, kWarpSize);
      if (LaneIndex() == i) delta = dot;
    }
    if (LaneIndex() >= kEach) return;
    const int local = first + LaneIndex();
    const bool exists = tile_.first + local < p_.rows();
    const int64_t index = p_.FirstStatistic(tile_.sequence, tile_.head) + tile_.first + local;
    if (exists && p_.lse_grad) delta -= p_.lse_grad[index];
    if (exists) p_.delta[index] = delta;
    m_.lse[local] = exists ? p_.lse[index] : 0, m_.delta[local] = delta;
  }

  __device__ void Multiply(Scores (&s)[kGroups], int stage) const {
    const ptx::SharedAddress streamed = Mma::LaneOfColumns(m_.streamed[stage][role_]);
    memset(s, 0, sizeof(s));
#pragma unroll
    for (int step = 0; step < Mma::kSteps; ++step) {
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        uint32_t b[4];
        ptx::LoadMatrices(b, Mma::SquareOf(streamed, g, step));
        Mma::MultiplyPair(s[g][0], s[g][1], own_[step], b);
      }
    }
  }

  // A pair has one place for what it hands over, and a barrier for each direction.
  __device__ ptx::SharedAddress Handed() const {
    return ptx::ToShared(&m_.handed[pair_][0][ptx::Opaque(LaneIndex())]);
  }
  __device__ void HandOver() const { ptx::ArriveAt(1 + pair_ + kPairs * role_, 2 * kWarpSize); }
  __device__ void AwaitOther() const {
    ptx::SyncThreads(1 + pair_ + kPairs * !role_, 2 * kWarpSize);
  }

  // Where the statistics of the scores' rows start, and the one for score [g][j][i].
  __device__ int FirstRow(int stage) const { return kOwnsRows ? 16 * pair_ : stage * kRows; }
  __device__ static float Statistic(const float* first, int g, int j, int i) {
    return kOwnsRows ? first[LaneIndex() / 4 + i / 2 * 8] : ColumnScalar(first + 16 * g, j, i);
  }

  // The first warp's scores become the weights of its sums.
  __device__ void ToWeights(Scores (&s)[kGroups], int stage, int first) const {
    const float* const lse = m_.lse + FirstRow(stage);
    const ScoredRows rows{
        m_.tile.sequence, m_.tile.head, kOwnsRows ? place().first : first,
        __any_sync(kAllLanes, IsLarge(lse[LaneIndex() % (kOwnsRows ? 16 : kRows)])) != 0};
    StartSlopes<kOwn>(
        p_, params_.logits, rows, s, [&] { return Handed(); },
        [&] {
          if (IsUnmasked(m_.unmasked[pair_], first, kRows)) return;
          HideAtEdges<kOwn, false>(
              p_, m_.band, place(), p_.query_ids,
              [&](int index) { return m_.own_ids[index - m_.tile.first]; }, s, first,
              m_.streamed_ids[stage]);
        },
        [&](int g, int j, int i) { return BackwardShift(Statistic(lse, g, j, i)); });
    StoreSlopes(params_.logits, Handed(), s);
    HandOver();
    if (!kOwnsRows) return;
    AwaitOther();
    ForEachPiece(Handed(), s, [](ptx::SharedAddress address, float (&grads)[4]) {
      const auto piece = ptx::LoadShared<Vector<float>>(address);
      memcpy(grads, &piece, sizeof(piece));
    });
  }

  __device__ void ToScoreGrads(Scores (&grad)[kGroups], int stage) const {
    ForEachSum<kGroups>([&](int g, int j, int i) {
      grad[g][j][i] -= Statistic(m_.delta + FirstRow(stage), g, j, i);
    });
    AwaitOther();
    ApplySlopes(Handed(), grad);
    if (kOwnsRows) StorePieces(Handed(), grad), HandOver();
  }

  const Params<kOwn>& params_;
  const Problem& p_;
  Memory<Mma, kOwn>& m_;
  const Place tile_;
  const int role_, pair_;
  const Band<kOwn> band_;
  uint32_t own_[Mma::kSteps][4];
  typename Mma::template Sums<kColumns> sums_;
};

template <typename Mma, Side kOwn>
__global__ void __launch_bounds__(kThreads, 1)
    PairsKernel(const __grid_constant__ Params<kOwn> params) {
  Block<Mma, kOwn>(params, *reinterpret_cast<Memory<Mma, kOwn>*>(DynamicSharedMemory())).Run();
}

template <Side kOwn>
cudaError_t LaunchPairs(const char* name, const AttentionArgs& args, const Queue& queue) {
  return DispatchWideMma<256, 256, /*kHasEveryForm=*/false>(args, [&]<typename Padded, bool>() {
    using Mma = typename Padded::Swizzled;
    static_assert(sizeof(Memory<Mma, kOwn>) <= kPortableSharedBytes);
    const Params<kOwn> params(args);
    const Grid grid{params.CountBlocks(), kThreads, sizeof(Memory<Mma, kOwn>)};
    return Launch(name, PairsKernel<Mma, kOwn>, grid, queue, params);
  });
}

}  // namespace

cudaError_t LaunchQueryGradInPairs(const AttentionArgs& args, const Queue& queue) {
  return LaunchPairs<Side::kQueries>("sm80/query_grad_in_pairs", args, queue);
}

cudaError_t LaunchKeyValueGradInPairs(const AttentionArgs& args, const Queue& queue) {
  return LaunchPairs<Side::kKeys>("sm80/key_value_grad_in_pairs", args, queue);
}

}  // namespace jax_ops::attention
