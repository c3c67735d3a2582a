#include "scheduler.h"

#include <ucontext.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <memory>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 * 1024;
constexpr size_t kHopperSharedBytes = 227 * 1024;
constexpr int kPoison = 0xff;  // NaN in every floating-point type.
constexpr int kBarriers = 16, kClusterBarrier = kBarriers;
// A warp that ends each of so many rounds asleep, while no other moves, will never wake.
constexpr int kMostIdleRounds = 1000;

enum class State { kReady, kAtWarpBarrier, kAtBarrier, kWaiting, kAsleep, kDone };

struct Copy {
  char* destination;
  const void* source;
  int bytes, read;

  void operator()() const {
    std::memset(destination, 0, bytes);
    if (read > 0) std::memcpy(destination, source, read);
  }
};

// Committed groups of operations, and last the one that is still open.
template <typename Operation>
struct Groups : std::deque<std::vector<Operation>> {
  void Reset() { this->resize(1), this->front().clear(); }

  void Finish(int pending) {
    for (; std::ssize(*this) - 1 > pending; this->pop_front()) {
      for (const Operation& operation : this->front()) operation();
    }
  }
};

using Context = void* [5];  // Of __builtin_setjmp, which is several times as fast as libc's.

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  State state;
  int barrier, barrier_threads;
  const std::function<bool()>* condition;
  unsigned exchanges;
  Groups<Copy> copies;
  Groups<Work> queues[2];
};

struct Block {
  std::vector<std::unique_ptr<Fiber>> fibers;  // Kept from launch to launch.
  unsigned index;
  int passed[kBarriers + 1];  // Threads that have arrived at each barrier, and gone on.
  // Two sets, since a lane may post its next message while others still read the last.
  Message messages[2][1024];
  alignas(1024) char shared[kHopperSharedBytes];

  auto Threads() { return std::span(fibers).first(blockDim.x); }
};

struct Cluster {
  Context scheduler;
  Block all_blocks[kMostClusterBlocks];
  std::span<Block> blocks;
  const std::function<void()>* kernel;
  size_t shared_bytes;
  std::unordered_map<const void*, std::vector<Work>> at_barriers;
  cudaError_t error;
};

std::atomic<bool> reversed = false, is_hopper = false;
thread_local Cluster* cluster;
thread_local Block* block;
thread_local Fiber* running;

// The jump must not be in the function that it returns to, and callers must not count on any
// register that these two seem to leave alone.
[[gnu::noinline, gnu::noipa]] void JumpTo(Context& context) { __builtin_longjmp(context, 1); }

[[gnu::noinline, gnu::noipa]] void Switch(Context& from, Context& to) {
  if (!__builtin_setjmp(from)) JumpTo(to);
}

void Suspend(State state) {
  running->state = state;
  Switch(running->context, cluster->scheduler);
}

void FiberMain() {
  for (;;) {
    Suspend(State::kDone);
    (*cluster->kernel)();
  }
}

// ucontext makes the stack; after that Switch does without ucontext's system calls.
void AddFiber(Block& to) {
  running = to.fibers.emplace_back(new Fiber).get();
  ucontext_t context;
  getcontext(&context);
  // Staggered, or the tops of all the stacks would compete for the same few cache sets.
  const size_t stagger = to.fibers.size() % 32 * 832;
  context.uc_stack = {.ss_sp = running->stack.get(), .ss_size = kStackBytes - stagger};
  makecontext(&context, FiberMain, 0);
  if (!__builtin_setjmp(cluster->scheduler)) setcontext(&context);
}

int64_t InOrder(int64_t index, int64_t count) { return reversed ? count - 1 - index : index; }

