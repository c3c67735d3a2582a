// A warpgroup's asynchronous matrix products on 16-bit types: 64 x n x 16, for n of 32 to 256.
//
// Operands in shared memory are panels: rows of 128 bytes, from a 1024-byte boundary, in TMA's
// 128-byte swizzle (a row's 16-byte piece i is at place i ^ (row % 8)).
#pragma once

#include "arch/sm90/ptx.cuh"

namespace jax_ops::ptx {

// Warp w holds rows 16 w to 16 w + 15. [g][j] is Mma's accumulator for columns 16 g + 8 j and on.
template <int kGroups>
using ProductSums = float[kGroups][2][4];

// The low word of a matrix descriptor, for panels `panel_bytes` apart. Adding n / 16 moves it n
// bytes on.
__device__ inline uint32_t PanelDescriptor(SharedAddress panel, int panel_bytes) {
  // In a cluster, an address's high bits name the block.
  return ((panel & 0x3ffff) >> 4) + (panel_bytes << 12);
}

// The high word: eight rows are 1024 bytes apart, and the swizzle is 128 bytes wide.
inline constexpr uint32_t kDescriptorHigh = 64 | 1 << 30;

// A batch of products goes between a Begin and a Commit. The registers that they use must not be
// touched until a Wait leaves only later batches pending.
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending = 0>
__device__ inline void WaitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving its own uses of the sums past a Begin or a Wait.
template <int kGroups>
__device__ inline void Pin(ProductSums<kGroups>& sums) {
#pragma unroll
  for (int i = 0; i < 8 * kGroups; ++i)
    asm volatile("" : "+f"(sums[i / 8][i / 4 % 2][i % 4])::"memory");
}

// An asm statement needs its text and its operands spelled out, so these are macros.
#define JAX_OPS_SUM_4(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define JAX_OPS_SUM_8(d) JAX_OPS_SUM_4(d[0]), JAX_OPS_SUM_4(d[1])
#define JAX_OPS_SUM_32(g)                                                         \
  JAX_OPS_SUM_8(sums[g]), JAX_OPS_SUM_8(sums[g + 1]), JAX_OPS_SUM_8(sums[g + 2]), \
      JAX_OPS_SUM_8(sums[g + 3])
#define JAX_OPS_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define JAX_OPS_FIRST_32 \
  JAX_OPS_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JAX_OPS_NEXT_32                                                                        \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
// `before` and `after` are the text around the instruction's name and sums, for each width.
#define JAX_OPS_WGMMA_AS(type, before_64, after_64, before_128, after_128, ...)            \
  if constexpr (kGroups == 4) {                                                            \
    asm volatile("{\n.reg .b64 a, b;\n" before_64                                          \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." type " {" JAX_OPS_FIRST_32  \
                 "}, " after_64 ";\n}"                                                     \
                 : JAX_OPS_SUM_32(0)                                                       \
                 : __VA_ARGS__);                                                           \
  } else {                                                                                 \
    static_assert(kGroups == 8);                                                           \
    asm volatile("{\n.reg .b64 a, b;\n" before_128                                         \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." type " {" JAX_OPS_FIRST_32 \
                 ", " JAX_OPS_NEXT_32 "}, " after_128 ";\n}"                               \
                 : JAX_OPS_SUM_32(0), JAX_OPS_SUM_32(4)                                    \
                 : __VA_ARGS__);                                                           \
  }
#define JAX_OPS_WGMMA(...)                     \
  if constexpr (std::is_same_v<T, __half>) {   \
    JAX_OPS_WGMMA_AS("f16.f16", __VA_ARGS__)   \
  } else {                                     \
    JAX_OPS_WGMMA_AS("bf16.bf16", __VA_ARGS__) \
  }

// sums (+)= a * transpose(b), over the 16 columns at which both descriptors point.
template <typename T, bool kAccumulate, int kGroups>
__device__ inline void MultiplyRows(ProductSums<kGroups>& sums, uint32_t a, uint32_t b) {
  JAX_OPS_WGMMA("mov.b64 a, {%32, %34};\nmov.b64 b, {%33, %34};\n", "a, b, %35, 1, 1, 0, 0",
                "mov.b64 a, {%64, %66};\nmov.b64 b, {%65, %66};\n", "a, b, %67, 1, 1, 0, 0", "r"(a),
                "r"(b), "n"(kDescriptorHigh), "n"(int{kAccumulate}))
}

// The same for 32 rows of b.
template <typename T, bool kAccumulate>
__device__ inline void MultiplyRows(ProductSums<2>& sums, uint32_t a, uint32_t b) {
#define JAX_OPS_WGMMA_32(type)                                                 \
  asm volatile(                                                                \
      "{\n.reg .b64 a, b;\nmov.b64 a, {%16, %18};\nmov.b64 b, {%17, %18};\n"   \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32." type " {" JAX_OPS_FIRST_16 \
      "}, a, b, %19, 1, 1, 0, 0;\n}"                                           \
      : JAX_OPS_SUM_8(sums[0]), JAX_OPS_SUM_8(sums[1])                         \
      : "r"(a), "r"(b), "n"(kDescriptorHigh), "n"(int{kAccumulate}))
  if constexpr (std::is_same_v<T, __half>) {
    JAX_OPS_WGMMA_32("f16.f16");
  } else {
    JAX_OPS_WGMMA_32("bf16.bf16");
  }
#undef JAX_OPS_WGMMA_32
}

// The same for 256 rows of b.
template <typename T>
__device__ inline void MultiplyRows(ProductSums<16>& sums, uint32_t a, uint32_t b,
                                    bool accumulate) {
#define JAX_OPS_LAST_64                                                                      \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, "    \
  "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define JAX_OPS_WGMMA_256(type)                                                                    \
  asm volatile(                                                                                    \
      "{\n.reg .b64 a, b;\n.reg .pred p;\nmov.b64 a, {%128, %130};\nmov.b64 b, {%129, %130};\n"    \
      "setp.ne.b32 p, %131, 0;\nwgmma.mma_async.sync.aligned.m64n256k16.f32." type                 \
      " {" JAX_OPS_FIRST_32 ", " JAX_OPS_NEXT_32 ", " JAX_OPS_LAST_64 "}, a, b, p, 1, 1, 0, 0;\n}" \
      : JAX_OPS_SUM_32(0), JAX_OPS_SUM_32(4), JAX_OPS_SUM_32(8), JAX_OPS_SUM_32(12)                \
      : "r"(a), "r"(b), "n"(kDescriptorHigh), "r"(int{accumulate}))
  if constexpr (std::is_same_v<T, __half>) {
    JAX_OPS_WGMMA_256("f16.f16");
  } else {
    JAX_OPS_WGMMA_256("bf16.bf16");
  }
#undef JAX_OPS_WGMMA_256
#undef JAX_OPS_LAST_64
}

// sums (+)= transpose(a) * b, over the 16 rows of one panel at which each descriptor points.
template <typename T, bool kAccumulate, int kGroups>
__device__ inline void MultiplyTransposed(ProductSums<kGroups>& sums, uint32_t a, uint32_t b) {
  JAX_OPS_WGMMA("mov.b64 a, {%32, %34};\nmov.b64 b, {%33, %34};\n", "a, b, %35, 1, 1, 1, 1",
                "mov.b64 a, {%64, %66};\nmov.b64 b, {%65, %66};\n", "a, b, %67, 1, 1, 1, 1", "r"(a),
                "r"(b), "n"(kDescriptorHigh), "n"(int{kAccumulate}))
}

// sums += a * b, where a is Mma's left operand and b points at 16 rows of one panel or two.
template <typename T, int kGroups>
__device__ inline void MultiplyColumns(ProductSums<kGroups>& sums, const uint32_t (&a)[4],
                                       uint32_t b) {
  JAX_OPS_WGMMA("mov.b64 b, {%36, %37};\n", "{%32, %33, %34, %35}, b, 1, 1, 1, 1",
                "mov.b64 b, {%68, %69};\n", "{%64, %65, %66, %67}, b, 1, 1, 1, 1", "r"(a[0]),
                "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(kDescriptorHigh))
}

// The same for a panel, and the first 16 or 32 columns of the next.
template <typename T, int kGroups>
  requires(kGroups == 5 || kGroups == 6)
__device__ inline void MultiplyColumns(ProductSums<kGroups>& sums, const uint32_t (&a)[4],
                                       uint32_t b) {
#define JAX_OPS_WGMMA_PART(type, n, descriptor, more_sums, fragments, ...)                 \
  asm volatile("{\n.reg .b64 b;\nmov.b64 b, {" descriptor                                  \
               "};\n"                                                                      \
               "wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type " {" JAX_OPS_FIRST_32 \
               ", %32, %33, %34, %35, %36, %37, %38, %39" more_sums "}, {" fragments       \
               "}, b, 1, 1, 1, 1;\n}"                                                      \
               : JAX_OPS_SUM_32(0), __VA_ARGS__                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(kDescriptorHigh))
#define JAX_OPS_WGMMA_80_96(type)                                                                 \
  if constexpr (kGroups == 5) {                                                                   \
    JAX_OPS_WGMMA_PART(type, "80", "%44, %45", "", "%40, %41, %42, %43", JAX_OPS_SUM_8(sums[4])); \
  } else {                                                                                        \
    JAX_OPS_WGMMA_PART(type, "96", "%52, %53", ", %40, %41, %42, %43, %44, %45, %46, %47",        \
                       "%48, %49, %50, %51", JAX_OPS_SUM_8(sums[4]), JAX_OPS_SUM_8(sums[5]));     \
  }
  if constexpr (std::is_same_v<T, __half>) {
    JAX_OPS_WGMMA_80_96("f16.f16")
  } else {
    JAX_OPS_WGMMA_80_96("bf16.bf16")
  }
#undef JAX_OPS_WGMMA_80_96
#undef JAX_OPS_WGMMA_PART
}

#undef JAX_OPS_WGMMA
#undef JAX_OPS_WGMMA_AS
#undef JAX_OPS_NEXT_32
#undef JAX_OPS_FIRST_32
#undef JAX_OPS_FIRST_16
#undef JAX_OPS_SUM_32
#undef JAX_OPS_SUM_8
#undef JAX_OPS_SUM_4

}  // namespace jax_ops::ptx
