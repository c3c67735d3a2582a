// The two backward passes for wide windows at 16-bit head sizes over 128, where one warp's
// registers hold neither both gradients nor both own arrays.
//
// A pair of warps owns 16 rows or keys. One keeps the array that gives scores, and the other the
// one that gives their weights' gradients. They swap those through shared memory. Then one takes dK
// and the other dV, or each half of dQ.

#include "attention/kernels.h"
#include "attention/sm80/wide_tiles.cuh"
#include "attention/softmax_backward.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kPairs = 4, kWarps = 2 * kPairs, kThreads = kWarps * kWarpSize;
constexpr int kOwnRows = 16 * kPairs, kGroups = 2, kRows = 16 * kGroups;

template <Side kOwn>
using Params = TileParams<kOwn, kOwnRows>;

template <typename Mma>
struct Memory {
  // Of each of two arrays, by the step's parity. The own rows pass through on their way to the
  // registers.
  char rows[2][2][kRows * Mma::kRowBytes];
  Vector<float> products[2][kPairs][2 * kGroups][kWarpSize];
  // Of the own rows, or of the streamed ones by the step's parity.
  float lse[kOwnRows], delta[kOwnRows];
  int32_t own_ids[kOwnRows], streamed_ids[2][kRows];
  static_assert(kOwnRows == 2 * kRows);
};

template <typename Mma, Side kOwn>
class Block {
 public:
  __device__ Block(const Params<kOwn>& params, Memory<Mma>& memory)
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
    CopyStage({met.begin, met.end}, 0);
#pragma unroll 1
    for (int first = met.begin, stage = 0; first < met.end; first += kRows, stage ^= 1) {
      ptx::CommitCopies(), ptx::WaitForCopies();
      __syncthreads();  // These rows have landed, and the last step has ended in every warp.
      if (first + kRows < met.end) CopyStage({first + kRows, met.end}, stage ^ 1);
      Multiply(stage);
      __syncthreads();  // The products are written.
#pragma unroll 1
      for (int g = 0; g < kGroups; ++g) AddGroup(stage, g, first + 16 * g);
    }
    ptx::CommitCopies(), ptx::WaitForCopies();  // With no steps, the first are still in flight.

