// The bias in the portable kernels for wide windows. Their shared memory has no room for it, so
// each lane loads its own pairs. A sequence's part must have fewer than 2^31 elements.
#pragma once

#include "attention/pairs.cuh"

namespace jax_ops::attention {

// In elements, a pair's place in the bias is the sum of its key head's offset, its row's and its
// key's. Indices past the end count as the last. Without Opaque, all of this would take 64 bits.
template <Side kSide>
__device__ unsigned BiasOffset(const Problem& p, int index) {
  const int last = p.Count<kSide>() - 1;
  if constexpr (kSide == Side::kKeys) return ptx::Opaque(min(index, p.bias.key_stride ? last : 0));
  const auto [token, member] = p.by_group.DivMod(min(index, last));
  return ptx::Opaque(member * static_cast<int>(p.bias.head_stride) +
                     token * static_cast<int>(p.bias.token_stride));
}

__device__ inline bool HasFloatBias(const Problem& p) { return p.bias.type == DType::kFloat32; }

// Asks for the cache line of one pair, since a large bias does not stay in L2.
__device__ inline void PrefetchBias(const Problem& p, const Place& place, int row, int key) {
  const unsigned offset = BiasOffset<Side::kQueries>(p, row) + BiasOffset<Side::kKeys>(p, key);
  ptx::PrefetchToL2(static_cast<const char*>(p.bias.whole.data) +
                    (BiasHeadOffset<unsigned>(p, place) + offset) * (HasFloatBias(p) ? 4 : 2));
}

// A lane's bias for kGroups groups of Scores. Nothing waits for Fetch's loads until AddTo.
template <Side kOwn, int kGroups>
class WideBias {
 public:
  // From streamed index `first` on.
  __device__ void Fetch(const Problem& p, const Place& place, int first) {
    HasFloatBias(p) ? Load<uint32_t>(p, place, first) : Load<uint16_t>(p, place, first);
  }

  // To kGroups transformed groups.
  __device__ void AddTo(const Problem& p, const Logits& logits, Scores* s) {
    const auto convert = [&](auto function) {
      ForEachSum<kGroups>([&](int g, int j, int i) { bits_[g][j][i] = function(bits_[g][j], i); });
    };
    if (!HasFloatBias(p) && LoadsPairs(p))
      convert([](const uint32_t* bits, int i) { return bits[i & 2] >> i % 2 * 16; });
    if (p.bias.type == DType::kFloat16) {
      convert([](const uint32_t* bits, int i) {
        return BitCast<uint32_t>(Vector<__half, 2>{{bits[i]}}[0]);
      });
    } else if (!HasFloatBias(p)) {
      convert([](const uint32_t* bits, int i) { return bits[i] << 16; });
    }
    ForEachSum<kGroups>([&](int g, int j, int i) {
      logits.AddClamped(s[g][j][i], logits.Clamp(BitCast<float>(bits_[g][j][i])));
    });
  }

 private:
  // Whether one load takes a lane's two neighbouring keys.
  __device__ static bool LoadsPairs(const Problem& p) {
    return kOwn == Side::kQueries && p.has_aligned_bias;
  }

  template <typename Bits>
  __device__ void Load(const Problem& p, const Place& place, int first) {
    const Bits* const head =
        static_cast<const Bits*>(p.bias.whole.data) + BiasHeadOffset<unsigned>(p, place);
    const unsigned lane = ptx::Opaque(LaneIndex());
    const int own = place.first + lane / 4, streamed = first + lane % 4 * 2;
    // Opaque, so that each address is then one multiply-add.
    const Bits* const lines[] = {ptx::Opaque(head + BiasOffset<kOwn>(p, own)),
                                 ptx::Opaque(head + BiasOffset<kOwn>(p, own + 8))};
    if (LoadsPairs(p)) {
      return ForEachSum<kGroups>([&](int g, int j, int i) {
        if (i % 2) return;
        constexpr int kWords = sizeof(Bits) / 2;
        const unsigned key = min(streamed + 16 * g + 8 * j, p.keys - 2);
        const auto pair = Vector<uint32_t, kWords>::Load(lines[i / 2] + key);
        // An unset word would take a register for the whole kernel.
        bits_[g][j][i] = pair.words[0],
        bits_[g][j][i + 1] = kWords > 1 ? pair.words[kWords - 1] : 0;
      });
    }
    ForEachSum<kGroups>([&](int g, int j, int i) {
      if (i >= 2) return;
      const unsigned offset = BiasOffset<Other(kOwn)>(p, streamed + 16 * g + 8 * j + i);
      bits_[g][j][i] = lines[0][offset], bits_[g][j][i + 2] = lines[1][offset];
    });
  }

  uint32_t bits_[kGroups][2][4];
};

}  // namespace jax_ops::attention
