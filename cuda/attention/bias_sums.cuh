// dBias = P * (dOut V^T - delta), summed over whatever the bias is broadcast along.
//
// A block owns one tile of the bias, and keeps its sums in registers while it goes through the
// sequences, heads and queries that share it, in order. It runs after the pass that writes delta.
// With `bias_splits`, it takes only a share of the sequences.
#pragma once

#include <utility>

#include "attention/id_bounds.cuh"
#include "attention/pairs.cuh"
#include "attention/ranges.cuh"
#include "attention/softmax_backward.cuh"

namespace jax_ops::attention {

// Tokens of one query head of one sequence.
struct BiasUse {
  int sequence, head, member, first_token;

  // Tokens past the end count as the last.
  __device__ int RowOf(const Problem& p, int local) const {
    return min(first_token + local, p.queries - 1) * p.group + member;
  }
};

// Cuts the bias into tiles of `tokens` by `keys`. A power of two of neighbours along the keys may
// go through their uses `in_step`.
struct BiasTiling {
  int tokens, keys, keys_in_step;
  int owned_heads, token_tiles, key_tiles;
  Shares sequences;
  int64_t blocks;

  BiasTiling(const AttentionArgs& args, int tokens, int keys, int in_step = 1)
      : tokens(tokens),
        keys(keys),
        keys_in_step(keys * in_step),
        owned_heads(args.bias.head_stride ? args.kv_heads * args.group : 1),
        token_tiles(args.bias.token_stride ? CeilDiv(args.queries, tokens) : 1),
        key_tiles(CeilDiv(args.keys, keys_in_step) * in_step),
        sequences(args.bias.whole.repeat, args.bias_splits),
        blocks(args.batch / args.bias.whole.repeat * args.bias_splits * owned_heads * token_tiles *
               key_tiles) {}
};

// The block's tile.
class BiasTile {
 public:
  int first_key, first_token;

  __device__ BiasTile(const Problem& p, const BiasTiling& tiling) : p_(p), tiling_(tiling) {
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      return static_cast<int>(std::exchange(rest, rest / count) % count);
    };
    first_key = take(tiling.key_tiles) * tiling.keys;
    first_token = take(tiling.token_tiles) * tiling.tokens;
    first_head_ = take(tiling.owned_heads), split_ = take(p.bias_splits), owner_ = rest;
  }

  __device__ BiasUse FirstUse() const {
    return UseOf(owner_ * p_.bias.whole.repeat, first_head_, first_token);
  }

  // Leaves out the uses whose ranges or documents miss all the tiles that are in step. A whole warp
  // calls this.
  template <typename Visit>
  __device__ void ForEachUse(Visit visit) const {
    const Range share = tiling_.sequences.Of(split_);
    const int first = owner_ * p_.bias.whole.repeat;
    const int heads = p_.bias.head_stride ? 1 : p_.kv_heads * p_.group;
    const int last_token = p_.bias.token_stride ? first_token : p_.queries - 1;
    const int key = first_key & -tiling_.keys_in_step;
    const Range keys{key, key + tiling_.keys_in_step};
    for (int sequence = first + share.begin; sequence < first + share.end; ++sequence) {
      for (int token = first_token; token <= last_token; token += tiling_.tokens) {
        const Range rows{token * p_.group, (token + tiling_.tokens) * p_.group};
        const Range met =
            Ranges<Side::kQueries>(sequence).Union(p_, rows.begin, rows.end - rows.begin);
        if (met.end <= keys.begin || met.begin >= keys.end) continue;
        if (p_.id_bounds && !IdsIn<Side::kQueries>(p_, sequence, rows)
                                 .Meets(IdsIn<Side::kKeys>(p_, sequence, keys)))
          continue;
        for (int head = first_head_; head < first_head_ + heads; ++head)
          visit(UseOf(sequence, head, token));
      }
    }
  }

  // Whether no pair of the tile is hidden or dropped.
  __device__ bool IsWhole(const BiasUse& use) const {
    if (p_.key_ranges || p_.query_ids || p_.dropout_rate) return false;
    const Range seen = Band<Side::kQueries>(p_, use.sequence)
                           .Intersection(p_, use.first_token * p_.group, tiling_.tokens * p_.group);
    return seen.begin <= first_key && first_key + tiling_.keys <= seen.end &&
           use.first_token + tiling_.tokens <= p_.queries;
  }

  // Where the keys of the tile's first token start.
  __device__ float* Gradient() const {
    float* const whole =
        p_.bias_splits > 1 ? p_.split_bias_grads + split_ * p_.bias_elements() : p_.bias_grad;
    return whole + owner_ * p_.bias.size + p_.bias.Offset(first_head_, first_token);
  }

 private:
  __device__ BiasUse UseOf(int sequence, int query_head, int token) const {
    const auto [head, member] = p_.by_group.DivMod(query_head);
    return {sequence, head, member, token};
  }

  const Problem& p_;
  const BiasTiling& tiling_;
  int first_head_, split_, owner_;
};

// What the other passes have left for a row.
struct alignas(16) BiasRow {
  Denominator denominator;  // The log-sum-exp would cost each weight several rounding steps.
  float delta;

