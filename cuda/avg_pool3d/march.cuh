// The sums that one thread keeps in registers: over a box of each plane, and then along depth.
#pragma once

#include "avg_pool3d/gather.cuh"

namespace jax_ops::pooling {

// Long sums run in stretches of this many terms, so that float32 does not drift.
inline constexpr int kStretch = 24;
inline constexpr int kLookahead = 2;  // Planes.

// Sums N adjacent elements over a box of each plane, kRows by kColumns taps at a time. Without
// kLoops that is the whole box, and all but the loads and the additions is worked out once.
template <typename T, int N, bool kBackward, int kRows, int kColumns, bool kLoops,
          bool kAligned = true>
class PlaneBox {
 public:
  using S = Sum<T>;
  static constexpr int kSize = N;

  // `first` is the box's corner in plane 0. Without kAligned, only `elements` of the N exist.
  // With one column at a time, the sum along the width is left to the caller.
  __device__ PlaneBox(const Gather& g, const T* first, Taps rows, Taps columns, int elements = N)
      : g_(g),
        first_(reinterpret_cast<const char*>(first)),
        rows_(rows),
        columns_(columns),
        elements_(elements),
        last_tap_(ptx::Opaque((rows.count - 1) * g.source_row + (columns.count - 1) * g.channels)) {
    if (kBackward) Weigh(0, 0);
  }

  __device__ bool IsEmpty() const { return rows_.count == 0 || columns_.count == 0; }

  __device__ void SumPlane(unsigned z, S (&sums)[N]) {
    const char* const plane = first_ + z * g_.plane_bytes;
    if constexpr (kLoops) {
      SumChunks(plane, sums);
    } else {
      SumTaps(plane, rows_.count, columns_.count, sums);
    }
  }

  // Most taps are a neighbour's too, so few of a thread's loads in flight are new ones from DRAM.
  // Asking for a later plane makes up for that.
  __device__ void Prefetch(unsigned z, int64_t bytes_ahead) const {
    const char* const tap =
        first_ + z * g_.plane_bytes + bytes_ahead + uint64_t{last_tap_} * sizeof(T);
    ptx::PrefetchToL2(tap);
    if (!kBackward && g_.height.stride > 1 && rows_.count > 1)
      ptx::PrefetchToL2(tap - g_.row_bytes);
  }

 private:
  __device__ void Weigh(int y0, int x0) {
#pragma unroll
    for (int y = 0; y < kRows; ++y) row_weights_[y] = g_.Weight<S>(g_.height, rows_.first + y0 + y);
#pragma unroll
    for (int x = 0; x < kColumns; ++x)
      column_weights_[x] = kColumns == 1 ? 1 : g_.Weight<S>(g_.width, columns_.first + x0 + x);
  }

  __device__ void SumChunks(const char* row, S (&sums)[N]) {
#pragma unroll
    for (S& sum : sums) sum = 0;
    S stretch[N] = {};
    int chunks = 0;
#pragma unroll 1
    for (int y = 0; y < rows_.count; y += kRows, row += kRows * g_.row_bytes) {
#pragma unroll 1
      for (int x = 0; x < (kColumns == 1 ? 1 : columns_.count); x += kColumns) {
        if (kBackward && !g_.uniform) Weigh(y, x);
        S chunk[N];
        SumTaps(row + x * g_.column_bytes, rows_.count - y, columns_.count - x, chunk);
#pragma unroll
        for (int i = 0; i < N; ++i) stretch[i] += chunk[i];
        if (++chunks < kStretch) continue;
        chunks = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] += stretch[i], stretch[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += stretch[i];
  }

  __device__ void SumTaps(const char* row, int rows, int columns, S (&sums)[N]) const {
    constexpr int kPieces = kAligned ? 1 : N;
    Vector<T, N / kPieces> taps[kRows][kColumns][kPieces] = {};
#pragma unroll
    for (int y = 0; y < kRows; ++y, row += g_.row_bytes) {
      const char* tap = row;
#pragma unroll
      for (int x = 0; x < kColumns; ++x, tap += g_.column_bytes) {
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          if (y < rows && x < columns && (i == 0 || i < elements_))
            taps[y][x][i] = taps[y][x][i].Load(tap + i * sizeof(T));
        }
      }
    }
#pragma unroll
    for (int tap = 0; tap < kRows * kColumns; ++tap) {
      const int y = tap / kColumns, x = tap % kColumns;
      const S weight = kBackward ? row_weights_[y] * column_weights_[x] : 1;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const S term = weight * (kAligned ? taps[y][x][0][i] : taps[y][x][i % kPieces][0]);
        sums[i] = tap == 0 ? term : sums[i] + term;
      }
    }
  }