// A warp runs as far ahead of the others as it can, which is what exposes a missing barrier.
// Returns whether it got anywhere.
bool RunWarp(int warp) {
  const int first = warp * 32 + InOrder(0, 32), step = reversed ? -1 : 1;
  bool has_moved = false;
  for (State due = State::kAsleep;;) {
    int resumed = 0, at_warp_barrier = 0, asleep = 0;
    for (int i = 0, thread = first; i < 32 && !cluster->error; ++i, thread += step) {
      Fiber& fiber = *block->fibers[thread];
      if (fiber.state == due || fiber.state == State::kReady ||
          (fiber.state == State::kWaiting && (*fiber.condition)())) {
        running = &fiber, threadIdx.x = thread, ++resumed;
        Switch(cluster->scheduler, fiber.context);
      }
      at_warp_barrier += fiber.state == State::kAtWarpBarrier;
      asleep += fiber.state == State::kAsleep;
    }
    if (!resumed) return has_moved && !asleep;
    has_moved = true;
    due = at_warp_barrier == 32 ? State::kAtWarpBarrier : State::kReady;
  }
}

// Opens those of the barriers from `first` to `last` at which all their threads have arrived.
bool OpenBarriers(std::span<Block> blocks, int first, int last) {
  const auto for_each_waiting = [&](auto visit) {
    for (Block& each : blocks) {
      for (const auto& fiber : each.Threads()) {
        if (fiber->state == State::kAtBarrier && first <= fiber->barrier && fiber->barrier <= last)
          visit(*fiber);
      }
    }
  };
  int arrived[kBarriers + 1] = {};
  bool any = false;
  int* const passed = blocks.front().passed;
  std::copy(passed + first, passed + last + 1, arrived + first);
  for_each_waiting([&](Fiber& fiber) { ++arrived[fiber.barrier]; });
  for_each_waiting([&](Fiber& fiber) {
    if (arrived[fiber.barrier] != fiber.barrier_threads) return;
    fiber.state = State::kReady, passed[fiber.barrier] = 0, any = true;
  });
  return any;
}

bool IsDone(Block& of) {
  return std::ranges::all_of(of.Threads(), [](auto& x) { return x->state == State::kDone; });
}

void RunCluster(int64_t first_block) {
  cluster->at_barriers.clear();
  for (Block& each : cluster->blocks) {
    each.index = first_block++;
    std::ranges::fill(each.passed, 0);
    std::memset(each.shared, kPoison, cluster->shared_bytes);
    for (const auto& fiber : each.Threads()) {
      fiber->state = State::kReady, fiber->exchanges = 0;
      fiber->copies.Reset();
      for (auto& queue : fiber->queues) queue.Reset();
    }
  }
  const int blocks = cluster->blocks.size(), warps = blockDim.x / 32;
  for (int idle = 0; !cluster->error && !std::ranges::all_of(cluster->blocks, IsDone);) {
    bool has_moved = false;
    for (int rank = 0; rank < blocks; ++rank) {
      block = &cluster->blocks[InOrder(rank, blocks)], blockIdx.x = block->index;
      for (int i = 0; i < warps; ++i) has_moved |= RunWarp(InOrder(i, warps));
      has_moved |= OpenBarriers({block, 1}, 0, kBarriers - 1);
    }
    if (!has_moved) has_moved = OpenBarriers(cluster->blocks, kClusterBarrier, kClusterBarrier);
    idle = has_moved ? 0 : idle + 1;
    if (idle > kMostIdleRounds && !cluster->error) cluster->error = emulatorErrorDeadlock;
  }
}

size_t MostSharedBytes() { return is_hopper ? kHopperSharedBytes : jax_ops::kPortableSharedBytes; }

}  // namespace

cudaError_t RunGrid(jax_ops::Grid grid, const std::function<void()>& kernel, int cluster_size) {
  if (grid.blocks < 1 || grid.threads < 32 || grid.threads > 1024 || grid.threads % 32 ||
      grid.shared_bytes > MostSharedBytes() || cluster_size > kMostClusterBlocks ||
      grid.blocks % cluster_size) {
    return cudaErrorInvalidConfiguration;
  }
  thread_local const auto owned = std::make_unique<Cluster>();
  cluster = owned.get();
  cluster->blocks = std::span(cluster->all_blocks, cluster_size);
  for (Block& each : cluster->blocks) {
    while (std::ssize(each.fibers) < grid.threads) AddFiber(each);
  }
  cluster->kernel = &kernel;
  cluster->shared_bytes = grid.shared_bytes;
  cluster->error = cudaSuccess;
  gridDim.x = grid.blocks;
  blockDim.x = grid.threads;
  const int64_t clusters = grid.blocks / cluster_size;
  for (int64_t i = 0; i < clusters && !cluster->error; ++i)
    RunCluster(InOrder(i, clusters) * cluster_size);
  for (Block& each : cluster->blocks) {
    if (cluster->error) each.fibers.clear();  // They stopped in the middle of the kernel.
  }
  return cluster->error;
}

