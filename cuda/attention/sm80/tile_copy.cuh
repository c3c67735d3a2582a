// For the kernels of wide windows, in which a whole block copies each tile.
#pragma once

#include "attention/head_rows.cuh"
#include "attention/sm80/warp_mma.cuh"

namespace jax_ops::attention {

struct TileCopy {
  const HeadArray& array;
  const char* tile;
};

// Starts to copy kRows rows from index `first` on, with zeros for each `row` that `is_used`
// refuses.
template <typename Mma, int kRows, int kThreads, Side kSide, int kArrays>
__device__ void CopyTiles(const Problem& p, const Place& place, int first,
                          const TileCopy (&copies)[kArrays], auto is_used) {
  constexpr int kLanes = kCopyLanes<Mma>, kAtOnce = kThreads / kLanes;
  static_assert(16 * kLanes == Mma::kDataBytes && kRows % kAtOnce == 0);
  // Opaque, or the compiler would keep every address in registers from tile to tile.
  const unsigned thread = ptx::Opaque(threadIdx.x);
  const int own_row = thread / kLanes, byte = thread % kLanes * 16;
  bool used[kRows / kAtOnce];
#pragma unroll
  for (int i = 0; i < kRows / kAtOnce; ++i) used[i] = is_used(own_row + i * kAtOnce);
#pragma unroll
  for (const auto& [array, tile] : copies) {
    const HeadRows<kSide> rows(p, array, place.sequence, place.head);
    const ptx::SharedAddress to = ptx::ToShared(tile) + own_row * Mma::kRowBytes + byte;
#pragma unroll
    for (int i = 0; i < kRows / kAtOnce; ++i) {
      ptx::CopyAsync<16>(to + i * kAtOnce * Mma::kRowBytes,
                         rows.Row(first + own_row + i * kAtOnce, byte),
                         (byte < array.row_bytes) & used[i]);
    }
  }
}

// Calls `launch.template operator()<WarpMma<...>>()`, for 16-bit heads up to kMostWidth.
template <int kMostWidth, typename Launcher>
cudaError_t DispatchWideMma(const AttentionArgs& args, Launcher launch) {
  return DispatchMma(args, [&]<typename Mma, bool kGeneral>() {
    if constexpr (kGeneral || Mma::kIsFloat || Mma::kWidth > kMostWidth) {
      return cudaErrorInvalidValue;
    } else {
      return launch.template operator()<Mma>();
    }
  });
}

}  // namespace jax_ops::attention
