// A team owns a stretch of logits: some lanes of a warp, or a block. It keeps their sigmoids in
// shared memory, with the sums of aligned runs of them. For the gradient, each logit gathers from
// the models that hold it, in order, so overlaps need no atomics.
//
// Its kernels are all latency, and wait longer for their code than for their data. So it is short.
#pragma once

#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "ensemble/api.h"

namespace jax_ops::ensemble {

inline constexpr int kRun = 8;  // The logits that a thread takes at once.
inline constexpr int kSharedBlockThreads = 256;

// Of a model, among the team's logits.
struct alignas(4) Range {
  uint16_t begin, count;
};

// A model's logits among the team's, and what their sigmoids or slopes are multiplied by.
template <typename S>
struct PlacedModel {
  int begin, end;
  S scale;
};

// A bit for each of a block's stretches: the logits that a warp takes at once.
inline constexpr int kStretch = kRun * kWarpSize;
struct Stretches {
  unsigned halves[2];
};
static_assert(MostSmallLogits(4) <= 64 * kStretch && MostSliceLogits(4) <= 64 * kStretch);

// Each lane gives a row of a matrix of bits, and gets a column.
__device__ inline unsigned TransposeBits(unsigned row) {
  unsigned low = 0xffff;
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2, low ^= low << step) {
    const unsigned other = __shfl_xor_sync(kAllLanes, row, step);
    row = LaneIndex() & step ? (row & ~low) | (other >> step & low)
                             : (row & low) | (other << step & ~low);
  }
  return row;
}

// Adds every `stride`-th value from `begin` on, with four loads in flight.
template <typename S>
__device__ S AddStrided(S sum, const S* values, int begin, int end, int stride) {
#pragma unroll 1
  for (int i = begin; i < end; i += 4 * stride) {
    const auto at = [&](int step) {
      return i + step * stride < end ? values[i + step * stride] : 0;
    };
    sum += (values[i] + at(1)) + (at(2) + at(3));
  }
  return sum;
}

struct TeamLayout {
  int padded;  // The most logits, rounded up to what a warp or a smaller team takes at once.
  int models, bytes;
};

// kLanes are the team's in one warp. With kIsBlock, it has several warps.
template <typename T, int kLanes, bool kIsBlock>
class Team {
 public:
  using S = Sum<T>;
  static constexpr int kTeams = kIsBlock ? 1 : kSharedBlockThreads / kLanes;  // In a block.
  static constexpr int kMostModelLanes = kIsBlock ? 1 : 4;

  static TeamLayout LayOut(int size, int models) {
    const int padded = RoundUp(size, kRun * kLanes);
    return {padded, models,
            RoundUp<int>((CountSums(padded) + models) * sizeof(S) + models * sizeof(Range) +
                             kIsBlock * CeilDiv(models, kWarpSize) * sizeof(Stretches),
                         16)};
  }

  __device__ static int local() { return kIsBlock ? 0 : threadIdx.x / kLanes; }
  __device__ static int thread() { return threadIdx.x - local() * kLanes; }

  __device__ Team(const TeamLayout& layout, const T* logits, int size)
      : layout_(layout),
        logits_(logits),
        size_(size),
        singles_(reinterpret_cast<S*>(DynamicSharedMemory() + local() * layout.bytes)),
        runs_(singles_ + layout.padded) {}

  __device__ static void Sync() { kIsBlock ? __syncthreads() : __syncwarp(); }
  __device__ static S Total(S value) { return kIsBlock ? BlockSum(value) : LaneSum(value, kLanes); }

  // The sum over this thread and those before it.
  __device__ static int Scan(int value) {
    if (kIsBlock) return BlockScan<kWarpSize>(value).before + value;
    const int sum = LaneScan(value);
    return kLanes == kWarpSize ? sum
                               : sum - __shfl_sync(kAllLanes, sum - value, LaneIndex() - thread());
  }

