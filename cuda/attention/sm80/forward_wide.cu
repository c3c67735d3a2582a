// forward.cu's pass for wide windows in 16 bits, which are bound by their products.
//
// A warp owns 32 rows where the registers allow, so that each read of shared memory feeds twice the
// products. There is room for one tile of keys and one of values: each is loaded while the other is
// multiplied. They are contiguous, or with kPaged in a pool.

#include "attention/kernels.h"
#include "attention/pool.cuh"
#include "attention/sm80/wide_tiles.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

// A multiprocessor has eight warps, in one block or two.
template <typename Mma, int kWarps>
inline constexpr int kRowsOfBlock = 16 * (Mma::kWidth <= 128 ? 2 : 1) * kWarps;

template <typename Mma, int kWarps, bool kPaged>
struct Memory {
  using Rows = typename Mma::Streamed;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kRowsOfBlock<Mma, kWarps>, kOwnGroups = kRows / (16 * kWarps);
  // The widest queries would leave one block little room for keys, so it holds their first half in
  // registers.
  static constexpr int kHeldSteps = Mma::kWidth > 128 && kWarps == 8 ? Mma::kSteps / 2 : 0;
  static constexpr int kGroups = Mma::kWidth <= 64 && !kPaged       ? 8
                                 : Mma::kWidth > 128 && kWarps == 4 ? 3
                                                                    : 4;
  static constexpr int kKeys = 16 * kGroups;
  using QueryRows = SwizzledRows<Mma::kDataBytes - 32 * kHeldSteps>;

