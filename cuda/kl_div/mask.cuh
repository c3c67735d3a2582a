// Reads `where` in place for one tile, whose elements count from its aligned start.
#pragma once

#include "common/divmod.cuh"
#include "kl_div/api.h"

namespace jax_ops {

// Each mask can Fetch a vector's flags along with its operands, and then tells what it Includes.

// For a tile inside one row, which the mask does not leave out as a whole.
class PartMask {
 public:
  // The tile's element 0 is the row's `first_class`, which may be negative.
  __device__ PartMask(const KlDivArgs& p, int64_t row, int64_t first_class)
      : flags_(p.where_has_classes ? p.where.At<uint8_t>(row, p.classes) + first_class : nullptr) {}

  template <int N>
  __device__ uint64_t Fetch(int index) const {
    using Word =
        std::conditional_t<N == 8, uint64_t, std::conditional_t<N == 4, uint32_t, uint16_t>>;
    if (!flags_) return ~uint64_t{0};
    if (N > 1 && reinterpret_cast<uintptr_t>(flags_) % N == 0)
      return *reinterpret_cast<const Word*>(flags_ + index);
    uint64_t flags = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) flags |= uint64_t{flags_[index + i]} << 8 * i;
    return flags;
  }

  __device__ static bool Includes(uint64_t flags, int, int i) { return flags >> 8 * i & 255; }

 private:
  const uint8_t* flags_;
};

struct NoMask {
  template <typename... Anything>
  __device__ explicit NoMask(const Anything&...) {}

  template <int N>
  __device__ static uint64_t Fetch(int) {
    return 0;
  }
};

// For a tile of whole rows.
class RowsMask : public NoMask {
 public:
  // A tile has far fewer rows, so a longer repeat can pass for this one, and 32 bits do.
  static constexpr int kLongestRepeat = 1 << 20;

  // The first row starts at element `skew`.
  __device__ RowsMask(const KlDivArgs& p, const Divisor& row_length, const Divisor& repeat,
                      int64_t first_row, int skew)
      : row_length_(row_length),
        repeat_(repeat),
        width_(p.where_has_classes ? p.classes : 1),
        skew_(skew),
        phase_(max(first_row % p.where.repeat + repeat.value() - p.where.repeat, int64_t{0})),
        flags_(p.where.At<bool>(first_row, width_)) {}

  __device__ bool Includes(uint64_t, int index, int i) const {
    const auto [row, column] = row_length_.DivMod(index + i - skew_);
    return flags_[repeat_.Divide(phase_ + row) * width_ + min(column, width_ - 1)];
  }

 private:
  const Divisor &row_length_, &repeat_;
  int width_, skew_, phase_;
  const bool* flags_;
};

}  // namespace jax_ops
