// out = softmax(scale * Q K^T) V for few queries against a long cache, contiguous or paged.
//
// A block owns one key head over a share of all the keys (decode_schedule.cuh), and reads each key
// once for a tile of rows, 16 to a warp. A block is often one warp, with several on a
// multiprocessor. Its ring runs on from tile to tile. A second kernel joins the tiles that were
// cut. Where that would take too long, a block or a cluster has one whole tile, in parts.
#pragma once

#include "attention/sm80/float8_mma.cuh"
#include "attention/sm80/key_loader.cuh"
#include "attention/sm80/merge.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {

// A warp's registers for one piece.
template <typename Mma>
class DecodePass {
 public:
  using T = typename Mma::T;
  static constexpr Side kOwn = Side::kQueries;
  static constexpr int kQueryRowBytes = Mma::kWidth * sizeof(T) + 16;
  static constexpr int kKeys = KeyLoader<Mma>::kKeys, kGroups = kKeys / 16;

  __device__ DecodePass(const DecodeParams& params, const DecodeTile& tile, int head, char* own)
      : params_(params),
        place_{tile.sequence, head, 0, tile.first_row + 16 * params.WarpInTile()},
        mask_(params.problem, tile.band, place_, true, [&](int row) { return IdOf(row); }),
        key_scale_(ScaleOf(params.table.key_scale)) {
    CopyQueries(own);
    query_.Load(own);
    out_.Clear();
    softmax_.Reset();
    if (tile.has_bad_length) softmax_.sum[0] = softmax_.sum[1] = kNaN<float>;
  }

  __device__ void Visit(const char* stage, int first_key) {
    constexpr StageLayout kLayout(Mma::kDataBytes);
    int slots[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) slots[g] = 16 * g * Mma::Streamed::kPitch;
    Scores s[kGroups];
    Mma::template RowProducts<kOwn>(s, query_, stage, slots);
    ForEachSum<kGroups>([&](int g, int j, int i) { s[g][j][i] *= key_scale_; });
    params_.logits.Transform<Mma::kExact>(s, place_.sequence);
    const auto* const ids = reinterpret_cast<const int32_t*>(stage + kLayout.ids);
    const int32_t id = ids[LaneIndex() % kKeys];
    mask_.Apply(s, first_key, mask_.IsMixed(id, id), [&](int g) { return ids + 16 * g; });
    float shrink[2];
    if (softmax_.Update<Mma::kExact>(s, params_.logits, shrink)) out_.Scale(shrink);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) out_.Add(s[g], stage + kLayout.values + slots[g]);
  }

  // `piece` is null for a whole tile.
  __device__ void End(bool starts_tile, float* piece) const {
    const Problem& p = params_.problem;
    OnlineSoftmax::Row rows[2];
    softmax_.Finish(rows, p.sinks && starts_tile,
                    {SinkOf(p, place_, place_.Index(0)), SinkOf(p, place_, place_.Index(1))});
    const float value_scale = ScaleOf(params_.table.value_scale);
    const float factors[2] = {rows[0].normalizer * value_scale, rows[1].normalizer * value_scale};
    const int half = softmax_.StoredHalf(), first = 16 * params_.WarpInTile() + LaneIndex() / 4;
    const bool stores_sum = LaneIndex() % 4 < 2 && place_.Index(half) < p.rows();
    if (!piece) {
      if (stores_sum && p.lse) {
        StoreLse(params_.logits, softmax_.StoredOf(rows), p.lse, p.denominators,
                 p.FirstStatistic(place_.sequence, place_.head) + place_.Index(half));
      }
      return HeadRows<kOwn>(p, p.out, place_.sequence, place_.head)
          .Store<T>(out_, place_.first, factors);
    }
    if (stores_sum) params_.Denominators(piece)[first + 8 * half] = softmax_.StoredOf(rows);
    const int width = params_.tiling.result_words;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      out_.Store(i, factors[i], piece + (first + 8 * i) * width,
                 place_.Index(i) < p.rows() ? width : 0);
  }

 private:
  __device__ int32_t IdOf(int row) const {
    const Problem& p = params_.problem;
    return p.query_ids ? p.Ids<kOwn>(place_.sequence)[p.Locate<kOwn>(row).quotient] : 0;
  }

  __device__ float ScaleOf(const Shared& scales) const {
    return scales.data ? scales.At<float>(place_.sequence, params_.problem.kv_heads)[place_.head]
                       : 1;
  }

  // Through registers: waiting for an asynchronous copy would wait for the whole ring.
  __device__ void CopyQueries(char* own) const {
    constexpr int kPieces = Mma::kWidth * sizeof(T) / 16;
    const Problem& p = params_.problem;
    const HeadRows<kOwn> queries(p, p.query, place_.sequence, place_.head);
    const auto source_of = [&](int piece) -> const char* {
      const int row = place_.first + piece / kPieces, byte = piece % kPieces * 16;
      return byte < queries.Bytes(row) ? queries.Row(row, byte) : nullptr;
    };
    const auto place_of = [&](int piece) {
      return ptx::ToShared(own) + piece / kPieces * kQueryRowBytes + piece % kPieces * 16;
    };
    __syncwarp();  // Every lane has read the last tile's queries.
    uint4 pieces[kPieces / 2] = {};
#pragma unroll
    for (int i = 0; i < kPieces / 2; ++i) {
      if (place_.first + i * kWarpSize / kPieces >= p.rows()) break;
      const char* const source = source_of(LaneIndex() + i * kWarpSize);
      if (source && p.aligned) pieces[i] = *reinterpret_cast<const uint4*>(source);
    }
#pragma unroll
    for (int i = 0; i < kPieces / 2; ++i)
      ptx::StoreShared(place_of(LaneIndex() + i * kWarpSize), pieces[i]);
#pragma unroll 1
    for (int piece = LaneIndex(); !p.aligned && piece < 16 * kPieces; piece += kWarpSize)
      CopyByBytes(place_of(piece), source_of(piece));
    __syncwarp();  // They are written.
  }

  const DecodeParams& params_;
  Place place_;
  Mask<kOwn> mask_;
  float key_scale_;
  typename Mma::OwnRows query_;
  typename Mma::template Sums<Mma::kWidth> out_;
  OnlineSoftmax softmax_;
};

