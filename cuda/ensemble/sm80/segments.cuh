// Where a thread's run of models lies among the logits, from lengths alone or with offsets.
#pragma once

#include "common/divmod.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "ensemble/api.h"

namespace jax_ops::ensemble {

inline constexpr int kThreads = 256;
inline constexpr int kLoads = kEnsembleTileBytes / 16 / kThreads;  // A thread's vectors of a tile.
inline constexpr int kModelsPerThread = 16, kModelsAtOnce = kThreads * kModelsPerThread;
static_assert(kModelsAtOnce == kEnsembleGroupModels);

template <typename T>
inline constexpr int kTileSize = kEnsembleTileBytes / sizeof(T);

struct Params : StreamEnsembleArgs {
  int group_size;
  int helpers;  // Blocks that share a group's tiles, which matters when there are few groups.
  int element_blocks = 0;  // Of a kernel in any_order.cuh.
  bool aligned;
  bool ignores_order;  // There is then no plan of tiles, and no `in_order`.
  Divisor by_tiles;    // That hold logits.

  explicit Params(const StreamEnsembleArgs& args)
      : StreamEnsembleArgs(args),
        group_size(RoundUp(CeilDiv(models, groups), kModelsAtOnce)),
        aligned(AreAligned(16, logits, logits_grad)),
        ignores_order(any_order.terms && SuitAnyOrder()),
        by_tiles(tiles - 1) {
    groups = CeilDiv(models, group_size);
  }

  // Positions count from the 16-byte boundary at or before a batch element's first logit.
  template <typename T>
  __device__ int Skew(int64_t element) const {
    return static_cast<unsigned>(element) * static_cast<unsigned>(length) % kVectorSize<T>;
  }

  __host__ __device__ bool HasSums() const { return means || total; }

  __device__ bool IsInOrder(int64_t element) const {
    return !ignores_order && (!in_order || in_order[element]);
  }

  __device__ int OffsetOf(int64_t element, int model) const {
    return model < models ? offsets.At<int32_t>(element, models)[model] : 0;
  }

  // Negative ones too: clamping here would wait for the load.
  __device__ int LengthOf(int64_t element, int model) const {
    return model < models ? lengths.At<int32_t>(element, models)[model] : 0;
  }
};

// One thread's entries of `array`, raised to `least`, and 0 after the last model.
__device__ inline void LoadEntries(const Params& p, const Shared& array, int64_t element, int first,
                                   int least, int (&entries)[kModelsPerThread]) {
  const int32_t* const source = array.At<int32_t>(element, p.models) + first;
  const int count = p.models - first;
  if (count >= kModelsPerThread && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
    const auto vector = Vector<int32_t, kModelsPerThread>::Load(source);
#pragma unroll
    for (int i = 0; i < kModelsPerThread; ++i) entries[i] = max(vector.words[i], least);
  } else {
#pragma unroll
    for (int i = 0; i < kModelsPerThread; ++i) entries[i] = i < count ? max(source[i], least) : 0;
  }
}

__device__ inline bool HasLong(const int (&lengths)[kModelsPerThread]) {
  bool has_long = false;
#pragma unroll
  for (const int length : lengths) has_long |= length > kLongSegment;
  return has_long;
}

// Segments that follow one another. A run's reach is its total length, and reaches add up.
struct Adjacent {
  static constexpr bool kHasOffsets = false;
  int lengths[kModelsPerThread];

  __device__ Adjacent(const Params& p, int64_t element, int first, int /*skew*/) {
    LoadEntries(p, p.lengths, element, first, 0, lengths);
  }

  __device__ int64_t Reach() const {
    int64_t total = 0;
#pragma unroll
    for (int i = 0; i < kModelsPerThread; i += 2)
      total += static_cast<unsigned>(lengths[i]) + lengths[i + 1];
    return total;
  }

  __device__ static int64_t Join(int64_t first, int64_t second) { return first + second; }
  __device__ static int64_t JoinBlock(int64_t reach) { return BlockSum(reach); }
  __device__ static Scan<int64_t> ScanBlock(int64_t reach) {
    return BlockScan<kThreads / kWarpSize>(reach);
  }

  // The model that holds `logit`, given where the first one starts.
  __device__ TileStart Find(TileStart start, int64_t logit) const {
#pragma unroll
    for (const int length : lengths) {
      if (start.length > 0) continue;
      if (start.position + length > logit) {
        start.length = length;
      } else {
        start.position += length, ++start.model;
      }
    }
    return start;
  }
};

// Segments at offsets. A run's reach is its furthest end. An empty segment's offset means nothing.
struct Placed {
  static constexpr bool kHasOffsets = true;
  int lengths[kModelsPerThread], offsets[kModelsPerThread];
  int64_t skew;

  __device__ Placed(const Params& p, int64_t element, int first, int skew) : skew(skew) {
    LoadEntries(p, p.lengths, element, first, 0, lengths);
    LoadEntries(p, p.offsets, element, first, INT_MIN, offsets);
  }

  __device__ int64_t Reach() const {
    int64_t reach = 0;
#pragma unroll
    for (int i = 0; i < kModelsPerThread; ++i) reach = max(reach, EndOf(i));
    return reach;
  }

  __device__ static int64_t Join(int64_t first, int64_t second) { return max(first, second); }
  __device__ static int64_t JoinBlock(int64_t reach) { return ScanBlock(reach).total; }
  __device__ static Scan<int64_t> ScanBlock(int64_t reach) {
    return BlockMaxScan<kThreads / kWarpSize>(reach);
  }

  // The first model that ends after `logit`.
  __device__ TileStart Find(TileStart start, int64_t logit) const {
    const int first = start.model;
#pragma unroll
    for (int i = kModelsPerThread - 1; i >= 0; --i) {
      if (EndOf(i) > logit) start = {skew + offsets[i], first + i, lengths[i]};
    }
    return start;
  }

  // Whether they lie in order between the two positions.
  __device__ bool AreInOrder(int64_t position, int64_t limit) const {
    bool in_order = true;
#pragma unroll
    for (int i = 0; i < kModelsPerThread; ++i) {
      if (lengths[i] > 0) in_order &= skew + offsets[i] >= position, position = EndOf(i);
    }
    return in_order && position <= limit;
  }

 private:
  __device__ int64_t EndOf(int i) const {
    return lengths[i] > 0 ? skew + offsets[i] + lengths[i] : 0;
  }
};

}  // namespace jax_ops::ensemble
