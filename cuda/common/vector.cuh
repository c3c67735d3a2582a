// Wide memory accesses, and conversion between storage types and the types that sums run in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "common/types.h"

namespace jax_ops {

template <typename T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Elements in a 16-byte access.
template <typename T>
inline constexpr int kVectorSize = 16 / sizeof(T);

// For two arrays that are read side by side.
template <typename A, typename B>
inline constexpr int kCommonVectorSize = std::max(kVectorSize<A>, kVectorSize<B>);

// Work that starts on a multiple of this many elements fills whole cache lines, in any type.
inline constexpr int kLineElements = 64;

// By value: given a reference to memory, memcpy would read it a byte at a time.
template <typename To, typename From>
__device__ To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Two floats, rounded to a 16-bit type in one instruction.
template <typename T>
__device__ uint32_t PackPair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return BitCast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

// Calls `visit(g, j, i)` for each index of a lane's sums of kGroups 16x16 products.
template <int kGroups, typename Visit>
__device__ __forceinline__ void ForEachSum(Visit visit) {
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(g, j, i);
    }
  }
}

// A lane's sums of a 16x16 product, rounded to be the left operand of another.
template <typename T>
__device__ void PackSums(const float (&sums)[2][4], uint32_t (&fragments)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    fragments[i] = PackPair<T>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// N elements that move as one access (or as 16-byte pieces), held as raw words so that 16-bit
// values stay two to a register until they are used.
template <typename T, int N = kVectorSize<T>>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];

  __device__ Sum<T> operator[](int i) const {
    if constexpr (!kPaired) {
      return static_cast<Sum<T>>(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      return static_cast<float>(BitCast<T>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)));
    } else {
      return BitCast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    }
  }

  __device__ bool HasSignBit() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < N; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        bits |= words[i / 2];
      } else {
        bits |= BitCast<uint32_t>(static_cast<float>((*this)[i]));
      }
    }
    return bits & (kPaired ? 0x80008000u : 0x80000000u);
  }

  __device__ static Vector From(const Sum<T>* values) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < N; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        vector.words[i / 2] = PackPair<T>(values[i], values[i + 1]);
      } else {
        vector.words[i] = static_cast<T>(values[i]);
      }
    }
    return vector;
  }

  __device__ static Vector Load(const void* source) { return *static_cast<const Vector*>(source); }
  __device__ void Store(void* destination) const { *static_cast<Vector*>(destination) = *this; }

  // Through the intrinsic: beside a branch that stores elements, a plain store is split into words.
  // With kStreams, and in the next, the bytes are the first to leave the caches.
  template <bool kStreams = false>
  __device__ void StoreGlobal(void* destination) const {
    auto* next = static_cast<Piece*>(destination);
#pragma unroll
    for (const Piece piece : BitCast<Pieces>(*this).at)
      kStreams ? __stcs(next++, piece) : __stwb(next++, piece);
  }

  __device__ static Vector LoadStreaming(const void* source) {
    const auto* next = static_cast<const Piece*>(source);
    Pieces pieces;
#pragma unroll
    for (Piece& piece : pieces.at) piece = __ldcs(next++);
    return BitCast<Vector>(pieces);
  }

 private:
  static constexpr int kBytes = N * sizeof(T);
  using Piece =
      std::conditional_t<kBytes <= 4, unsigned, std::conditional_t<kBytes == 8, uint2, uint4>>;
  struct Pieces {
    Piece at[(kBytes + sizeof(Piece) - 1) / sizeof(Piece)];
  };
};

// Elements [begin, end) of a global array, in vectors whose index is a multiple of N. Vectors at
// the ends, and all of them if the array itself is misaligned, move one element at a time.
template <int N>
struct Span {
  int begin, end;
  bool aligned;

  __device__ bool Holds(int index) const { return begin <= index && index < end; }
  __device__ bool IsWhole(int index) const { return aligned && begin <= index && index + N <= end; }

  template <typename T>
  __device__ Vector<T, N> Load(const T* array, int index, Sum<T> outside = 0) const {
    if (IsWhole(index)) return Vector<T, N>::Load(array + index);
    struct {
      T values[N];
    } elements;
    T(&values)[N] = elements.values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = static_cast<T>(outside);
    if (index < end) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (Holds(index + i)) values[i] = array[index + i];
      }
    }
    return BitCast<Vector<T, N>>(elements);
  }

  template <typename T>
  __device__ void Store(T* array, int index, const Sum<T> (&values)[N]) const {
    if (IsWhole(index)) return Vector<T, N>::From(values).StoreGlobal(array + index);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (Holds(index + i)) array[index + i] = static_cast<T>(values[i]);
    }
  }
};

}  // namespace jax_ops
