// Passes a tile's scores from warp to warp, through inboxes in shared memory.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "attention/window.cuh"

namespace jax_ops::attention {

struct alignas(16) Inbox {
  Vector<float> pieces[8][kWarpSize];
  ptx::Barrier filled, emptied;

  __device__ void Init(int arrivals) { filled.Init(arrivals), emptied.Init(arrivals); }

  // This lane's.
  __device__ ptx::SharedAddress FirstPiece() const {
    return ptx::ToShared(&pieces[0][ptx::Opaque(LaneIndex())]);
  }
};

// A head over 256 is cut in halves between the two blocks of a cluster, which take the same tiles.
// Each then has partial scores, and a warp completes them with its twin in the other block. An
// inbox's `emptied` speaks of the twin's inbox.
//
// In each turn, both warps send the same kinds of arrays, and then receive the other's. The whole
// warp calls each function.
class Exchange {
 public:
  __device__ Exchange(Inbox& inbox, int& turn) : inbox_(inbox), turn_(turn) {}

  // kSent is the bytes that a lane has sent in this turn already.
  template <int kSent = 0>
  __device__ void Send(const auto& array) const {
    const int twin = ptx::ClusterRank() ^ 1;
    if (kSent == 0) AwaitTwin();
    const ptx::SharedAddress first = ptx::InBlock(twin, inbox_.FirstPiece()) + kWarpSize * kSent;
#pragma unroll
    for (int byte = 0; byte < sizeof(array); byte += 16) {
      float piece[4];
      memcpy(piece, reinterpret_cast<const char*>(&array) + byte, 16);
      ptx::SendToBlock(first + kWarpSize * byte, piece,
                       ptx::InBlock(twin, inbox_.filled.address()));
    }
  }

  // Ends the turn. Where both warps add the same arrays, they get the same bits.
  __device__ void AddReceived(auto&... arrays) const {
    ptx::SharedAddress place = Await<(sizeof(arrays) + ...)>();
    const auto add = [&]<int kGroups>(Scores(&s)[kGroups]) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i, place += 16 * kWarpSize) {
        const auto piece = ptx::LoadShared<Vector<float>>(place);
#pragma unroll
        for (int e = 0; e < 4; ++e) s[i / 2][i % 2][e] += piece[e];
      }
      ptx::Pin(s);
    };
    (add(arrays), ...);
    Release();
  }

  // Also ends the turn.
  template <int kCount>
  __device__ void Receive(uint32_t (&fragments)[kCount][4]) const {
    const ptx::SharedAddress first = Await<sizeof(fragments)>();
#pragma unroll
    for (int g = 0; g < kCount; ++g) {
      const auto piece = ptx::LoadShared<Vector<uint32_t>>(first + g * 16 * kWarpSize);
#pragma unroll
      for (int e = 0; e < 4; ++e) fragments[g][e] = ptx::Opaque(piece.words[e]);
    }
    Release();
  }

  // Also before the warp ends, since its block must outlive the twin's last arrival. A new barrier
  // counts phase -1 as ended. With a branch for that, ptxas would take the warp for divergent.
  __device__ void AwaitTwin() const { inbox_.emptied.WaitForCluster(turn_ - 1); }

 private:
  template <int kLaneBytes>
  __device__ ptx::SharedAddress Await() const {
    static_assert(kWarpSize * kLaneBytes <= sizeof(Inbox::pieces));
    if (ptx::IsLeader()) inbox_.filled.ArriveAndExpect(kWarpSize * kLaneBytes);
    inbox_.filled.WaitForCluster(turn_++);
    return inbox_.FirstPiece();
  }

  __device__ void Release() const {
    __syncwarp();  // Every lane has read the inbox.
    if (ptx::IsLeader()) inbox_.emptied.ReleaseToBlock(ptx::ClusterRank() ^ 1);
  }

  Inbox& inbox_;
  int& turn_;
};

// From a warp to its partner in the same block. Turns alternate between two inboxes, so that the
// first can run a tile ahead. The whole warp calls each function.
class Handover {
 public:
  __device__ Handover(Inbox* two, int& turn) : inbox_(two[turn & 1]), lap_(turn++ >> 1) {}

  // Each gives the lane's first piece. The first may be called again.
  __device__ ptx::SharedAddress AwaitEmpty() const {
    inbox_.emptied.Wait(lap_ - 1);
    return inbox_.FirstPiece();
  }
  __device__ ptx::SharedAddress AwaitFull() const {
    inbox_.filled.Wait(lap_);
    return inbox_.FirstPiece();
  }

  __device__ void Fill() const { inbox_.filled.Arrive(); }
  __device__ void Empty() const { inbox_.emptied.Arrive(); }

 private:
  Inbox& inbox_;
  int lap_;
};

}  // namespace jax_ops::attention
