// forward.cu's pass for wide windows in 16 bits, which are bound by their products.
//
// A warp owns 32 rows where the registers allow, so that each read of shared memory feeds twice the
// products. There is room for one tile of keys and one of values: each is loaded while the other is
// multiplied. They are contiguous, or with kPaged in a pool. kGeneral takes ranges, a mask and
// dropout. kTakesBias adds a bias to those.

#include "attention/kernels.h"
#include "attention/pool.cuh"
#include "attention/sm80/wide_bias.cuh"
#include "attention/sm80/wide_masks.cuh"
#include "attention/sm80/wide_tiles.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

// A multiprocessor has eight warps, in one block or two.
template <typename Mma, int kWarps>
inline constexpr int kRowsOfBlock = WideForwardRows(Mma::kWidth) * kWarps / 8;

template <typename Mma, int kWarps, bool kPaged, bool kGeneral>
struct Memory {
  using Rows = typename Mma::Streamed;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kRowsOfBlock<Mma, kWarps>, kOwnGroups = kRows / (16 * kWarps);
  // The widest queries would leave one block little room for keys, so it holds their first half in
  // registers.
  static constexpr int kHeldSteps = Mma::kWidth > 128 && kWarps == 8 ? Mma::kSteps / 2 : 0;
  static constexpr int kGroups = Mma::kWidth <= 64                  ? (kPaged || kGeneral ? 4 : 8)
                                 : Mma::kWidth > 128 && kWarps == 4 ? 3
                                                                    : 4;
  static constexpr int kKeys = 16 * kGroups;
  using QueryRows = SwizzledRows<Mma::kDataBytes - 32 * kHeldSteps>;

  char query[kRows * QueryRows::kPitch], key[kKeys * Rows::kPitch], value[kKeys * Rows::kPitch];
  // These are here to spare registers.
  char* heads[2];  // Row 0 of the keys, and of the values.
  Place tile;
  WindowOf<Side::kQueries, kGeneral> window;
  alignas(8) Range unmasked[kWarps];
  int32_t key_ids[kKeys];
  struct {
    uint32_t key_seeds[kGeneral ? kKeys : 1], row_seeds[kGeneral ? kRows : 1], drop_limit;
    int32_t range_ends[kGeneral ? kKeys : 1];
  } general;
  struct {
    int32_t places[2][kPaged ? kKeys : 1];  // By the tile's parity. Negative for none.
    float scales[2];                        // Of the keys, and the values.
  } pool;
};

template <typename Mma, int kWarps>
struct Params : TileParams<Side::kQueries, kRowsOfBlock<Mma, kWarps>> {
  Pool pool;
};

// 16 rows of a warp's.
template <typename Mma>
struct RowGroup {
  OnlineSoftmax softmax;
  typename Mma::template Sums<Mma::kWidth> out;

  __device__ RowGroup() { softmax.Reset(), out.Clear(); }

  __device__ void Store(const auto& params, const Place& place, float scale) const {
    const Problem& p = params.problem;
    OnlineSoftmax::Row rows[2];
    softmax.Finish(rows, p.sinks,
                   {SinkOf(p, place, place.Index(0)), SinkOf(p, place, place.Index(1))});
    const int stored = place.Index(softmax.StoredHalf());
    if (p.lse && stored < p.rows() && LaneIndex() % 4 < 2) {
      StoreLse(params.logits, softmax.StoredOf(rows), p.lse, p.denominators,
               p.FirstStatistic(place.sequence, place.head) + stored);
    }
    HeadRows<Side::kQueries>(p, p.out, place.sequence, place.head)
        .Store<typename Mma::T>(out, place.first,
                                {scale * rows[0].normalizer, scale * rows[1].normalizer});
  }
};

// Starts to copy the block's queries. Their held half passes through the values' tile.
template <typename M>
__device__ void CopyQueries(const Problem& p, const Place& tile, M& m) {
  const auto copy = [&](char* to, int first_byte) {
    CopyTiles<typename M::QueryRows, M::kRows, M::kThreads, Side::kQueries>(
        tile.first, {{{p, p.query, tile.sequence, tile.head}, to, first_byte}},
        [&](int row) { return tile.first + row < p.rows(); });
  };
  static_assert(M::kHeldSteps == 0 || sizeof(M::query) <= sizeof(M::value));
  if (M::kHeldSteps > 0) copy(m.value, 0);
  copy(m.query, 32 * M::kHeldSteps);
}

