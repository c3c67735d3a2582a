// cap * tanh(logit / cap). Most logits are well inside the cap, where a polynomial gives that with
// no exponential.
#pragma once

#include "common/math.cuh"

namespace jax_ops::losses {

class SoftCap {
 public:
  // 0 for none.
  explicit SoftCap(double cap) : cap_(cap), inverse_(1 / cap), small_(kSmallTanh * cap) {
    // The polynomials take the logit itself, unless that would put their terms out of range.
    const bool is_moderate = 1e-3 <= cap && cap <= 1e3;
    const double step = is_moderate ? 1 / cap : 1;
    unit_ = is_moderate ? 1 : 1 / cap, quick_ = is_moderate ? small_ : 0;
    for (int i = 0; i < kFineTerms; ++i) fine_[i] = kFine[i] * std::pow(step, 2 * i + 2);
    for (int i = 0; i < kRoughTerms; ++i) rough_[i] = kRough[i] * std::pow(step, 2 * i + 1);
  }

  template <typename S>
  __device__ S size() const {
    return cap_.As<S>();
  }

  // `largest` is the logits' largest size. A logit gets the same bits whatever others it is with.
  template <typename S, int kCount>
  __device__ void Apply(S (&logits)[kCount], S largest) const {
    if constexpr (sizeof(S) == 4) {
      if (largest < quick_) {
#pragma unroll
        for (S& logit : logits) logit = fmaf(logit, Shortfall(logit), logit);
        return;
      }
    }
#pragma unroll
    for (S& logit : logits) {
      const S x = logit * inverse_.As<S>();
      S capped;
      if constexpr (sizeof(S) == 4) {
        capped = fabsf(logit) < small_ ? fmaf(logit, Shortfall(logit * unit_), logit)
                                       : size<S>() * copysignf(FastTanh(fabsf(x) * kTanhUnit), x);
      } else {
        capped = size<S>() * tanh(x);
      }
      if (logit != -kInfinity<S>) logit = capped;
    }
  }

  template <typename S, int kCount>
  __device__ void Apply(S (&logits)[kCount]) const {
    S largest = 0;
#pragma unroll
    for (const S logit : logits) largest = fmax(largest, fabs(logit));
    Apply(logits, largest);
  }

  template <typename S>
  __device__ S Of(S logit) const {
    S one[] = {logit};
    return Apply(one), one[0];
  }

  // The derivative, from the value.
  template <typename S>
  __device__ S Slope(S capped) const {
    const S inverse = inverse_.As<S>(), magnitude = fabs(capped);
    return Saturate((size<S>() - magnitude) * inverse * fma(magnitude, inverse, S{1}));
  }

  // tanh(logit / cap) to 2.4e-6 of itself, for a logit whose size is below `rough_limit`.
  __device__ float RoughTanh(float logit) const {
    return logit * Polynomial(rough_, logit * logit);
  }
  __device__ float rough_limit() const { return quick_; }

 private:
  // Beyond this, FastTanh's error is a few steps.
  static constexpr double kSmallTanh = 0.6;
  static constexpr int kFineTerms = 5, kRoughTerms = 4;
  // In x^2: (tanh(x) / x - 1) / x^2, which gives the ratio to 3e-9, and tanh(x) / x.
  static constexpr double kFine[] = {-0.333332986, 0.133319587, -0.0537866838, 0.020805385,
                                     -0.00590586802};
  static constexpr double kRough[] = {1, -0.333194733, 0.130899787, -0.0414584838};

  template <int kTerms>
  __device__ static float Polynomial(const float (&terms)[kTerms], float x) {
    float sum = terms[kTerms - 1];
#pragma unroll
    for (int i = kTerms - 2; i >= 0; --i) sum = fmaf(sum, x, terms[i]);
    return sum;
  }

  __device__ float Shortfall(float x) const { return x * x * Polynomial(fine_, x * x); }

  Real cap_, inverse_;
  float small_, quick_, unit_;
  float fine_[kFineTerms], rough_[kRoughTerms];
};

}  // namespace jax_ops::losses
