// The logits' gradient for many segments in any order: each slope times the sum of the shares,
// weight / length, of the segments that hold it.
//
// That sum is a running one, which a share joins where its segment begins and leaves where it ends.
// One kernel links those edges into lists by tile, and adds them to a Fenwick tree over the tiles.
// In the next, a block starts from the tree's sum and scans a tile. The lists' order differs from
// run to run, so all of these sums are of integers (digits.cuh).

#include "common/dispatch.cuh"
#include "ensemble/sm80/any_order.cuh"
#include "ensemble/sm80/edge_lists.cuh"

namespace jax_ops::ensemble {
namespace {

constexpr int kOwnLogits = kEdgeTileSize / kThreads;

__device__ void AtomicAdd(int64_t& sum, int64_t term) {
  if (term) atomicAdd(reinterpret_cast<unsigned long long*>(&sum), term);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) LinkKernel(const __grid_constant__ AnyOrderParams p) {
  using S = Sum<T>;
  if (!p.HasWork<T>()) return;
  const Lists<S> lists(p, p.element());
  const int element = p.element();
  int least = Digits<S>::kCount, most = -1;
  for (int model = p.block() * kThreads + threadIdx.x; model < p.models;
       model += p.element_blocks * kThreads) {
    const S weight = p.weights.At<S>(element, p.models)[model];
    const Segment segment = p.Place<T>(p.OffsetOf(element, model), p.LengthOf(element, model));
    if (segment.length == 0 || weight == 0) continue;
    const S share = weight / segment.length;
    const uint64_t begin = segment.begin, end = begin + segment.length;
    const int first = begin / kEdgeTileSize, last = end / kEdgeTileSize;
    const auto link = [&](int side, int tile, int16_t joins, int16_t leaves) {
      const uint32_t index = side * static_cast<uint32_t>(p.models) + model;
      uint32_t* const head = lists.heads + int64_t{tile} * kTileLists + model % kTileLists;
      lists.edges[index] = {atomicExch(head, index + 1), joins, leaves, share};
    };
    const int16_t leaves = end % kEdgeTileSize;
    link(0, first, begin % kEdgeTileSize, first == last ? leaves : -1);
    if (first != last) link(1, last, -1, leaves);
    const Digits<S> digits(share);
    least = min(least, digits.least()), most = max(most, digits.most());
    // From where the two paths up the tree meet, they would cancel.
    for (int from = first + 1, to = last + 1; from != to && min(from, to) < lists.tiles;) {
      const int node = min(from, to), sign = from < to ? 1 : -1;
      for (int digit = digits.least(); digit <= digits.most(); ++digit)
        AtomicAdd(lists.Node(digit, node), sign * digits[digit]);
      from < to ? from += node& -node : to += node & -node;
    }
  }
  least = -LaneMax(-least), most = LaneMax(most);
  if (LaneIndex() > 0 || most < 0) return;
  atomicMin(&lists.range.least, least), atomicMax(&lists.range.most, most);
}

// Adds one digit of the shares that hold each of this thread's logits. The whole block runs this.
template <typename S>
__device__ void AddDigit(const Lists<S>& lists, int tile, uint32_t head, int digit,
                         double (&scales)[kOwnLogits]) {
  __shared__ int64_t steps[kOwnLogits][kThreads];
#pragma unroll
  for (auto& step : steps) step[threadIdx.x] = 0;
  __syncthreads();  // The steps are cleared.
  for (uint32_t next = head; next;) {
    const Edge<S> edge = lists.edges[next - 1];
    const int64_t term = Digits<S>(edge.share)[digit];
    const auto step_at = [&](int place, int64_t step) {
      if (place >= 0) AtomicAdd(steps[place % kOwnLogits][place / kOwnLogits], step);
    };
    step_at(edge.joins, term), step_at(edge.leaves, -term);
    next = edge.next;
  }
  if (const int bit = LaneIndex(); WarpIndex() == kThreads / kWarpSize - 1) {
    const int64_t before = LaneSum(tile >> bit & 1 ? lists.Node(digit, tile >> bit << bit) : 0);
    if (bit == 0) AtomicAdd(steps[0][0], before);
  }
  __syncthreads();  // Every edge is added.
  int64_t sum = 0;
#pragma unroll
  for (auto& step : steps) sum += step[threadIdx.x];
  sum = BlockScan<kThreads / kWarpSize>(sum).before;
  const double unit = Digits<S>::UnitOf(digit);
#pragma unroll
  for (int i = 0; i < kOwnLogits; ++i) {
    if ((sum += steps[i][threadIdx.x]) != 0) scales[i] += sum * unit;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    ScanKernel(const __grid_constant__ AnyOrderParams p) {
  using S = Sum<T>;
  if (!p.HasWork<T>()) return;
  const Lists<S> lists(p, p.element());
  const DigitRange range = lists.range;
  const S cotangent = p.cotangent.At<S>(p.element());
  for (int tile = p.block(); tile < lists.tiles; tile += p.element_blocks) {
    const int64_t origin = int64_t{tile} * kEdgeTileSize, base = p.IndexOf<T>(origin);
    const auto span = p.SpanFrom<T, kOwnLogits>(origin, kEdgeTileSize);
    const uint32_t head =
        threadIdx.x < kTileLists ? lists.heads[int64_t{tile} * kTileLists + threadIdx.x] : 0;
    const auto logits = span.Load(static_cast<const T*>(p.logits) + base, threadIdx.x * kOwnLogits);
    double scales[kOwnLogits] = {};
#pragma unroll 1
    for (int digit = range.least; digit <= range.most; ++digit)
      AddDigit(lists, tile, head, digit, scales);
    S gradient[kOwnLogits];
#pragma unroll
    for (int i = 0; i < kOwnLogits; ++i) {
      const S scale = scales[i] == 0 ? 0 : cotangent * static_cast<S>(scales[i]);
      gradient[i] = scale == 0 ? 0 : scale * Sigmoid<S>(logits[i]).slope;
    }
    span.Store(static_cast<T*>(p.logits_grad) + base, threadIdx.x * kOwnLogits, gradient);
  }
}

}  // namespace

cudaError_t LaunchAnyOrderGradient(const Params& given, const Queue& queue) {
  AnyOrderParams p{given};
  return DispatchFloat(p.type, [&]<typename T>() {
    const cudaError_t error =
        p.LaunchWave("sm80/link_edges", LinkKernel<T>, CeilDiv(p.models, kThreads), queue);
    return error
               ? error
               : p.LaunchWave("sm80/any_order_gradient", ScanKernel<T>, p.CountEdgeTiles(), queue);
  });
}

}  // namespace jax_ops::ensemble
