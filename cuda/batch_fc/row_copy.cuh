// Moves rows of any width between global memory and a padded tile, coalesced, by a whole block.
#pragma once

#include "batch_fc/warp_product.cuh"
#include "common/divmod.cuh"

namespace jax_ops::batch_fc {

// A thread keeps its column and steps down the rows, so that a move costs two additions.
class RowCopy {
 public:
  // Rows are `row_step` rows apart in each of the `arrays` that this will copy from or to.
  template <typename... Pointers>
  RowCopy(int threads, int row_bytes, int pitch_bytes, int64_t row_step, Pointers... arrays)
      : stride_(row_bytes * row_step), pitch_(pitch_bytes) {
    while (unit_ > 2 && (row_bytes % unit_ || !AreAligned(unit_, arrays...))) unit_ /= 2;
    units_per_row_ = Divisor(row_bytes / unit_);
    rows_at_once_ = threads / units_per_row_.value();
    global_step_ = rows_at_once_ * stride_;
    shared_step_ = rows_at_once_ * pitch_;
  }

  // Starts to copy `rows` rows, and fills the tile with zeros up to a multiple of 16 rows.
  template <typename T>
  __device__ void Load(T* tile, const T* source, int rows) const {
    ForEachUnit(tile, source, rows, [&]<int kBytes>(char* shared, char* global) {
      if constexpr (kBytes == 2) {
        *reinterpret_cast<uint16_t*>(shared) = *reinterpret_cast<const uint16_t*>(global);
      } else {
        ptx::CopyAsync<kBytes>(ptx::ToShared(shared), global);
      }
    });
    if (rows % 16 == 0) return;
#pragma unroll 1
    for (int byte = rows * pitch_ + 16 * threadIdx.x; byte < RoundUp(rows, 16) * pitch_;
         byte += 16 * blockDim.x) {
      Vector<float>{}.Store(reinterpret_cast<char*>(tile) + byte);
    }
  }

  template <typename T>
  __device__ void Store(T* tile, T* destination, int rows) const {
    ForEachUnit(tile, destination, rows, [&]<int kBytes>(char* shared, char* global) {
      Vector<__half, kBytes / 2>::Load(shared).Store(global);
    });
  }

 private:
  template <typename T, typename Visit>
  __device__ __forceinline__ void ForEachUnit(T* tile, const T* array, int rows,
                                              Visit visit) const {
    const auto [row, unit] = units_per_row_.DivMod(ptx::Opaque(threadIdx.x));
    // The few threads past the last whole row of units rest.
    int rows_left = row < rows_at_once_ ? rows - row : 0;
    char* shared = reinterpret_cast<char*>(tile) + row * pitch_ + unit * unit_;
    char* global = reinterpret_cast<char*>(const_cast<T*>(array)) + row * stride_ + unit * unit_;
    const auto walk = [&]<int kBytes>() {
#pragma unroll 1
      for (; rows_left > 0; rows_left -= 4 * rows_at_once_) {
#pragma unroll
        for (int i = 0; i < 4; ++i, shared += shared_step_, global += global_step_) {
          if (i * rows_at_once_ < rows_left) visit.template operator()<kBytes>(shared, global);
        }
      }
    };
    if (unit_ == 16) return walk.template operator()<16>();
    if (unit_ == 8) return walk.template operator()<8>();
    if constexpr (sizeof(T) <= 4) {
      if (unit_ == 4) return walk.template operator()<4>();
    }
    if constexpr (sizeof(T) == 2) walk.template operator()<2>();
  }

  int64_t stride_, global_step_;
  int pitch_, shared_step_, rows_at_once_;
  int unit_ = 16;  // The widest access that the width and the alignment allow.
  Divisor units_per_row_;
};

}  // namespace jax_ops::batch_fc