// Starts to copy what is known of this thread's key in the tile from `first` on.
template <bool kGeneral, typename M>
__device__ void CopyKeyScalars(const Problem& p, int first, M& m) {
  const int key = ptx::Opaque(threadIdx.x), index = first + key;
  const int& sequence = m.tile.sequence;
  CopyId<Side::kKeys>(p, sequence, index, m.key_ids + key);
  if (!kGeneral) return;
  if (p.dropout_rate)
    CopySeed<Side::kKeys>(p, sequence, m.tile.head, index, m.general.key_seeds + key);
  if (p.query_ranges) {
    ptx::CopyAsync<4>(ptx::ToShared(m.general.range_ends + key),
                      &p.query_ranges[int64_t{sequence} * p.keys + index].end, index < p.keys);
  }
}

// Whether a key of the tile is neither padding nor without a range.
template <bool kGeneral, typename M>
__device__ bool IsUsed(const Problem& p, const M& m, int key) {
  return (!p.key_ids || m.key_ids[key] >= 0) &
         (!kGeneral || !p.query_ranges || m.general.range_ends[key] > 0);
}

// s[i] = (group i of the rows that start in `held` and go on at `query`) * transpose(key).
template <typename Mma, typename M, int kOwnGroups, int kGroups>
__device__ void MultiplyScores(Scores (&s)[kOwnGroups][kGroups], const uint32_t (*held)[4],
                               const char* query, const char* key) {
  using Rows = typename M::QueryRows;
  const ptx::SharedAddress own = Mma::template LaneOfRows<Rows>(query),
                           streamed = Mma::LaneOfColumns(key);
  memset(s, 0, sizeof(s));
#pragma unroll
  for (int step = 0; step < Mma::kSteps; ++step) {
    uint32_t a[kOwnGroups][4], b[4];
#pragma unroll
    for (int i = 0; i < kOwnGroups; ++i) {
      if (step < M::kHeldSteps) {
        memcpy(a[i], held[step], sizeof(a[i]));
      } else {
        ptx::LoadMatrices(a[i],
                          Rows::Along(own, 32 * (step - M::kHeldSteps)) + 16 * i * Rows::kPitch);
      }
    }
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      ptx::LoadMatrices(b, Mma::SquareOf(streamed, g, step));
#pragma unroll
      for (int i = 0; i < kOwnGroups; ++i) Mma::MultiplyPair(s[i][g][0], s[i][g][1], a[i], b);
    }
  }
}

template <typename Mma, int kOwnGroups, int kGroups>
__device__ void AddValues(RowGroup<Mma> (&rows)[kOwnGroups],
                          const uint32_t (&weights)[kOwnGroups][kGroups][4], const char* value) {
  const ptx::SharedAddress streamed = Mma::LaneOfRows(value);
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    uint32_t b[4];
#pragma unroll
    for (int n = 0; n < Mma::kSteps; ++n) {
      ptx::LoadMatricesTransposed(b, Mma::SquareOf(streamed, g, n));
#pragma unroll
      for (int i = 0; i < kOwnGroups; ++i)
        Mma::MultiplyPair(rows[i].out.tiles[2 * n], rows[i].out.tiles[2 * n + 1], weights[i][g], b);
    }
  }
}