    const HeadArray& result = kOwnsRows ? p_.query_grad : role_ ? p_.value_grad : p_.key_grad;
    if (!result.data) return;
    const float scale = !kOwnsRows && role_ ? 1 : p_.Scale(tile_.sequence);
    HeadRows<kOwn>(p_, result, tile_.sequence, tile_.head)
        .template Store<T>(sums_, place().first, {scale, scale}, FirstColumn());
  }

 private:
  using T = typename Mma::T;
  static constexpr Side kStreamed = Other(kOwn);
  static constexpr bool kOwnsRows = kOwn == Side::kQueries;
  static constexpr int kColumns = kOwnsRows ? Mma::kWidth / 2 : Mma::kWidth;

  __device__ int FirstColumn() const { return kOwnsRows ? role_ * kColumns : 0; }
  __device__ Place place() const {
    return {tile_.sequence, tile_.head, 0, ptx::Opaque(tile_.first) + 16 * pair_};
  }

  // Starts to copy both arrays of a side, with zeros from `range.end` on and for unused rows.
  template <Side kSide, int kCount>
  __device__ void CopySide(const Band<kSide>& band, Range range, char* first, char* second,
                           int32_t* ids) const {
    constexpr bool kIsRows = kSide == Side::kQueries;
    CopyTiles<Mma, kCount, kThreads, kSide>(
        p_, tile_, range.begin,
        {{kIsRows ? p_.query : p_.key, first}, {kIsRows ? p_.out_grad : p_.value, second}},
        [&](int row) {
          const bool exists = row < range.end - range.begin;
          // Every streamed index is in some window.
          if (kSide == kStreamed && !p_.query_ids) return exists;
          return exists && !band.IsUnused(p_, tile_.sequence, range.begin + row);
        });
    const int row = ptx::Opaque(threadIdx.x);
    if (row < kCount) CopyId<kSide>(p_, tile_.sequence, range.begin + row, ids + row);
  }

  __device__ void CopyStage(Range range, int stage) const {
    CopySide<kStreamed, kRows>(band_.Reversed(), range, m_.rows[stage][0], m_.rows[stage][1],
                               m_.streamed_ids[stage]);
    if (!kOwnsRows && pair_ == 1) {
      const int lane = ptx::Opaque(LaneIndex());
      CopyStatistic(p_, role_ ? p_.delta : p_.lse, tile_.sequence, tile_.head, range.begin + lane,
                    (role_ ? m_.delta : m_.lse) + stage * kRows + lane);
    }
  }

  __device__ void LoadOwnRows() {
    CopySide<kOwn, kOwnRows>(band_, {tile_.first, p_.Count<kOwn>()}, m_.rows[0][0], m_.rows[1][0],
                             m_.own_ids);
    ptx::CommitCopies(), ptx::WaitForCopies();
    __syncthreads();  // The own rows have landed.
    if constexpr (kOwnsRows) SumDelta();
    const ptx::SharedAddress rows = Mma::LaneOfRows(m_.rows[role_][0]) + pair_ * Mma::kGroupBytes;
#pragma unroll
    for (int step = 0; step < Mma::kSteps; ++step) ptx::LoadMatrices(own_[step], rows + 32 * step);
    __syncthreads();  // They have been read.
  }

  // A warp takes a row at a time, and lane i keeps its row i.
  __device__ void SumDelta() const {
    constexpr int kEach = kOwnRows / kWarps;
    const HeadRows<kOwn> out(p_, p_.out, tile_.sequence, tile_.head);
    const int first = WarpIndex() * kEach, byte = 16 * LaneIndex();
    const char* const grads = reinterpret_cast<const char*>(m_.rows[1]);
    float delta = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = tile_.first + first + i;
      const auto value = byte < out.Bytes(row) ? Vector<T>::Load(out.Row(row, byte)) : Vector<T>{};
      const auto grad = Vector<T>::Load(grads + (first + i) * Mma::kRowBytes + byte);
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

  __device__ void Multiply(int stage) const {
    const ptx::SharedAddress streamed = Mma::LaneOfColumns(m_.rows[stage][role_]);
    float sums[2 * kGroups][4] = {};
#pragma unroll
    for (int step = 0; step < Mma::kSteps; ++step) {
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        uint32_t b[4];
        ptx::LoadMatrices(b, streamed + g * Mma::kGroupBytes + 32 * step);
        Mma::MultiplyPair(sums[2 * g], sums[2 * g + 1], own_[step], b);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      m_.products[role_][pair_][i][LaneIndex()] = Vector<float>::From(sums[i]);
  }

  __device__ void AddGroup(int stage, int g, int first) {
    Scores s[1], grad[1];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Vector<float> scores = m_.products[0][pair_][2 * g + j][LaneIndex()];
      const Vector<float> grads = m_.products[1][pair_][2 * g + j][LaneIndex()];
#pragma unroll
      for (int i = 0; i < 4; ++i) s[0][j][i] = scores[i], grad[0][j][i] = grads[i];
    }
    const int first_row = kOwnsRows ? 16 * pair_ : stage * kRows + 16 * g;
    const auto statistic = [&](const float* array, int j, int i) {
      return kOwnsRows ? array[first_row + LaneIndex() / 4 + i / 2 * 8]
                       : ColumnScalar(array + first_row, j, i);
    };
    const ScoredRows rows{
        tile_.sequence, tile_.head, kOwnsRows ? place().first : first,
        __any_sync(kAllLanes, IsLarge(m_.lse[first_row + LaneIndex() % 16])) != 0};
    SoftmaxBackward<false, kOwn>(
        p_, params_.logits, rows, s, grad,
        [&] {
          HideAtEdges(p_, band_, place(), m_.own_ids + 16 * pair_, s, first,
                      m_.streamed_ids[stage] + 16 * g);
        },
        [&](int, int j, int i) { return BackwardShift(statistic(m_.lse, j, i)); },
        [&](int, int j, int i) { return statistic(m_.delta, j, i); });
    const int array = kOwnsRows ? 0 : role_;
    ForEachSum<1>([&](int, int j, int i) { s[0][j][i] = array ? s[0][j][i] : grad[0][j][i]; });
    sums_.Add(s[0], m_.rows[stage][array] + g * Mma::kGroupBytes + FirstColumn() * sizeof(T));
  }

  const Params<kOwn>& params_;
  const Problem& p_;
  Memory<Mma>& m_;
  const Place tile_;
  const int role_, pair_;
  const Band<kOwn> band_;
  uint32_t own_[Mma::kSteps][4];
  typename Mma::template Sums<kColumns> sums_;
};

template <typename Mma, Side kOwn>
__global__ void __launch_bounds__(kThreads, 1)
    PairsKernel(const __grid_constant__ Params<kOwn> params) {
  Block<Mma, kOwn>(params, *reinterpret_cast<Memory<Mma>*>(DynamicSharedMemory())).Run();
}

template <Side kOwn>
cudaError_t LaunchPairs(const char* name, const AttentionArgs& args, const Queue& queue) {
  return DispatchWideMma<256, 256>(args, [&]<typename Mma>() {
    static_assert(sizeof(Memory<Mma>) <= kPortableSharedBytes);
    const Params<kOwn> params(args);
    const Grid grid{params.CountBlocks(), kThreads, sizeof(Memory<Mma>)};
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
