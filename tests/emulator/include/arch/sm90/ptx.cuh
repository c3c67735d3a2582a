// Stands in for cuda/arch/sm90/ptx.cuh. It has no proxies or scopes, so it misses a missing fence.
#pragma once

#include "arch/sm80/ptx.cuh"

namespace jax_ops::ptx {

using emulator::ClusterRank;
using emulator::SyncCluster;
inline void MeetCluster() { SyncCluster(); }

inline SharedAddress InBlock(int rank, SharedAddress address) { return address | rank << 24; }
inline char* InBlock(int rank, char* shared) {
  return emulator::CheckedShared(rank, ToShared(shared), 1, 1);
}

template <typename V>
V& InCluster(SharedAddress address) {
  return *reinterpret_cast<V*>(
      emulator::CheckedShared(address >> 24, address & 0xffffff, sizeof(V), sizeof(V)));
}

inline char* Pinned(char* shared) { return __syncwarp(), shared; }
inline bool IsLeader() { return __syncwarp(), threadIdx.x % 32 == 0; }

template <int kRegisters>
void ShrinkRegisters() {}
template <int kRegisters>
void GrowRegisters() {}

class Barrier {
 public:
  void Init(int arrivals) { arrivals_ = pending_ = arrivals, bytes_ = phase_ = 0; }

  void Arrive(int count = 1) {
    // The next phase's arrivals may come only after what this one still waits for.
    if (pending_ < count) emulator::FinishAt(this);
    if (count < 1 || pending_ < count) emulator::Fail(cudaErrorInvalidValue);
    Count(count, 0);
  }
  void ArriveInBlock(int rank) { InCluster<Barrier>(InBlock(rank, address())).Arrive(); }
  void ReleaseToBlock(int rank) { ArriveInBlock(rank); }
  void Expect(int bytes) { bytes_ += bytes; }
  void ArriveAndExpect(int bytes) { Expect(bytes), Arrive(); }

  void ArriveAfterCopies() {
    emulator::DeferTo(this, [this, land = emulator::TakeCopies()] { land(), Count(1, 0); });
  }

  // `land` writes so many bytes, once a thread waits here.
  void Receive(int bytes, emulator::Work land) {
    emulator::DeferTo(this, [=, this] { land(), Count(0, bytes); });
  }

  void Wait(int phase) {
    emulator::WaitUntil([=, this] {
      if (phase_ == (phase & 1)) emulator::FinishAt(this);
      return phase_ != (phase & 1);
    });
  }
  void WaitForCluster(int phase) { Wait(phase); }

  SharedAddress address() const { return ToShared(this); }

 private:
  void Count(int arrivals, int bytes) {
    pending_ -= arrivals, bytes_ -= bytes;
    if (pending_ == 0 && bytes_ == 0) pending_ = arrivals_, phase_ ^= 1;
  }

  int64_t arrivals_ : 20, pending_ : 20, bytes_ : 22, phase_ : 2;
};

template <typename V>
void SendToBlock(SharedAddress destination, const V& value, SharedAddress barrier) {
  using Bytes = std::array<char, sizeof(V)>;
  Bytes& to = InCluster<Bytes>(destination);
  to.fill(-1);
  InCluster<Barrier>(barrier).Receive(sizeof(V),
                                      [&to, bytes = std::bit_cast<Bytes>(value)] { to = bytes; });
}

inline void FenceAsyncProxy() {}

// Where the 128-byte swizzle puts a byte.
inline SharedAddress Swizzled(SharedAddress address) { return address ^ (address >> 7 & 7) << 4; }

using Corner = int[5];

inline void PrefetchMap(const void*) {}
void LoadBoxToBlock(int rank, SharedAddress destination, const void* map, const Corner& at,
                    Barrier& barrier);

inline void LoadBox(SharedAddress destination, const void* map, const Corner& at,
                    Barrier& barrier) {
  LoadBoxToBlock(ClusterRank(), destination, map, at, barrier);
}

template <int kBlocks>
void LoadBoxToCluster(SharedAddress destination, const void* map, const Corner& at,
                      Barrier& barrier) {
  for (int rank = 0; rank < kBlocks; ++rank) LoadBoxToBlock(rank, destination, map, at, barrier);
}

void StoreBox(SharedAddress source, const void* map, const Corner& at);
void LoadBytes(SharedAddress destination, const void* source, int bytes, Barrier& barrier);
void StoreBytes(void* destination, SharedAddress source, int bytes);
void AddFloats(float* destination, SharedAddress source, int bytes);

inline void PublishAfterStores(int* flag, int value) {
  emulator::Finish(emulator::Queue::kStores, 0);
  *flag = value;
}

inline void AwaitValueForStores(const int* flag, int value) {
  if (*flag != value) PauseForAnotherBlock();
}

inline void WaitForBoxReads() {
  emulator::Commit(emulator::Queue::kStores);
  emulator::Finish(emulator::Queue::kStores, 0);
}

inline void StoreMatrices(SharedAddress row, const uint32_t (&fragments)[4]) {
  const emulator::Message* lanes = emulator::ExchangeInWarp({row});
  const int lane = threadIdx.x % 32;
  emulator::CheckedShared(row, 16);
  for (int i = 0; i < 4; ++i) StoreShared(lanes[8 * i + lane / 4][0] + lane % 4 * 4, fragments[i]);
}

}  // namespace jax_ops::ptx
