// The workspace of any_order_gradient.cu.
#pragma once

#include "ensemble/sm80/digits.cuh"
#include "ensemble/sm80/segments.cuh"

namespace jax_ops::ensemble {

template <typename S>
struct alignas(kEdgeBytes) Edge {
  uint32_t next;          // As a list's head is: 1 more than an edge's index, or 0.
  int16_t joins, leaves;  // Where the share does in this tile, or -1.
  S share;
};

// One batch element's workspace.
template <typename S>
struct Lists {
  int tiles;
  Edge<S>* edges;
  uint32_t* heads;
  int64_t* trees;  // One for each digit.
  DigitRange& range;

  __device__ Lists(const Params& p, int element)
      : tiles(p.CountEdgeTiles()),
        edges(static_cast<Edge<S>*>(p.any_order.edges) + int64_t{2} * element * p.models),
        heads(p.any_order.heads + int64_t{element} * tiles * kTileLists),
        trees(p.any_order.trees + int64_t{element} * tiles * Digits<S>::kCount),
        range(p.any_order.ranges[element]) {}

  // Node n, from 1 on, holds the edges of the `n & -n` tiles before tile n.
  __device__ int64_t& Node(int digit, int n) const { return trees[int64_t{digit} * tiles + n - 1]; }

  // The whole block runs this, as one of several.
  __device__ void Clear(int block, int blocks) const {
    const auto clear = [&](auto* words, int per_tile) {
#pragma unroll 1
      for (int64_t i = int64_t{block} * kThreads + threadIdx.x; i < int64_t{tiles} * per_tile;
           i += int64_t{blocks} * kThreads)
        words[i] = 0;
    };
    clear(heads, kTileLists), clear(trees, Digits<S>::kCount);
    if (block == 0 && threadIdx.x == 0) range = {Digits<S>::kCount, -1};
  }
};

}  // namespace jax_ops::ensemble
