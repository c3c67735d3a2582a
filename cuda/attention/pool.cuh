// A pool of pages, as the forward passes for long chunks of queries see it.
//
// They read a bad page as zeros, and sm80/bad_pages.cu then spoils the rows that saw it.
#pragma once

#include "attention/window.cuh"

namespace jax_ops::attention {

// The same attention as on a contiguous cache, whose queries end at each sequence's length.
inline AttentionArgs WithLengthsAsOffsets(const DecodeArgs& paged) {
  AttentionArgs args = paged;
  args.query_offset = {paged.table.lengths, 1};
  args.left += args.queries, args.right -= args.queries;
  return args;
}

struct Pool {
  PageTable table;
  Divisor by_page, by_repeat[2], by_scale_repeat[2];  // Of the keys, and the values.

  Pool() = default;
  explicit Pool(const PageTable& table)
      : table(table),
        by_page(table.page_size),
        by_repeat{Divisor(table.key_repeat), Divisor(table.value_repeat)},
        by_scale_repeat{Divisor(table.key_scale.repeat), Divisor(table.value_scale.repeat)} {}

  __device__ float ScaleOf(bool is_value, const Problem& p, int sequence, int head) const {
    const auto* scales =
        static_cast<const float*>((is_value ? table.value_scale : table.key_scale).data);
    return scales ? scales[by_scale_repeat[is_value].Divide(sequence) * p.kv_heads + head] : 1;
  }

  template <int kGroups>
  __device__ void ScaleScores(Scores (&s)[kGroups], const float& key_scale) const {
    if (table.key_scale.data)
      ForEachSum<kGroups>([&](int g, int j, int i) { s[g][j][i] *= key_scale; });
  }

  // Negative for a bad entry, or one past the table.
  __device__ int PageAt(int sequence, int column) const {
    if (column >= table.columns) return -1;
    const int page = table.entries[int64_t{sequence} * table.columns + column];
    return page < table.pages ? page : -1;
  }

  // Where a sequence's key lies in the pool, or `missing`.
  __device__ int Locate(int sequence, int key, int missing) const {
    const auto [column, place] = by_page.DivMod(key);
    const int page = PageAt(sequence, column);
    return page < 0 ? missing : page * table.page_size + place;
  }
};

}  // namespace jax_ops::attention
