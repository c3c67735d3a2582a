// The losses with one read of each operand, however many passes (rows.cuh) the row needs.
//
// A cluster of up to 16 blocks owns a row, and each block keeps its part in shared memory. The
// blocks exchange their moments through distributed shared memory. A thread reads back only the
// cells that it filled, so as the last pass frees a cell the thread refills it from the cluster's
// next row: loads stay in flight through all of the arithmetic, with no barrier to protect them.

#include "arch/sm90/launch_cluster.cuh"
#include "arch/sm90/ptx.cuh"
#include "losses/rows.cuh"

namespace jax_ops::losses {
namespace {

constexpr int kMaxClusterSize = 16;
// At least two blocks share a multiprocessor, and hide each other's exchanges.
constexpr int kMaxBytes = 108 * 1024;
constexpr int kMinBytes = 16 * 1024;  // Shorter rows stay in the caches anyway.

// The first pass starts when the first of these has landed. Each costs instructions, which one
// operand has no time for.
template <typename Part>
constexpr int kCopyGroups = Part::kIsPair ? 4 : 2;

struct Params {
  Problem problem;
  int cluster_size, part_size;
  int group_size;  // Elements in a copy group.
};

// Combines one partial from each thread of the cluster, and gives all of them the result.
template <typename Moments>
struct Exchange {
  static constexpr int kMaxWords = sizeof(Moments) / 8;
  uint64_t warps[kWarps][kMaxWords];
  uint64_t merged[kMaxWords];
  // Two of each, used in turn: a block can be one exchange ahead of another, but not two.
  uint64_t inboxes[2][kMaxClusterSize][kMaxWords];
  ptx::Barrier filled[2];

  // Calls `meanwhile()` when the partials are on their way.
  template <typename Partial, typename Rebase, typename Meanwhile>
  __device__ Partial Merge(Partial partial, const Rebase& rebase, int blocks, int turn,
                           Meanwhile meanwhile) {
    struct Words {
      uint64_t at[sizeof(Partial) / 8];
    };
    const int lane = LaneIndex() % kMaxClusterSize;
    const auto merge_first = [&](int count, const uint64_t (*partials)[kMaxWords]) {
      const Words words = *reinterpret_cast<const Words*>(partials[min(lane, count - 1)]);
      return BitCast<Words>(
          MergeLanes(lane < count ? BitCast<Partial>(words) : Partial{}, rebase, kMaxClusterSize));
    };
    partial = MergeLanes(partial, rebase, kWarpSize);
    if (LaneIndex() == 0) *reinterpret_cast<Words*>(warps[WarpIndex()]) = BitCast<Words>(partial);
    __syncthreads();  // Every warp's partial is written, and the last result has been read.
    if (WarpIndex() == 0) {
      const Words words = merge_first(kWarps, warps);
      if (LaneIndex() == 0) filled[turn & 1].ArriveAndExpect(blocks * sizeof(Partial));
#pragma unroll
      for (int i = 0; i < static_cast<int>(sizeof(Partial)) / 8; ++i) {
        const auto place = ptx::ToShared(&inboxes[turn & 1][ptx::ClusterRank()][i]);
        if (LaneIndex() < blocks)
          ptx::SendToBlock(ptx::InBlock(lane, place), words.at[i],
                           ptx::InBlock(lane, filled[turn & 1].address()));
      }
    }
    meanwhile();
    // Only one warp polls: the others would take issue slots from the blocks that have work.
    if (WarpIndex() == 0) {
      filled[turn & 1].WaitForCluster(turn >> 1);
      const Words words = merge_first(blocks, inboxes[turn & 1]);
      if (LaneIndex() == 0) *reinterpret_cast<Words*>(merged) = words;
    }
    __syncthreads();  // The result is written.
    return BitCast<Partial>(*reinterpret_cast<const Words*>(merged));
  }
};

// A block's part of a row, in shared memory. A cell is one vector of each model.
template <typename Part>
class Cells {
 public:
  using A = typename Part::First;
  using B = typename Part::Second;
  static constexpr bool kHasA = Part::kIsPair;
  static constexpr int N = Part::N, kStride = kThreads * N;

