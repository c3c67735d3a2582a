// After the paged forward, gives NaN to the queries that saw a bad page or have a bad length.
//
// A thread takes a token. Its block first looks for any bad page among theirs, and usually ends
// there.

#include "attention/head_rows.cuh"
#include "attention/kernels.h"
#include "attention/pool.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kThreads = 256;

struct Params {
  Problem problem;
  Pool pool;
};

// Looks at every `step`th page of the keys, from the `first` on.
__device__ bool HasBadPage(const Pool& pool, int sequence, Range keys, int first, int step) {
  if (keys.begin == keys.end) return false;
  bool any = false;
  const int last = pool.by_page.Divide(keys.end - 1);
  for (int column = pool.by_page.Divide(keys.begin) + first; column <= last; column += step)
    any |= pool.PageAt(sequence, column) < 0;
  return any;
}

__global__ void __launch_bounds__(kThreads) BadPagesKernel(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const Pool& pool = params.pool;
  const int blocks = CeilDiv(p.queries, kThreads);
  const int sequence = blockIdx.x / blocks, first = blockIdx.x % blocks * kThreads;
  const int token = first + threadIdx.x, length = pool.table.lengths[sequence];
  if (0 <= length && length <= p.keys) {
    const Band<Side::kQueries> band(p, sequence);
    const Range keys = band.Union(p, first * p.group, kThreads * p.group);
    if (!__syncthreads_or(HasBadPage(pool, sequence, keys, threadIdx.x, kThreads)) ||
        !HasBadPage(pool, sequence, band.Of(p, token * p.group), 0, 1))
      return;
  }
  if (token >= p.queries) return;
  const Vector<uint32_t> ones{{~0u, ~0u, ~0u, ~0u}};  // NaN in every type.
  for (int head = 0; head < p.kv_heads; ++head) {
    const HeadRows<Side::kQueries> out(p, p.out, sequence, head);
    for (int row = token * p.group; row < (token + 1) * p.group; ++row) {
      for (int byte = 0; byte < p.out.row_bytes; byte += 16) ones.Store(out.Row(row, byte));
      if (p.lse) p.lse[p.FirstStatistic(sequence, head) + row] = BitCast<float>(~0u);
    }
  }
}

}  // namespace

cudaError_t LaunchBadPages(const DecodeArgs& args, const Queue& queue) {
  const Params params{Problem(WithLengthsAsOffsets(args)), Pool(args.table)};
  const int64_t blocks = int64_t{args.batch} * CeilDiv(args.queries, kThreads);
  return Launch("sm80/bad_pages", BadPagesKernel, {blocks, kThreads}, queue, params);
}

}  // namespace jax_ops::attention
