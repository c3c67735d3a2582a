// From run-time values to template arguments, by way of generic lambdas.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/types.h"

namespace jax_ops {

// Calls `launch.template operator()<T>()` with the C++ type of a floating-point DType.
template <typename Launcher>
cudaError_t DispatchFloat(DType type, Launcher launch) {
  switch (type) {
    case DType::kFloat16:
      return launch.template operator()<__half>();
    case DType::kBFloat16:
      return launch.template operator()<__nv_bfloat16>();
    case DType::kFloat32:
      return launch.template operator()<float>();
    case DType::kFloat64:
      return launch.template operator()<double>();
    default:
      return cudaErrorInvalidValue;
  }
}

// The same for two operands of one type, or of float32 and a 16-bit type.
template <typename Launcher>
cudaError_t DispatchFloatPair(DType first, DType second, Launcher launch) {
  return DispatchFloat(first, [&]<typename A>() {
    return DispatchFloat(second, [&]<typename B>() {
      if constexpr (std::is_same_v<A, B> || sizeof(A) + sizeof(B) == 6) {
        return launch.template operator()<A, B>();
      } else {
        return cudaErrorInvalidValue;
      }
    });
  });
}

}  // namespace jax_ops
