// WarpMma's products, for keys and values in float8_e4m3fn beside 16-bit queries.
//
// The bytes are widened in registers, exactly. ldmatrix takes them for pairs of 16 bits, so a lane
// gets other columns than the tensor cores expect. The queries and the sums follow that order.
#pragma once

#include "attention/float8.cuh"
#include "attention/sm80/warp_mma.cuh"

namespace jax_ops::attention {

template <typename Element, int kWidth_>
struct Float8Mma {
  using T = Element;
  using Wide = WarpMma<T, kWidth_, false>;
  static constexpr int kWidth = kWidth_;
  static constexpr bool kExact = false;
  static constexpr int kDataBytes = kWidth;
  using Streamed = SwizzledRows<kDataBytes>;

  // Of each 16 columns, a lane has the four from 4 * (lane % 4) on.
  class OwnRows {
   public:
    __device__ void Load(const char* group) {
      address_ = ptx::ToShared(group) + LaneIndex() / 4 * Wide::kRowBytes + LaneIndex() % 4 * 8;
    }

    __device__ void Get(int step, uint32_t (&a)[4]) const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto four = ptx::LoadShared<uint2>(address_ + 8 * half * Wide::kRowBytes + 32 * step);
        a[half] = four.x, a[half + 2] = four.y;
      }
    }

   private:
    ptx::SharedAddress address_;
  };

  template <Side, int kGroups>
  __device__ static void RowProducts(Scores (&s)[kGroups], const OwnRows& own, const char* ring,
                                     const int (&slots)[kGroups]) {
    memset(s, 0, sizeof(s));
#pragma unroll 4
    for (int step = 0; step < kWidth / 32; ++step) {
      uint32_t a[2][4], b[4];
      own.Get(2 * step, a[0]), own.Get(2 * step + 1, a[1]);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        ptx::LoadMatrices(b, LaneRow(ring + slots[g], 32 * step));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ptx::Mma<T>(s[g][i % 2], a[i / 2], WidenPair<T, 0, 1>(b[i]), WidenPair<T, 2, 3>(b[i]));
      }
    }
  }

  // Of each 16 columns, one tile holds the even ones and the next the odd ones.
  template <int kColumns>
  struct Sums : Wide::template Sums<kColumns> {
    __device__ void Add(const Scores& weights, const char* group) {
      uint32_t a[4], b[4];
      PackSums<T>(weights, a);
#pragma unroll
      for (int n = 0; n < kColumns / 32; ++n) {
        ptx::LoadMatricesTransposed(b, LaneRow(group, 32 * n));
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          ptx::Mma<T>(this->tiles[4 * n + i], a, WidenPair<T, 0, 2>(b[i]),
                      WidenPair<T, 0, 2>(b[i + 1]));
          ptx::Mma<T>(this->tiles[4 * n + i + 1], a, WidenPair<T, 1, 3>(b[i]),
                      WidenPair<T, 1, 3>(b[i + 1]));
        }
      }
    }

    template <typename Out>
    __device__ void Store(int half, float factor, Out* row, int columns) const {
#pragma unroll
      for (int n = 0; n < kColumns / 16; ++n) {
        float four[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) four[i] = this->tiles[2 * n + i % 2][2 * half + i / 2] * factor;
        if (16 * n < columns) Vector<Out, 4>::From(four).Store(row + 16 * n + LaneIndex() % 4 * 4);
      }
    }
  };

 private:
  // Matrices 0 and 1 are the two halves of the 16 keys, and 2 and 3 their next 16 columns.
  __device__ static ptx::SharedAddress LaneRow(const char* group, int byte) {
    return Streamed::Along(Wide::template LaneOfRows<Streamed>(group), byte);
  }
};

}  // namespace jax_ops::attention
