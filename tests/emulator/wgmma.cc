// Hopper's tensor cores. Lane 0 works out a warp's 16 rows of each product.

#include "arch/sm90/wgmma.cuh"

#include <vector>

namespace jax_ops::ptx {
namespace {

constexpr int kMostColumns = 256;

// Indexed by the bits.
template <typename T>
const float* Values() {
  static const std::vector<float> values = [] {
    std::vector<float> all(1 << 16);
    for (int i = 0; i < 1 << 16; ++i) all[i] = float(std::bit_cast<T>(uint16_t(i)));
    return all;
  }();
  return values.data();
}

// The lines of an operand from `first` on, as `to[summed index][line]`.
template <int kLines>
void Read(const Product& product, uint32_t descriptor, int first, int count,
          float (&to)[16][kLines]) {
  const float* const values = product.is_half ? Values<__half>() : Values<__nv_bfloat16>();
  const SharedAddress start = (descriptor & 0x3fff) << 4, panel = (descriptor >> 16 & 0x3fff) << 4;
  const auto piece = [](SharedAddress address) {
    return reinterpret_cast<const uint16_t*>(emulator::CheckedShared(Swizzled(address), 16));
  };
  for (int line = 0; line < count; line += product.is_transposed ? 8 : 1) {
    const int index = first + line;
    for (int k = 0; k < 16; k += product.is_transposed ? 1 : 8) {
      if (product.is_transposed) {
        const uint16_t* bits = piece(start + index / 64 * panel + k * 128 + index % 64 * 2);
        for (int i = 0; i < 8; ++i) to[k][line + i] = values[bits[i]];
      } else {
        const uint16_t* bits = piece(start + index * 128 + 2 * k);
        for (int i = 0; i < 8; ++i) to[k + i][line] = values[bits[i]];
      }
    }
  }
}

struct Lane {
  float* sums;
  uint16_t fragments[4][2];
};

void Multiply(const Product& product, const std::array<Lane, 32>& lanes, bool has_fragments) {
  float a[16][16], b[16][kMostColumns];
  Read(product, product.b, 0, product.columns, b);
  if (has_fragments) {
    const float* const values = product.is_half ? Values<__half>() : Values<__nv_bfloat16>();
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        a[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] =
            values[lanes[lane].fragments[i / 2][i % 2]];
      }
    }
  } else {
    Read(product, product.a, threadIdx.x / 32 % 4 * 16, 16, a);
  }
  for (int row = 0; row < 16; ++row) {
    for (int first = 0; first < product.columns; first += 16) {
      float sums[16] = {};
      for (int k = 0; k < 16; ++k) {
        for (int i = 0; i < 16; ++i) sums[i] += a[k][row] * b[k][first + i];
      }
      for (int i = 0; i < 16; ++i) {
        const Lane& lane = lanes[row % 8 * 4 + i % 8 / 2];
        float& sum = lane.sums[(first + i) / 8 * 4 + row / 8 * 2 + i % 2];
        sum = product.accumulates ? sum + sums[i] : sums[i];
      }
    }
  }
}

}  // namespace

void StartProduct(const Product& product, float* sums, const uint32_t* fragments) {
  Lane own{sums};
  if (fragments) std::memcpy(own.fragments, fragments, sizeof(own.fragments));
  emulator::Message message;
  std::memcpy(&message, &own, sizeof(own));
  const emulator::Message* const messages = emulator::ExchangeInWarp(message);
  if (threadIdx.x % 32) return;
  std::array<Lane, 32> lanes;
  for (int lane = 0; lane < 32; ++lane) std::memcpy(&lanes[lane], messages + lane, sizeof(Lane));
  emulator::Defer(emulator::Queue::kProducts, [=] { Multiply(product, lanes, fragments); });
}

}  // namespace jax_ops::ptx
