// Stands in for cuda/arch/sm80/ptx.cuh, following the PTX manual's description of each instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace jax_ops::ptx {

using emulator::ArriveAt;
using emulator::SyncThreads;

using SharedAddress = uint32_t;

inline SharedAddress ToShared(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::SharedMemory();
}

template <typename V>
V LoadShared(SharedAddress address) {
  return *reinterpret_cast<const V*>(emulator::CheckedShared(address, sizeof(V)));
}

template <typename V>
void StoreShared(SharedAddress address, V value) {
  *reinterpret_cast<V*>(emulator::CheckedShared(address, sizeof(V))) = value;
}

inline void CopyPrefixAsync(SharedAddress destination, const void* source, int bytes) {
  if (bytes > 0) emulator::StartCopy(emulator::CheckedShared(destination, 16), source, 16, bytes);
}

template <int kBytes>
void CopyAsync(SharedAddress destination, const void* source, bool valid = true) {
  emulator::StartCopy(emulator::CheckedShared(destination, kBytes), source, kBytes,
                      valid ? kBytes : 0);
}

inline void CopyOnceAsync(SharedAddress destination, const void* source, bool valid) {
  CopyAsync<16>(destination, source, valid);
}

inline int Opaque(int value) { return value; }

template <typename T>
T* Opaque(T* global) {
  return global;
}

inline void CommitCopies() { emulator::CommitCopies(); }

template <int kPending = 0>
void WaitForCopies() {
  emulator::WaitForCopies(kPending);
}

template <typename T>
uint32_t MaxOfPairs(uint32_t a, uint32_t b) {
  T first[2], second[2];
  std::memcpy(first, &a, 4), std::memcpy(second, &b, 4);
  for (int i = 0; i < 2; ++i) first[i] = T(fmaxf(float(first[i]), float(second[i])));
  std::memcpy(&a, first, 4);
  return a;
}

inline uint32_t MaxOfPairSizes(uint32_t a, uint32_t b) {
  const auto half = [&](int shift) {
    const uint32_t larger = std::max(a >> shift & 0x7fff, b >> shift & 0x7fff);
    return (larger > 0x7c00 ? 0x7fff : larger) << shift;
  };
  return half(0) | half(16);
}

template <int kLow, int kHigh>
uint32_t WidenFloat8(uint32_t word) {
  const auto widen = [&](int index) -> uint32_t {
    const int byte = word >> 8 * index & 255, exponent = byte >> 3 & 15, fraction = byte & 7;
    const float size = ldexpf(exponent ? 8 + fraction : fraction, max(exponent, 1) - 10);
    return __half(byte % 128 == 127 ? NAN : byte < 128 ? size : -size).bits;
  };
  return widen(kLow) | widen(kHigh) << 16;
}

inline void PrefetchToL2(const void*) {}

inline void LoadAsOne(uint32_t (&words)[4], const void* global) { std::memcpy(words, global, 16); }
inline void StoreAsOne(void* global, const uint32_t (&words)[4]) { std::memcpy(global, words, 16); }

// One cluster runs at a time, so a wait for a block that has not yet started fails the launch.
inline void PauseForAnotherBlock() {
  emulator::WaitUntil([] { return false; });
}

// Each lane reads the row that it names, and the warp then shares them out.
inline const emulator::Message* ExchangeRows(SharedAddress row) {
  emulator::Message message;
  std::memcpy(&message, emulator::CheckedShared(row, 16), 16);
  return emulator::ExchangeInWarp(message);
}

inline void LoadMatrices(uint32_t (&fragments)[4], SharedAddress row) {
  const emulator::Message* rows = ExchangeRows(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) fragments[i] = rows[8 * i + lane / 4][lane % 4];
}

inline void LoadMatricesTransposed(uint32_t (&fragments)[4], SharedAddress row) {
  const emulator::Message* rows = ExchangeRows(row);
  const int lane = threadIdx.x % 32, column = lane / 4;
  const auto element = [&](int r) { return rows[r][column / 2] >> column % 2 * 16 & 0xffff; };
  for (int i = 0; i < 4; ++i) {
    fragments[i] = element(8 * i + lane % 4 * 2) | element(8 * i + lane % 4 * 2 + 1) << 16;
  }
}

template <typename T>
void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

inline uint32_t RoundToTf32(float value) {
  return isnan(value) ? 0x7fffe000 : (std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffu;
}

inline uint32_t RoundToEvenTf32(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return RoundToTf32(std::bit_cast<float>(bits - ((bits & 0x3fff) == 0x1000)));
}

inline float FlushSubnormal(float x) { return fabsf(x) < 0x1p-126f ? 0 : x; }
inline float Exp2(float x) { return FlushSubnormal(exp2f(x)); }
inline float Log2(float x) { return log2f(x); }
inline float Reciprocal(float x) { return FlushSubnormal(1 / x); }

}  // namespace jax_ops::ptx
