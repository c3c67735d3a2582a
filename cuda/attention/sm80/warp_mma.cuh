// A warp's matrix products on groups of 16 rows in shared memory.
#pragma once

#include "arch/sm80/ptx.cuh"
#include "attention/sm80/shared_rows.cuh"
#include "attention/window.cuh"
#include "common/dispatch.cuh"
#include "common/vector.cuh"

namespace jax_ops::attention {

// Heads are padded with zeros to kWidth. With kExact, float32 products keep float32's accuracy.
// kLean reads more from shared memory, to leave a pass more registers. The warp's own rows are
// padded, and `Layout` is that of the streamed ones.
template <typename Element, int kWidth_, bool kExact_, bool kLean = false,
          template <int> class Layout = PaddedRows>
struct WarpMma {
  using T = Element;
  template <bool kIsLean>
  using LeanIf = WarpMma<T, kWidth_, kExact_, kIsLean, Layout>;
  using Swizzled = WarpMma<T, kWidth_, kExact_, kLean, SwizzledRows>;
  static constexpr int kWidth = kWidth_;
  static constexpr bool kExact = kExact_;
  static constexpr bool kIsFloat = sizeof(T) == 4;
  static constexpr int kDataBytes = kWidth * sizeof(T);
  using Own = PaddedRows<kDataBytes>;
  using Streamed = Layout<kDataBytes>;
  static constexpr int kRowBytes = Own::kPitch;
  static constexpr int kGroupBytes = 16 * kRowBytes;
  static constexpr int kSteps = kDataBytes / 32;
  // Whether the warp's own rows fit in registers.
  static constexpr bool kResident = kSteps <= 8 && !kExact && !kLean;

  // Streamed rows go through this once, where they land, and not in each warp that reads them.
  __device__ static void RoundIfTf32(uint32_t (&fragments)[4]) {
    if constexpr (kIsFloat && !kExact) {
#pragma unroll
      for (uint32_t& bits : fragments) bits = ptx::RoundToTf32(BitCast<float>(bits));
    }
  }

  // Exact products split each operand into two TF32 values and drop the product of the low parts.
  // The sum runs outside the tensor cores, which truncate as they accumulate. kSwapped sums in the
  // order of b * a, so that a score has the same bits whichever side a pass owns.
  template <bool kSwapped = false>
  __device__ static void Multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (kExact) {
      const auto high = [](uint32_t x) { return ptx::RoundToEvenTf32(BitCast<float>(x)); };
      const auto low = [&](uint32_t x) {
        return ptx::RoundToEvenTf32(BitCast<float>(x) - BitCast<float>(high(x)));
      };
      const uint32_t a_high[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
      const uint32_t a_low[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
      float product[4] = {};
      if (!kSwapped) ptx::Mma<T>(product, a_low, high(b0), high(b1));
      ptx::Mma<T>(product, a_high, low(b0), low(b1));
      if (kSwapped) ptx::Mma<T>(product, a_low, high(b0), high(b1));
      ptx::Mma<T>(product, a_high, high(b0), high(b1));
#pragma unroll
      for (int i = 0; i < 4; ++i) c[i] += product[i];
    } else {
      ptx::Mma<T>(c, a, b0, b1);
    }
  }

  // Two of those, with the fragments of one LoadMatrices.
  template <bool kSwapped = false>
  __device__ static void MultiplyPair(float (&first)[4], float (&second)[4], const uint32_t (&a)[4],
                                      const uint32_t (&b)[4]) {
    Multiply<kSwapped>(first, a, b[0], b[1]), Multiply<kSwapped>(second, a, b[2], b[3]);
  }

  // The lane's address for a LoadMatrices on the first 16 by 16 of a group. The first is for a left
  // operand, and the second for a right one. A transposing load takes the other.
  template <typename Rows = Streamed>
  __device__ static ptx::SharedAddress LaneOfRows(const char* group, unsigned lane = LaneIndex()) {
    return ptx::ToShared(group) + Rows::Offset(lane % 16, lane / 16 * 16);
  }
  template <typename Rows = Streamed>
  __device__ static ptx::SharedAddress LaneOfColumns(const char* group,
                                                     unsigned lane = LaneIndex()) {
    return ptx::ToShared(group) + Rows::Offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
  }

  // From either address, on to the same place `step` squares of 16 along group `g`.
  __device__ static ptx::SharedAddress SquareOf(ptx::SharedAddress lane, int g, int step) {
    return Streamed::Along(lane, 32 * step) + 16 * g * Streamed::kPitch;
  }

  // The left operand of RowProducts.
  template <typename Rows>
  class LeftRows {
   public:
    __device__ void Load(const char* group) {
      address_ = LaneOfRows<Rows>(group);
      if constexpr (kResident) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) Read(step, fragments_[step]);
      }
    }

    __device__ void Get(int step, uint32_t (&a)[4]) const {
      if constexpr (kResident) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = fragments_[step][i];
      } else {
        Read(step, a);
      }
    }

   private:
    __device__ void Read(int step, uint32_t (&a)[4]) const {
      ptx::LoadMatrices(a, Rows::Along(address_, step * 32));
      RoundIfTf32(a);
    }

