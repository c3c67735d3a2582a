// Instructions of sm_80 and later that CUDA C++ does not expose. The CPU emulator replaces this
// file. Fragment layouts are the PTX manual's: lane l holds row l / 4 of each 8-row matrix.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace jax_ops::ptx {

// An address in shared memory. 32-bit arithmetic on these is cheaper than on pointers.
using SharedAddress = uint32_t;

__device__ inline SharedAddress ToShared(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Hides where a value came from. The compiler then recomputes what depends on it here, instead of
// holding that in registers through the loop around.
__device__ inline int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
__device__ inline T* Opaque(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// A value of 2, 4, 8 or 16 bytes, in one access.
template <typename V>
__device__ inline V LoadShared(SharedAddress address) {
  return *static_cast<const V*>(__cvta_shared_to_generic(address));
}

// In assembly, because the compiler likes to split conditional stores into words.
template <typename V>
__device__ inline void StoreShared(SharedAddress address, V value) {
  uint32_t w[4] = {};
  memcpy(w, &value, sizeof(V));
  if constexpr (sizeof(V) == 16) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3])
                 : "memory");
  } else if constexpr (sizeof(V) == 8) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(w[0]), "r"(w[1])
                 : "memory");
  } else {
    *static_cast<V*>(__cvta_shared_to_generic(address)) = value;
  }
}

// Starts to copy the first `bytes` of 16, and fills the rest with zeros. With none, does nothing.
__device__ inline void CopyPrefixAsync(SharedAddress destination, const void* source, int bytes) {
  asm volatile(
      "{\n.reg .pred any;\nsetp.gt.s32 any, %2, 0;\n@any cp.async.cg.shared.global.L2::128B [%0], "
      "[%1], 16, %2;\n}" ::"r"(destination),
      "l"(source), "r"(bytes)
      : "memory");
}

// Starts a copy of 4, 8 or 16 bytes. Where `valid` is false it writes zeros and reads nothing.
template <int kBytes>
__device__ inline void CopyAsync(SharedAddress destination, const void* source, bool valid = true) {
  const int read = valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
                 "n"(kBytes), "r"(read)
                 : "memory");
  }
}

// CopyAsync<16> of what is not read again, and so should be the first to leave L2.
__device__ inline void CopyOnceAsync(SharedAddress destination, const void* source, bool valid) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   destination),
               "l"(source), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

// Closes this thread's group of copies.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `kPending` groups.
template <int kPending = 0>
__device__ inline void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A barrier, numbered 1 to 15, for `threads` threads of the block.
__device__ inline void SyncThreads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts towards the same barrier, and goes on.
__device__ inline void ArriveAt(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Sixteen bytes that other blocks see change all at once. They order no other access.
__device__ inline void LoadAsOne(uint32_t (&words)[4], const void* global) {
  uint64_t halves[2];
  asm volatile("{\n.reg .b128 x;\nld.relaxed.gpu.global.b128 x, [%2];\nmov.b128 {%0, %1}, x;\n}"
               : "=l"(halves[0]), "=l"(halves[1])
               : "l"(global)
               : "memory");
  memcpy(words, halves, 16);
}

__device__ inline void StoreAsOne(void* global, const uint32_t (&words)[4]) {
  uint64_t halves[2];
  memcpy(halves, words, 16);
  asm volatile(
      "{\n.reg .b128 x;\nmov.b128 x, {%1, %2};\nst.relaxed.gpu.global.b128 [%0], x;\n}" ::"l"(
          global),
      "l"(halves[0]), "l"(halves[1])
      : "memory");
}

__device__ inline void PauseForAnotherBlock() { __nanosleep(20); }

// Four 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the rows of matrix i.
__device__ inline void LoadMatrices(uint32_t (&fragments)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row)
               : "memory");
}

__device__ inline void LoadMatricesTransposed(uint32_t (&fragments)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row)
               : "memory");
}

// c[16x8] += a[16xK] b[Kx8], where K is 16 for the 16-bit types and 8 for float (as TF32).
template <typename T>
__device__ inline void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(std::is_same_v<T, float>);
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// The nearest TF32 value. Left to themselves the tensor cores truncate, which biases sums.
__device__ inline uint32_t RoundToTf32(float value) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// The same, with ties to even on every GPU. Before Hopper the instruction rounds them away from
// zero, and the remainder of a split into two TF32 values is often a tie.
__device__ inline uint32_t RoundToEvenTf32(float value) {
#if __CUDA_ARCH__ < 900
  const uint32_t bits = __float_as_uint(value);
  value = __uint_as_float(bits - ((bits & 0x3fff) == 0x1000));
#endif
  return RoundToTf32(value);
}

// The maxima of two pairs of 16-bit values. As with fmax, a number wins over NaN.
template <typename T>
__device__ inline uint32_t MaxOfPairs(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// The same of the absolute values of float16 pairs, where NaN wins. Their bits are in the order of
// bfloat16's too, whose sizes from 2^121 on may become NaN. Its own `abs` would cost an
// instruction.
__device__ inline uint32_t MaxOfPairSizes(uint32_t a, uint32_t b) {
  asm("abs.f16x2 %0, %0;\nabs.f16x2 %1, %1;\nmax.NaN.f16x2 %0, %0, %1;" : "+r"(a), "+r"(b));
  return a;
}

// Two float8_e4m3fn values, in bytes kLow and kHigh of a word, as a pair of float16. It is exact.
template <int kLow, int kHigh>
__device__ inline uint32_t WidenFloat8(uint32_t word) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  const uint16_t bytes =
      kHigh == kLow + 1 ? word >> 8 * kLow : __byte_perm(word, 0, kLow | kHigh << 4);
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#else
  // In float16's places, the bits are the value over 256. NaN has all seven set, so that it
  // carries into the exponent's top bit, which then completes a NaN.
  const uint32_t spread = __byte_perm(word, 0, 0x0404 | kLow << 4 | kHigh << 12);
  const uint32_t size = spread >> 1 & 0x3f803f80;
  pair = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
#endif
  return pair;
}

// One instruction each, good to about 22 bits. Subnormal values count as zero.
__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jax_ops::ptx
