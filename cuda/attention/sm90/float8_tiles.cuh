// Widens the streamed tiles of an 8-bit pool in place.
//
// A row lands in the first half of its panels. A single loading warp could not keep up, so the
// computing warps that come to a tile first share the work, 16 rows at a time.
#pragma once

#include "arch/sm90/ptx.cuh"
#include "attention/float8.cuh"
#include "common/reduce.cuh"

namespace jax_ops::attention {

// A whole warp calls this.
template <typename Mma>
__device__ void WidenGroup(ptx::SharedAddress group) {
  constexpr unsigned kLanes = 8 * Mma::kPanels, kAtOnce = kWarpSize / kLanes, kSteps = 16 / kAtOnce;
  const unsigned lane = ptx::Opaque(LaneIndex());
  const auto at = [&](unsigned step, unsigned lane_bytes) {
    const unsigned row = lane / kLanes, byte = lane % kLanes * lane_bytes, below = step * kAtOnce;
    const unsigned own =
        byte / 128 * Mma::kStreamedPanelBytes + row * 128 + (byte % 128 ^ row * 16);
    return ((group + own) ^ below % 8 * 16) + below * 128;
  };
  uint2 bytes[kSteps];
#pragma unroll
  for (unsigned i = 0; i < kSteps; ++i) bytes[i] = ptx::LoadShared<uint2>(at(i, 8));
  __syncwarp();  // The rows have been read.
#pragma unroll
  for (unsigned i = 0; i < kSteps; ++i)
    ptx::StoreShared(at(i, 16), WidenEight<typename Mma::T>(bytes[i]));
}

// The state of a ring of kSlots. As for arrivals, there are two barriers to a slot.
template <typename Mma, int kSlots>
class Float8Tiles {
 public:
  // The whole block runs this.
  __device__ void Init() {
    if (threadIdx.x < 2 * kSlots) widened_[threadIdx.x].Init(Mma::kGroups * kWarpSize);
  }

  // One thread calls this, before the slot's next tile arrives.
  __device__ void Reset(int slot) { atomicExch(&groups_taken_[slot], 0u); }

  // Each warp that visits the tile calls this, once it has arrived.
  __device__ void Widen(unsigned load, int slot, ptx::SharedAddress tile) {
    ptx::Barrier& widened = widened_[load % (2 * kSlots)];
    // Not atomicAdd, which the compiler would wrap in a vote.
    const auto take = [&] {
      return Uniform(ptx::Opaque(LaneIndex()) ? 0 : atomicInc(&groups_taken_[slot], INT_MAX));
    };
    for (int group = take(); group < Mma::kGroups; group = take()) {
      WidenGroup<Mma>(tile + group * 16 * 128);
      ptx::FenceAsyncProxy();
      widened.Arrive();
    }
    widened.Wait(load / (2 * kSlots));
  }

 private:
  ptx::Barrier widened_[2 * kSlots];
  unsigned groups_taken_[kSlots];
};

}  // namespace jax_ops::attention