void SetReversed(bool value) { reversed = value; }
void SetHopper(bool value) { is_hopper = value; }

void Fail(cudaError_t error) {
  cluster->error = error;
  for (;;) Suspend(State::kDone);
}

char* SharedMemory() { return block->shared; }

char* CheckedShared(uint32_t address, int bytes) {
  if (address % bytes || size_t{address} + bytes > cluster->shared_bytes)
    Fail(cudaErrorIllegalAddress);
  return block->shared + address;
}

char* CheckedShared(int rank, uint32_t address, int bytes, int alignment) {
  // The memory of a block that has ended may be another's.
  if (address % alignment || size_t{address} + bytes > cluster->shared_bytes ||
      rank >= std::ssize(cluster->blocks) ||
      (rank != ClusterRank() && IsDone(cluster->blocks[rank])))
    Fail(cudaErrorIllegalAddress);
  return cluster->blocks[rank].shared + address;
}

int ClusterRank() { return block - cluster->blocks.data(); }

void SyncThreads(int barrier, int threads) {
  running->barrier = barrier, running->barrier_threads = threads;
  Suspend(State::kAtBarrier);
}

void ArriveAt(int barrier, int) { ++block->passed[barrier]; }

void SyncCluster() { SyncThreads(kClusterBarrier, cluster->blocks.size() * blockDim.x); }

void WaitUntil(const std::function<bool()>& condition) {
  running->condition = &condition;
  if (!condition()) Suspend(State::kWaiting);
}

void Sleep() { Suspend(State::kAsleep); }

const Message* ExchangeInWarp(const Message& message) {
  Message* messages = block->messages[running->exchanges++ % 2];
  messages[threadIdx.x] = message;
  Suspend(State::kAtWarpBarrier);
  return messages + threadIdx.x / 32 * 32;
}

void StartCopy(char* destination, const void* source, int bytes, int read) {
  if (read > 0 && reinterpret_cast<uintptr_t>(source) % bytes) Fail(cudaErrorIllegalAddress);
  std::memset(destination, kPoison, bytes);
  running->copies.back().push_back({destination, source, bytes, read});
}

void CommitCopies() { running->copies.emplace_back(); }
void WaitForCopies(int pending) { running->copies.Finish(pending); }

std::function<void()> TakeCopies() {
  CommitCopies();
  Groups<Copy> taken = running->copies;
  running->copies.Reset();
  return [taken]() mutable { taken.Finish(0); };
}

void Defer(Queue queue, Work work) {
  running->queues[static_cast<int>(queue)].back().push_back(std::move(work));
}
void Commit(Queue queue) { running->queues[static_cast<int>(queue)].emplace_back(); }
void Finish(Queue queue, int pending) { running->queues[static_cast<int>(queue)].Finish(pending); }

void DeferTo(const void* barrier, Work work) {
  cluster->at_barriers[barrier].push_back(std::move(work));
}

void FinishAt(const void* barrier) {
  if (const auto node = cluster->at_barriers.extract(barrier)) {
    for (const Work& work : node.mapped()) work();
  }
}

}  // namespace emulator

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  // So few multiprocessors that blocks loop over several tiles even in small tests.
  const bool is_hopper = emulator::is_hopper;
  const int answers[] = {is_hopper ? 9 : 8, is_hopper ? 0 : 6, 3,
                         static_cast<int>(emulator::MostSharedBytes())};
  return *value = answers[attribute], cudaSuccess;
}
