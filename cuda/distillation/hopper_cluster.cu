// Distillation with one read of each operand, however many passes (row.cuh) the row needs.
//
// A cluster of up to 16 blocks owns a row, and each block keeps its part in shared memory. The
// blocks exchange their moments through distributed shared memory. A thread reads back only the
// cells that it filled, so as the last pass frees a cell the thread refills it from the cluster's
// next row: loads stay in flight through all of the arithmetic, with no barrier to protect them.

#include "common/launch_cluster.cuh"
#include "distillation/row.cuh"
#include "ptx/sm90.cuh"

namespace jax_ops::distillation {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kMaxClusterSize = 16;
// Three blocks of this size share a multiprocessor, and hide each other's exchanges.
constexpr int kPreferredBytes = 72 * 1024;
constexpr int kMaxBytes = 108 * 1024;  // Two blocks.
constexpr int kMinBytes = 16 * 1024;   // Shorter rows stay in the caches anyway.
constexpr int kCopyGroups = 4;         // The first pass starts when a quarter has landed.

struct Params {
  Problem problem;
  int cluster_size, part_size;
  int group_size;  // Elements in a copy group.
};

// Combines one record from each block of the cluster, in every thread.
template <typename Record, typename S>
__device__ Record MergeCluster(Record record, const Rebase<S>& rebase, int size) {
  constexpr int kFields = sizeof(Record) / sizeof(S);
  __shared__ S inbox[kMaxClusterSize][kFields];
  record = MergeBlock<kWarps>(record, rebase);
  if (size == 1) return record;
  ptx::WaitForCluster();  // Every block has started, and has read its inbox from the last exchange.
  if (static_cast<int>(threadIdx.x) < size) {
    *ptx::InClusterBlock(reinterpret_cast<Record*>(inbox[ptx::ClusterRank()]), threadIdx.x) =
        record;
  }
  ptx::ArriveAtCluster</*kPublishes=*/true>();
  ptx::WaitForCluster();  // Every block's record is in every inbox.
  const int sender = LaneIndex() % kMaxClusterSize;
  record = MergeLanes(sender < size ? *reinterpret_cast<const Record*>(inbox[sender]) : Record{},
                      rebase, kMaxClusterSize);
  ptx::ArriveAtCluster</*kPublishes=*/false>();
  return record;
}

template <typename T, int N>
__device__ void StartCopy(T* cell, const T* source) {
#pragma unroll
  for (int i = 0; i < N; i += kVectorSize<T>)
    ptx::CopyAsync<16>(ptx::ToShared(cell + i), source + i);
}

template <typename A, typename B>
__global__ void __launch_bounds__(kThreads, sizeof(A) == 8           ? 1
                                            : sizeof(A) == sizeof(B) ? 3
                                                                     : 2)
    ClusterKernel(const __grid_constant__ Params params) {
  using S = Sum<A>;
  using Logits = typename Part<A, B>::Logits;
  constexpr int N = kWidth<A, B>;
  const Problem& p = params.problem;
  if (p.IsAllDone<S>()) return;
  A* const kept_a = reinterpret_cast<A*>(DynamicSharedMemory());
  B* const kept_b = reinterpret_cast<B*>(kept_a + params.part_size);
  const int rank = ptx::ClusterRank(), clusters = gridDim.x / params.cluster_size;
  const auto kept = [&](int index) {
    return Logits{Vector<A, N>::Load(kept_a + index), Vector<B, N>::Load(kept_b + index)};
  };
  // Visits this thread's cells, and closes a copy group after each quarter of them.
  const auto for_each_cell = [&](auto before_group, auto visit) {
#pragma unroll 1
    for (int group = 0, index = ptx::Opaque(threadIdx.x) * N; group < kCopyGroups; ++group) {
      before_group();
      const int end = min((group + 1) * params.group_size, params.part_size);
#pragma unroll 1
      for (; index < end; index += kThreads * N) visit(index);
      ptx::CommitCopies();
    }
  };
  const auto fill = [&](const Part<A, B>& part, int index) {
    if (part.span.IsWhole(index)) {
      StartCopy<A, N>(kept_a + index, static_cast<const A*>(p.a.logits) + part.base + index);
      StartCopy<B, N>(kept_b + index, static_cast<const B*>(p.b.logits) + part.base + index);
    } else {
      const Logits logits = part.Load(p, index);
      logits.a.Store(kept_a + index), logits.b.Store(kept_b + index);
    }
  };
  // The cluster's first row with work, from `row` on. Rows of weight 0 are finished on the way.
  const auto find_row = [&](int row) {
    for (; row < p.rows; row += clusters) {
      if (p.IsDone<S>(row)) continue;
      if (Row<A, B>::HasWeight(p, row)) break;
      Part<A, B>(p, row, ptx::Opaque(rank), params.part_size)
          .StoreZeros(p, ptx::Opaque(threadIdx.x), kThreads);
      if (ptx::Opaque(rank | threadIdx.x) == 0) Row<A, B>::StoreNoLoss(p, row);
    }
    return row;
  };

  int row_index = find_row(blockIdx.x / params.cluster_size);
  if (row_index >= p.rows) return;
  for_each_cell([] {}, [&, part = Part<A, B>(p, row_index, rank, params.part_size)](
                           int index) { fill(part, index); });
  ptx::ArriveAtCluster</*kPublishes=*/false>();  // For the first exchange.

  while (row_index < p.rows) {
    const int next_index = find_row(row_index + clusters);
    const Part<A, B> next(p, next_index, rank, params.part_size);
    const auto refill = [&](int index) {
      if (next_index < p.rows) fill(next, index);
    };
    Row<A, B> row(p, row_index);

    Moments<S> moments;
    for_each_cell([] { ptx::WaitForCopies<kCopyGroups - 1>(); },
                  [&](int index) { row.AddMoments(moments, kept(index)); });
    row.SetMoments(MergeCluster(moments, row.rebase, params.cluster_size));
    if (p.has_second_pass) {
      Mixture<S> mixture;
      for_each_cell([] {},
                    [&](int index) {
                      row.AddMixture(mixture, kept(index));
                      if (!p.has_grads) refill(index);
                    });
      row.SetMixture(MergeCluster(mixture, row.rebase, params.cluster_size));
    }
    if (ptx::Opaque(rank | threadIdx.x) == 0) row.StoreLoss();
    if (p.has_grads) {
      const Part<A, B> part(p, row_index, ptx::Opaque(rank), params.part_size);
      row.PrepareGradients();
      for_each_cell([] {},
                    [&](int index) {
                      row.StoreGradients(part, index, kept(index));
                      refill(index);
                    });
    }
    row_index = next_index;
  }
  ptx::WaitForCluster();
}

int64_t PartBytes(const Problem& p, int cluster_size) {
  return int64_t{p.PartSize(cluster_size)} * (SizeOf(p.a.type) + SizeOf(p.b.type));
}

template <typename A, typename B>
cudaError_t LaunchTyped(const Problem& p, cudaStream_t stream) {
  int size = 1;
  while (size < kMaxClusterSize && PartBytes(p, size) > kPreferredBytes) ++size;
  const int part_size = p.PartSize(size);
  const Params params{p, size, part_size,
                      RoundUp(CeilDiv(part_size, kCopyGroups), kThreads * kWidth<A, B>)};
  Grid grid{size, kThreads, static_cast<size_t>(PartBytes(p, size))};
  const int clusters = ResidentClusters(ClusterKernel<A, B>, grid, size);
  if (clusters == 0)
    return LaunchStreaming(p, stream);  // A partitioned GPU may have no room for one.
  grid.blocks = std::min<int64_t>(clusters, p.rows) * size;
  return LaunchInClusters(ClusterKernel<A, B>, grid, size, stream, params);
}

}  // namespace

bool FitsCluster(const Problem& p) {
  return p.aligned && p.rows < (1 << 30) && PartBytes(p, 1) >= kMinBytes &&
         PartBytes(p, kMaxClusterSize) <= kMaxBytes;
}

cudaError_t LaunchCluster(const Problem& p, cudaStream_t stream) {
  return DispatchFloatPair(p.a.type, p.b.type,
                           [&]<typename A, typename B>() { return LaunchTyped<A, B>(p, stream); });
}

}  // namespace jax_ops::distillation
