// Division by a launch constant as a multiplication and a shift.
#pragma once

#include "common/types.h"

namespace jax_ops {

// Exact for dividends from 0 to 2^31 - 1.
class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  Divisor() = default;
  __host__ __device__ explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    // ceil(2^(32 + shift) / value) has 33 bits; the top one is the `+ dividend` in Divide.
    multiplier_ = static_cast<uint32_t>(CeilDiv(uint64_t{1} << (32 + shift_), value));
  }

  __host__ __device__ int value() const { return value_; }

  __host__ __device__ int Divide(int dividend) const {
    const uint32_t n = dividend;
    return (static_cast<uint32_t>(uint64_t{n} * multiplier_ >> 32) + n) >> shift_;
  }

  // For any dividend that is not negative.
  __host__ __device__ int64_t DivideWide(int64_t dividend) const {
    return dividend <= INT32_MAX ? Divide(dividend) : dividend / value_;
  }

  __host__ __device__ Result DivMod(int dividend) const {
    const int quotient = Divide(dividend);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 0;
  int shift_ = 0;
};

}  // namespace jax_ops
