// Moves and multiplies tiles of 16-bit values in the layout that Hopper's products read
// (arch/sm90/wgmma.cuh).
#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>

#include "arch/sm90/wgmma.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace jax_ops {

inline constexpr int kWarpgroupSize = 128;
// A warpgroup's product has this many rows, and a panel this many columns.
inline constexpr int kTileRows = 64, kPanelColumns = 64;
inline constexpr int kPanelBytes = kTileRows * 2 * kPanelColumns;

// The block's dynamic shared memory. The swizzle of a panel repeats every 1,024 bytes, counted from
// address 0, and CUDA promises no such alignment. It holds while a kernel has no static shared
// memory, and a kernel for which it does not stops here. The whole warp calls this.
__device__ inline char* PanelMemory() {
  char* const memory = DynamicSharedMemory();
  if (ptx::ToShared(memory) % 1024) __trap();
  return ptx::Pinned(memory);
}

// Describes boxes of one panel's columns in an array of five axes, the fastest first. The strides,
// in bytes, and the box are of the other four. What lies past an end loads as zeros, and is not
// stored.
inline cudaError_t DescribePanels(const Queue& queue, CUtensorMap& map, const void* array,
                                  const std::array<int64_t, 5>& shape,
                                  const std::array<int64_t, 4>& strides,
                                  const std::array<int, 4>& box) {
  if (queue.planned) return cudaSuccess;
  // Looked up at run time, so that the module needs no driver to load.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  cuuint64_t extents[5], pitches[4];
  cuuint32_t box_extents[5] = {kPanelColumns}, steps[] = {1, 1, 1, 1, 1};
  std::ranges::copy(shape, extents), std::ranges::copy(strides, pitches);
  std::ranges::copy(box, box_extents + 1);
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(array), extents, pitches,
             box_extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// Starts sums = left * transpose(right), over kColumns columns. The left has kTileRows rows.
template <typename T, int kColumns, int kGroups>
__device__ void StartPanelProducts(ptx::ProductSums<kGroups>& sums, ptx::SharedAddress left,
                                   ptx::SharedAddress right, int right_panel_bytes) {
  const uint32_t a = ptx::PanelDescriptor(left, kPanelBytes);
  const uint32_t b = ptx::PanelDescriptor(right, right_panel_bytes);
  ptx::MultiplyRows<T, false>(sums, a, b);
#pragma unroll
  for (int step = 1; step < kColumns / 16; ++step) {
    ptx::MultiplyRows<T, true>(sums, a + step / 4 * kPanelBytes / 16 + step % 4 * 2,
                               b + step / 4 * right_panel_bytes / 16 + step % 4 * 2);
  }
}

// Writes a warpgroup's kCount groups of 16 columns as a tile. `pack(g, fragments)` rounds a group.
template <int kCount, typename Pack>
__device__ void StageGroups(ptx::SharedAddress tile, Pack pack) {
  const unsigned thread = ptx::Opaque(threadIdx.x), lane = thread % kWarpSize;
  const unsigned row = thread / kWarpSize % 4 * 16 + lane % 16;
  const ptx::SharedAddress first = tile + row * 128 + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
  for (int g = 0; g < kCount; ++g) {
    uint32_t fragments[4];
    pack(g, fragments);
    ptx::StoreMatrices((first ^ g % 4 * 32) + g / 4 * kPanelBytes, fragments);
  }
}

// A place in a ring of tiles.
struct RingPlace {
  int index = 0, lap = 0;

  __device__ void Advance(int size, int steps = 1) {
    index += steps;
    if (index >= size) index -= size, ++lap;
  }
};

}  // namespace jax_ops
