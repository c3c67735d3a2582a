// What the portable kernels for wide windows share: the order of their tiles, which a whole block
// copies, and their masks.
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
  __device__ Range FindStream(const Band<kOwn>& band, const Place& tile) const {
    Range met = band.Union(problem, tile.first, kRows);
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

// A bit for each of kRows rows from index `first` on: whether it lies in `range`, and is not
// padding. The whole warp calls this.
template <Side kSide, int kRows>
__device__ auto FindUsed(const Problem& p, const int& sequence, int first, Range range) {
  std::conditional_t<kRows == kWarpSize, uint32_t, uint64_t> used = 0;
#pragma unroll
  for (int done = 0; done < kRows; done += kWarpSize) {
    const int index = first + done + ptx::Opaque(LaneIndex());
    bool is_used = (range.begin <= index) & (index < range.end);
    if (p.query_ids) {
      const int token = p.Locate<kSide>(min(index, p.Count<kSide>() - 1)).quotient;
      is_used &= ptx::Opaque(p.Ids<kSide>(sequence))[token] >= 0;
    }
    used |= static_cast<decltype(used)>(__ballot_sync(kAllLanes, is_used)) << done;
  }
  return used;
}

// The streamed indices whose scores with a warp's `count` own need no mask.
template <Side kOwn>
__device__ Range FindUnmasked(const Problem& p, const Band<kOwn>& band, const Place& place,
                              int count = 16) {
  const Range whole = band.Intersection(p, place.first, count);
  return {whole.begin, !p.query_ids & (place.first + count <= p.Count<kOwn>()) ? whole.end : 0};
}

__device__ inline bool IsUnmasked(Range unmasked, int first, int count) {
  // A vote, since ptxas would take a warp that branches on shared memory for divergent.
  return __any_sync(kAllLanes, (unmasked.begin <= first) & (first + count <= unmasked.end));
}

// Masks a warp's scores from streamed index `first` on, and hides all of an own index past the end.
// To spare registers this makes a Mask each time, so ask IsUnmasked first.
template <Side kOwn, int kGroups>
__device__ void HideAtEdges(const Problem& p, const Band<kOwn>& band, const Place& place,
                            const int32_t* own_ids, Scores (&s)[kGroups], int first,
                            const int32_t* streamed_ids) {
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
