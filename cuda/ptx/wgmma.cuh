// A warpgroup's asynchronous matrix products, 64 x 64 x 16, on 16-bit types.
//
// Operands in shared memory are panels: 64 rows of 128 bytes, on a 1024-byte boundary, in the copy
// engine's 128-byte swizzle (a row's 16-byte piece i is at place i ^ (row % 8)).
#pragma once

#include "ptx/sm90.cuh"

namespace jax_ops::ptx {

inline constexpr int kPanelBytes = 64 * 128;

// Warp w holds rows 16 w to 16 w + 15. [g][j] is Mma's accumulator for columns 16 g + 8 j and on.
using PanelSums = float[4][2][4];

// The low word of a matrix descriptor. Adding n / 16 moves it n bytes on.
__device__ inline uint32_t PanelDescriptor(SharedAddress panel) { return panel >> 4 | 64 << 16; }

// The high word: eight rows are 1024 bytes apart, and the swizzle is 128 bytes wide.
inline constexpr uint32_t kDescriptorHigh = 64 | 1 << 30;

// Products go between a Begin and an End. The registers that they use must not be touched until
// End.
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void EndProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving its own uses of the sums past a Begin or an End.
__device__ inline void Pin(PanelSums& sums) {
#pragma unroll
  for (int i = 0; i < 32; ++i) asm volatile("" : "+f"(sums[i / 8][i / 4 % 2][i % 4])::"memory");
}

// An asm statement needs its text and its operands spelled out, so these are macros.
#define JAX_OPS_SUM_4(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define JAX_OPS_SUM_8(d) JAX_OPS_SUM_4(d[0]), JAX_OPS_SUM_4(d[1])
#define JAX_OPS_SUMS(d) \
  JAX_OPS_SUM_8(d[0]), JAX_OPS_SUM_8(d[1]), JAX_OPS_SUM_8(d[2]), JAX_OPS_SUM_8(d[3])
#define JAX_OPS_WGMMA(type)                                                                 \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                               \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// sums (+)= a * transpose(b), over the 16 columns at which both descriptors point.
template <typename T, bool kAccumulate>
__device__ inline void MultiplyRows(PanelSums& sums, uint32_t a, uint32_t b) {
#define JAX_OPS_ISSUE(type)                                                                 \
  asm volatile(                                                                             \
      "{\n.reg .b64 a, b;\nmov.b64 a, {%32, %34};\nmov.b64 b, {%33, %34};\n" JAX_OPS_WGMMA( \
          type) "a, b, %35, 1, 1, 0, 0;\n}"                                                 \
      : JAX_OPS_SUMS(sums)                                                                  \
      : "r"(a), "r"(b), "n"(kDescriptorHigh), "n"(int{kAccumulate}))
  if constexpr (std::is_same_v<T, __half>) {
    JAX_OPS_ISSUE("f16");
  } else {
    JAX_OPS_ISSUE("bf16");
  }
#undef JAX_OPS_ISSUE
}

// sums += a * b, where a is Mma's left operand and b points at 16 rows of a panel.
template <typename T>
__device__ inline void MultiplyColumns(PanelSums& sums, const uint32_t (&a)[4], uint32_t b) {
#define JAX_OPS_ISSUE(type)                                               \
  asm volatile("{\n.reg .b64 b;\nmov.b64 b, {%36, %37};\n" JAX_OPS_WGMMA( \
                   type) "{%32, %33, %34, %35}, b, 1, 1, 1, 1;\n}"        \
               : JAX_OPS_SUMS(sums)                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(kDescriptorHigh))
  if constexpr (std::is_same_v<T, __half>) {
    JAX_OPS_ISSUE("f16");
  } else {
    JAX_OPS_ISSUE("bf16");
  }
#undef JAX_OPS_ISSUE
}

#undef JAX_OPS_WGMMA
#undef JAX_OPS_SUMS
#undef JAX_OPS_SUM_8
#undef JAX_OPS_SUM_4

}  // namespace jax_ops::ptx
