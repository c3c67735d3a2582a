// The decode kernel with a cluster for each tile, where tiles are too few to fill the GPU. Its
// blocks read each other's pieces in shared memory, which is sooner done than a second kernel.

#include "arch/sm90/launch_cluster.cuh"
#include "arch/sm90/ptx.cuh"
#include "attention/kernels.h"
#include "attention/sm80/decode_kernel.cuh"

namespace jax_ops::attention {
namespace {

struct Cluster {
  __device__ static int Rank() { return ptx::ClusterRank(); }
  __device__ static char* MemoryOf(int rank) { return ptx::InBlock(rank, DynamicSharedMemory()); }
  __device__ static void Sync() { ptx::SyncCluster(); }
  // A block's memory must outlast the others' reads, whose values they have used by then.
  __device__ static void Leave() { ptx::MeetCluster(); }
};

}  // namespace

cudaError_t LaunchHopperDecode(const DecodeArgs& args, const Queue& queue) {
  const DecodeParams params(args, queue.device);
  return DispatchDecode(args, params.tiling, [&]<typename Mma>() {
    if constexpr (Mma::kDataBytes != 2 * Mma::kWidth) {
      return cudaErrorInvalidValue;
    } else {
      return LaunchInClusters("sm90/decode", DecodeKernel<Mma, Cluster>, params.grid(),
                              1 << params.blocks_log2, queue, params);
    }
  });
}

}  // namespace jax_ops::attention