    ptx::SharedAddress address_;
    uint32_t fragments_[kResident ? kSteps : 1][4];
  };
  using OwnRows = LeftRows<Own>;

  // s[g] = own * transpose(the group at ring + slots[g]).
  template <Side kOwn,
            int kUnroll = (kResident ? kSteps
                           : kLean   ? 2
                                     : 4),
            int kGroups>
  __device__ static void RowProducts(Scores (&s)[kGroups], const auto& own, const char* ring,
                                     const int (&slots)[kGroups]) {
    const ptx::SharedAddress row = LaneOfColumns(ring);
    memset(s, 0, sizeof(s));
#pragma unroll kUnroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t a[4], b[4];
      own.Get(step, a);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        ptx::LoadMatrices(b, Streamed::Along(row + slots[g], step * 32));
        MultiplyPair<kOwn == Side::kKeys>(s[g][0], s[g][1], a, b);
      }
    }
  }

  // 16 rows of kColumns sums. Float tiles hold their columns permuted; Store undoes it.
  template <int kColumns>
  struct Sums {
    float tiles[kColumns / 8][4];

    __device__ void Clear() { memset(tiles, 0, sizeof(tiles)); }

    __device__ void Scale(const float (&factors)[2]) {
#pragma unroll
      for (auto& tile : tiles) {
#pragma unroll
        for (int i = 0; i < 4; ++i) tile[i] *= factors[i / 2];
      }
    }

    // Adds weights * (kColumns columns of the 16 rows at `group`).
    __device__ void Add(const Scores& weights, const char* group) {
      if constexpr (kIsFloat) {
        const int lane = LaneIndex();
        // Any order of the summed index, and of the columns, will do. This one takes the weights
        // as they lie, and reads 16 bytes of the group at a time.
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float (&w)[4] = weights[j];
          uint32_t a[4] = {BitCast<uint32_t>(w[0]), BitCast<uint32_t>(w[2]),
                           BitCast<uint32_t>(w[1]), BitCast<uint32_t>(w[3])};
          RoundIfTf32(a);
          const auto row = [&](int i) {
            return group + Streamed::Offset(8 * j + lane % 4 * 2 + i, lane / 4 * 16);
          };
#pragma unroll
          for (int n = 0; n < kColumns / 32; ++n) {
            const auto even = Vector<uint32_t>::Load(row(0) + n * 128);
            const auto odd = Vector<uint32_t>::Load(row(1) + n * 128);
#pragma unroll
            for (int i = 0; i < 4; ++i) Multiply(tiles[4 * n + i], a, even.words[i], odd.words[i]);
          }
        }
      } else {
        uint32_t a[4];
        PackSums<T>(weights, a);
        const ptx::SharedAddress row = LaneOfRows(group);
#pragma unroll
        for (int n = 0; n < kColumns / 16; ++n) {
          uint32_t b[4];
          ptx::LoadMatricesTransposed(b, Streamed::Along(row, n * 32));
          MultiplyPair(tiles[2 * n], tiles[2 * n + 1], a, b);
        }
      }
    }

    // Writes `factor` times the first `columns` sums of the lane's row lane / 4 + 8 * half.
    // The whole warp must call it; a lane with no row passes no columns.
    template <typename Out>
    __device__ void Store(int half, float factor, Out* row, int columns) const {
      const int quad = LaneIndex() % 4;
      const auto at = [&](int tile, int i) { return tiles[tile][2 * half + i] * factor; };
#pragma unroll
      for (int n = 0; n < kColumns / 32; ++n) {
        const int column = 32 * n + 8 * quad;
        if constexpr (kIsFloat) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const Vector<float> values = {
                {at(4 * n, i), at(4 * n + 1, i), at(4 * n + 2, i), at(4 * n + 3, i)}};
            if (column + 4 * i < columns) values.Store(row + column + 4 * i);
          }
        } else if constexpr (sizeof(Out) == 4) {
#pragma unroll
          for (int tile = 4 * n; tile < 4 * n + 4; ++tile) {
            const Vector<float, 2> values = {{at(tile, 0), at(tile, 1)}};
            if (8 * tile < columns) values.Store(row + 8 * tile + 2 * quad);
          }
        } else {
          Vector<T> values;
#pragma unroll
          for (int i = 0; i < 4; ++i)
            values.words[i] = PackPair<T>(at(4 * n + i, 0), at(4 * n + i, 1));
          TransposeQuad(values.words);
          if (column < columns) values.Store(row + column);
        }
      }
    }
  };

  // Word i of lane j becomes word j of lane i, within each four lanes.
  __device__ static void TransposeQuad(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = LaneIndex() & bit;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i & bit) continue;
        const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
        words[i] = upper ? got : words[i];
        words[i + bit] = upper ? words[i + bit] : got;
      }
    }
  }
};

// Calls `launch.template operator()<WarpMma<...>, kGeneral>()` for the problem.
template <typename Launcher>
cudaError_t DispatchMma(const AttentionArgs& args, Launcher launch) {
  const auto by_form = [&]<typename Mma>() {
    return args.IsGeneral() ? launch.template operator()<Mma, true>()
                            : launch.template operator()<Mma, false>();
  };
  const auto by_width = [&]<typename T, bool kExact>() {
    const int width = args.head_size();
    if (width <= 64) return by_form.template operator()<WarpMma<T, 64, kExact>>();
    if (width <= 128) return by_form.template operator()<WarpMma<T, 128, kExact>>();
    if constexpr (sizeof(T) == 2) {
      if (width > 256) return launch.template operator()<WarpMma<T, 512, kExact>, true>();
    }
    return by_form.template operator()<WarpMma<T, 256, kExact>>();
  };
  return DispatchFloat(args.type, [&]<typename T>() {
    if constexpr (sizeof(T) == 8) {
      return cudaErrorInvalidValue;
    } else {
      if constexpr (sizeof(T) == 4) {
        if (args.full_precision) return by_width.template operator()<T, true>();
      }
      return by_width.template operator()<T, false>();
    }
  });
}

}  // namespace jax_ops::attention
