// Two ways to lay out rows in shared memory, so that a column of 8 rows lies in different banks.
#pragma once

#include "arch/sm80/ptx.cuh"

namespace jax_ops::attention {

// A lane then reads a whole row at constant offsets from one register. But every other row starts
// inside a sector of 32 bytes, and an asynchronous copy fetches such a row from L2 twice.
template <int kDataBytes>
struct PaddedRows {
  static constexpr int kPitch = kDataBytes + 16;

  __device__ static int Offset(int row, int byte) { return row * kPitch + byte; }

  // `bytes` further along a row, from somewhere in its first 32. They are a multiple of 32.
  __device__ static ptx::SharedAddress Along(ptx::SharedAddress address, int bytes) {
    return address + bytes;
  }
};

// Each row permutes its pieces of 16 bytes. Row 0 must start on a multiple of 128 bytes.
template <int kDataBytes>
struct SwizzledRows {
  static constexpr int kPitch = kDataBytes == 64 ? 64 : CeilDiv(kDataBytes, 128) * 128;

  __device__ static int Offset(int row, int byte) {
    return row * kPitch + (byte ^ 16 * (kPitch == 64 ? row >> 1 & 3 : row & 7));
  }

  __device__ static ptx::SharedAddress Along(ptx::SharedAddress address, int bytes) {
    return (address ^ (bytes & 127)) + (bytes & ~127);
  }
};

// The offset of a byte so many rows below `row`. Either layout repeats every 8 rows, so for a
// constant `below` most of this is constant too.
template <typename Layout>
__device__ int OffsetBelow(int row, unsigned below, int byte) {
  return Layout::Offset(row + below % 8, byte) + below / 8 * 8 * Layout::kPitch;
}

}  // namespace jax_ops::attention
