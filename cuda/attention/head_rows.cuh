// The rows of one key head of one sequence, in global memory.
#pragma once

#include "arch/sm80/ptx.cuh"
#include "attention/window.cuh"

namespace jax_ops::attention {

// The lanes that copy one row together.
template <typename Mma>
inline constexpr int kCopyLanes =
    Mma::kDataBytes / 16 < kWarpSize ? Mma::kDataBytes / 16 : kWarpSize;

template <Side kSide>
class HeadRows {
 public:
  __device__ HeadRows(const Problem& p, const HeadArray& array, int sequence, int head)
      : HeadRows(p, array,
                 static_cast<char*>(array.data) + sequence * array.sequence_bytes +
                     head * p.PerToken<kSide>() * array.row_bytes) {}

  // `first` is Row(0).
  __device__ HeadRows(const Problem& p, const HeadArray& array, char* first)
      : p_(p), array_(array), first_(first) {}

  __device__ int row_bytes() const { return array_.row_bytes; }

  __device__ char* Row(unsigned index, int byte = 0) const {
    const unsigned token_bytes = array_.token_bytes, row_bytes = array_.row_bytes;
    if constexpr (kSide == Side::kKeys) return first_ + byte + uint64_t{index} * token_bytes;
    // Rows follow one another, but for a gap after each token: two multiply-adds.
    const unsigned token = p_.by_group.Divide(index), gap = token_bytes - p_.group * row_bytes;
    return first_ + byte + uint64_t{index} * row_bytes + uint64_t{token} * gap;
  }

  // 0 for a row past the end.
  __device__ int Bytes(int index) const { return index < p_.Count<kSide>() ? array_.row_bytes : 0; }

  // Starts to copy this lane's share of a row, padded with zeros.
  template <typename Mma>
  __device__ void Copy(int index, unsigned lane, ptx::SharedAddress destination) const {
#pragma unroll
    for (int done = 0; done < Mma::kDataBytes; done += kCopyLanes<Mma> * 16) {
      const int byte = done + lane % kCopyLanes<Mma> * 16;
      const int rows = byte < array_.row_bytes ? p_.Count<kSide>() : 0;
      ptx::CopyAsync<16>(destination + byte, Row(index, byte), index < rows);
    }
  }

  // For arrays that are not aligned: the same shares of the 16 rows from `first` on, at once.
  template <typename Mma>
  __device__ void CopyByElements(int first, unsigned lane, ptx::SharedAddress group) const {
    using T = typename Mma::T;
#pragma unroll 1
    for (int piece = lane * 16; piece < 16 * Mma::kDataBytes; piece += kWarpSize * 16) {
      const int row = piece / Mma::kDataBytes, first_byte = piece % Mma::kDataBytes;
#pragma unroll 1
      for (int byte = first_byte; byte < first_byte + 16; byte += sizeof(T))
        ptx::StoreShared(group + row * Mma::kRowBytes + byte, Element<T>(first + row, byte));
    }
  }

  // Zero outside the array.
  template <typename T>
  __device__ T Element(int index, int byte) const {
    return byte < Bytes(index) ? *reinterpret_cast<const T*>(Row(index, byte))
                               : static_cast<T>(0.f);
  }

  // Writes columns `first_column` and on of a warp's 16 rows, which start at `first`.
  template <typename T, typename Sums>
  __device__ void Store(const Sums& sums, int first, const float (&factors)[2],
                        int first_column = 0) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first + LaneIndex() / 4 + 8 * half;
      sums.Store(half, factors[half], reinterpret_cast<T*>(Row(index)) + first_column,
                 Bytes(index) / static_cast<int>(sizeof(T)) - first_column);
    }
  }

 private:
  const Problem& p_;
  const HeadArray& array_;
  char* first_;
};

}  // namespace jax_ops::attention
