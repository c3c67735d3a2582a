// Loads tiles with zeros in place of their unused rows (Band::IsUnused).
//
// That is the loading warp's work, so the computing warpgroups have no code for it.
#pragma once

#include "attention/ranges.cuh"
#include "attention/sm90/tiles.cuh"

namespace jax_ops::attention {

// How much of a tile is in use.
enum class Use { kAll, kSome, kNone };

// One tile of rows or keys. A whole warp calls each function.
template <Side kSide, Form kForm = Form::kUsual>
struct TileSource {
  int sequence, head, first, rows;
  Band<kSide> band;

  // This reads ids, so call it before waiting for room for the tile.
  __device__ Use FindUse(const Problem& p) const {
    if (!p.may_have_unused) return Use::kAll;
    bool any = false, all = true;
#pragma unroll 1
    for (int done = 0; done < rows; done += 2 * kWarpSize) {
      const int row = done + 2 * ptx::Opaque(LaneIndex());
      const bool even = IsUnused(p, row), odd = IsUnused(p, row + 1);
      any |= even | odd, all &= even & odd;
    }
    return !__any_sync(kAllLanes, any)   ? Use::kAll
           : __any_sync(kAllLanes, !all) ? Use::kSome
                                         : Use::kNone;
  }

  // Rows past the tile's end count as its last.
  __device__ bool IsUnused(const Problem& p, int row) const {
    const int index = first + min(row, rows - 1);
    const bool has_no_range =
        kTakesRanges<kForm> && p.key_ranges &&
        Ranges<kSide>(sequence).MeetsNothing(p, p.Locate<kSide>(index).quotient);
    return band.IsUnused(p, sequence, index) | has_no_range;
  }

  // A tile that is partly unused goes to `landed`, and any other to `filled`.
  template <typename Mma>
  __device__ void Start(const Problem& p, Use use, const CUtensorMap& map, ptx::SharedAddress tile,
                        int panel_bytes, ptx::Barrier& filled, ptx::Barrier& landed) const {
    if (ptx::IsLeader()) {
      LoadTile<Mma, kSide>(p, *this, use == Use::kNone ? p.Count<kSide>() : first, rows, map, tile,
                           panel_bytes, use == Use::kSome ? landed : filled);
      if (use == Use::kSome) landed.Arrive();
    }
  }
};

// A warp's loads. `landed` is a barrier of its own, for one arrival.
template <typename Mma>
class TileLoader {
 public:
  __device__ TileLoader(const Problem& p, ptx::Barrier& landed) : p_(p), landed_(landed) {}

  // `filled` then waits for the tile, provided that every lane arrives at it afterwards.
  template <typename Source>
  __device__ void Load(const Source& source, Use use, const CUtensorMap& map,
                       ptx::SharedAddress tile, int panel_bytes, ptx::Barrier& filled) {
    source.template Start<Mma>(p_, use, map, tile, panel_bytes, filled, landed_);
    if (use != Use::kSome) return;
    landed_.Wait(landings_++);
#pragma unroll 1
    for (int row = ptx::Opaque(LaneIndex()); row < source.rows; row += kWarpSize) {
      if (!source.IsUnused(p_, row)) continue;
#pragma unroll 1
      for (int piece = 0; piece < 8 * Mma::kPanels; ++piece) {
        ptx::StoreShared(tile + piece / 8 * panel_bytes + row * 128 + (piece + row) % 8 * 16,
                         Vector<float>{});
      }
    }
    ptx::FenceAsyncProxy();
    __syncwarp();  // Every lane has seen this landing before the next can end.
  }

 private:
  const Problem& p_;
  ptx::Barrier& landed_;
  int landings_ = 0;
};

}  // namespace jax_ops::attention