// Averages the pieces that a tile's parts left in their rings. The whole cluster calls this.
template <typename Mma>
__device__ void JoinParts(const DecodeParams& params, int tile, int head, int rank, auto piece) {
  constexpr unsigned kVectors = Mma::kWidth / 4;
  const Problem& p = params.problem;
  const auto [sequence, in_sequence] = params.by_tiles.DivMod(tile);
  const int first_row = in_sequence * params.tiling.tile_rows;
  const int rows = min(params.tiling.tile_rows, p.rows() - first_row);
  const int threads = rows * kVectors << params.merge_lanes_log2;
#pragma unroll 1
  for (int first = ((WarpIndex() << params.blocks_log2) + rank) * kWarpSize; first < threads;
       first += blockDim.x << params.blocks_log2) {
    const unsigned item = (first + LaneIndex()) >> params.merge_lanes_log2;
    const int row = item / kVectors, column = item % kVectors * 4;
    const bool exists = row < rows && column < params.tiling.result_words;
    MergeColumns<typename Mma::T>(
        p, params.logits, sequence, head, first_row + row, column, exists ? params.all_parts() : 0,
        1 << params.merge_lanes_log2, [&](int i) { return params.Denominators(piece(i))[row]; },
        [&](int i) { return piece(i) + row * params.tiling.result_words; });
  }
}

// The cluster of a GPU that has none.
struct LoneBlock {
  __device__ static int Rank() { return 0; }
  __device__ static char* MemoryOf(int) { return DynamicSharedMemory(); }
  __device__ static void Sync() { __syncthreads(); }
  __device__ static void Leave() {}
};