  BiasRow() = default;
  __device__ BiasRow(const Problem& p, const BiasUse& use, int local) {
    const int64_t row = IndexOf(p, use, local);
    denominator = p.denominators[row], delta = p.delta[row];
  }

  __device__ static int64_t IndexOf(const Problem& p, const BiasUse& use, int local) {
    return p.FirstStatistic(use.sequence, use.head) + use.RowOf(p, local);
  }
};

// A warp's 16 tokens of the tile. Each use takes a Prepare and then an Add.
template <int kGroups>
class BiasSums {
 public:
  Scores sums[kGroups] = {};

  __device__ BiasSums(const Problem& p, const Logits& logits, const BiasTile& tile)
      : p_(p), logits_(logits), first_key_(tile.first_key) {
    PairsOf(tile.FirstUse()).LoadBias(biases_, logits);
  }

  __device__ static int LocalToken(int half) {
    return 16 * WarpIndex() + LaneIndex() / 4 + 8 * half;
  }

  // Finds the pairs that are hidden or dropped. See BiasTile::IsWhole.
  __device__ void Prepare(const BiasUse& use, bool is_whole) {
    hidden_ = dropped_ = 0;
    if (is_whole) return;
    const Steps pairs = PairsOf(use);
    hidden_ = FindHidden(use, pairs), dropped_ = pairs.Dropped();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (use.first_token + LocalToken(half) >= p_.queries) hidden_ |= Steps::RowBits(half);
    }
  }

  // From the raw scores, and the gradients of their weights.
  template <bool kExact>
  __device__ void Add(const BiasUse& use, const BiasRow (&rows)[2], Scores (&s)[kGroups],
                      Scores (&grad)[kGroups]) {
    logits_.Transform<kExact>(s, use.sequence);
    ForEachSum<kGroups>(
        [&](int g, int j, int i) { logits_.AddClamped(s[g][j][i], biases_[g][j][i]); });
    PairsOf(use).UndoDropout(grad, dropped_);
    // A score that another kernel rounded otherwise must not outweigh its row.
    const auto most = [&](int half) { return ptx::Log2(rows[half].denominator.total) + 1e-4f; };
    const float limits[] = {most(0), most(1)};
    const float norms[] = {Reciprocal(rows[0].denominator.total),
                           Reciprocal(rows[1].denominator.total)};
    ForEachSum<kGroups>([&](int g, int j, int i) {
      const float logit =
          LogitBelow(s[g][j][i], logits_.factor,
                     fmaxf(rows[i / 2].denominator.shift, std::numeric_limits<float>::lowest()));
      s[g][j][i] = Exp2(fminf(logit, limits[i / 2]));
    });
    if (hidden_) Steps::Fill(s, hidden_, 0);
    ForEachSum<kGroups>([&](int g, int j, int i) {
      // Unused rows may have held NaN.
      if (s[g][j][i] != 0)
        sums[g][j][i] += s[g][j][i] * norms[i / 2] * (grad[g][j][i] - rows[i / 2].delta);
    });
  }

  // For a bias with a row for each query.
  __device__ void Store(const BiasTile& tile) const {
    float* const gradient = tile.Gradient();
    ForEachSum<kGroups>([&](int g, int j, int i) {
      const int token = LocalToken(i / 2), key = first_key_ + ColumnOf(g, j, i);
      if (tile.first_token + token < p_.queries && key < p_.keys)
        gradient[token * p_.bias.token_stride + key] = sums[g][j][i];
    });
  }

 private:
  using Steps = Pairs<Side::kQueries, kGroups>;

  __device__ Steps PairsOf(const BiasUse& use) const {
    return {p_,
            use.sequence,
            use.head,
            use.RowOf(p_, LocalToken(0)),
            use.RowOf(p_, LocalToken(1)),
            ptx::Opaque(first_key_)};
  }

  __device__ typename Steps::Bits FindHidden(const BiasUse& use, const Steps& pairs) const {
    const Band<Side::kQueries> band(p_, use.sequence);
    typename Steps::Bits hidden = 0;
    if (p_.key_ranges) {
      hidden = pairs.Holes();
    } else if (band.Of(p_, use.RowOf(p_, LocalToken(1))).begin > first_key_ ||
               band.Of(p_, use.RowOf(p_, LocalToken(0))).end < first_key_ + 16 * kGroups) {
      hidden = pairs.Select([&](int row, int key) {
        const Range range = band.Of(p_, row);
        return (key < range.begin) | (key >= range.end);
      });
    }
    if (!p_.query_ids) return hidden;
    return hidden | pairs.Select([&](int row, int key) {
      const int32_t id = p_.Ids<Side::kQueries>(use.sequence)[p_.by_group.Divide(row)];
      return (id < 0) | (id != p_.Ids<Side::kKeys>(use.sequence)[key]);
    });
  }

  const Problem& p_;
  const Logits& logits_;
  int first_key_;
  Scores biases_[kGroups];
  typename Steps::Bits hidden_, dropped_;
};

}  // namespace jax_ops::attention
