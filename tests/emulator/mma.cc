// The tensor cores. In a file of its own so that it alone is fully optimised.

#include "arch/sm80/ptx.cuh"

namespace jax_ops::ptx {
namespace {

// The one or two elements in a register, as the bits of two floats.
template <typename T>
void Widen(uint32_t bits, uint32_t* pair) {
  if constexpr (std::is_same_v<T, float>) {
    pair[0] = bits & ~0x1fffu, pair[1] = 0;
  } else {
    for (int i = 0; i < 2; ++i) {
      pair[i] = std::bit_cast<uint32_t>(float(std::bit_cast<T>(uint16_t(bits >> 16 * i))));
    }
  }
}

// To a float's digits, as the tensor cores do. Only float32 results are fine enough to show it.
double Truncate(double sum) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(sum) >> 29 << 29);
}

}  // namespace

template <typename T>
void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  // Four elements of the upper row, four of the lower row, and four of the column.
  const uint32_t registers[] = {a[0], a[2], a[1], a[3], b0, b1};
  emulator::Message message;
  for (int i = 0; i < 6; ++i) Widen<T>(registers[i], &message[2 * i]);
  const emulator::Message* lanes = emulator::ExchangeInWarp(message);
  const int lane = threadIdx.x % 32;
  // The product of two such elements is exact in a float.
  using Four = float __attribute__((vector_size(16)));
  const auto four = [](const emulator::Message& from, int first) {
    Four elements;
    std::memcpy(&elements, &from[first], sizeof(Four));
    return elements;
  };
  for (int i = 0; i < 4; ++i) {
    const emulator::Message* row = lanes + lane / 4 * 4;
    const emulator::Message* column = lanes + (lane % 4 * 2 + i % 2) * 4;
    double sums[4] = {c[i]};
    for (int k = 0; k < 4; ++k) {
      const Four terms = four(row[k], i / 2 * 4) * four(column[k], 8);
      for (int j = 0; j < 4; ++j) sums[j] += terms[j];
    }
    const double sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    c[i] = std::is_same_v<T, float> ? Truncate(sum) : sum;
  }
}

template void Mma<float>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void Mma<__half>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void Mma<__nv_bfloat16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);

}  // namespace jax_ops::ptx
