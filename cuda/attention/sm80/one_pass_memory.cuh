// The parameters and the shared memory of the portable one-pass backward.
#pragma once

#include "attention/one_pass_scheduler.cuh"
#include "attention/sm80/wide_masks.cuh"
#include "attention/sm80/wide_tiles.cuh"

namespace jax_ops::attention::one_pass {

inline constexpr int kWarps = kSummedBlockKeys / 16, kThreads = kWarps * kWarpSize;

struct Params {
  Problem problem;
  Logits logits;
  KeyBlockPlan plan;
};

// What the block's steps need. It stays in shared memory, to spare registers and arithmetic.
struct Job {
  KeyBlock keys;
  Band<Side::kKeys> band;
  alignas(16) Range met;
  TileSums* sums;
  char *query, *out_grad;
  uint32_t drop_limit;
  float kept_scale;  // DropoutScale.

  __device__ Job(const Params& params, int ticket, bool is_general)
      : keys(params.problem, params.plan, ticket, params.problem.visits),
        band(params.problem, keys.sequence) {
    const Problem& p = params.problem;
    met = band.Union(p, keys.index * kSummedBlockKeys, kSummedBlockKeys);
    sums = params.plan.tiles.Of(p, keys.sequence, keys.head);
    query = HeadRows<Side::kQueries>(p, p.query, keys.sequence, keys.head).Row(0);
    out_grad = HeadRows<Side::kQueries>(p, p.out_grad, keys.sequence, keys.head).Row(0);
    const bool has_dropout = is_general && p.dropout_rate;
    drop_limit = has_dropout ? DropLimit(p, keys.sequence) : 0;
    kept_scale = has_dropout ? DropoutScale(p, keys.sequence) : 1;
  }

  template <bool kGeneral>
  __device__ decltype(auto) Window() const {
    if constexpr (kGeneral) {
      return Ranges<Side::kKeys>(keys.sequence);
    } else {
      return (band);
    }
  }

  __device__ int FirstKey() const { return keys.index * kSummedBlockKeys; }
  __device__ Place PlaceOf(int key) const {
    return {keys.sequence, keys.head, 0, FirstKey() + key};
  }
};

template <typename Mma>
struct Memory {
  static constexpr bool kHasPairs = Mma::kWidth > 64;  // See one_pass_keys.cuh.
  static constexpr int kRows = kHasPairs ? 32 : 64;    // To a step, which is half a tile.
  using Rows = typename Mma::Streamed;
  // One for each key.
  using ScoreRows = std::conditional_t<kHasPairs, SwizzledRows<2 * kRows>, PaddedRows<2 * kRows>>;

  struct alignas(128) Stage {
    char query[kRows * Rows::kPitch], out_grad[kRows * Rows::kPitch];
    float shift[kRows], delta[kRows];
    int32_t ids[kRows];
    uint32_t seeds[kRows];
  };

  char key[kSummedBlockKeys * Rows::kPitch];
  Stage stages[2];  // Each of these is by the step's parity.
  char score_grads[2][kSummedBlockKeys * ScoreRows::kPitch];
  Vector<float> slopes[kHasPairs ? kWarps : 1][4][kWarpSize];  // By pair, then group of rows.
  int32_t key_ids[kSummedBlockKeys];
  uint32_t key_seeds[kSummedBlockKeys];
  int ticket;
  Job job;
  Range unmasked[kWarps];
  Visit visits[4];  // A ring, from the one whose sums are added to the one that is being found.
  int distance;     // See KeyBlock::FindVisit.

  // The values pass through here on their way to the registers.
  __device__ char* value() { return reinterpret_cast<char*>(stages + 1); }
  static_assert(sizeof(Stage) + sizeof(score_grads) >= sizeof(key));
};

}  // namespace jax_ops::attention::one_pass
