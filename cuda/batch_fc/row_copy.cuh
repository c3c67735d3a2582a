// Moves rows of any width between global memory and a padded tile, coalesced, by a whole block.
#pragma once

#include "batch_fc/warp_product.cuh"
#include "common/divmod.cuh"

namespace jax_ops::batch_fc {

class RowCopy {
 public:
  RowCopy() = default;
  // Rows are `row_step` rows apart in each of the `arrays` that this will copy from or to.
  template <typename... Pointers>
  RowCopy(int row_bytes, int64_t row_step, Pointers... arrays) : stride_(row_bytes * row_step) {
    while (unit_ > 2 && (row_bytes % unit_ || !AreAligned(unit_, arrays...))) unit_ /= 2;
    units_per_row_ = Divisor(row_bytes / unit_);
  }

  // Starts to copy `rows` rows, and fills the tile with zeros up to a multiple of 16 rows.
  template <typename T>
  __device__ void Load(Tile<T> tile, const T* source, int rows) const {
    ForEachUnit(tile, RoundUp(rows, 16), [&]<int kBytes>(int row, char* shared, int64_t offset) {
      const char* const global = reinterpret_cast<const char*>(source) + offset;
      if constexpr (kBytes == 2) {
        *reinterpret_cast<uint16_t*>(shared) =
            row < rows ? *reinterpret_cast<const uint16_t*>(global) : 0;
      } else {
        ptx::CopyAsync<kBytes>(ptx::ToShared(shared), global, row < rows);
      }
    });
  }

  template <typename T>
  __device__ void Store(Tile<T> tile, T* destination, int rows) const {
    ForEachUnit(tile, rows, [&]<int kBytes>(int, char* shared, int64_t offset) {
      Vector<__half, kBytes / 2>::Load(shared).Store(reinterpret_cast<char*>(destination) + offset);
    });
  }

 private:
  template <typename T, typename Visit>
  __device__ __forceinline__ void ForEachUnit(Tile<T> tile, int rows, Visit visit) const {
    const auto walk = [&]<int kBytes>() {
      // A thread keeps its column, so that the loop is two additions. The few threads past the
      // last whole row of units rest.
      const int rows_at_once = units_per_row_.Divide(blockDim.x);
      auto [row, unit] = units_per_row_.DivMod(threadIdx.x);
      if (row >= rows_at_once) return;
      char* shared = reinterpret_cast<char*>(tile.At(row, 0)) + unit * kBytes;
      int64_t offset = row * stride_ + unit * kBytes;
#pragma unroll 4
      for (; row < rows; row += rows_at_once) {
        visit.template operator()<kBytes>(row, shared, offset);
        shared += rows_at_once * tile.pitch * sizeof(T);
        offset += rows_at_once * stride_;
      }
    };
    if (unit_ == 16) return walk.template operator()<16>();
    if (unit_ == 8) return walk.template operator()<8>();
    if constexpr (sizeof(T) <= 4) {
      if (unit_ == 4) return walk.template operator()<4>();
    }
    if constexpr (sizeof(T) == 2) walk.template operator()<2>();
  }

  int64_t stride_;
  int unit_ = 16;  // The widest access that the width and the alignment allow.
  Divisor units_per_row_;
};

}  // namespace jax_ops::batch_fc
