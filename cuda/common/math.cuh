// Elementary functions: fast in float32, and the library's own in float64.
#pragma once

#include <cmath>
#include <limits>

#include "arch/sm80/ptx.cuh"
#include "common/vector.cuh"

namespace jax_ops {

template <typename T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <typename T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

inline constexpr double kLog2E = 1.4426950408889634;
inline constexpr double kLn2 = 0.6931471805599453;

// A launch constant in both sum types: converting on the device would cost more than using it.
struct Real {
  float narrow;
  double wide;

  explicit Real(double value) : narrow(value), wide(value) {}

  template <typename S>
  __device__ S As() const {
    return sizeof(S) == 4 ? static_cast<S>(narrow) : static_cast<S>(wide);
  }
};

__device__ inline float Exp2(float x) { return ptx::Exp2(x); }
__device__ inline double Exp2(double x) { return exp2(x); }

__device__ inline float FastExp(float x) { return ptx::Exp2(x * static_cast<float>(kLog2E)); }
__device__ inline double FastExp(double x) { return exp(x); }

__device__ inline float Reciprocal(float x) { return ptx::Reciprocal(x); }
__device__ inline double Reciprocal(double x) { return 1 / x; }

// To [0, 1], and NaN to 0.
__device__ inline float Saturate(float x) { return __saturatef(x); }
__device__ inline double Saturate(double x) { return fmin(fmax(x, 0.0), 1.0); }

// For normal positive x, with an absolute error of about 2e-7. The exponent is split off first,
// because the hardware's logarithm is only that good near 1.
__device__ inline float FastLog2(float x) {
  const int32_t bits = BitCast<int32_t>(x);
  const int32_t exponent = (bits - 0x3f3504f3) & 0xff800000;  // 0x3f3504f3 is sqrt(1/2).
  return fmaf(static_cast<float>(exponent), 0x1p-23f, ptx::Log2(BitCast<float>(bits - exponent)));
}

// tanh(x), from x * kTanhUnit: a caller can fold that into a factor of its own. Its error is
// absolute, about 2e-7: the hardware's own tanh is a thousand times worse.
inline constexpr float kTanhUnit = 2 * kLog2E;
__device__ inline float FastTanh(float scaled) { return 1 - 2 * Reciprocal(Exp2(scaled) + 1); }

template <typename T>
struct Sigmoid {
  T value, slope;

  // Through exp(-|x|), so that neither tail overflows or cancels.
  __device__ explicit Sigmoid(T x) {
    const T small = FastExp(-fabs(x));
    const T upper = Reciprocal(1 + small), lower = small * upper;
    value = x < 0 ? lower : upper;
    slope = lower * upper;
  }

  // The value alone needs no such care: where the exponential overflows, 0 is right.
  __device__ static T ValueOf(T x) { return Reciprocal(1 + FastExp(-x)); }
};

}  // namespace jax_ops
