// Cross-entropy from hidden states (fused_rows.cuh) on any GPU, and the merge of a row's parts.
//
// The product is a plain one. It serves programs that were saved for Hopper, and misaligned arrays.

#include "losses/fused_rows.cuh"

namespace jax_ops::losses {
namespace {

constexpr int kTile = 64;  // Rows, classes and columns of the width.
static_assert(kTile == kTailClasses);
constexpr int kProductThreads = kTile / 16 * kWarpSize;

// Padded, to put the same column of 8 rows in different banks.
template <typename T>
struct alignas(16) Tile {
  T at[kTile][kTile + 8];

  // The whole block runs this. What lies past an end is zeros.
  __device__ void Load(const T* first, int rows, int width, int column) {
    const Span<8> span{0, width, reinterpret_cast<uintptr_t>(first) % 16 == 0};
#pragma unroll 1
    for (int piece = threadIdx.x; piece < kTile * kTile / 8; piece += kProductThreads) {
      const int row = piece / (kTile / 8), local = piece % (kTile / 8) * 8;
      (row < rows ? span.Load(first + int64_t{row} * width, column + local) : Vector<T>{})
          .Store(&at[row][local]);
    }
  }

  __device__ void LoadSquare(uint32_t (&fragments)[4], int row, int column) const {
    ptx::LoadMatrices(fragments,
                      ptx::ToShared(&at[row + LaneIndex() % 16][column + LaneIndex() / 16 * 8]));
  }
};

template <typename T, bool kHasGrad>
__global__ void __launch_bounds__(kProductThreads)
    ProductKernel(const __grid_constant__ FusedProblem f) {
  auto& [hidden, embedding] = *reinterpret_cast<Tile<T>(*)[2]>(DynamicSharedMemory());
  const FusedLossArgs& a = f.args;
  // The rows of a block share one head.
  const int sharers = a.embedding.repeat, row_tiles = CeilDiv(sharers, kTile);
  const int owner = blockIdx.x / a.parts / row_tiles, end = (owner + 1) * sharers;
  const int first = owner * sharers + blockIdx.x / a.parts % row_tiles * kTile;
  const int part = blockIdx.x % a.parts;
  const int own = first + 16 * WarpIndex() + LaneIndex() / 4;
  bool is_wanted = !a.is_repair;
  for (int row = first; !is_wanted && row < min(first + kTile, end); ++row)
    is_wanted = f.IsWanted(row);
  if (!is_wanted) return;
  FusedRow<T, kHasGrad> rows[] = {{f, own, end}, {f, own + 8, end}};
  for (int tile = f.FirstTile(part, kTile); tile < f.FirstTile(part + 1, kTile); ++tile) {
    float sums[kTile / 16][2][4] = {};
    for (int column = 0; column < a.width; column += kTile) {
      __syncthreads();  // The last tiles have been read.
      hidden.Load(static_cast<const T*>(a.hidden) + int64_t{first} * a.width, end - first, a.width,
                  column);
      embedding.Load(static_cast<const T*>(a.embedding.data) +
                         (int64_t{owner} * a.classes + tile * kTile) * a.width,
                     a.classes - tile * kTile, a.width, column);
      __syncthreads();  // These are written.
#pragma unroll 1
      for (int step = 0; step < kTile; step += 16) {
        uint32_t left[4], right[4];
        hidden.LoadSquare(left, 16 * WarpIndex(), step);
#pragma unroll
        for (int g = 0; g < kTile / 16; ++g) {
          embedding.LoadSquare(right, 16 * g, step);
#pragma unroll
          for (int j = 0; j < 2; ++j) ptx::Mma<T>(sums[g][j], left, right[j], right[2 + j]);
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows[half].template Add<kTile / 16>(sums, half, 0, tile * kTile);
#pragma unroll
    for (int i = 0; kHasGrad && i < kTile / 4; ++i) {
      const int row = own + i % 2 * 8, column = tile * kTile + i / 2 * 8 + LaneIndex() % 4 * 2;
      const float* const pair = sums[i / 4][i / 2 % 2] + i % 2 * 2;
      if (row < end && (column < a.bulk || a.student.tail_grad))
        Vector<T, 2>::From(pair).Store(&f.problem.GradientAt<T>(f.problem.b, row, column));
    }
  }
  rows[0].Store(part), rows[1].Store(part);
}

// A warp owns a row.
__global__ void __launch_bounds__(kThreads)
    MergePartsKernel(const __grid_constant__ FusedProblem f) {
  static_assert(kMaxFusedParts <= kWarpSize);
  using Row = LabelRow<float>;
  const Problem& p = f.problem;
  const int64_t index = int64_t{blockIdx.x} * kWarps + WarpIndex();
  if (index >= p.rows) return;
  if (!HasWeight<float>(p, index)) {
    if (LaneIndex() == 0) Row::StoreNoLoss(p, index);
    return;
  }
  const RowScalars<float> scalars(p, index);
  const bool has_label = 0 <= scalars.label && scalars.label < p.classes;
  Row row(p, index, scalars, has_label ? f.args.label_logits[index] : 0);
  const auto part = LaneIndex() < p.parts ? f.PartialsOf(index)[LaneIndex()] : Row::Moments{};
  row.SetMoments(MergeLanes(part, row.rebase, kWarpSize), Team{kWarpSize});
  if (LaneIndex() == 0) row.StoreLoss();
}

}  // namespace

cudaError_t LaunchFusedProduct(const FusedLossArgs& args, const Queue& queue) {
  const int64_t row_tiles =
      args.rows / args.embedding.repeat * CeilDiv(args.embedding.repeat, kTile);
  return DispatchFusedProduct(args, [&]<typename T, bool kHasGrad>() {
    return Launch("sm80/fused_product", ProductKernel<T, kHasGrad>,
                  {row_tiles * args.parts, kProductThreads, 2 * sizeof(Tile<T>)}, queue,
                  FusedProblem(args));
  });
}

cudaError_t LaunchMergeParts(const FusedLossArgs& args, const Queue& queue) {
  FusedProblem f(args);
  f.problem.b.grad = nullptr;  // It makes only the rows' terms.
  return Launch("sm80/merge_parts", MergePartsKernel, {CeilDiv(args.rows, kWarps), kThreads}, queue,
                f);
}

}  // namespace jax_ops::losses