  __device__ explicit Cells(const Params& params)
      : params_(params),
        a_(reinterpret_cast<A*>(ptx::Pinned(DynamicSharedMemory()))),
        b_(reinterpret_cast<B*>(a_ + kHasA * params.part_size)) {}

  // Calls `visit(first, end)` for each copy group of this thread's cells, and then closes a group.
  template <typename Visit>
  __device__ void ForEachGroup(Visit visit) const {
#pragma unroll 1
    for (int group = 0; group < kCopyGroups<Part>; ++group) {
      const int begin = group * params_.group_size;
      visit(begin + ptx::Opaque(threadIdx.x) * N,
            min(begin + params_.group_size, params_.part_size));
      ptx::CommitCopies();
    }
  }

  // Copies whole vectors, even at the row's ends, since waiting for single elements would stall
  // the cluster. MaskOutside then hides what is not the row's.
  template <bool kWhole>
  __device__ void StartFill(Part part, int index) const {
    const Problem& p = params_.problem;
    part.may_meet_tail = !kWhole;
    const int left = kWhole ? N : part.span.end - index;
    if (kHasA) StartCopy(a_ + index, part.template LogitsFor<A>(p, p.a, index) + index, left);
    StartCopy(b_ + index, part.template LogitsFor<B>(p, p.b, index) + index, left);
  }

  __device__ void MaskOutside(const Span<N>& span, int index, int end) const {
    if (span.begin <= index && end <= span.end) return;
#pragma unroll 1
    for (; index < end; index += kStride) {
      if (span.IsWhole(index)) continue;
#pragma unroll
      for (int i = index; i < index + N; ++i) {
        if (span.Holds(i)) continue;
        if (kHasA) a_[i] = static_cast<A>(-kInfinity<float>);
        b_[i] = static_cast<B>(-kInfinity<float>);
      }
    }
  }

  __device__ typename Part::Logits operator[](int index) const {
    return {kHasA ? Vector<A, N>::Load(a_ + index) : Vector<A, N>{},
            Vector<B, N>::Load(b_ + index)};
  }

 private:
  template <typename T>
  __device__ static void StartCopy(T* cell, const T* source, int left) {
#pragma unroll
    for (int i = 0; i < N; i += kVectorSize<T>) {
      ptx::CopyPrefixAsync(ptx::ToShared(cell + i), source + i,
                           min(left - i, kVectorSize<T>) * sizeof(T));
    }
  }

  const Params& params_;
  A* a_;
  B* b_;
};

// The id in each thread's first slot of a list. It joins the row's first group of copies: a later
// load would wait behind all of them, and an earlier one would hold a register.
struct FirstIds {
  __device__ static void Fetch(const Problem& p, int64_t row) {
    const int slot = ptx::Opaque(threadIdx.x);
    if (row < p.rows && slot < p.listed)
      ptx::CopyAsync<4>(ptx::ToShared(Ids() + slot), p.teacher_ids + row * p.listed + slot);
  }

  template <typename Part>
  __device__ static int Take(const Problem& p) {
    const int slot = ptx::Opaque(threadIdx.x);
    ptx::WaitForCopies<kCopyGroups<Part> - 1>();
    return slot < p.listed ? Ids()[slot] : -1;
  }

