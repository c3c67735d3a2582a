// Runs a grid on the CPU: one cluster of blocks at a time, with a fiber for each thread.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <functional>

#include "common/queue.h"

namespace emulator {

inline constexpr int kMostClusterBlocks = 2;

cudaError_t RunGrid(jax_ops::Grid grid, const std::function<void()>& kernel, int cluster_size = 1);

// Blocks, warps and lanes run first to last, or last to first. A race shows in one of the two.
void SetReversed(bool reversed);
// Whether the GPU describes itself as an H100, or as an sm_86.
void SetHopper(bool is_hopper);

// Ends the launch.
[[noreturn]] void Fail(cudaError_t error);

char* SharedMemory();
// Fails the launch unless the bytes lie in the block's dynamic shared memory, naturally aligned.
char* CheckedShared(uint32_t address, int bytes);
// The same for a run of bytes in any block of the cluster.
char* CheckedShared(int rank, uint32_t address, int bytes, int alignment);
int ClusterRank();

// Barrier 0 is that of __syncthreads.
void SyncThreads(int barrier, int threads);
void ArriveAt(int barrier, int threads);
void SyncCluster();
// Other threads run meanwhile. The launch fails if none of them can.
void WaitUntil(const std::function<bool()>& condition);
void Sleep();

// Every lane posts a message, waits for the rest of its warp, and gets all 32.
using Message = std::array<uint32_t, 12>;
const Message* ExchangeInWarp(const Message& message);

// An asynchronous copy lands when it is waited for; until then its destination holds NaN.
void StartCopy(char* destination, const void* source, int bytes, int read);
void CommitCopies();
void WaitForCopies(int pending);
// Hands over the thread's copies in flight. The result lands them.
std::function<void()> TakeCopies();

// Other asynchronous work is put off until it is waited for, too.
using Work = std::function<void()>;
enum class Queue { kProducts, kStores };
void Defer(Queue queue, Work work);
void Commit(Queue queue);
void Finish(Queue queue, int pending);
// For what any thread may wait for, at an mbarrier.
void DeferTo(const void* barrier, Work work);
void FinishAt(const void* barrier);

}  // namespace emulator
