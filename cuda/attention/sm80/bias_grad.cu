// The bias's gradient (bias_sums.cuh). A warp owns 16 tokens of the tile.

#include "attention/bias_sums.cuh"
#include "attention/kernels.h"
#include "attention/sm80/wide_tiles.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

struct Params {
  Problem problem;
  Logits logits;
  BiasTiling tiling;
};

// The whole block runs each function.
template <typename Mma>
class Block {
 public:
  using T = typename Mma::T;
  using Rows = typename Mma::Streamed;
  // Each use reads its rows from L2 again, so the usual heads get the largest tile that fits.
  // They also add a use's weights while the next one's rows are copied.
  static constexpr bool kIsUsual = !Mma::kIsFloat && Mma::kWidth <= 128;
  static constexpr int kWarps = kIsUsual ? kBiasTileTokens / 16 : Mma::kDataBytes <= 512 ? 4 : 1;
  static constexpr int kGroups = kIsUsual ? kBiasTileKeys / 16 : Mma::kDataBytes <= 256 ? 2 : 1;
  static constexpr int kThreads = kWarps * kWarpSize, kTokens = 16 * kWarps, kKeys = 16 * kGroups;

  struct Memory {
    // For the scores, and then for their weights' gradients.
    char rows[2][kTokens * Rows::kPitch], keys[2][kKeys * Rows::kPitch];
  };

  __device__ Block(const Params& params, const BiasTile& tile)
      : p_(params.problem),
        m_(*reinterpret_cast<Memory*>(DynamicSharedMemory())),
        tile_(tile),
        sums_(p_, params.logits, tile) {}

  __device__ void Take(const BiasUse& use) {
    const BiasRow rows[] = {{p_, use, sums_.LocalToken(0)}, {p_, use, sums_.LocalToken(1)}};
    // The tokens of one query head are evenly spaced, as keys are.
    const auto of_head = [&](const HeadArray& array) {
      return Tokens(p_, array,
                    HeadRows<Side::kQueries>(p_, array, use.sequence, use.head).Row(use.member));
    };
    const auto of_keys = [&](const HeadArray& array) {
      return Tokens(p_, array, use.sequence, use.head);
    };
    __syncthreads();  // The last tiles have been read.
    Load<kTokens>({{of_head(p_.query), m_.rows[0]}, {of_head(p_.out_grad), m_.rows[1]}},
                  use.first_token, p_.queries);
    Load<kKeys>({{of_keys(p_.key), m_.keys[0]}, {of_keys(p_.value), m_.keys[1]}}, tile_.first_key,
                p_.keys);
    if (kIsUsual) AddLast();
    last_ = use, rows_[0] = rows[0], rows_[1] = rows[1];
    sums_.Prepare(use, tile_.IsWhole(use));
    ptx::CommitCopies(), ptx::WaitForCopies();
    __syncthreads();  // These have landed.
    Multiply(s_, 0), Multiply(grad_, 1);
    if (!kIsUsual) AddLast();
  }

  __device__ void Finish() {
    if (kIsUsual) AddLast();
    if (p_.bias.token_stride) return sums_.Store(tile_);
    // A bias with one row for all queries gets the sum of the tile's.
    auto* const staged = reinterpret_cast<float (*)[kKeys]>(&m_);
    __syncthreads();  // The operands, which the sums lie over, have been read.
    ForEachSum<kGroups>([&](int g, int j, int i) {
      staged[sums_.LocalToken(i / 2)][ColumnOf(g, j, i)] = sums_.sums[g][j][i];
    });
    __syncthreads();  // The sums are written.
    const int key = threadIdx.x;
    if (key >= min(kKeys, p_.keys - tile_.first_key)) return;
    double sum = 0;
    for (int token = 0; token < kTokens; ++token) sum += staged[token][key];
    tile_.Gradient()[tile_.first_key + key] = sum;
  }

 private:
  using Tokens = HeadRows<Side::kKeys>;

