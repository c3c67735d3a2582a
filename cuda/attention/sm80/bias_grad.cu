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

// The whole block runs each function. A use's weights are added while the next one's rows load.
template <typename Mma>
class Block {
 public:
  using T = typename Mma::T;
  using Rows = typename Mma::Streamed;
  // Each use reads its rows from L2 again, so the usual heads get the largest tile that fits.
  static constexpr bool kIsUsual = !Mma::kIsFloat && Mma::kWidth <= 128;
  static constexpr int kWarps = kIsUsual ? 8 : Mma::kDataBytes <= 512 ? 4 : 1;
  static constexpr int kGroups = kIsUsual ? 4 : Mma::kDataBytes <= 256 ? 2 : 1;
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
    __syncthreads();  // The last tiles have been read.
    Load<Side::kQueries, kTokens>(use, {&p_.query, &p_.out_grad}, m_.rows,
                                  [&](int i) { return use.RowOf(p_, i); });
    Load<Side::kKeys, kKeys>(use, {&p_.key, &p_.value}, m_.keys,
                             [&](int i) { return min(tile_.first_key + i, p_.keys - 1); });
    AddLast();
    last_ = use;
    rows_[0] = {p_, use, sums_.LocalToken(0)}, rows_[1] = {p_, use, sums_.LocalToken(1)};
    sums_.Prepare(use, tile_.IsWhole(use));
    ptx::CommitCopies(), ptx::WaitForCopies();
    __syncthreads();  // These have landed.
    Multiply(s_, 0), Multiply(grad_, 1);
  }

  __device__ void AddLast() {
    if (last_.sequence >= 0) sums_.template Add<Mma::kExact>(last_, rows_, s_, grad_);
  }

  // A bias with one row for all queries gets the sum of the tile's.
  __device__ void Store() const {
    auto* const staged = reinterpret_cast<float (*)[kKeys]>(DynamicSharedMemory());
    __syncthreads();  // The operands, which the sums lie over, have been read.
    ForEachSum<kGroups>([&](int g, int j, int i) {
      staged[sums_.LocalToken(i / 2)][ColumnOf(g, j, i)] = sums_.sums[g][j][i];
    });
    __syncthreads();  // The sums are written.
    const int summed = p_.bias.token_stride ? 1 : kTokens;
    for (int at = threadIdx.x; at < kTokens / summed * kKeys; at += kThreads) {
      const int token = at / kKeys, key = at % kKeys;
      if (tile_.first_token + token >= p_.queries || tile_.first_key + key >= p_.keys) continue;
      double sum = 0;
      for (int i = 0; i < summed; ++i) sum += staged[token + i][key];
      tile_.Gradient()[token * p_.bias.token_stride + tile_.first_key + key] = sum;
    }
  }

 private:
  template <Side kSide, int kRows>
  __device__ void Load(const BiasUse& use, const HeadArray* const (&arrays)[2],
                       char (&tiles)[2][kRows * Rows::kPitch], auto index_of) const {
    const TileCopy<kSide> copies[] = {{{p_, *arrays[0], use.sequence, use.head}, tiles[0]},
                                      {{p_, *arrays[1], use.sequence, use.head}, tiles[1]}};
    if constexpr (kIsUsual) {
      if (p_.aligned) {
        return GatherTiles<Rows, kRows, kThreads>([&](int a, int b) { return index_of(a + b); },
                                                  copies, [](int) { return true; });
      }
    }
    // Through registers, so that float32 is rounded as the other passes round it.
    constexpr int kPieces = Mma::kDataBytes / 16;
#pragma unroll
    for (const auto& [rows, tile, _] : copies) {
#pragma unroll(kIsUsual ? 1 : 4)
      for (int at = threadIdx.x; at < kRows * kPieces; at += kThreads) {
        const int row = at / kPieces, byte = at % kPieces * 16;
        const Span<kVectorSize<T>> span{0, byte < rows.row_bytes() ? kVectorSize<T> : 0,
                                        p_.aligned};
        auto piece = BitCast<Vector<uint32_t>>(
            span.Load(reinterpret_cast<T*>(rows.Row(index_of(row), byte)), 0));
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
  block.AddLast();
  block.Store();
}

}  // namespace

cudaError_t LaunchBiasGrad(const AttentionArgs& args, const Queue& queue) {
  return DispatchMma(args, [&]<typename Padded, bool>() {
    using Mma = typename Padded::Swizzled;
    using Shape = Block<Mma>;
    const Params params{Problem(args), Logits(args), {args, Shape::kTokens, Shape::kKeys}};
    return Launch("sm80/bias_grad", BiasGradKernel<Mma>,
                  {params.tiling.blocks, Shape::kThreads, sizeof(typename Shape::Memory)}, queue,
                  params);
  });
}

}  // namespace jax_ops::attention