template <typename Mma, int kWarps, bool kPaged, bool kGeneral, bool kTakesBias>
__global__ void __launch_bounds__(kWarps* kWarpSize, 8 / kWarps)
    WideForwardKernel(const __grid_constant__ Params<Mma, kWarps> params) {
  using M = Memory<Mma, kWarps, kPaged, kGeneral>;
  M& m = *reinterpret_cast<M*>(DynamicSharedMemory());
  const Problem& p = params.problem;
  const Place tile = params.PlaceOfBlock();
  const WindowOf<Side::kQueries, kGeneral> window(p, tile.sequence);
  const bool has_dropout = kGeneral && p.dropout_rate, has_bias = kTakesBias && p.bias.whole.data;
  if (const int row = threadIdx.x; has_dropout && row < M::kRows) {
    CopySeed<Side::kQueries>(p, tile.sequence, tile.head, tile.first + row,
                             m.general.row_seeds + row);
    if (row == 0) m.general.drop_limit = DropLimit(p, tile.sequence);
  }
  using Rows = typename M::Rows;
  using QueryRows = typename M::QueryRows;
  CopyQueries(p, tile, m);
  const Range keys = params.FindStream(window, tile);
  const auto places_of = [&](unsigned first) { return m.pool.places[first / M::kKeys % 2]; };
  const auto locate = [&](const int& sequence, int first) {
    if (const int key = ptx::Opaque(threadIdx.x); key < M::kKeys)
      places_of(first)[key] =
          first + key < keys.end ? params.pool.Locate(sequence, first + key, -1) : -1;
  };
  // Unused keys reach only scores, and the mask replaces those.
  const auto copy = [&](bool is_value, int first) {
    const HeadArray& array = is_value ? p.value : p.key;
    char* const to = is_value ? m.value : m.key;
    if constexpr (kPaged) {
      const int32_t* const places = places_of(first);
      const auto gather = [&]<int kBytes>() {
        GatherTiles<Rows, M::kKeys, M::kThreads, kBytes, Side::kKeys>(
            [&](int a, int b) { return places[a + b]; }, {{{p, array, m.heads[is_value]}, to}},
            [&](int key) { return places[key] >= 0; });
      };
      params.pool.table.is_float8 ? gather.template operator()<8>()
                                  : gather.template operator()<16>();
    } else {
      CopyTiles<Rows, M::kKeys, M::kThreads, Side::kKeys>(
          first, {{{p, array, m.heads[is_value]}, to}}, [&](int key) {
            return (key < keys.end - first) & (!is_value || IsUsed<kGeneral>(p, m, key));
          });
      if (!is_value && threadIdx.x < M::kKeys) CopyKeyScalars<kGeneral>(p, first, m);
      if (!is_value && has_bias)  // A thread to a row.
        PrefetchBias(p, m.tile, m.tile.first + ptx::Opaque(threadIdx.x), first);
    }
  };
  const auto finish_copy = [&](char* to) {
    ptx::CommitCopies(), ptx::WaitForCopies();
    if constexpr (kPaged) {
      if (params.pool.table.is_float8) WidenTile<typename Mma::T, Rows, M::kKeys, M::kThreads>(to);
    }
  };
  if (const int array = threadIdx.x; array < 2) {
    const int owner = kPaged ? params.pool.by_repeat[array].Divide(tile.sequence) : tile.sequence;
    m.heads[array] = HeadRows<Side::kKeys>(p, array ? p.value : p.key, owner, tile.head).Row(0);
    if (kPaged) m.pool.scales[array] = params.pool.ScaleOf(array, p, tile.sequence, tile.head);
  }
  if (kPaged) locate(tile.sequence, keys.begin);
  if (threadIdx.x == 0) m.tile = tile, m.window = window;
  __syncthreads();  // These are written.
  copy(/*is_value=*/false, keys.begin);

  constexpr unsigned kWarpRows = 16 * M::kOwnGroups;
  const int local = Uniform(WarpIndex()) * kWarpRows;
  const auto place_of = [&](int i) {
    return Place{m.tile.sequence, m.tile.head, 0, m.tile.first + local + 16 * i};
  };
  const Range unmasked = FindUnmasked<Side::kQueries, kGeneral>(p, window, place_of(0), kWarpRows);
  if (LaneIndex() == 0) m.unmasked[local / kWarpRows] = unmasked;
  // Two blocks with the longest tiles have no room for these.
  const auto id_of = [&](int row) {
    return p.Ids<Side::kQueries>(m.tile.sequence)[p.by_group.Divide(row)];
  };
  uint32_t held[std::max(M::kHeldSteps, 1)][4];
  if constexpr (M::kHeldSteps > 0) {
    ptx::CommitCopies(), ptx::WaitForCopies();
    __syncthreads();  // The queries have landed.
    const ptx::SharedAddress own =
        Mma::template LaneOfRows<QueryRows>(m.value + local * QueryRows::kPitch);
#pragma unroll
    for (int step = 0; step < M::kHeldSteps; ++step)
      ptx::LoadMatrices(held[step], QueryRows::Along(own, 32 * step));
  }
  RowGroup<Mma> rows[M::kOwnGroups];
  for (int first = keys.begin; first < keys.end; first += M::kKeys) {
    finish_copy(m.key);
    __syncthreads();  // The keys have landed, and the last values have been read.
    copy(/*is_value=*/true, first);
    if (kPaged) locate(m.tile.sequence, first + M::kKeys);
    Scores s[M::kOwnGroups][M::kGroups];
    uint32_t weights[M::kOwnGroups][M::kGroups][4];
    MultiplyScores<Mma, M>(s, held, m.query + local * QueryRows::kPitch, m.key);
#pragma unroll
    for (int i = 0; i < M::kOwnGroups; ++i) {
      if (kPaged) params.pool.ScaleScores(s[i], m.pool.scales[0]);
      params.logits.template Transform<false>(s[i], m.tile.sequence);
      if (has_bias) {
        WideBias<Side::kQueries, M::kGroups> bias;
        bias.Fetch(p, place_of(i), first), bias.AddTo(p, params.logits, s[i]);
      }
      if (!IsUnmasked(m.unmasked[local / kWarpRows], first, M::kKeys))
        HideAtEdges<Side::kQueries, kGeneral>(p, m.window, place_of(i), !kPaged && p.query_ids,
                                              id_of, s[i], first, m.key_ids);
      float shrink[2];
      if (rows[i].softmax.template Update<false>(s[i], params.logits, shrink))
        rows[i].out.Scale(shrink);
      if (has_dropout) {
        ForEachDropped<M::kGroups>(
            m.general.row_seeds + local + 16 * i + ptx::Opaque(LaneIndex()) / 4,
            m.general.key_seeds, m.general.drop_limit,
            [&](int g, int j, int e) { s[i][g][j][e] = 0; });
      }
#pragma unroll
      for (int g = 0; g < M::kGroups; ++g) PackSums<typename Mma::T>(s[i][g], weights[i][g]);
    }
    finish_copy(m.value);
    __syncthreads();  // The values have landed, and the keys have been read.
    if (first + M::kKeys < keys.end) copy(/*is_value=*/false, first + M::kKeys);
    AddValues(rows, weights, m.value);
  }
  ptx::CommitCopies(), ptx::WaitForCopies();  // With no keys, the first are still in flight.
  const float scale = kPaged ? m.pool.scales[1] : kGeneral ? DropoutScale(p, m.tile.sequence) : 1;
#pragma unroll
  for (int i = 0; i < M::kOwnGroups; ++i) rows[i].Store(params, place_of(i), scale);
}