template <typename Mma, typename Cluster>
__global__ void __launch_bounds__(kWarpSize* kMostDecodeWarps, 1)
    DecodeKernel(const __grid_constant__ DecodeParams params) {
  using Pass = DecodePass<Mma>;
  constexpr StageLayout kLayout(Mma::kDataBytes);
  static_assert(kLayout.values == kLayout.keys * Mma::Streamed::kPitch);
  const int part = params.parts > 1 ? Uniform(WarpIndex()) : 0;
  char* const ring = DynamicSharedMemory() + part * params.tiling.shared_bytes;
  char* const own =
      ring + kRingStages * kLayout.bytes + params.WarpInTile() * 16 * Pass::kQueryRowBytes;
  // Heads vary fastest: blocks that run together then read neighbouring bytes.
  const auto [team, head] = params.by_heads.DivMod(blockIdx.x >> params.blocks_log2);
  const bool writes_cuts = params.teams > 1 && threadIdx.x == 0;
  const bool has_own_cut = params.teams <= params.tiles;
  if (writes_cuts && has_own_cut) params.CutAt(head, team) = {};
  TeamShare share =
      FindShare<Pass::kKeys>(params, team, (part << params.blocks_log2) + Cluster::Rank());
  if (share.size == 0) return;

  KeyLoader<Mma> loader(params, head, share);
#pragma unroll 1
  for (int slot = 0; slot < kRingStages - 1; ++slot) {
    loader.Load(ring + slot * kLayout.bytes);
    ptx::CommitCopies();
  }
#pragma unroll 1
  for (int slot = 0;; ++share.tile, share.stage = 0) {
    const DecodeTile tile(params, share.tile);
    const int rest = tile.Stages(Pass::kKeys) - share.stage, stages = min(rest, share.stages);
    const bool starts_tile = share.stage == 0, is_whole = starts_tile && stages == rest;
    if (writes_cuts && starts_tile) {
      params.CutAt(head, has_own_cut ? team : share.tile) = {
          share.tile, team, 1 + CeilDiv(rest - stages, share.size)};
    }
    share.stages -= stages;
    Pass pass(params, tile, head, own);
    const int first_key = tile.keys.begin + share.stage * Pass::kKeys;
#pragma unroll 1
    for (int key = first_key, end = key + stages * Pass::kKeys; key < end; key += Pass::kKeys) {
      ptx::WaitForCopies<kRingStages - 2>();
      // This stage has landed, and the last one has been read.
      params.parts > 1 ? __syncwarp() : __syncthreads();
      loader.Load(ring + (slot == 0 ? kRingStages - 1 : slot - 1) * kLayout.bytes);
      ptx::CommitCopies();
      pass.Visit(ring + slot * kLayout.bytes, key);
      slot = slot + 1 == kRingStages ? 0 : slot + 1;
    }
    float* piece = is_whole ? nullptr : params.Piece(head, team, starts_tile);
    if (params.all_parts() > 1) {
      params.parts > 1 ? __syncwarp() : __syncthreads();  // The ring has been read.
      piece = reinterpret_cast<float*>(ring);
    }
    pass.End(starts_tile, piece);
    if (share.stages == 0) break;
  }
  if (params.all_parts() == 1) return;
  Cluster::Sync();  // The pieces are written.
  JoinParts<Mma>(params, share.tile, head, Cluster::Rank(), [&](int i) {
    char* const memory = Cluster::MemoryOf(i & ((1 << params.blocks_log2) - 1));
    return reinterpret_cast<float*>(memory +
                                    (i >> params.blocks_log2) * params.tiling.shared_bytes);
  });
  Cluster::Leave();
}

// Calls `launch.template operator()<Mma>()` for the problem.
cudaError_t DispatchDecode(const DecodeArgs& args, const DecodeTiling& tiling, auto launch) {
  return DispatchFloat(args.type, [&]<typename T>() {
    const auto by_type = [&]<int kWidth>() {
      if constexpr (sizeof(T) == 8 || kWidth * sizeof(T) > kMaxDecodeHeadBytes) {
        return cudaErrorInvalidValue;
      } else if constexpr (sizeof(T) == 4) {
        // Always exact: the products have time to spare.
        return launch.template operator()<WarpMma<T, kWidth, true, true, SwizzledRows>>();
      } else if (args.table.is_float8) {
        return launch.template operator()<Float8Mma<T, kWidth>>();
      } else {
        return launch.template operator()<WarpMma<T, kWidth, false, false, SwizzledRows>>();
      }
    };
    return tiling.width == 64    ? by_type.template operator()<64>()
           : tiling.width == 128 ? by_type.template operator()<128>()
                                 : by_type.template operator()<256>();
  });
}

}  // namespace jax_ops::attention
