// The bias's gradient (bias_sums.cuh). A warp owns 16 tokens of the tile.

#include "attention/bias_sums.cuh"
#include "attention/head_rows.cuh"
#include "attention/kernels.h"
#include "attention/sm80/warp_mma.cuh"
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
  static constexpr int kWarps = Mma::kDataBytes <= 512 ? 4 : 1, kThreads = kWarps * kWarpSize;
  static constexpr int kGroups = Mma::kDataBytes <= 256 ? 2 : 1;
  static constexpr int kTokens = 16 * kWarps, kKeys = 16 * kGroups;
  // Queries, their cotangents, keys and values.
  static constexpr int kBytes = 2 * (kWarps + kGroups) * Mma::kGroupBytes;

  __device__ Block(const Params& params, const BiasTile& tile)
      : p_(params.problem), tile_(tile), sums_(p_, params.logits, tile) {}

  __device__ void Add(const BiasUse& use) {
    char* const queries = DynamicSharedMemory();
    char* const keys = queries + 2 * kWarps * Mma::kGroupBytes;
    constexpr int kGrads = kWarps * Mma::kGroupBytes, kValues = kGroups * Mma::kGroupBytes;
    const auto own_row = [&](int i) { return use.RowOf(p_, i); };
    const auto key_row = [&](int i) { return tile_.first_key + i; };
    const int sequence = use.sequence, head = use.head;
    sums_.Prepare(use);
    const BiasRow rows[] = {{p_, use, sums_.LocalToken(0)}, {p_, use, sums_.LocalToken(1)}};
    __syncthreads();  // The last tiles have been read.
    Load<Side::kQueries, kTokens>({p_, p_.query, sequence, head}, own_row, queries);
    Load<Side::kQueries, kTokens>({p_, p_.out_grad, sequence, head}, own_row, queries + kGrads);
    Load<Side::kKeys, kKeys>({p_, p_.key, sequence, head}, key_row, keys);
    Load<Side::kKeys, kKeys>({p_, p_.value, sequence, head}, key_row, keys + kValues);
    __syncthreads();  // These are written.

    Scores s[kGroups], grad[kGroups];
    Multiply(s, queries, keys), Multiply(grad, queries + kGrads, keys + kValues);
    sums_.template Add<Mma::kExact>(use, rows, s, grad);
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
  // Through registers, so that float32 is rounded as the other passes round it.
  template <Side kSide, int kRows, typename IndexOf>
  __device__ void Load(const HeadRows<kSide>& rows, IndexOf index_of, char* tile) const {
    constexpr int kPieces = Mma::kDataBytes / 16;
#pragma unroll 4
    for (int at = threadIdx.x; at < kRows * kPieces; at += kThreads) {
      const int index = index_of(at / kPieces), byte = at % kPieces * 16;
      const Span<kVectorSize<T>> span{0, byte < rows.Bytes(index) ? kVectorSize<T> : 0, p_.aligned};
      auto piece =
          BitCast<Vector<uint32_t>>(span.Load(reinterpret_cast<T*>(rows.Row(index, byte)), 0));
      Mma::RoundIfTf32(piece.words);
      piece.Store(tile + at / kPieces * Mma::kRowBytes + byte);
    }
  }

  __device__ static void Multiply(Scores (&s)[kGroups], const char* own, const char* streamed) {
    int groups[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) groups[g] = g * Mma::kGroupBytes;
    typename Mma::OwnRows rows;
    rows.Load(own + WarpIndex() * Mma::kGroupBytes);
    Mma::template RowProducts<Side::kQueries>(s, rows, streamed, groups);
  }

  const Problem& p_;
  const BiasTile& tile_;
  BiasSums<kGroups> sums_;
};

template <typename Mma>
__global__ void __launch_bounds__(Block<Mma>::kThreads, 1)
    BiasGradKernel(const __grid_constant__ Params params) {
  const BiasTile tile(params.problem, params.tiling);
  Block<Mma> block(params, tile);
  tile.ForEachUse([&](const BiasUse& use) { block.Add(use); });
  block.Store();
}

}  // namespace

cudaError_t LaunchBiasGrad(const AttentionArgs& args, const Queue& queue) {
  return DispatchMma(args, [&]<typename Mma, bool>() {
    using Shape = Block<Mma>;
    const Params params{Problem(args), Logits(args), {args, Shape::kTokens, Shape::kKeys}};
    return Launch("sm80/bias_grad", BiasGradKernel<Mma>,
                  {params.tiling.blocks, Shape::kThreads, Shape::kBytes}, queue, params);
  });
}

}  // namespace jax_ops::attention