  char query[kRows * QueryRows::kPitch], key[kKeys * Rows::kPitch], value[kKeys * Rows::kPitch];
  int32_t query_ids[kRows];
  // A pool has no ids. Two blocks with the longest tiles have no room for both.
  union {
    int32_t key_ids[kKeys];
    struct {
      int32_t places[2][kPaged ? kKeys : 1];  // By the tile's parity. Negative for none.
      float scales[2];                        // Of the keys, and the values.
    } pool;
  };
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

template <typename Mma, int kWarps, bool kPaged>
__global__ void __launch_bounds__(kWarps* kWarpSize, 8 / kWarps)
    WideForwardKernel(const __grid_constant__ Params<Mma, kWarps> params) {
  using M = Memory<Mma, kWarps, kPaged>;
  M& m = *reinterpret_cast<M*>(DynamicSharedMemory());
  const Problem& p = params.problem;
  const Place tile = params.PlaceOfBlock();
  const Band<Side::kQueries> band(p, tile.sequence);
  if (threadIdx.x < M::kRows)
    CopyId<Side::kQueries>(p, tile.sequence, tile.first + threadIdx.x, m.query_ids + threadIdx.x);
  using Rows = typename M::Rows;
  using QueryRows = typename M::QueryRows;
  CopyQueries(p, tile, m);
  const Range keys = params.FindStream(band, tile);
  const auto places_of = [&](unsigned first) { return m.pool.places[first / M::kKeys % 2]; };
  const auto locate = [&](int first) {
    if (const int key = ptx::Opaque(threadIdx.x); key < M::kKeys)
      places_of(first)[key] =
          first + key < keys.end ? params.pool.Locate(tile.sequence, first + key, -1) : -1;
  };
  // Unused keys reach only scores, and the mask replaces those.
  const auto copy = [&](bool is_value, int first) {
    const HeadArray& array = is_value ? p.value : p.key;
    char* const to = is_value ? m.value : m.key;
    if constexpr (kPaged) {
      const int32_t* const places = places_of(first);
      const int owner = params.pool.by_repeat[is_value].Divide(ptx::Opaque(tile.sequence));
      const auto gather = [&]<int kBytes>() {
        GatherTiles<Rows, M::kKeys, M::kThreads, kBytes, Side::kKeys>(
            [&](int a, int b) { return places[a + b]; }, {{{p, array, owner, tile.head}, to}},
            [&](int key) { return places[key] >= 0; });
      };
      params.pool.table.is_float8 ? gather.template operator()<8>()
                                  : gather.template operator()<16>();
    } else {
      CopyTiles<Rows, M::kKeys, M::kThreads, Side::kKeys>(
          first, {{{p, array, tile.sequence, tile.head}, to}}, [&](int key) {
            return (key < keys.end - first) & (!is_value || !p.key_ids || m.key_ids[key] >= 0);
          });
      if (!is_value && threadIdx.x < M::kKeys)
        CopyId<Side::kKeys>(p, tile.sequence, first + threadIdx.x, m.key_ids + threadIdx.x);
    }
  };
  const auto finish_copy = [&](char* to) {
    ptx::CommitCopies(), ptx::WaitForCopies();
    if (kPaged && params.pool.table.is_float8)
      WidenTile<typename Mma::T, Rows, M::kKeys, M::kThreads>(to);
  };
  if constexpr (kPaged) {
    if (threadIdx.x < 2)
      m.pool.scales[threadIdx.x] = params.pool.ScaleOf(threadIdx.x, p, tile.sequence, tile.head);
    locate(keys.begin);
    __syncthreads();  // The scales and the first places are written.
  }
  copy(/*is_value=*/false, keys.begin);

  const int local = Uniform(WarpIndex()) * 16 * M::kOwnGroups;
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
  const auto place_of = [&](int i) {
    return Place{tile.sequence, tile.head, 0, ptx::Opaque(tile.first + local) + 16 * i};
  };
  RowGroup<Mma> rows[M::kOwnGroups];
  for (int first = keys.begin; first < keys.end; first += M::kKeys) {
    finish_copy(m.key);
    __syncthreads();  // The keys have landed, and the last values have been read.
    copy(/*is_value=*/true, first);
    if (kPaged) locate(first + M::kKeys);
    Scores s[M::kOwnGroups][M::kGroups];
    uint32_t weights[M::kOwnGroups][M::kGroups][4];
    MultiplyScores<Mma, M>(s, held, m.query + local * QueryRows::kPitch, m.key);
#pragma unroll
    for (int i = 0; i < M::kOwnGroups; ++i) {
      if (kPaged) params.pool.ScaleScores(s[i], m.pool.scales[0]);
      params.logits.template Transform<false>(s[i], tile.sequence);
      if (!IsUnmasked(FindUnmasked(p, band, place_of(i)), first, M::kKeys))
        HideAtEdges(p, band, place_of(i), m.query_ids + local + 16 * i, s[i], first, m.key_ids);
      float shrink[2];
      if (rows[i].softmax.template Update<false>(s[i], params.logits, shrink))
        rows[i].out.Scale(shrink);
#pragma unroll
      for (int g = 0; g < M::kGroups; ++g) PackSums<typename Mma::T>(s[i][g], weights[i][g]);
    }
    finish_copy(m.value);
    __syncthreads();  // The values have landed, and the keys have been read.
    if (first + M::kKeys < keys.end) copy(/*is_value=*/false, first + M::kKeys);
    AddValues(rows, weights, m.value);
  }
  ptx::CommitCopies(), ptx::WaitForCopies();  // With no keys, the first are still in flight.
#pragma unroll
  for (int i = 0; i < M::kOwnGroups; ++i)
    rows[i].Store(params, place_of(i), kPaged ? m.pool.scales[1] : 1);
}

template <bool kPaged>
cudaError_t LaunchTiles(const AttentionArgs& args, const Pool& pool, const Queue& queue) {
  return DispatchWideMma<64, kMaxUsualHeadSize>(args, [&]<typename Padded>() {
    using Mma = typename Padded::Swizzled;
    const auto launch = [&]<int kWarps>() {
      using M = Memory<Mma, kWarps, kPaged>;
      static_assert(sizeof(M) <= kPortableSharedBytes);
      const Params<Mma, kWarps> params{TileParams<Side::kQueries, M::kRows>(args), pool};
      const Grid grid{params.CountBlocks(), kWarps * kWarpSize, sizeof(M)};
      return Launch("sm80/forward_wide", WideForwardKernel<Mma, kWarps, kPaged>, grid, queue,
                    params);
    };
    // Two blocks hide each other's softmax, where they fit beside the 1 KB that CUDA reserves.
    constexpr size_t kTwoBlocks = 2 * sizeof(Memory<Mma, 4, kPaged>) + 1024;
    if constexpr (kTwoBlocks > kPortableSharedBytes) {
      if (kTwoBlocks > queue.device.shared_bytes_per_block) return launch.template operator()<8>();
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
