// Adds to sums in global memory in a fixed order among blocks, without a flag or a fence.
//
// Both would stall a warp that has products to do. Instead, each 16 bytes of sums carry the number
// of additions so far in their lowest bits, and are read and written as one. They start as zeros.
#pragma once

#include "arch/sm80/ptx.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

namespace jax_ops::attention {

// A lane's kCount pieces of four sums. `piece(i)` is the address of each.
template <int kCount>
class StampedSums {
 public:
  // Starts to read them. They have usually had their earlier additions by now.
  __device__ explicit StampedSums(auto piece) { Load(piece); }

  // Waits until they have had `turn` additions, and makes the next. The whole warp calls this.
  __device__ void Add(auto piece, int turn, const float (&terms)[kCount][4]) {
    while (__any_sync(kAllLanes, !HaveHad(turn))) ptx::PauseForAnotherBlock(), Load(piece);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const uint32_t sum = BitCast<uint32_t>(BitCast<float>(words_[i][e]) + terms[i][e]);
        words_[i][e] = (sum & ~kMask) | (Stamp(turn + 1, e) & kMask);
      }
      ptx::StoreAsOne(piece(i), words_[i]);
    }
  }

 private:
  // Four words tell 4,096 turns apart. Fewer blocks than that run, and so wait, at once.
  static constexpr uint32_t kBits = 3, kMask = (1 << kBits) - 1;

  // Every word's bits go through all their values, so that their errors cancel.
  __device__ static uint32_t Stamp(uint32_t turn, int word) {
    return word ? turn ^ turn >> kBits * word : turn;
  }

  __device__ void Load(auto piece) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) ptx::LoadAsOne(words_[i], piece(i));
  }

  __device__ bool HaveHad(int turn) const {
    uint32_t differences = 0;
#pragma unroll
    for (const auto& words : words_) {
#pragma unroll
      for (int e = 0; e < 4; ++e) differences |= words[e] ^ Stamp(turn, e);
    }
    return !(differences & kMask);
  }

  uint32_t words_[kCount][4];
};

}  // namespace jax_ops::attention