template <bool kPaged>
cudaError_t LaunchTiles(const AttentionArgs& args, const Pool& pool, const Queue& queue) {
  return DispatchWideMma<64, kMaxUsualHeadSize, /*kHasEveryForm=*/!kPaged>(
      args, [&]<typename Padded, bool kGeneral>() {
        using Mma = typename Padded::Swizzled;
        const auto launch = [&]<int kWarps>() {
          using M = Memory<Mma, kWarps, kPaged, kGeneral>;
          static_assert(sizeof(M) <= kPortableSharedBytes);
          const Params<Mma, kWarps> params{TileParams<Side::kQueries, M::kRows>(args), pool};
          const Grid grid{params.CountBlocks(), kWarps * kWarpSize, sizeof(M)};
          // With small heads, just to jump over the bias would cost other calls 4%.
          constexpr bool kAlwaysTakesBias = kGeneral && Mma::kWidth > 64;
          const auto kernel =
              args.bias.whole.data
                  ? WideForwardKernel<Mma, kWarps, kPaged, kGeneral, kGeneral>
                  : WideForwardKernel<Mma, kWarps, kPaged, kGeneral, kAlwaysTakesBias>;
          return Launch("sm80/forward_wide", kernel, grid, queue, params);
        };
        // Two blocks hide each other's softmax, where they fit beside the 1 KB that CUDA reserves.
        constexpr size_t kTwoBlocks = 2 * sizeof(Memory<Mma, 4, kPaged, kGeneral>) + 1024;
        if constexpr (kTwoBlocks > kPortableSharedBytes) {
          if (kTwoBlocks > queue.device.shared_bytes_per_block)
            return launch.template operator()<8>();
        }
        return launch.template operator()<4>();
      });
}

}  // namespace

cudaError_t LaunchWideForward(const AttentionArgs& args, const Queue& queue) {
  return LaunchTiles</*kPaged=*/false>(args, {}, queue);
}

cudaError_t LaunchWidePagedForward(const DecodeArgs& args, const Queue& queue) {
  return LaunchTiles</*kPaged=*/true>(WithLengthsAsOffsets(args), Pool(args.table), queue);
}

}  // namespace jax_ops::attention
