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

  // Starts to copy the next stage, if there is one. The whole block calls this.
  __device__ void Load(char* stage) {
    if (stages_left_ == 0) return;
    constexpr StageLayout kLayout(Mma::kDataBytes);
    const Key key = Locate(next_key_ + LaneIndex() % kKeys);
    if (threadIdx.x < kKeys) reinterpret_cast<int32_t*>(stage + kLayout.ids)[threadIdx.x] = key.id;
    if (params_.problem.aligned && !__any_sync(kAllLanes, key.token == kBadToken)) {
      Copy(stage, key, [](ptx::SharedAddress to, const char* from, bool valid, bool) {
        ptx::CopyOnceAsync(to, from, valid);
      });
    } else {
      // Bytes of all ones are NaN in every type, and a NaN key reaches only the rows that see it.
      Copy(stage, key, [](ptx::SharedAddress to, const char* from, bool valid, bool is_bad) {
        CopyByBytes(to, valid ? from : nullptr, is_bad ? 0xff : 0);
      });
    }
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

  // Calls `copy(destination, source, valid, is_bad_key)` for this thread's pieces of 16 bytes.
  template <typename CopyPiece>
  __device__ __forceinline__ void Copy(char* stage, const Key& key, CopyPiece copy) const {
    constexpr StageLayout kLayout(Mma::kDataBytes);
    // A warp may be alone, so it takes several rows at once to overlap their latencies.
    constexpr int kRows = kWarpSize / kLanes, kAtOnce = 4;
    const HeadArray &keys = params_.problem.key, &values = params_.problem.value;
    const unsigned key_stride = keys.token_bytes, value_stride = values.token_bytes;
    const bool has_key = LaneByte() < keys.row_bytes, has_value = LaneByte() < values.row_bytes;
#pragma unroll 1
    for (int first = Uniform(WarpIndex()) * kAtOnce * kRows; first < kKeys;
         first += blockDim.x / kLanes * kAtOnce) {
      const int row = first + LaneIndex() / kLanes;
      int tokens[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        tokens[i] = __shfl_sync(kAllLanes, key.token, row + i * kRows);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint64_t place = static_cast<unsigned>(max(tokens[i], 0));
        const ptx::SharedAddress to =
            ptx::ToShared(stage) + Mma::Streamed::Offset(row + i * kRows, LaneByte());
        copy(to, keys_ + place * key_stride, has_key & (tokens[i] >= 0), tokens[i] == kBadToken);
        copy(to + kLayout.values, values_ + place * value_stride, has_value & (tokens[i] >= 0),
             false);
      }
    }
  }

  const DecodeParams& params_;
  int head_, stages_left_, tile_, sequence_, next_key_, end_key_;
  const char *keys_, *values_;
};

}  // namespace jax_ops::attention
