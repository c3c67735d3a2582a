// The steps of the general kernels that look at single pairs of a query row and a key: the mask's
// holes, the bias and dropout.
#pragma once

#include "attention/softmax.cuh"

namespace jax_ops::attention {

// 1 over the share of weights that dropout keeps.
__device__ inline float DropoutScale(const Problem& p, int sequence) {
  return p.dropout_rate ? 1 / (1 - p.dropout_rate[sequence]) : 1;
}

// The same hash as jax_ops/_attention/dropout.py. The seeds are odd.
__device__ inline bool IsDropped(uint32_t seed, uint32_t other_seed, uint32_t limit) {
  return seed * other_seed < limit;
}

// For saved programs without `odd_seeds`.
__device__ inline bool IsDroppedByAnySeeds(uint32_t seed, uint32_t other_seed, uint32_t limit) {
  const uint32_t mixed = (seed ^ other_seed) * 0x85ebca6bu;
  return IsDropped(mixed ^ mixed >> 15, 0xc2b2ae35u, limit);
}

__device__ inline uint32_t DropLimit(const Problem& p, int sequence) {
  return fmaxf(p.dropout_rate[sequence], 0) * 0x1p32f;
}

template <Side kSide>
__device__ const uint32_t* SeedsOf(const Problem& p, int sequence, int head) {
  return kSide == Side::kQueries ? p.row_seeds + p.FirstStatistic(sequence, head)
                                 : p.key_seeds + int64_t{sequence} * p.keys;
}

// Starts to copy the seed of a row or key. There must be dropout.
template <Side kSide>
__device__ void CopySeed(const Problem& p, int sequence, int head, int index,
                         const void* destination) {
  ptx::CopyAsync<4>(ptx::ToShared(destination), SeedsOf<kSide>(p, sequence, head) + index,
                    index < p.Count<kSide>());
}

// Calls `drop(g, j, i)` for each of a lane's dropped pairs. Their odd seeds are in shared memory,
// from the lane's first own one and from the first group's.
template <int kGroups>
__device__ __forceinline__ void ForEachDropped(const void* own, const void* streamed,
                                               const uint32_t& limit, auto drop) {
  const auto* const seeds = static_cast<const uint32_t*>(own);
  ForEachSum<kGroups>([&](int g, int j, int i) {
    const auto seed =
        BitCast<uint32_t>(ColumnScalar(static_cast<const float*>(streamed) + 16 * g, j, i));
    if (IsDropped(seeds[i / 2 * 8], seed, limit)) drop(g, j, i);
  });
}

// In elements, where a key head's part of the bias starts. Offset counts within a sequence.
template <typename Offset>
__device__ int64_t BiasHeadOffset(const Problem& p, const Place& place) {
  return p.by_bias_repeat.Divide(place.sequence) * p.bias.size +
         static_cast<Offset>(p.bias.Offset(place.head * p.group, 0));
}

// A lane's pairs in kGroups groups of Scores, for one key head. It reads global memory in place.
template <Side kOwn, int kGroups>
class Pairs {
 public:
  // A bit for each score.
  using Bits = uint32_t;
  static_assert(8 * kGroups <= 32);
  static constexpr Bits kAll = ~Bits{0} >> (32 - 8 * kGroups);

  // The lane's two own indices, and the first streamed one. Past the end, they count as the last.
  __device__ Pairs(const Problem& p, int sequence, int head, int first_own, int second_own,
                   int first_streamed)
      : p_(p),
        sequence_(sequence),
        head_(head),
        own_{min(first_own, p.Count<kOwn>() - 1), min(second_own, p.Count<kOwn>() - 1)},
        streamed_(first_streamed + LaneIndex() % 4 * 2) {}

