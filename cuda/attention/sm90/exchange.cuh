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

  // Of arrays of Scores, four groups in all at most. Both warps get the same bits. `turn` counts
  // the calls.
  __device__ void AddTwins(int& turn, auto&... arrays) {
    constexpr int kBytes = kWarpSize * (sizeof(arrays) + ...);
    static_assert(kBytes <= sizeof(inbox));
    const int twin = ptx::ClusterRank() ^ 1;
    const ptx::SharedAddress first = ptx::ToShared(&inbox[0][ptx::Opaque(LaneIndex())]);
    const auto for_each_piece = [&](ptx::SharedAddress place, auto visit) {
      const auto of_array = [&](auto& array) {
#pragma unroll
        for (int i = 0; i < sizeof(array) / 16; ++i, place += 16 * kWarpSize)
          visit(place, array[i / 2][i % 2]);
      };
      (of_array(arrays), ...);
    };
    AwaitTwin(turn);
    for_each_piece(ptx::InBlock(twin, first), [&](ptx::SharedAddress place, float (&piece)[4]) {
      ptx::SendToBlock(place, piece, ptx::InBlock(twin, filled.address()));
    });
    if (ptx::IsLeader()) filled.ArriveAndExpect(kBytes);
    filled.WaitForCluster(turn++);
    for_each_piece(first, [](ptx::SharedAddress place, float (&piece)[4]) {
      const auto other = ptx::LoadShared<Vector<float>>(place);
#pragma unroll
      for (int i = 0; i < 4; ++i) piece[i] += other[i];
    });
    (ptx::Pin(arrays), ...);
    __syncwarp();  // Every lane has read the inbox.
    if (ptx::IsLeader()) twin_emptied.ArriveInBlock(twin);
  }

  // Also before the warp ends, since its block must outlive the twin's last arrival.
  __device__ void AwaitTwin(int turn) {
    if (turn > 0) twin_emptied.Wait(turn - 1);
  }
};

}  // namespace jax_ops::attention
