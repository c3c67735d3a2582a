// Joins the results of one row over several runs of keys.
//
// This is all latency, so a warp starts all its loads before it uses any of them.
#pragma once

#include "attention/head_rows.cuh"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {

inline constexpr int kMostMergeWarps = 16;
inline constexpr int kMergeLoads = 4;  // The results that a warp takes at once.

// Four columns of some results, weighted by their denominators and summed.
struct WeightedSums {
  Denominator whole{-kInfinity<float>, 0};
  Vector<float> sums{};

  // Takes kMergeLoads results from `first` on, and again after each `step`, of those below `count`.
  __device__ WeightedSums(int first, int step, int count, auto denominator_of, auto columns_of) {
#pragma unroll 1
    for (; first < count; first += step) {
      Denominator parts[kMergeLoads];
      Vector<float> results[kMergeLoads];
      float top = whole.shift;
#pragma unroll
      for (int i = 0; i < kMergeLoads; ++i) {
        const int index = min(first + i, count - 1);
        parts[i] = denominator_of(index), results[i] = Vector<float>::Load(columns_of(index));
        top = fmaxf(top, parts[i].shift);
      }
      const float shrink = WeightBelow(whole.shift, top);
      whole = {top, whole.total * shrink};
      for (float& sum : sums.words) sum *= shrink;
#pragma unroll
      for (int i = 0; i < kMergeLoads; ++i) {
        if (first + i >= count) break;
        const float share = parts[i].total * WeightBelow(parts[i].shift, top);
        whole.total += share;
        for (int j = 0; j < 4; ++j) sums.words[j] += share * results[i][j];
      }
    }
  }
};

struct alignas(16) WarpMerge {
  float sums[kMaxUsualHeadSize];
  Denominator denominator;
};

// A block for each row, which has about `count` results.
inline Grid MergeGrid(int64_t rows, int count) {
  const int warps = std::clamp(CeilDiv(count, kMergeLoads), 1, kMostMergeWarps);
  return {rows, kWarpSize * warps, warps * sizeof(WarpMerge)};
}

// MergeRow for four columns of a row with few results, by `lanes` neighbouring lanes. The whole
// warp calls this, with a count of 0 in lanes that have no row.
template <typename T>
__device__ void MergeColumns(const Problem& p, const Logits& logits, int sequence, int head,
                             int row, int column, int count, int lanes, auto denominator_of,
                             auto result_of) {
  const int lane = LaneIndex() & (lanes - 1);
  auto [own, sums] = WeightedSums(kMergeLoads * lane, kMergeLoads * lanes, count, denominator_of,
                                  [&](int i) { return result_of(i) + column; });
  const float top = LaneMax(own.shift, lanes), weight = WeightBelow(own.shift, top);
  const Denominator whole{top, LaneSum(own.total * weight, lanes)};
  for (float& sum : sums.words) sum = LaneSum(sum * weight, lanes);
  if (count == 0 || lane != 0) return;
  T* const out = reinterpret_cast<T*>(HeadRows<Side::kQueries>(p, p.out, sequence, head).Row(row));
  const float factor = whole.total == 0 ? 0 : 1 / whole.total;
  for (int j = 0; j < 4; ++j) out[column + j] = static_cast<T>(factor * sums[j]);
  if (column == 0 && p.lse)
    StoreLse(logits, whole, p.lse, p.denominators, p.FirstStatistic(sequence, head) + row);
}

// Averages `count` results by their shares of the denominator, in a fixed order, and stores the
// row. `result_of(i)` points at float32 values. The whole block calls this.
template <typename T, typename DenominatorOf, typename ResultOf>
__device__ void MergeRow(const Problem& p, const Logits& logits, int sequence, int head, int row,
                         int count, DenominatorOf denominator_of, ResultOf result_of) {
  constexpr Denominator kEmpty{-kInfinity<float>, 0};
  WarpMerge* const merges = reinterpret_cast<WarpMerge*>(DynamicSharedMemory());
  const int width = p.out.row_bytes / sizeof(T), warps = blockDim.x / kWarpSize;
#pragma unroll 1
  for (int column = 4 * LaneIndex(); column < width; column += 4 * kWarpSize) {
    const auto [whole, sums] =
        WeightedSums(kMergeLoads * WarpIndex(), kMergeLoads * warps, count, denominator_of,
                     [&](int i) { return result_of(i) + column; });
    sums.Store(merges[WarpIndex()].sums + column);
    if (column == 0) merges[WarpIndex()].denominator = whole;
  }
  __syncthreads();  // Every warp's sums are written.

  if (static_cast<int>(threadIdx.x) >= RoundUp(width, kWarpSize)) return;
  const Denominator own = LaneIndex() < warps ? merges[LaneIndex()].denominator : kEmpty;
  const float top = LaneMax(own.shift), weight = WeightBelow(own.shift, top);
  const float total = LaneSum(own.total * weight);
  T* const out = reinterpret_cast<T*>(HeadRows<Side::kQueries>(p, p.out, sequence, head).Row(row));
#pragma unroll 1
  for (int column = threadIdx.x; column < RoundUp(width, kWarpSize); column += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp)
      sum += __shfl_sync(kAllLanes, weight, warp) * merges[warp].sums[min(column, width - 1)];
    if (column < width) out[column] = static_cast<T>(total == 0 ? 0 : sum / total);
  }
  if (threadIdx.x == 0 && p.lse)
    StoreLse(logits, {top, total}, p.lse, p.denominators, p.FirstStatistic(sequence, head) + row);
}

}  // namespace jax_ops::attention
