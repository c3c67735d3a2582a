// A warp's 16x16 matrix products on tiles in shared memory.
#pragma once

#include "batch_fc/api.h"
#include "common/dispatch.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "ptx/sm80.cuh"

namespace jax_ops::batch_fc {

template <typename T>
struct Tile {
  T* data;
  int pitch;

  __device__ T* At(int row, int column) const { return data + row * pitch + column; }
};

// On the tensor cores, or with kExact in plain multiply-adds. A lane holds 8 sums, in pairs of
// adjacent columns: sums[j][i] is row lane / 4 + 8 * (i / 2), column 8 * j + 2 * (lane % 4) + i
// % 2.
template <typename Element, bool kExact>
struct WarpProduct {
  using T = Element;
  using S = Sum<T>;
  using Sums = S[2][4];
  // The summed axis must be padded with zeros to a multiple of this.
  static constexpr int kStep = (kExact ? 16 : 32) / sizeof(T);

  // An odd number of 16-byte pieces, which puts the same column of 8 rows in different banks.
  __host__ __device__ static constexpr int Pitch(int width) {
    return RoundUp(width, kStep) | kVectorSize<T>;
  }

  // Calls `visit(row, column, first, second)` for each of the lane's pairs.
  template <typename Visit>
  __device__ static void ForEachPair(const Sums& sums, Visit visit) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        visit(LaneIndex() / 4 + 8 * half, 8 * j + LaneIndex() % 4 * 2, sums[j][2 * half],
              sums[j][2 * half + 1]);
      }
    }
  }

  // sums[m][n] += a[m][k] * b[n][k], for k below `depth`.
  __device__ static void AddRowsByRows(Sums& sums, Tile<T> a, Tile<T> b, int depth) {
    const int lane = LaneIndex();
    if constexpr (kExact) {
      for (int k = 0; k < depth; k += kStep) {
        Vector<T> rows[2], columns[4];
#pragma unroll
        for (int i = 0; i < 2; ++i) rows[i] = Vector<T>::Load(a.At(lane / 4 + 8 * i, k));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          columns[i] = Vector<T>::Load(b.At(i / 2 * 8 + lane % 4 * 2 + i % 2, k));
#pragma unroll
        for (int e = 0; e < kStep; ++e) {
#pragma unroll
          for (int i = 0; i < 8; ++i)
            sums[i / 4][i % 4] += rows[i % 4 / 2][e] * columns[i / 4 * 2 + i % 2][e];
        }
      }
    } else {
      const ptx::SharedAddress a_row = ptx::ToShared(a.At(lane % 16, 0)) + lane / 16 * 16;
      const ptx::SharedAddress b_row =
          ptx::ToShared(b.At(lane % 8 + lane / 16 * 8, 0)) + lane / 8 % 2 * 16;
#pragma unroll 2
      for (int k = 0; k < depth; k += kStep) {
        uint32_t left[4], right[4];
        ptx::LoadMatrices(left, a_row + k * sizeof(T));
        ptx::LoadMatrices(right, b_row + k * sizeof(T));
        Multiply(sums, left, right);
      }
    }
  }

  // sums[m][n] += a[k][m] * b[k][n], for 16 values of k.
  __device__ static void AddColumnsByColumns(Sums& sums, Tile<T> a, Tile<T> b) {
    const int lane = LaneIndex();
    if constexpr (kExact) {
#pragma unroll 8
      for (int k = 0; k < 16; ++k) {
        const T rows[2] = {*a.At(k, lane / 4), *a.At(k, lane / 4 + 8)};
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const auto columns = Vector<T, 2>::Load(b.At(k, 8 * j + lane % 4 * 2));
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[j][i] += rows[i / 2] * columns[i % 2];
        }
      }
    } else if constexpr (sizeof(T) == 4) {
      // Any order of k will do, and this one has no bank conflicts.
#pragma unroll
      for (int k = 0; k < 16; k += 8) {
        uint32_t left[4], right[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          left[i] = BitCast<uint32_t>(*a.At(k + lane % 4 * 2 + i / 2, lane / 4 + i % 2 * 8));
          right[i] = BitCast<uint32_t>(*b.At(k + lane % 4 * 2 + i % 2, lane / 4 + i / 2 * 8));
        }
        Multiply(sums, left, right);
      }
    } else {
      uint32_t left[4], right[4];
      ptx::LoadMatricesTransposed(left,
                                  ptx::ToShared(a.At(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8)));
      ptx::LoadMatricesTransposed(right, ptx::ToShared(b.At(lane % 16, lane / 16 * 8)));
      Multiply(sums, left, right);
    }
  }

 private:
  __device__ static void Multiply(Sums& sums, uint32_t (&left)[4], uint32_t (&right)[4]) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[i] = ptx::RoundToTf32(BitCast<float>(left[i]));
        right[i] = ptx::RoundToTf32(BitCast<float>(right[i]));
      }
    }
    ptx::Mma<T>(sums[0], left, right[0], right[1]);
    ptx::Mma<T>(sums[1], left, right[2], right[3]);
  }
};

// Calls `launch.template operator()<WarpProduct<...>>()` for the call's type and precision.
template <typename Launcher>
cudaError_t DispatchProduct(const BatchFcArgs& args, Launcher launch) {
  return DispatchFloat(args.type, [&]<typename T>() {
    if constexpr (sizeof(T) == 4) {
      if (args.full_precision) return launch.template operator()<WarpProduct<T, true>>();
    }
    return launch.template operator()<WarpProduct<T, sizeof(T) == 8>>();
  });
}

}  // namespace jax_ops::batch_fc
