// A head over 256 is cut in halves between the two blocks of a cluster, which take the same tiles.
// Each then has partial scores, and a warp adds those of its twin in the other block.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "attention/window.cuh"

namespace jax_ops::attention {

// One warp's, in shared memory. The whole warp calls all but Init.
struct alignas(16) Exchange {
  Vector<float> inbox[8][kWarpSize];
  ptx::Barrier filled, twin_emptied;

  __device__ void Init() { filled.Init(1), twin_emptied.Init(1); }

  // A turn sends arrays of Scores, four groups in all at most, and then adds the twin's to them.
  // `turn` counts the turns, and kSent the groups that this one has sent already.
  template <int kSent = 0>
  __device__ void Send(int turn, auto&... arrays) {
    const int twin = ptx::ClusterRank() ^ 1;
    if (kSent == 0) AwaitTwin(turn);
    const auto send = [&](ptx::SharedAddress place, float (&piece)[4]) {
      ptx::SendToBlock(place, piece, ptx::InBlock(twin, filled.address()));
    };
    ForEachPiece(ptx::InBlock(twin, PlaceOf(kSent)), send, arrays...);
  }

  // Both warps get the same bits.
  __device__ void AddTwins(int& turn, auto&... arrays) {
    constexpr int kBytes = kWarpSize * (sizeof(arrays) + ...);
    static_assert(kBytes <= sizeof(inbox));
    if (ptx::IsLeader()) filled.ArriveAndExpect(kBytes);
    filled.WaitForCluster(turn++);
    const auto add = [](ptx::SharedAddress place, float (&piece)[4]) {
      const auto other = ptx::LoadShared<Vector<float>>(place);
#pragma unroll
      for (int i = 0; i < 4; ++i) piece[i] += other[i];
    };
    ForEachPiece(PlaceOf(0), add, arrays...);
    (ptx::Pin(arrays), ...);
    __syncwarp();  // Every lane has read the inbox.
    if (ptx::IsLeader()) twin_emptied.ArriveInBlock(ptx::ClusterRank() ^ 1);
  }

  // Also before the warp ends, since its block must outlive the twin's last arrival.
  __device__ void AwaitTwin(int turn) {
    if (turn > 0) twin_emptied.Wait(turn - 1);
  }

 private:
  __device__ ptx::SharedAddress PlaceOf(int group) const {
    return ptx::ToShared(&inbox[2 * group][ptx::Opaque(LaneIndex())]);
  }

  __device__ static void ForEachPiece(ptx::SharedAddress place, auto visit, auto&... arrays) {
    const auto of_array = [&](auto& array) {
#pragma unroll
      for (int i = 0; i < sizeof(array) / 16; ++i, place += 16 * kWarpSize)
        visit(place, array[i / 2][i % 2]);
    };
    (of_array(arrays), ...);
  }
};

}  // namespace jax_ops::attention
