// Tries each of Hopper's PTX wrappers on one tile of small integers, whose products are exact.
// Prints the name of each check that passes.

#include <cstdio>

#include "arch/sm90/launch_cluster.cuh"
#include "attention/sm90/tiles.cuh"

namespace jax_ops::attention {
namespace {

using T = __nv_bfloat16;
constexpr int kSize = 64, kCount = kSize * kSize;
using Mma = WarpgroupMma<Heads<T, kSize>>;

enum Check {
  kRows,
  kHalves,
  kColumns,
  kColumns80,
  kColumns96,
  kTransposed,
  kStaged,
  kAdded,
  kChecks
};

struct Buffers {
  T a[kCount], b[kCount], staged[kCount];
  float results[kChecks][kCount];
  int flag;
  uint64_t received[2];
};

struct Params {
  CUtensorMap a, b, staged;
  Buffers* buffers;
};

struct Memory {
  T a[kCount], b[kCount], staged[kCount];
  float floats[kCount];
  ptx::Barrier filled;
};

__device__ void Save(const Scores (&s)[4], float* result) {
  ForEachSum<4>([&](int g, int j, int i) {
    const int row = WarpIndex() * 16 + LaneIndex() / 4 + i / 2 * 8;
    result[row * kSize + 16 * g + 8 * j + LaneIndex() % 4 * 2 + i % 2] = s[g][j][i];
  });
}

template <int kGroups, typename Start>
__device__ void Multiply(Scores (&s)[kGroups], Start start) {
  ptx::Pin(s), ptx::BeginProducts();
  start();
  ptx::CommitProducts(), ptx::WaitForProducts(), ptx::Pin(s);
}

// Multiplies by a panel and part of the next, and saves the last columns.
template <int kWidth>
__device__ void MultiplyPastAPanel(const Mma::Weights& weights, ptx::SharedAddress panels,
                                   float* result) {
  Mma::Sums<kWidth> sums;
  Multiply(sums.blocks[0], [&] { sums.StartAdd(weights, panels); });
  Save(reinterpret_cast<Scores(&)[4]>(sums.blocks[0][(kWidth - kSize) / 16]), result);
}

__global__ void TileKernel(const __grid_constant__ Params p) {
  Memory& m = *reinterpret_cast<Memory*>(DynamicSharedMemory());
  auto& results = p.buffers->results;
  const ptx::SharedAddress a = ptx::ToShared(m.a), b = ptx::ToShared(m.b);
  if (threadIdx.x == 0) {
    m.filled.Init(1), ptx::FenceAsyncProxy();
    m.filled.ArriveAndExpect(sizeof(m.a) + sizeof(m.b));
    ptx::LoadBox(a, &p.a, {}, m.filled), ptx::LoadBox(b, &p.b, {}, m.filled);
  }
  __syncthreads();
  m.filled.Wait(0);

  Scores s[4] = {};
  Multiply(s, [&] { Mma::StartScores(s, a, b); });
  Save(s, results[kRows]);
  Scores by_halves[4] = {};
  Multiply(by_halves, [&] {
    auto& halves = reinterpret_cast<Scores(&)[2][2]>(by_halves);
    Mma::StartScores(halves[0], a, b), Mma::StartScores(halves[1], a, b + 32 * 128);
  });
  Save(by_halves, results[kHalves]);
  const Mma::Weights weights(s);
  weights.Stage(ptx::ToShared(m.staged));
  Mma::ValueSums sums;
  Multiply(sums.blocks[0], [&] { sums.StartAdd(weights, b); });
  Save(sums.blocks[0], results[kColumns]);
  MultiplyPastAPanel<80>(weights, a, results[kColumns80]);
  MultiplyPastAPanel<96>(weights, a, results[kColumns96]);
  Scores transposed[4] = {};
  Multiply(transposed, [&] {
#pragma unroll
    for (int row = 0; row < kSize; row += 16) {
      ptx::MultiplyTransposed<T, true>(transposed, ptx::PanelDescriptor(a + row * 128, sizeof(m.a)),
                                       ptx::PanelDescriptor(b + row * 128, sizeof(m.b)));
    }
  });
  Save(transposed, results[kTransposed]);
  Save(s, m.floats);
  ptx::FenceAsyncProxy();
  __syncthreads();
  if (threadIdx.x > 0) return;

  // Stores the first product, loads it back, and adds it to itself.
  const ptx::SharedAddress floats = ptx::ToShared(m.floats);
  ptx::StoreBox(ptx::ToShared(m.staged), &p.staged, {});
  ptx::StoreBytes(results[kAdded], floats, sizeof(m.floats));
  ptx::WaitForBoxReads();
  ptx::PublishAfterStores(&p.buffers->flag, 1), ptx::AwaitValueForStores(&p.buffers->flag, 1);
  for (float& value : m.floats) value = 0;
  ptx::FenceAsyncProxy();
  m.filled.ArriveAndExpect(sizeof(m.floats));
  ptx::LoadBytes(floats, results[kAdded], sizeof(m.floats), m.filled);
  m.filled.Wait(1);
  ptx::AddFloats(results[kAdded], floats, sizeof(m.floats));
  ptx::WaitForBoxReads();
}

__global__ void ExchangeKernel(Buffers* buffers) {
  __shared__ ptx::Barrier filled;
  __shared__ uint64_t inbox;
  filled.Init(1);
  ptx::SyncCluster();
  filled.ArriveAndExpect(sizeof(inbox));
  const int other = 1 - ptx::ClusterRank();
  ptx::SendToBlock(ptx::InBlock(other, ptx::ToShared(&inbox)), uint64_t{101} - other,
                   ptx::InBlock(other, filled.address()));
  filled.WaitForCluster(0);
  buffers->received[ptx::ClusterRank()] = inbox;
  ptx::SyncCluster();
}

int Run() {
  static Buffers host;
  for (int i = 0; i < kCount; ++i) host.a[i] = i * i % 7 % 3 - 1, host.b[i] = i * 5 % 11 % 4 - 1;
  Params p;
  cudaMalloc(&p.buffers, sizeof(host));
  cudaMemcpy(p.buffers, &host, sizeof(host), cudaMemcpyHostToDevice);
  const auto describe = [&](CUtensorMap& map, T* data) {
    return DescribePanels(Queue{}, map, data, {kSize, 1, 1, kSize, 1},
                          {128, 128, 128, kCount * sizeof(T)}, {1, 1, kSize, 1});
  };
  if (describe(p.a, p.buffers->a) || describe(p.b, p.buffers->b) ||
      describe(p.staged, p.buffers->staged) ||
      Launch("tile", TileKernel, {1, kWarpgroupSize, sizeof(Memory)}, Queue{}, p) ||
      LaunchInClusters("exchange", ExchangeKernel, {2, 1}, 2, Queue{}, p.buffers) ||
      cudaMemcpy(&host, p.buffers, sizeof(host), cudaMemcpyDeviceToHost))
    return 1;

  const auto report = [&](const char* name, Check check, auto term) {
    for (int i = 0; i < kCount; ++i) {
      float expected = 0;
      for (int k = 0; k < kSize; ++k) expected += term(i / kSize, i % kSize, k);
      if (host.results[check][i] != expected) return;
    }
    std::puts(name);
  };
  const auto at = [](const auto* matrix, int row, int column) {
    return float{matrix[row * kSize + column]};
  };
  const auto by_rows = [&](int m, int n, int k) { return at(host.a, m, k) * at(host.b, n, k); };
  std::copy_n(host.staged, kCount, host.results[kStaged]);
  report("LoadBox MultiplyRows", kRows, by_rows);
  report("MultiplyRows32", kHalves, by_rows);
  report("MultiplyColumns", kColumns,
         [&](int m, int n, int k) { return at(host.results[kRows], m, k) * at(host.b, k, n); });
  const auto from_column = [&](int first) {
    return [&, first](int m, int n, int k) {
      return at(host.results[kRows], m, k) *
             at(first + n < kSize ? host.a : host.b, k, (first + n) % kSize);
    };
  };
  report("MultiplyColumns80", kColumns80, from_column(16));
  report("MultiplyColumns96", kColumns96, from_column(32));
  report("MultiplyTransposed", kTransposed,
         [&](int m, int n, int k) { return at(host.a, k, m) * at(host.b, k, n); });
  report("StoreMatrices StoreBox", kStaged, by_rows);
  report("StoreBytes LoadBytes AddFloats", kAdded,
         [&](int m, int n, int k) { return 2 * by_rows(m, n, k); });
  if (host.received[0] == 101 && host.received[1] == 100) std::puts("SendToBlock");
  return 0;
}

}  // namespace
}  // namespace jax_ops::attention

int main() { return jax_ops::attention::Run(); }
