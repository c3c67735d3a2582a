// What the kernels share that take many segments in any order.
//
// They are mostly launched before the order is known, so each is one wave of blocks that may leave
// at once.
#pragma once

#include "common/launch.cuh"
#include "ensemble/sm80/segments.cuh"

namespace jax_ops::ensemble {

// In positions (Params::Skew). One that is empty or out of range has no logits.
struct Segment {
  int64_t begin;
  int length;
  bool is_valid;
};

struct AnyOrderParams : Params {
  int lanes = 1;        // That share a model.
  int region_log2 = 0;  // The positions are cut into up to 32 regions, of whole chunks.

  __device__ int element() const { return blockIdx.x / element_blocks; }
  __device__ int block() const { return blockIdx.x % element_blocks; }

  template <typename T>
  __device__ bool HasWork() const {
    return !cotangent.IsDone<Sum<T>>(element()) && !IsInOrder(element());
  }

  template <typename T>
  __device__ Segment Place(int offset, int count) const {
    const bool is_valid = count <= 0 || (offset >= 0 && int64_t{offset} + count <= length);
    return {int64_t{offset} + Skew<T>(element()), is_valid ? max(count, 0) : 0, is_valid};
  }

  // The index in the whole array of a position.
  template <typename T>
  __device__ int64_t IndexOf(int64_t position) const {
    return element() * length - Skew<T>(element()) + position;
  }

  // The batch element's logits among the `size` positions from `origin` on.
  template <typename T, int N>
  __device__ Span<N> SpanFrom(int64_t origin, int size) const {
    const int skew = Skew<T>(element());
    return {origin == 0 ? skew : 0, static_cast<int>(min(skew + length - origin, int64_t{size})),
            aligned};
  }

  // Gives each batch element up to `most_blocks`, or all of them where it is sure to have work.
  cudaError_t LaunchWave(const char* name, void (*kernel)(AnyOrderParams), int64_t most_blocks,
                         const Queue& queue) {
    const int64_t wave = ResidentBlocks(queue, kernel, kThreads) / batch;
    element_blocks = ignores_order ? most_blocks : std::clamp<int64_t>(wave, 1, most_blocks);
    return Launch(name, kernel, {batch * element_blocks, kThreads}, queue, *this);
  }
};

// Leaves the terms of the total to LaunchTotal, and sets `p.element_blocks` for it.
cudaError_t LaunchAnyOrderSums(Params& p, const Queue& queue);
// The lists must have been cleared.
cudaError_t LaunchAnyOrderGradient(const Params& p, const Queue& queue);

}  // namespace jax_ops::ensemble