  __device__ void AddLast() {
    if (last_.sequence >= 0) sums_.template Add<Mma::kExact>(last_, rows_, s_, grad_);
  }

  // kRows tokens from `first` on, with zeros from `end` on.
  template <int kRows>
  __device__ void Load(const TileCopy<Side::kKeys> (&copies)[2], int first, int end) const {
    if constexpr (kIsUsual) {
      if (p_.aligned)
        return CopyTiles<Rows, kRows, kThreads>(first, copies,
                                                [&](int row) { return first + row < end; });
    }
    // Through registers, so that float32 is rounded as the other passes round it.
    constexpr int kPieces = Mma::kDataBytes / 16;
#pragma unroll
    for (const auto& [rows, tile, _] : copies) {
#pragma unroll(kIsUsual ? 1 : 4)
      for (int at = threadIdx.x; at < kRows * kPieces; at += kThreads) {
        const int row = at / kPieces, byte = at % kPieces * 16;
        const bool exists = byte < rows.row_bytes() && first + row < end;
        const Span<kVectorSize<T>> span{0, exists ? kVectorSize<T> : 0, p_.aligned};
        auto piece = BitCast<Vector<uint32_t>>(
            span.Load(reinterpret_cast<T*>(rows.Row(first + row, byte)), 0));
        Mma::RoundIfTf32(piece.words);
        ptx::StoreShared(ptx::ToShared(tile) + Rows::Offset(row, byte), piece);
      }
    }
  }

  __device__ void Multiply(Scores (&s)[kGroups], int product) const {
    int groups[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) groups[g] = 16 * g * Rows::kPitch;
    typename Mma::template LeftRows<Rows> own;
    own.Load(m_.rows[product] + 16 * WarpIndex() * Rows::kPitch);
    Mma::template RowProducts<Side::kQueries>(s, own, m_.keys[product], groups);
  }

  const Problem& p_;
  Memory& m_;
  const BiasTile& tile_;
  BiasSums<kGroups> sums_;
  BiasUse last_{.sequence = -1};  // Whose scores and rows these are.
  Scores s_[kGroups], grad_[kGroups];
  BiasRow rows_[2];
};

template <typename Mma>
__global__ void __launch_bounds__(Block<Mma>::kThreads, 1)
    BiasGradKernel(const __grid_constant__ Params params) {
  const BiasTile tile(params.problem, params.tiling);
  Block<Mma> block(params, tile);
  tile.ForEachUse([&](const BiasUse& use) { block.Take(use); });
  block.Finish();
}

constexpr int kSumThreads = 128;

// A thread takes an element.
__global__ void __launch_bounds__(kSumThreads)
    SumSplitsKernel(const __grid_constant__ AttentionArgs args) {
  const int64_t count = args.bias_elements(),
                index = int64_t{blockIdx.x} * kSumThreads + threadIdx.x;
  if (index >= count) return;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < args.bias_splits; ++split)
    sum += args.split_bias_grads[split * count + index];
  args.bias_grad[index] = sum;
}

}  // namespace

cudaError_t LaunchSumBiasSplits(const AttentionArgs& args, const Queue& queue) {
  return Launch("sm80/sum_bias_splits", SumSplitsKernel,
                {CeilDiv(args.bias_elements(), kSumThreads), kSumThreads}, queue, args);
}

cudaError_t LaunchBiasGrad(const AttentionArgs& args, const Queue& queue) {
  return DispatchMma(args, [&]<typename Padded, bool>() {
    // These would spill.
    using Mma = typename Padded::Swizzled::template LeanIf<Padded::kExact || Padded::kWidth == 128>;
    using Shape = Block<Mma>;
    const Params params{Problem(args), Logits(args), {args, Shape::kTokens, Shape::kKeys}};
    return Launch("sm80/bias_grad", BiasGradKernel<Mma>,
                  {params.tiling.blocks, Shape::kThreads, sizeof(typename Shape::Memory)}, queue,
                  params);
  });
}

}  // namespace jax_ops::attention
