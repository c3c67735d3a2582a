// Copies a team's keys and values into the decode kernel's ring, from a contiguous cache or pages.
#pragma once

#include "attention/head_rows.cuh"
#include "attention/sm80/decode_schedule.cuh"

namespace jax_ops::attention {

// For what may not be aligned. `source` is null for 16 bytes of `filler`.
__device__ inline void CopyByBytes(ptx::SharedAddress destination, const char* source,
                                   uint8_t filler = 0) {
#pragma unroll 1
  for (int i = 0; i < 16; ++i)
    ptx::StoreShared<uint8_t>(destination + i, source ? source[i] : filler);
}

template <typename Mma>
class KeyLoader {
 public:
  static constexpr int kKeys = StageLayout(Mma::kDataBytes).keys;

  __device__ KeyLoader(const DecodeParams& params, int head, const TeamShare& share)
      : params_(params), head_(head), stages_left_(share.stages) {
    Enter(share.tile);
    next_key_ += share.stage * kKeys;
  }

  // Starts to copy the next stage, if there is one. All warps that share the ring call this.
  __device__ void Load(char* stage) {
    if (stages_left_ == 0) return;
    constexpr StageLayout kLayout(Mma::kDataBytes);
    const Key key = Locate(next_key_ + LaneIndex() % kKeys);
    if (params_.WarpInTile() == 0 && LaneIndex() < kKeys)
      reinterpret_cast<int32_t*>(stage + kLayout.ids)[LaneIndex()] = key.id;
#pragma unroll 1
    for (int first = 16 * params_.WarpInTile(); first < kKeys; first += 16 * params_.tiling.warps)
      CopyGroup(ptx::ToShared(stage) + first * Mma::Streamed::kPitch, first, key.token);
    next_key_ += kKeys;
    if (--stages_left_ > 0 && next_key_ >= end_key_) Enter(tile_ + 1);
  }

 private:
  static constexpr int kLanes = kCopyLanes<Mma>;
  static_assert(16 * kLanes == Mma::kDataBytes);
  static constexpr int kNoToken = -1, kBadToken = -2;

  struct Key {
    int token;  // In the sequence or the pool.
    int id;     // Negative to hide it from every row.
  };

  __device__ static int LaneByte() { return LaneIndex() % kLanes * 16; }

  __device__ void Enter(int index) {
    const Problem& p = params_.problem;
    const DecodeTile tile(params_, index);
    tile_ = index, sequence_ = tile.sequence;
    next_key_ = tile.keys.begin, end_key_ = tile.keys.end;
    const auto first_row = [&](const HeadArray& array, int64_t repeat) {
      return Shared{array.data, repeat}.At<char>(sequence_, array.sequence_bytes) +
             head_ * array.row_bytes + LaneByte();
    };
    keys_ = first_row(p.key, params_.table.key_repeat);
    values_ = first_row(p.value, params_.table.value_repeat);
  }

  // What no row sees is never read, since it may hold NaN; nor is its entry in the table.
  __device__ Key Locate(int position) const {
    const PageTable& table = params_.table;
    if (position >= end_key_) return {kNoToken, -1};
    if (table.entries) {
      const auto [column, place] = params_.by_page.DivMod(position);
      const int page = table.entries[int64_t{sequence_} * table.columns + column];
      return {0 <= page && page < table.pages ? page * table.page_size + place : kBadToken, 0};
    }
    const Problem& p = params_.problem;
    const int id = p.key_ids ? p.Ids<Side::kKeys>(sequence_)[position] : 0;
    return {id < 0 ? kNoToken : position, id};
  }

  // The 16 keys whose tokens are in the lanes from `first` on.
  __device__ void CopyGroup(ptx::SharedAddress group, int first, int lane_token) const {
    constexpr int kRows = kWarpSize / kLanes, kToValues = StageLayout(Mma::kDataBytes).values;
    const Problem& p = params_.problem;
    const unsigned key_stride = p.key.token_bytes, value_stride = p.value.token_bytes;
    const bool has_key = LaneByte() < p.key.row_bytes, has_value = LaneByte() < p.value.row_bytes;
    const int lane_row = LaneIndex() / kLanes;
    const int start = __shfl_sync(kAllLanes, lane_token, first);
    const int own = __shfl_sync(kAllLanes, lane_token, first + LaneIndex() % 16);
    // A warp may be alone on its scheduler, so the usual run of tokens takes few instructions.
    if (!__any_sync(kAllLanes, !p.aligned | (start < 0) | (own != start + LaneIndex() % 16))) {
      const uint64_t token = static_cast<unsigned>(start + lane_row);
      const char *key = keys_ + token * key_stride, *value = values_ + token * value_stride;
#pragma unroll
      for (unsigned row = 0; row < 16; row += kRows) {
        const ptx::SharedAddress to =
            group + OffsetBelow<typename Mma::Streamed>(lane_row, row, LaneByte());
        ptx::CopyOnceAsync(to, key + uint64_t{row} * key_stride, has_key);
        ptx::CopyOnceAsync(to + kToValues, value + uint64_t{row} * value_stride, has_value);
      }
      return;
    }
    const auto for_each_row = [&]<int kAtOnce>(auto copy) {
#pragma unroll kAtOnce
      for (int done = 0; done < 16; done += kRows) {
        const int token = __shfl_sync(kAllLanes, own, done + lane_row);
        const uint64_t place = static_cast<unsigned>(max(token, 0));
        const ptx::SharedAddress to = group + Mma::Streamed::Offset(done + lane_row, LaneByte());
        copy(to, keys_ + place * key_stride, has_key & (token >= 0), token == kBadToken);
        copy(to + kToValues, values_ + place * value_stride, has_value & (token >= 0), false);
      }
    };
    if (p.aligned && !__any_sync(kAllLanes, own == kBadToken)) {
      for_each_row.template operator()<4>([](ptx::SharedAddress to, const char* from, bool valid,
                                             bool) { ptx::CopyOnceAsync(to, from, valid); });
    } else {
      // Bytes of all ones are NaN in every type, and a NaN key reaches only the rows that see it.
      for_each_row.template operator()<1>(
          [](ptx::SharedAddress to, const char* from, bool valid, bool is_bad) {
            CopyByBytes(to, valid ? from : nullptr, is_bad ? 0xff : 0);
          });
    }
  }

  const DecodeParams& params_;
  int head_, stages_left_, tile_, sequence_, next_key_, end_key_;
  const char *keys_, *values_;
};

}  // namespace jax_ops::attention