  // Calls `visit(g, j, i, row, key)`.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    ForEachSum<kGroups>([&](int g, int j, int i) {
      const int streamed = min(streamed_ + 16 * g + 8 * j + i % 2, p_.Count<Other(kOwn)>() - 1);
      kOwn == Side::kQueries ? visit(g, j, i, own_[i / 2], streamed)
                             : visit(g, j, i, streamed, own_[i / 2]);
    });
  }

  // The pairs for which `test(row, key)` holds.
  template <typename Test>
  __device__ __forceinline__ Bits Select(Test test) const {
    Bits bits = 0;
    ForEach([&](int g, int j, int i, int row, int key) {
      bits |= test(row, key) ? BitOf(g, j, i) : 0;
    });
    return bits;
  }

  __device__ static constexpr Bits BitOf(int g, int j, int i) { return 1u << (8 * g + 4 * j + i); }
  // Those of one of the two own indices.
  __device__ static constexpr Bits RowBits(int half) { return kAll & 0x33333333u << 2 * half; }

  __device__ static void Fill(Scores (&s)[kGroups], Bits bits, float value) {
    ForEachSum<kGroups>([&](int g, int j, int i) {
      if (bits & BitOf(g, j, i)) s[g][j][i] = value;
    });
  }

  // The pairs outside their row's range, or hidden by the mask. There must be ranges.
  __device__ Bits Holes() const {
    const Reach* const ranges = p_.key_ranges + int64_t{sequence_} * p_.queries;
    const Bits outside = Select([&](int row, int key) {
      const Reach& reach = ranges[p_.by_group.Divide(row)];
      return (key < reach.begin) | (key >= reach.end);
    });
    if (!p_.mask.whole.data) return outside;
    const auto* const mask = static_cast<const uint8_t*>(p_.mask.whole.data) +
                             p_.by_mask_repeat.Divide(sequence_) * p_.mask.size;
    return outside | Select([&](int row, int key) { return !mask[IndexIn(p_.mask, row, key)]; });
  }

  // Clamped.
  __device__ void LoadBias(Scores (&biases)[kGroups], const Logits& logits) const {
    const int64_t first = p_.by_bias_repeat.Divide(sequence_) * p_.bias.size;
    const auto load = [&]<typename T>(const T* array) {
      ForEach([&](int g, int j, int i, int row, int key) {
        biases[g][j][i] = BitCast<float>(uint32_t{array[first + IndexIn(p_.bias, row, key)]});
      });
    };
    // As raw bits, so that both 16-bit types share their loads.
    const bool is_wide = p_.bias.type == DType::kFloat32, is_half = p_.bias.type == DType::kFloat16;
    is_wide ? load(static_cast<const uint32_t*>(p_.bias.whole.data))
            : load(static_cast<const uint16_t*>(p_.bias.whole.data));
    ForEachSum<kGroups>([&](int g, int j, int i) {
      const auto bits = BitCast<uint32_t>(biases[g][j][i]);
      biases[g][j][i] = logits.Clamp(is_half ? Vector<__half, 2>{{bits}}[0]
                                             : BitCast<float>(bits << (is_wide ? 0 : 16)));
    });
  }

  // To transformed scores.
  __device__ void AddBias(Scores (&s)[kGroups], const Logits& logits) const {
    if (!p_.bias.whole.data) return;
    Scores biases[kGroups];
    LoadBias(biases, logits);
    ForEachSum<kGroups>(
        [&](int g, int j, int i) { logits.AddClamped(s[g][j][i], biases[g][j][i]); });
  }

  __device__ Bits Dropped() const {
    if (!p_.dropout_rate) return 0;
    const uint32_t limit = DropLimit(p_, sequence_);
    const uint32_t* const row_seeds = SeedsOf<Side::kQueries>(p_, sequence_, head_);
    const uint32_t* const key_seeds = SeedsOf<Side::kKeys>(p_, sequence_, head_);
    return Select([&](int row, int key) {
      const uint32_t seed = row_seeds[row], other_seed = key_seeds[key];
      return p_.odd_seeds ? IsDropped(seed, other_seed, limit)
                          : IsDroppedByAnySeeds(seed, other_seed, limit);
    });
  }

  // Takes the gradients of the weights after dropout to those of the weights before it.
  __device__ void UndoDropout(Scores (&grad)[kGroups], Bits dropped) const {
    if (!p_.dropout_rate) return;
    const float scale = DropoutScale(p_, sequence_);
    ForEachSum<kGroups>([&](int g, int j, int i) { grad[g][j][i] *= scale; });
    Fill(grad, dropped, 0);
  }

 private:
  __device__ int64_t IndexIn(const PairArray& array, int row, int key) const {
    const auto [token, member] = p_.by_group.DivMod(row);
    return array.Offset(head_ * p_.group + member, token) + key * array.key_stride;
  }

  const Problem& p_;
  int sequence_, head_, own_[2], streamed_;
};

}  // namespace jax_ops::attention
