// Hopper's instructions. Only for the sm90/ folders, which are built for sm_90a alone.
#pragma once

#include "arch/sm80/ptx.cuh"

namespace jax_ops::ptx {

__device__ inline int ClusterRank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of block `rank` of the cluster.
__device__ inline SharedAddress InBlock(int rank, SharedAddress address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline char* InBlock(int rank, char* shared) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

// A barrier for every thread of the cluster.
__device__ inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same, but it orders no access, and so does not wait for writes to global memory.
__device__ inline void MeetCluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// The same pointer to shared memory, held in a register. Otherwise each use reads a slow special
// register for the block's place in its cluster. The whole warp calls this.
__device__ inline char* Pinned(char* shared) {
  return static_cast<char*>(
      __cvta_shared_to_generic(__shfl_sync(0xffffffffu, ToShared(shared), 0)));
}

// True in one lane, always the same. The compiler then knows that it need not loop over lanes to
// issue an instruction that takes uniform registers.
__device__ inline bool IsLeader() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// A warpgroup gives up registers, or takes those that others gave up.
template <int kRegisters>
__device__ inline void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An mbarrier, in shared memory. A phase ends when its arrivals and its expected bytes are all in.
class Barrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void Arrive(int count) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  // At the same barrier in block `rank` of the cluster. It can overtake this thread's loads from
  // shared memory, so it only suits what the tensor cores have read.
  __device__ void ArriveInBlock(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(rank, address()))
                 : "memory");
  }

  // The same, after those loads. The other block must WaitForCluster.
  __device__ void ReleaseToBlock(int rank) {
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;\n"
        "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(
            InBlock(rank, address()))
        : "memory");
  }

  __device__ void ArriveAndExpect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void Expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's CopyAsync calls have landed.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of phase number `phase`, which must be the current one or the last.
  __device__ void Wait(int phase) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

  // The same, for a phase that another block completes. Wait's own scope, the block, would not
  // order this thread after that one.
  __device__ void WaitForCluster(int phase) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

  __device__ SharedAddress address() const { return ToShared(&state_); }

 private:
  uint64_t state_;
};

// Writes to another block's shared memory, and counts the bytes on its barrier: both are InBlock.
// Unlike a cluster barrier, this does not wait for the thread's earlier writes to global memory.
__device__ inline void SendToBlock(SharedAddress destination, uint64_t value,
                                   SharedAddress barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
          destination),
      "l"(value), "r"(barrier)
      : "memory");
}

__device__ inline void SendToBlock(SharedAddress destination, const float (&values)[4],
                                   SharedAddress barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(destination),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

// Lets TMA and the tensor cores see this thread's writes to shared memory.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The corner of a box in a five-axis tensor map, fastest axis first.
using Corner = int[5];

__device__ inline void PrefetchMap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

__device__ inline void LoadBox(SharedAddress destination, const void* map, const Corner& at,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address())
      : "memory");
}

// To the same place, and the same barrier, in each of the cluster's kBlocks.
template <int kBlocks>
__device__ inline void LoadBoxToCluster(SharedAddress destination, const void* map,
                                        const Corner& at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address()),
      "h"(static_cast<uint16_t>((1 << kBlocks) - 1))
      : "memory");
}

__device__ inline void StoreBox(SharedAddress source, const void* map, const Corner& at) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::
          "r"(source),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// The same for plain runs of bytes, aligned to 16.
__device__ inline void LoadBytes(SharedAddress destination, const void* source, int bytes,
                                 Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

__device__ inline void StoreBytes(void* destination, SharedAddress source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

__device__ inline void AddFloats(float* destination, SharedAddress source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(source), "r"(bytes)
               : "memory");
}

// Sets `flag` once the stores that WaitForBoxReads has waited for are complete.
__device__ inline void PublishAfterStores(int* flag, int value) {
  asm volatile(
      "cp.async.bulk.wait_group 0;\nfence.proxy.async.global;\nst.release.gpu.global.b32 [%0], "
      "%1;" ::"l"(flag),
      "r"(value)
      : "memory");
}

// Waits for another block's PublishAfterStores. This thread's later stores follow that block's.
__device__ inline void AwaitValueForStores(const int* flag, int value) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  } while (seen != value);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Waits until this thread's stores by TMA have read their shared memory.
__device__ inline void WaitForBoxReads() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The reverse of LoadMatrices.
__device__ inline void StoreMatrices(SharedAddress row, const uint32_t (&fragments)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
               : "memory");
}

}  // namespace jax_ops::ptx
