// What the portable kernels for wide windows share: the order of their tiles, which a whole block
// copies.
#pragma once

#include "attention/float8.cuh"
#include "attention/head_rows.cuh"
#include "attention/id_bounds.cuh"
#include "attention/sm80/warp_mma.cuh"
#include "attention/softmax.cuh"

namespace jax_ops::attention {

// A block for each own tile. Heads vary fastest, so that blocks which run together read
// neighbouring bytes. Under a causal mask the last rows and the first keys have the most work, so
// they go first.
template <Side kOwn, int kRows>
struct TileParams {
  Problem problem;
  Logits logits;
  Divisor heads, tiles;  // To a sequence.

  explicit TileParams(const AttentionArgs& args)
      : problem(args),
        logits(args),
        heads(args.kv_heads),
        tiles(CeilDiv(problem.Count<kOwn>(), kRows)) {}

  int64_t CountBlocks() const { return int64_t{problem.batch} * heads.value() * tiles.value(); }

  __device__ Place PlaceOfBlock() const {
    const auto [rest, head] = heads.DivMod(blockIdx.x);
    const auto [sequence, tile] = tiles.DivMod(rest);
    return {sequence, head, 0, (kOwn == Side::kQueries ? tiles.value() - 1 - tile : tile) * kRows};
  }

  // The tile's window, less other documents at its ends. A whole warp calls this.
  __device__ Range FindStream(const auto& window, const Place& tile) const {
    Range met = window.Union(problem, tile.first, kRows);
    if (problem.id_bounds)
      met = TrimToDocuments<kOwn>(problem, tile.sequence, {tile.first, tile.first + kRows}, met);
    return {Uniform(met.begin), Uniform(met.end)};
  }
};

template <Side kSide>
struct TileCopy {
  HeadRows<kSide> rows;
  const char* tile;
  int first_byte = 0;  // Of each row.
};

// The 16 bytes that a thread copies of every kAtOnce-th row of a tile.
template <typename Layout, int kRows, int kThreads>
struct TileShare {
  static constexpr int kLanes = Layout::kPitch / 32 * 2, kAtOnce = kThreads / kLanes,
                       kSteps = kRows / kAtOnce;
  static_assert(kLanes <= kWarpSize && kRows % kAtOnce == 0);
  // Opaque, or the compiler would keep every address in registers from tile to tile.
  const unsigned thread = static_cast<unsigned>(ptx::Opaque(threadIdx.x)) % kThreads;
  const int row = thread / kLanes, byte = thread % kLanes * 16;

  __device__ ptx::SharedAddress At(const char* tile, int step) const {
    return ptx::ToShared(tile) + OffsetBelow<Layout>(row, step * kAtOnce, byte);
  }
};

// Starts to copy kRows rows, row `a + b` from index `index_of(a, b)`, with zeros for those that
// `is_used` refuses. The first or the last kThreads of the block call this. Of 8-bit rows, kBytes
// is 8, and each thread must WidenTile once its own copies have landed.
template <typename Layout, int kRows, int kThreads, int kBytes = 16, Side kSide, int kArrays>
__device__ void GatherTiles(auto index_of, const TileCopy<kSide> (&copies)[kArrays], auto is_used) {
  using Share = TileShare<Layout, kRows, kThreads>;
  const Share own;
  const int byte = own.byte / (16 / kBytes);
  bool used[Share::kSteps];
#pragma unroll
  for (int i = 0; i < Share::kSteps; ++i) used[i] = is_used(own.row + i * Share::kAtOnce);
#pragma unroll
  for (const auto& [rows, tile, first_byte] : copies) {
#pragma unroll
    for (int i = 0; i < Share::kSteps; ++i) {
      ptx::CopyAsync<kBytes>(own.At(tile, i),
                             rows.Row(index_of(own.row, i * Share::kAtOnce), first_byte + byte),
                             (first_byte + byte < rows.row_bytes()) & used[i]);
    }
  }
}

template <typename T, typename Layout, int kRows, int kThreads>
__device__ void WidenTile(char* tile) {
  using Share = TileShare<Layout, kRows, kThreads>;
  const Share own;
  constexpr int kAtOnce = 4;  // A load cannot start before an earlier store.
  static_assert(Share::kSteps % kAtOnce == 0);
#pragma unroll
  for (int first = 0; first < Share::kSteps; first += kAtOnce) {
    uint2 bytes[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) bytes[i] = ptx::LoadShared<uint2>(own.At(tile, first + i));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      ptx::StoreShared(own.At(tile, first + i), WidenEight<T>(bytes[i]));
  }
}

// The same for the rows from index `first` on.
template <typename Layout, int kRows, int kThreads, Side kSide, int kArrays>
__device__ void CopyTiles(int first, const TileCopy<kSide> (&copies)[kArrays], auto is_used) {
  GatherTiles<Layout, kRows, kThreads>([&](int a, int b) { return first + a + b; }, copies,
                                       is_used);
}

// Calls `launch.template operator()<WarpMma<...>, kGeneral>()`, for 16-bit heads of these widths.
// Only kHasEveryForm brings the width 96, and the general form up to 128.
template <int kLeastWidth, int kMostWidth, bool kHasEveryForm, typename Launcher>
cudaError_t DispatchWideMma(const AttentionArgs& args, Launcher launch) {
  return DispatchMma(args, [&]<typename Mma, bool kGeneral>() {
    if constexpr (Mma::kIsFloat || Mma::kWidth < kLeastWidth || Mma::kWidth > kMostWidth ||
                  (kGeneral && (!kHasEveryForm || Mma::kWidth > 128))) {
      return cudaErrorInvalidValue;
    } else {
      if constexpr (kHasEveryForm && !kGeneral && Mma::kWidth == 128) {
        if (args.head_size() <= 96)
          return launch.template operator()<WarpMma<typename Mma::T, 96, false>, false>();
      }
      return launch.template operator()<Mma, kGeneral>();
    }
  });
}

}  // namespace jax_ops::attention