  const Gather& g_;
  const char* first_;
  Taps rows_, columns_;
  int elements_;
  unsigned last_tap_;
  S row_weights_[kRows], column_weights_[kColumns];
};

// Whether a DepthMarch with room for `depth` planes sums each once, however many boxes hold it.
__host__ __device__ inline bool Remembers(const Gather& g, int depth) {
  return g.depth.overlaps && g.depth.kernel <= depth;
}

// Sums a PlaneBox along depth, for consecutive results.
template <bool kBackward, typename Box, int kDepth>
class DepthMarch {
 public:
  using S = typename Box::S;
  static constexpr int N = Box::kSize;

  __device__ DepthMarch(const Gather& g, const Box& box, int first, int end,
                        const int64_t& bytes_ahead)
      : g_(g),
        box_(box),
        position_(max(LastPosition(first) + 1 - g.depth.kernel, 0)),
        bytes_ahead_(bytes_ahead) {
    const Taps last = g.depth.TapsOf<kBackward>(end - 1);
    prefetch_end_ =
        ptx::Opaque(bytes_ahead > 0 && !box.IsEmpty() ? last.first + last.count - kLookahead : 0);
  }

  __device__ void Sum(int result, S (&sums)[N]) {
    if (Remembers(g_, kDepth)) return SumFromMemory(result, sums);
    const Taps taps = g_.depth.TapsOf<kBackward>(result);
#pragma unroll
    for (S& sum : sums) sum = 0;
    S(&stretch)[N] = partial_[0];
#pragma unroll 1
    for (int z = taps.first, end = z + taps.count; z < end;) {
#pragma unroll
      for (S& sum : stretch) sum = 0;
#pragma unroll 1
      for (const int stop = min(z + kStretch, end); z < stop; ++z) {
        S plane[N];
        const S weight = SumPlane(z, plane);
#pragma unroll
        for (int i = 0; i < N; ++i) stretch[i] += weight * plane[i];
      }
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += stretch[i];
    }
  }

 private:
  // Positions are depths in the padded input. A source plane lies at its own, or backward at its
  // window's first, and a result is the sum of the `kernel` positions that end here.
  __device__ int LastPosition(int result) const {
    return kBackward ? result + g_.depth.pad_low : result * g_.depth.stride + g_.depth.kernel - 1;
  }

  __device__ void SumFromMemory(int result, S (&sums)[N]) {
#pragma unroll 1
    for (; position_ <= LastPosition(result); ++position_) {
      const auto [z, gap] = kBackward ? g_.depth.by_stride.DivMod(position_)
                                      : Divisor::Result{position_ - g_.depth.pad_low, 0};
      S plane[N] = {}, weight = 1;
      if (gap == 0 && static_cast<unsigned>(z) < static_cast<unsigned>(g_.depth.sources))
        weight = SumPlane(z, plane);
      // Sums enter `kernel` places from the end, where the places before them hold zeros.
#pragma unroll
      for (int r = kDepth - 1; r >= 0; --r) {
        if (r < kDepth - 2 && r + g_.depth.kernel < kDepth) break;
#pragma unroll
        for (int i = 0; i < N; ++i)
          partial_[r][i] = r > 0 ? partial_[r - 1][i] + weight * plane[i] : weight * plane[i];
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = partial_[kDepth - 1][i];
  }

  // Returns the plane's weight.
  __device__ S SumPlane(int z, S (&plane)[N]) {
    if (z < prefetch_end_) box_.Prefetch(z, bytes_ahead_);
    box_.SumPlane(z, plane);
    return kBackward ? g_.Weight<S>(g_.depth, z) : 1;
  }

  const Gather& g_;
  Box box_;
  int position_, prefetch_end_;
  const int64_t& bytes_ahead_;
  S partial_[kDepth][N] = {};
};

// How many results a thread marches through. Short marches make more blocks, and long ones sum
// fewer planes twice.
inline int ChooseMarch(const Gather& g, int64_t marchers, int64_t resident_marchers) {
  const int results = g.depth.results;
  const int ramp = g.depth.overlaps ? CeilDiv(g.depth.kernel, g.depth.stride) : 1;
  int best = results;
  double best_cost = kInfinity<double>;
  for (int chunks = 1; chunks <= results; chunks += CeilDiv(chunks, 8)) {
    const int march = CeilDiv(results, chunks);
    // The last wave leaves the GPU about half empty.
    const double waves = 1.0 * marchers * CeilDiv(results, march) / resident_marchers;
    const double cost = (std::max(waves, 1.0) + 0.5) * (march + ramp - 0.5);
    if (cost < best_cost) best = march, best_cost = cost;
  }
  return best;
}

}  // namespace jax_ops::pooling