  // So that DRAM works while the rest of the kernel's code is fetched.
  __device__ void Prefetch() const {
    constexpr int kStep = 64 / sizeof(T);
    if (const int index = thread() * kStep; index < size_) ptx::PrefetchToL2(logits_ + index);
  }

  // Keeps each sigmoid, and the sum of each 8 of them. A block also keeps those of 64 and 256.
  __device__ void KeepSigmoids() const {
    ForEachRun(0, size_, [&](int first, int lane, const T(&x)[kRun]) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        singles_[first + i * kLanes + lane] = Sigmoid<S>::ValueOf(static_cast<S>(x[i]));
      __syncwarp();  // The warp's sigmoids are written.
      const auto own = Vector<S, kRun>::Load(singles_ + first + lane * kRun);
      S sum = ((own[0] + own[1]) + (own[2] + own[3])) + ((own[4] + own[5]) + (own[6] + own[7]));
      runs_[first / kRun + lane] = sum;
      if (!kIsBlock) return;
      S* const octets = runs_ + layout_.padded / 8;
      sum = LaneSum(sum, 8);
      if (lane % 8 == 0) octets[first / 64 + lane / 8] = sum;
      sum += __shfl_xor_sync(kAllLanes, sum, 8), sum += __shfl_xor_sync(kAllLanes, sum, 16);
      if (lane == 0) octets[layout_.padded / 64 + first / 256] = sum;
    });
  }

  // The model's `lanes` call this together.
  __device__ S SumSigmoids(int begin, int end, int lanes = 1) const {
    const int lane = thread() & (lanes - 1);
    const S* level = singles_;
    S sum = 0;
    // Each level takes the ends of the range that are not whole entries of the next.
#pragma unroll 1
    for (int height = 0; height < (kIsBlock ? 3 : 1); ++height) {
      // A few entries are sooner added as they are. Neighbours' singles may lie in the same banks.
      if (end - begin <= (!kIsBlock ? 0 : height == 0 ? kRun - 1 : 2 * kRun)) break;
      const int shift = height < 2 ? 3 : 2, mask = (1 << shift) - 1;
      const int inner_begin = min((begin + mask) & ~mask, end);
      const int inner_end = max(end & ~mask, inner_begin);
      S ends = 0;
#pragma unroll kIsBlock ? kRun : 1
      for (int i = lane; i < kRun - 1; i += lanes) {
        ends += (begin + i < inner_begin ? level[begin + i] : 0) +
                (inner_end + i < end ? level[inner_end + i] : 0);
      }
      sum += ends, begin = inner_begin >> shift, end = inner_end >> shift;
      level += layout_.padded >> 3 * height;
    }
    sum = AddStrided(sum, level, begin + lane, end, lanes);
#pragma unroll
    for (int other = 1; other < kMostModelLanes; other *= 2) {
      const S part = __shfl_xor_sync(kAllLanes, sum, other);
      sum += other < lanes ? part : 0;
    }
    return sum;
  }

  // For the gradient. The whole warp calls this; in a block, with 32 consecutive models.
  __device__ void PutModel(int model, bool exists, PlacedModel<S> placed) const {
    const int begin = placed.begin, end = placed.end;
    if (exists) {
      scales()[model] = placed.scale;
      ranges()[model] = {static_cast<uint16_t>(begin), static_cast<uint16_t>(end - begin)};
    }
    if (!kIsBlock) return;
    const uint64_t own = exists && begin < end ? (uint64_t{2} << (end - 1) / kStretch) -
                                                     (uint64_t{1} << begin / kStretch)
                                               : 0;
    const Stretches all{__reduce_or_sync(kAllLanes, own), __reduce_or_sync(kAllLanes, own >> 32)};
    if (exists && LaneIndex() == 0) stretches()[model / kWarpSize] = all;
  }

  // A block takes only the stretches from `from` to `to`.
  __device__ void StoreGradient(T* gradient, int from, int to, bool stores = true) const {
    Sync();  // Every model is put.
    ForEachRun(from, to, [&](int first, int lane, const T(&x)[kRun]) {
      S sums[kRun] = {};
      ForEachGroup(first, [&](int done) {
        unsigned near = FindNear(done, first);
        S parts[kRun] = {};  // Or a long sum would drift.
#pragma unroll 1
        for (; near; near &= near - 1) {
          const int model = done + __ffs(near) - 1;
          const Range range = ranges()[model];
          const unsigned place = first + lane - range.begin;
          const S term = scales()[model];
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            if (place + i * kLanes < range.count) parts[i] += term;
          }
        }
#pragma unroll
        for (int i = 0; i < kRun; ++i) sums[i] += parts[i];
      });
#pragma unroll
      for (int i = 0, index = first + lane; i < kRun; ++i, index += kLanes) {
        const S value = sums[i] * Sigmoid<S>(static_cast<S>(x[i])).slope;
        if (stores && index < size_) gradient[index] = static_cast<T>(sums[i] == 0 ? 0 : value);
      }
    });
  }

 private:
  __host__ __device__ static int CountSums(int padded) { return padded + padded / 8 + padded / 32; }
  __device__ S* scales() const { return singles_ + CountSums(layout_.padded); }
  __device__ Range* ranges() const { return reinterpret_cast<Range*>(scales() + layout_.models); }
  __device__ Stretches* stretches() const {
    return reinterpret_cast<Stretches*>(ranges() + layout_.models);
  }

  // Calls `use(done)` where the 32 models from `done` on meet the warp's logits from `first` on.
  __device__ __forceinline__ void ForEachGroup(int first, auto use) const {
    if (!kIsBlock) return use(0);
    const int groups = CeilDiv(layout_.models, kWarpSize), stretch = first / kStretch;
#pragma unroll 1
    for (int base = 0; base < groups; base += kWarpSize) {
      const int group = base + LaneIndex();
      const bool meets =
          group < groups && stretches()[group].halves[stretch / 32] >> stretch % 32 & 1;
#pragma unroll 1
      for (unsigned rest = __ballot_sync(kAllLanes, meets); rest; rest &= rest - 1)
        use((base + __ffs(rest) - 1) * kWarpSize);
    }
  }

  // A bit for each of the 32 models from `done` on that may hold a logit of this lane's run.
  __device__ unsigned FindNear(int done, int first) const {
    if (!kIsBlock) return kAllLanes >> (kWarpSize - layout_.models);
    const int model = done + LaneIndex();
    const Range range = model < layout_.models ? ranges()[model] : Range{};
    const int from = max(int{range.begin}, first);
    const int count = min(range.begin + range.count, first + kStretch) - from;
    const unsigned near = __ballot_sync(kAllLanes, count > 0);
    if (__popc(near) <= 2) return near;
    // Many are short, so each lane skips most of them.
    const uint64_t lanes = ((uint64_t{1} << min(max(count, 0), kWarpSize)) - 1) << from % kWarpSize;
    return TransposeBits(lanes | lanes >> kWarpSize);
  }

  // Calls `use(first, lane, x)`, where x[i] is the logit at `first + i * kLanes + lane`.
  __device__ __forceinline__ void ForEachRun(int from, int to, auto use) const {
    const int lane = thread() % kLanes;
#pragma unroll 1
    for (int first = kIsBlock ? from + (thread() - lane) * kRun : 0;
         first < (kIsBlock ? to : layout_.padded);
         first += kRun * (kIsBlock ? blockDim.x : kLanes)) {
      const T* const own = logits_ + first + lane;
      T x[kRun] = {};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i * kLanes < size_ - first - lane) x[i] = own[i * kLanes];
      }
      use(first, lane, x);
      if (!kIsBlock && kLanes == kWarpSize) break;
    }
  }

  const TeamLayout& layout_;
  const T* logits_;
  int size_;
  S *singles_, *runs_;
};

template <typename T>
using BlockTeam = Team<T, kWarpSize, true>;

}  // namespace jax_ops::ensemble
