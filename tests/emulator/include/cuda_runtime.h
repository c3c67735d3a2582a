// The built-in device functions that the kernels use.
#pragma once

#include <math.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <utility>

#include "scheduler.h"

using std::max;
using std::min;

inline void __syncthreads() { emulator::SyncThreads(0, blockDim.x); }
inline bool __syncthreads_or(bool predicate) {
  __shared__ int votes[1024];
  votes[threadIdx.x] = predicate;
  __syncthreads();
  const bool any = std::any_of(votes, votes + blockDim.x, [](int vote) { return vote; });
  __syncthreads();
  return any;
}
inline void __syncwarp() { emulator::ExchangeInWarp({}); }

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  emulator::Message message;
  std::memcpy(&message, &value, sizeof(T));
  std::memcpy(&value, &emulator::ExchangeInWarp(message)[lane % 32], sizeof(T));
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline unsigned __ballot_sync(unsigned, bool predicate) {
  const emulator::Message* messages = emulator::ExchangeInWarp({predicate});
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= messages[lane][0] << lane;
  return votes;
}

inline bool __any_sync(unsigned mask, bool predicate) { return __ballot_sync(mask, predicate); }
inline bool __all_sync(unsigned mask, bool predicate) { return !__any_sync(mask, !predicate); }

template <typename T, typename Join>
T ReduceInWarp(T value, Join join) {
  const emulator::Message* messages = emulator::ExchangeInWarp({static_cast<uint32_t>(value)});
  value = messages[0][0];
  for (int lane = 1; lane < 32; ++lane) value = join(value, static_cast<T>(messages[lane][0]));
  return value;
}

inline int __reduce_min_sync(unsigned, int x) { return ReduceInWarp(x, std::ranges::min); }
inline int __reduce_max_sync(unsigned, int x) { return ReduceInWarp(x, std::ranges::max); }
inline unsigned __reduce_or_sync(unsigned, unsigned x) { return ReduceInWarp(x, std::bit_or()); }
inline int __reduce_add_sync(unsigned, int x) { return ReduceInWarp(x, std::plus()); }

inline void __nanosleep(unsigned) { emulator::Sleep(); }
inline void __trap() { emulator::Fail(cudaErrorIllegalAddress); }
inline float __fmul_rn(float a, float b) {
  volatile float product = a * b;  // Never part of a multiply-add.
  return product;
}
inline unsigned atomicOr(unsigned* word, unsigned bits) {
  return std::exchange(*word, *word | bits);
}
inline unsigned atomicExch(unsigned* word, unsigned value) { return std::exchange(*word, value); }
inline int atomicExch(int* word, int value) { return std::exchange(*word, value); }
inline int atomicAdd(int* word, int term) { return std::exchange(*word, *word + term); }
inline unsigned atomicInc(unsigned* word, unsigned last) {
  return std::exchange(*word, *word >= last ? 0 : *word + 1);
}
inline int atomicMin(int* word, int value) { return std::exchange(*word, min(*word, value)); }
inline int atomicMax(int* word, int value) { return std::exchange(*word, max(*word, value)); }
inline unsigned long long atomicAdd(unsigned long long* word, unsigned long long term) {
  return std::exchange(*word, *word + term);
}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __vimax3_s32(int a, int b, int c) { return max(a, max(b, c)); }
inline unsigned __vimax3_u16x2(unsigned a, unsigned b, unsigned c) {
  return max({a & 0xffff, b & 0xffff, c & 0xffff}) | max({a >> 16, b >> 16, c >> 16}) << 16;
}

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

template <typename T>
T __ldcs(const T* source) {
  return *source;
}

template <typename T>
T __ldg(const T* source) {
  return *source;
}

template <typename T>
void __stcs(T* destination, T value) {
  *destination = value;
}

template <typename T>
void __stwb(T* destination, T value) {
  *destination = value;
}
