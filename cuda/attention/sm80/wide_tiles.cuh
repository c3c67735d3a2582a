// What the portable kernels for wide windows share: the order of their tiles, which a whole block
// copies, and their masks.
#pragma once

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
  __device__ Range FindStream(const Band<kOwn>& band, const Place& tile) const {
    Range met = band.Union(problem, tile.first, kRows);
    if (problem.id_bounds)
      met = TrimToDocuments<kOwn>(problem, tile.sequence, {tile.first, tile.first + kRows}, met);
    return {Uniform(met.begin), Uniform(met.end)};
  }
};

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

// Masks a warp's scores from streamed index `first` on, and hides all of an own index past the end.
// To spare registers, the Mask is made only where it is needed.
template <Side kOwn, int kGroups>
__device__ void HideAtEdges(const Problem& p, const Band<kOwn>& band, const Place& place,
                            const int32_t* own_ids, Scores (&s)[kGroups], int first,
                            const int32_t* streamed_ids) {
  const Range whole = band.Intersection(p, place.first, 16);
  if (!p.query_ids & (whole.begin <= first) & (first + 16 * kGroups <= whole.end) &
      (place.first + 16 <= p.Count<kOwn>()))
    return;
  Mask<kOwn> mask(p, band, place, p.query_ids,
                  [&](int index) { return own_ids[index - place.first]; });
  mask.HideMissing(p, place);
  mask.ApplyToTile(s, first, p.query_ids, [&] { return streamed_ids; });
}

// Calls `launch.template operator()<WarpMma<...>>()`, for 16-bit heads of these widths.
template <int kLeastWidth, int kMostWidth, typename Launcher>
cudaError_t DispatchWideMma(const AttentionArgs& args, Launcher launch) {
  return DispatchMma(args, [&]<typename Mma, bool kGeneral>() {
    if constexpr (kGeneral || Mma::kIsFloat || Mma::kWidth < kLeastWidth ||
                  Mma::kWidth > kMostWidth) {
      return cudaErrorInvalidValue;
    } else {
      return launch.template operator()<Mma>();
    }
  });
}

}  // namespace jax_ops::attention
