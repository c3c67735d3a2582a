// Tiles of 64 rows for the Hopper kernels: their tensor maps, and a warpgroup's products on them.
#pragma once

#include <cuda.h>

#include <array>

#include "attention/window.cuh"
#include "common/dispatch.cuh"
#include "common/vector.cuh"
#include "ptx/wgmma.cuh"

namespace jax_ops::attention {

inline constexpr int kTileRows = 64;
inline constexpr int kWarpgroupSize = 128;

// Describes boxes of 64 rows by 64 columns. Rows and columns past the array's end load as zeros,
// and are not stored.
inline cudaError_t MakeTensorMap(CUtensorMap& map, const AttentionArgs& args,
                                 const HeadArray& array, Side side) {
  // Looked up at run time, so that the module needs no driver to load.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  const auto wide = [](auto... values) { return std::array{static_cast<cuuint64_t>(values)...}; };
  const cuuint32_t group = side == Side::kQueries ? args.group : 1;
  const auto shape = wide(array.row_bytes / 2, group, args.kv_heads,
                          side == Side::kQueries ? args.queries : args.keys, args.batch);
  const auto strides =
      wide(array.row_bytes, group * array.row_bytes, array.token_bytes, array.sequence_bytes);
  const cuuint32_t box[] = {64, group, 1, kTileRows / group, 1}, steps[] = {1, 1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, array.data, shape.data(), strides.data(), box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// A tile is kPanels panels side by side.
template <typename Element, int kPanels_>
struct WarpgroupMma {
  using T = Element;
  static constexpr int kPanels = kPanels_;
  static constexpr int kTileBytes = kPanels * ptx::kPanelBytes;

  // Starts s = own * transpose(streamed).
  __device__ static void StartRowProducts(Scores (&s)[4], const char* own, const char* streamed) {
    const uint32_t a = ptx::PanelDescriptor(ptx::ToShared(own));
    const uint32_t b = ptx::PanelDescriptor(ptx::ToShared(streamed));
    ptx::MultiplyRows<T, false>(s, a, b);
#pragma unroll
    for (int step = 1; step < 4 * kPanels; ++step) {
      const uint32_t offset = (step / 4 * ptx::kPanelBytes + step % 4 * 32) / 16;
      ptx::MultiplyRows<T, true>(s, a + offset, b + offset);
    }
  }

  // Scores, rounded to be the left operand of a product.
  struct Weights {
    uint32_t fragments[4][4];

    __device__ explicit Weights(const Scores (&s)[4]) {
#pragma unroll
      for (int g = 0; g < 4; ++g) {
        PackScores<T>(s[g], fragments[g]);
#pragma unroll
        for (uint32_t& bits : fragments[g])
          bits = ptx::Opaque(bits);  // Packed before the products begin.
      }
    }
  };

  struct Sums {
    ptx::PanelSums panels[kPanels] = {};

    __device__ void Pin() {
#pragma unroll
      for (auto& panel : panels) ptx::Pin(panel);
    }

    __device__ void Scale(const float (&factors)[2]) {
#pragma unroll
      for (auto& panel : panels) {
        ForEachScore<4>([&](int g, int j, int i) { panel[g][j][i] *= factors[i / 2]; });
      }
    }

    // Starts to add weights * streamed.
    __device__ void StartAdd(const Weights& weights, const char* streamed) {
      const uint32_t b = ptx::PanelDescriptor(ptx::ToShared(streamed));
#pragma unroll
      for (int g = 0; g < 4; ++g) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          ptx::MultiplyColumns<T>(panels[panel], weights.fragments[g],
                                  b + (panel * ptx::kPanelBytes + g * 16 * 128) / 16);
        }
      }
    }

    // Writes the sums over a tile, for the copy engine to store.
    __device__ void Stage(char* tile) const {
      const int lane = LaneIndex(), row = WarpIndex() % 4 * 16 + lane % 16;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
        for (int g = 0; g < 4; ++g) {
          uint32_t fragments[4];
          PackScores<T>(panels[panel][g], fragments);
          const int piece = (2 * g + lane / 16) ^ lane % 8;
          ptx::StoreMatrices(
              ptx::ToShared(tile) + panel * ptx::kPanelBytes + row * 128 + piece * 16, fragments);
        }
      }
    }
  };

  // This lane's quarter of the dot product of one row of two tiles. Both have the same swizzle.
  __device__ static float PartialDot(const char* first, const char* second, int row) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      const int piece = LaneIndex() % 4 + 4 * ((i ^ row) & 1);  // Odd rows start in other banks.
      const int offset = i / 2 * ptx::kPanelBytes + row * 128 + piece * 16;
      const auto a = Vector<T>::Load(first + offset), b = Vector<T>::Load(second + offset);
#pragma unroll
      for (int e = 0; e < kVectorSize<T>; ++e) sum += a[e] * b[e];
    }
    return sum;
  }
};

// Calls `launch.template operator()<WarpgroupMma<...>>()` for the problem's type and head sizes.
template <typename Launcher>
cudaError_t DispatchWarpgroupMma(const AttentionArgs& args, Launcher launch) {
  return DispatchFloat(args.type, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      return std::max(args.key.row_bytes, args.value.row_bytes) <= 128
                 ? launch.template operator()<WarpgroupMma<T, 1>>()
                 : launch.template operator()<WarpgroupMma<T, 2>>();
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::attention
