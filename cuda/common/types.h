// What argument structs are made of. Shared by handlers and kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_ops {

// kFloat8 is float8_e4m3fn, which only a paged cache has.
enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kBool, kFloat8, kOther };

// The type that sums of `type` run in.
constexpr DType SumType(DType type) { return type == DType::kFloat64 ? type : DType::kFloat32; }

constexpr int SizeOf(DType type) {
  return type == DType::kFloat64 ? 8 : type == DType::kFloat16 || type == DType::kBFloat16 ? 2 : 4;
}

// An operand that `repeat` consecutive batch elements share.
struct Shared {
  const void* data = nullptr;
  int64_t repeat = 1;

  // The part, of `size` elements, that belongs to batch element `index`.
  template <typename T>
  __host__ __device__ const T* At(int64_t index, int64_t size = 1) const {
    return static_cast<const T*>(data) + (repeat == 1      ? index
                                          : index < repeat ? 0
                                                           : index / repeat) *
                                             size;
  }
};

template <typename A, typename B>
__host__ __device__ constexpr A CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
__host__ __device__ constexpr A RoundUp(A a, B b) {
  return CeilDiv(a, b) * b;
}

template <typename... Pointers>
bool AreAligned(uintptr_t bytes, Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % bytes == 0) && ...);
}

}  // namespace jax_ops
