// Hopper's instructions. Only the hopper_*.cu files, which are built for sm_90a alone, include
// this.
#pragma once

#include "ptx/sm80.cuh"

namespace jax_ops::ptx {

__device__ inline int ClusterRank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The two halves of a barrier for every thread of the cluster. With kPublishes, the thread's
// earlier writes are visible to those who wait.
template <bool kPublishes>
__device__ inline void ArriveAtCluster() {
  if constexpr (kPublishes) {
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
}

__device__ inline void WaitForCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
template <typename T>
__device__ T* InClusterBlock(T* shared, int rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}

// A barrier, numbered 1 to 15, for `threads` threads of the block.
__device__ inline void SyncThreads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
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

  __device__ void ArriveAndExpect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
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

  __device__ SharedAddress address() const { return ToShared(&state_); }

 private:
  uint64_t state_;
};

// Lets the copy engine and the tensor cores see this thread's writes to shared memory.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The corner of a box in a five-axis tensor map, fastest axis first.
using Corner = int[5];

__device__ inline void LoadBox(SharedAddress destination, const void* map, const Corner& at,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address())
      : "memory");
}

__device__ inline void PrefetchBox(const void* map, const Corner& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

__device__ inline void StoreBox(SharedAddress source, const void* map, const Corner& at) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::
          "r"(source),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Waits until this thread's StoreBox calls have read their shared memory.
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
