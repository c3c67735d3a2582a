// Stands in for cuda/arch/sm90/wgmma.cuh. A product reads shared memory only when it is waited for.
#pragma once

#include "arch/sm90/ptx.cuh"

namespace jax_ops::ptx {

template <int kGroups>
using ProductSums = float[kGroups][2][4];

inline uint32_t PanelDescriptor(SharedAddress panel, int panel_bytes) {
  return ((panel & 0x3ffff) >> 4) + (panel_bytes << 12);
}

struct Product {
  bool is_half, accumulates;
  bool is_transposed;  // The summed index runs down the rows of shared memory, not along them.
  int columns;
  uint32_t a, b;
};

// The whole warp calls this. With `fragments`, those are the left operand.
void StartProduct(const Product& product, float* sums, const uint32_t* fragments = nullptr);

inline void BeginProducts() {}
inline void CommitProducts() { emulator::Commit(emulator::Queue::kProducts); }

template <int kPending = 0>
void WaitForProducts() {
  __syncwarp();
  emulator::Finish(emulator::Queue::kProducts, kPending);
  __syncwarp();
}

template <int kGroups>
void Pin(ProductSums<kGroups>&) {}

template <typename T, int kGroups>
void MultiplyRows(ProductSums<kGroups>& sums, uint32_t a, uint32_t b, bool accumulate) {
  StartProduct({std::is_same_v<T, __half>, accumulate, false, 16 * kGroups, a, b}, sums[0][0]);
}

template <typename T, bool kAccumulate, int kGroups>
void MultiplyRows(ProductSums<kGroups>& sums, uint32_t a, uint32_t b) {
  MultiplyRows<T>(sums, a, b, kAccumulate);
}

template <typename T, bool kAccumulate, int kGroups>
void MultiplyTransposed(ProductSums<kGroups>& sums, uint32_t a, uint32_t b) {
  StartProduct({std::is_same_v<T, __half>, kAccumulate, true, 16 * kGroups, a, b}, sums[0][0]);
}

template <typename T, int kGroups>
void MultiplyColumns(ProductSums<kGroups>& sums, const uint32_t (&a)[4], uint32_t b) {
  StartProduct({std::is_same_v<T, __half>, true, true, 16 * kGroups, 0, b}, sums[0][0], a);
}

}  // namespace jax_ops::ptx