 private:
  __device__ static int* Ids() {
    __shared__ int ids[kThreads];
    return ids;
  }
};

template <typename Row, typename A = typename Row::Part::First>
constexpr int kBlocksPerMultiprocessor = sizeof(A) == 8                                    ? 1
                                         : sizeof(A) == sizeof(typename Row::Part::Second) ? 3
                                                                                           : 2;

template <typename Row>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<Row>)
    ClusterKernel(const __grid_constant__ Params params) {
  using S = typename Row::S;
  using Part = typename Row::Part;
  constexpr bool kPlain = Row::kPlain, kHasList = Row::kTarget == LossTarget::kList;
  constexpr Team team{kThreads};
  __shared__ Exchange<typename Row::Moments> exchange;
  const Problem& p = params.problem;
  if (p.cotangent.IsAllDone<S>(p.rows)) return;
  if (threadIdx.x < 2) exchange.filled[threadIdx.x].Init(1);
  ptx::SyncCluster();  // Every block's barriers exist.

  const Cells<Part> cells(params);
  const int rank = ptx::ClusterRank(), clusters = gridDim.x / params.cluster_size;
  const auto part_of = [&](int row) { return Part(p, row, ptx::Opaque(rank), params.part_size); };
  const auto leads = [&] { return ptx::Opaque(rank | (threadIdx.x ^ (kThreads - 1))) == 0; };
  // The cluster's first row with work, from `row` on. Rows of weight 0 are finished on the way.
  const auto find_row = [&](int row) {
    for (; row < p.rows; row += clusters) {
      if (p.cotangent.IsDone<S>(row)) continue;
      if (HasWeight<S>(p, row)) break;
      part_of(row).StoreZeros(p, ptx::Opaque(threadIdx.x), kThreads);
      if (leads()) Row::StoreNoLoss(p, row);
    }
    return row;
  };
  // Runs a pass over `part` that frees the cells, and starts to fill them from `row`.
  const auto last_pass = [&](const Part& part, int row, auto visit) {
    Part next = part_of(row);
    if (row >= p.rows) next.span.end = 0;
    cells.ForEachGroup([&](int index, int end) {
      // Most cells lie inside both rows, and need no checks at their ends.
      const bool has_head = part.span.begin > 0 && index < cells.kStride;
      const int inner_end = min(end, min(part.BulkEnd(p), next.BulkEnd(p)) & -Part::N);
      // With a second pass no register is free for another end, so only whole groups count.
      constexpr bool kByGroups = Row::kMayHaveSecondPass;
      if (kPlain && !has_head && (!kByGroups || inner_end == end)) {
        Part inside = part;
        inside.span = {INT_MIN, INT_MAX, true}, inside.may_meet_tail = false;
#pragma unroll 1
        for (; index < (kByGroups ? end : inner_end); index += cells.kStride)
          visit(inside, index), cells.template StartFill</*kWhole=*/true>(next, index);
      }
#pragma unroll 1
      for (; index < end; index += cells.kStride) {
        visit(part, index);
        if (index < next.span.end) cells.template StartFill</*kWhole=*/false>(next, index);
      }
    });
  };

  int row_index = find_row(blockIdx.x / params.cluster_size), turn = 0;
  if constexpr (kHasList) FirstIds::Fetch(p, row_index);
  last_pass(part_of(row_index), row_index, [](const auto&, int) {});
  const auto scalars_of = [&](int row) { return RowScalars<S>(p, min(int64_t{row}, p.rows - 1)); };
  for (RowScalars<S> scalars = scalars_of(row_index); row_index < p.rows;) {
    Row row(p, row_index, scalars);
    typename Row::Moments moments;
    if constexpr (kHasList)
      row.LoadList(FirstIds::Take<Part>(p), team),
          row.Mark(moments, team, part_of(row_index).first_class);
    cells.ForEachGroup([&, part = part_of(row_index)](int index, int end) {
      constexpr int kStride = Cells<Part>::kStride;
      ptx::WaitForCopies<kCopyGroups<Part> - 1>();
      cells.MaskOutside(part.span, index, end);
#pragma unroll 1
      for (; kPlain && index + kStride < end; index += 2 * kStride)
        row.AddMoments(moments, {cells[index], cells[index + kStride]}, part.first_class + index,
                       kStride);
#pragma unroll 1
      for (; index < end; index += kStride)
        row.AddMoments(moments, {cells[index]}, part.first_class + index, 0);
    });
    if constexpr (!Part::kIsPair) row.TakeSingleLogits();
    int next_index;
    moments = exchange.Merge(moments, row.rebase, params.cluster_size, turn++, [&] {
      row.PrepareGradients();
      next_index = find_row(row_index + clusters);
      scalars = scalars_of(next_index);
    });
    row.SetMoments(moments, team);
    if constexpr (Row::kMayHaveSecondPass) {
      if (p.has_second_pass) {
        Mixture<S> mixture;
        last_pass(part_of(row_index), p.has_grads ? p.rows : next_index,
                  [&](const auto&, int index) { row.AddMixture(mixture, cells[index]); });
        row.SetMixture(exchange.Merge(mixture, row.rebase, params.cluster_size, turn++, [] {}));
      }
    }
    if (leads()) row.StoreLoss();
    if constexpr (kHasList) FirstIds::Fetch(p, next_index);
    if (!Row::kMayHaveSecondPass || p.has_grads) {
      last_pass(part_of(row_index), next_index, [&](const Part& part, int index) {
        row.StoreGradients(part, index, cells[index]);
      });
    }
    if constexpr (kHasList) row.StoreListedGradients(part_of(row_index), team, true);
    row_index = next_index;
  }
  ptx::SyncCluster();  // No block leaves while a partial is on its way to or from it.
}

int64_t PartBytes(const Problem& p, int cluster_size) {
  return int64_t{p.PartSize(cluster_size)} *
         ((p.a.logits ? SizeOf(p.a.type) : 0) + SizeOf(p.b.type));
}

bool Fits(const Problem& p, int cluster_size) {
  static_assert(kMaxBytes / 2 <= kThreads * kLaneMarks, "A list's bitmap must cover a part");
  return PartBytes(p, cluster_size) + (p.listed ? kThreads * kLaneMarks / 8 : 0) <= kMaxBytes;
}

template <typename Row>
cudaError_t LaunchTyped(const Problem& p, const Queue& queue) {
  using A = typename Row::Part::First;
  // Other sizes than powers of two leave more multiprocessors without a cluster.
  int size = 2;
  while (!Fits(p, size)) size *= 2;
  const int part_size = p.PartSize(size);
  const Params params{
      p, size, part_size,
      RoundUp(CeilDiv(part_size, kCopyGroups<typename Row::Part>), kThreads * Row::N)};
  auto kernel = ClusterKernel<Row>;
  if constexpr (std::is_same_v<Row, DenseRow<A, A>> && sizeof(A) < 8) {
    if (p.is_plain)
      kernel = p.labels.data ? ClusterKernel<DenseRow<A, A, Form::kPlainWithLabels>>
                             : ClusterKernel<DenseRow<A, A, Form::kPlain>>;
    if constexpr (sizeof(A) == 2) {
      if (p.is_plain && p.student_is_a) kernel = ClusterKernel<DenseRow<A, A, Form::kPlainReverse>>;
      if (p.is_plain && p.is_mixture) kernel = ClusterKernel<DenseRow<A, A, Form::kPlainMixture>>;
    }
  }
  Grid grid{size, kThreads, static_cast<size_t>(PartBytes(p, size))};
  const int clusters = ResidentClusters(queue, kernel, grid, size);
  if (clusters == 0) return LaunchAnyRows(p, queue);  // A partitioned GPU may have no room.
  grid.blocks = std::min<int64_t>(clusters, p.rows) * size;
  return LaunchInClusters("sm90/long_rows", kernel, grid, size, queue, params);
}

}  // namespace

bool FitsLongRows(const LossArgs& args) {
  const Problem p(args);
  return p.aligned && p.rows < (1 << 30) && PartBytes(p, 1) >= kMinBytes &&
         Fits(p, kMaxClusterSize);
}

cudaError_t LaunchLongRows(const LossArgs& args, const Queue& queue) {
  const Problem p(args);
  return DispatchRow(p, [&]<typename Row>() { return LaunchTyped<Row>(p, queue); });
}

}  // namespace jax_ops::losses
