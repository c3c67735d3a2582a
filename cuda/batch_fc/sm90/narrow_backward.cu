// narrow_backward.cu's gradients on Hopper, for plain 16-bit layers that fill much of a panel.
//
// TMA streams tiles of x and dy through a ring. One warpgroup sums dW and db. Another
// writes dx over x, from where TMA stores it.

#include "arch/sm90/panels.cuh"
#include "batch_fc/kernels.h"
#include "batch_fc/splits.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"

namespace jax_ops::batch_fc {
namespace {

constexpr int kThreads = 2 * kWarpgroupSize + 2 * kWarpSize;
constexpr int kStepBytes = 16 * 128;  // The rows that one product sums over.

struct Params {
  CUtensorMap x, y_grad, weight, x_grad;
  RunParams run;
};

// The inputs take kPanels panels, and the outputs one.
template <int kPanels>
struct Memory {
  static constexpr int kStages = kPanels == 1 ? 12 : 8;

  char x[kStages][kPanels][kPanelBytes], y_grad[kStages][kPanelBytes];
  char weight[kPanels][kPanelBytes];
  char ones[kStepBytes];  // db is dy's product with these.
  ptx::Barrier weight_filled;
  ptx::Barrier filled[kStages], read[kStages], staged[kStages], freed[kStages];
};

template <typename T, int kPanels>
class Block : RunPlace {
 public:
  // The whole block runs this.
  __device__ Block(const Params& params, Memory<kPanels>& memory)
      : RunPlace(params.run), params_(params), p_(params.run), m_(memory) {
    const int i = threadIdx.x;
    if (i < kStages) {
      m_.filled[i].Init(1), m_.freed[i].Init(1);
      m_.read[i].Init(kWarpgroupSize), m_.staged[i].Init(kWarpgroupSize);
    }
    if (i == 0) m_.weight_filled.Init(p_.float_parameters ? kWarpgroupSize : 1);
    if (i == kWarpSize)
      ptx::PrefetchMap(&params.x), ptx::PrefetchMap(&params.y_grad),
          ptx::PrefetchMap(&params.weight);
    const float ones[] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (i < kStepBytes / 16) Vector<T>::From(ones).Store(m_.ones + 16 * i);
    ptx::FenceAsyncProxy();
    __syncthreads();  // The barriers and the ones exist.
  }

  // One lane runs each of the next two.
  __device__ void Load() const {
    if (!p_.float_parameters) LoadWeight();
    const int x_matrix = p_.x_sharers ? layer / p_.x_sharers : layer;
    ForEachTile([&](int row, int stage, int lap) {
      if (lap > 0) m_.freed[stage].Wait(lap - 1);
      ptx::Barrier& filled = m_.filled[stage];
      filled.ArriveAndExpect(kPanelBytes + (p_.weight_grad ? sizeof(m_.x[0]) : 0));
      ptx::LoadBox(ptx::ToShared(m_.y_grad[stage]), &params_.y_grad, {0, row, layer, 0, 0}, filled);
#pragma unroll
      for (int panel = 0; panel < kPanels && p_.weight_grad; ++panel) {
        ptx::LoadBox(ptx::ToShared(m_.x[stage][panel]), &params_.x,
                     {panel * kPanelColumns, row, x_matrix, 0, 0}, filled);
      }
    });
  }

  __device__ void Store() const {
    ForEachTile([&](int row, int stage, int lap) {
      m_.staged[stage].Wait(lap);
#pragma unroll
      for (int panel = 0; panel < kPanels && p_.x_grad; ++panel) {
        ptx::StoreBox(ptx::ToShared(m_.x[stage][panel]), &params_.x_grad,
                      {panel * kPanelColumns, row, layer, 0, 0});
      }
      ptx::WaitForBoxReads();
      m_.freed[stage].Arrive();
    });
  }

  // A warpgroup runs each of the next two.
  __device__ void MultiplyInputGrads() const {
    if (p_.float_parameters) RoundWeight();
    m_.weight_filled.Wait(0);
    ForEachTile([&](int, int stage, int lap) {
      Sums sums;
      m_.filled[stage].Wait(lap);
      ptx::BeginProducts();
      StartPanelProducts<T, kPanelColumns>(sums, ptx::ToShared(m_.y_grad[stage]),
                                           ptx::ToShared(m_.weight), kPanelBytes);
      ptx::CommitProducts();
      m_.read[stage].Wait(lap);
      ptx::WaitForProducts();
      ptx::Pin(sums);
      StageGroups<kGroups>(ptx::ToShared(m_.x[stage]),
                           [&](int g, uint32_t (&to)[4]) { PackSums<T>(sums[g], to); });
      ptx::FenceAsyncProxy();
      m_.staged[stage].Arrive();
    });
  }

  // Its rows are outputs, and its columns inputs.
  __device__ void SumParameterGrads() const {
    Sums weight_totals = {};
    float bias_totals[2] = {};
    ForEachTile([&](int, int stage, int lap) {
      const uint32_t grad = Descriptor(m_.y_grad[stage]), x = Descriptor(m_.x[stage]);
      Sums weight_sums;  // Summing each tile apart keeps a long run accurate.
      ptx::ProductSums<4> bias_sums;
      const auto multiply = [&]<bool kAccumulate>(int byte) {
        ptx::MultiplyTransposed<T, kAccumulate>(weight_sums, grad + byte / 16, x + byte / 16);
        ptx::MultiplyTransposed<T, kAccumulate>(bias_sums, grad + byte / 16, Descriptor(m_.ones));
      };
      m_.filled[stage].Wait(lap);
      ptx::BeginProducts();
      multiply.template operator()<false>(0);
#pragma unroll
      for (int byte = kStepBytes; byte < kPanelBytes; byte += kStepBytes)
        multiply.template operator()<true>(byte);
      ptx::CommitProducts();
      ptx::WaitForProducts();
      ptx::Pin(weight_sums), ptx::Pin(bias_sums);
      m_.read[stage].Arrive();
      ForEachSum<kGroups>(
          [&](int g, int j, int i) { weight_totals[g][j][i] += weight_sums[g][j][i]; });
      bias_totals[0] += bias_sums[0][0][0], bias_totals[1] += bias_sums[0][0][2];
    });
    if (p_.partials) WriteTotals(weight_totals, bias_totals);
  }

 private:
  static constexpr int kStages = Memory<kPanels>::kStages, kGroups = 4 * kPanels;
  using Sums = ptx::ProductSums<kGroups>;

  __device__ static uint32_t Descriptor(const void* tile) {
    return ptx::PanelDescriptor(ptx::ToShared(tile), kPanelBytes);
  }

  __device__ void LoadWeight() const {
    const int slot = layer % p_.slots, owner = layer / p_.slots / p_.weight.repeat;
    m_.weight_filled.ArriveAndExpect(sizeof(m_.weight));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::LoadBox(ptx::ToShared(m_.weight[panel]), &params_.weight,
                   {0, panel * kTileRows, slot, owner, 0}, m_.weight_filled);
    }
  }

  // TMA cannot convert, so for a float32 weight a warpgroup writes the same swizzled rows.
  __device__ void RoundWeight() const {
    const float* const weight = p_.Parameter<float>(p_.weight, layer, p_.inputs * p_.outputs);
    const int chunk = threadIdx.x % 8, first_row = threadIdx.x % kWarpgroupSize / 8;
    Vector<float, 8> values[kGroups] = {};
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const int row = first_row + 16 * g;
      if (row < p_.inputs && 8 * chunk < p_.outputs)
        values[g] = Vector<float, 8>::Load(weight + row * p_.outputs + 8 * chunk);
    }
    const ptx::SharedAddress first =
        ptx::ToShared(m_.weight) + first_row * 128 + (chunk ^ first_row % 8) * 16;
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      ptx::StoreShared(first + g * kStepBytes, Vector<T>::From(values[g].words));
    ptx::FenceAsyncProxy();
    m_.weight_filled.Arrive();
  }

  // Calls `visit(first row, stage, lap)`.
  template <typename Visit>
  __device__ __forceinline__ void ForEachTile(Visit visit) const {
    const int first = p_.FirstInstanceOf(index), rows = p_.RowsOf(index);
    RingPlace stage;
#pragma unroll 1
    for (int done = 0; done < rows; done += kTileRows, stage.Advance(kStages))
      visit(first + done, stage.index, stage.lap);
  }

  // By way of dy's ring, which turns them into rows of outputs. db is the row after dW's last.
  __device__ void WriteTotals(const Sums& weight_totals, const float (&bias_totals)[2]) const {
    const int last = CeilDiv(p_.RowsOf(index), kTileRows) - 1;
    m_.staged[last % kStages].Wait(last / kStages);  // The other warpgroup has read the ring.
    auto* const rows = reinterpret_cast<float (*)[kPanelColumns + 4]>(m_.y_grad);
    auto& bias_row = rows[16 * kGroups];
    const int input = LaneIndex() % 4 * 2, output = WarpIndex() * 16 + LaneIndex() / 4;
    ptx::SyncThreads(1, kWarpgroupSize);  // And so has this one.
    ForEachSum<kGroups>([&](int g, int j, int i) {
      rows[input + 16 * g + 8 * j + i % 2][output + i / 2 * 8] = weight_totals[g][j][i];
    });
    if (input == 0) bias_row[output] = bias_totals[0], bias_row[output + 8] = bias_totals[1];
    ptx::SyncThreads(1, kWarpgroupSize);  // The rows are written.
    const int column = threadIdx.x % 16 * 4, end = p_.inputs + (p_.bias_grad != nullptr);
    if (column >= p_.outputs) return;
#pragma unroll 1
    for (int row = threadIdx.x / 16 + (p_.weight_grad ? 0 : p_.inputs); row < end;
         row += kWarpgroupSize / 16) {
      const auto sums = Vector<float>::Load((row < p_.inputs ? rows[row] : bias_row) + column);
      const int element = row * p_.outputs + column;
      if (p_.runs == 1 && !p_.float_parameters) {  // The only run writes the gradients themselves.
        Vector<T, 4>::From(sums.words).Store(GradientAt<T>(p_, layer, element));
      } else {
        sums.Store(Share<T>(p_, layer, index, element));
      }
    }
  }

  const Params& params_;
  const RunParams& p_;
  Memory<kPanels>& m_;
};

template <typename T, int kPanels>
__global__ void __launch_bounds__(kThreads, 1)
    PanelBackwardKernel(const __grid_constant__ Params params) {
  auto& memory = *reinterpret_cast<Memory<kPanels>*>(PanelMemory());
  const Block<T, kPanels> block(params, memory);
  const int warp = Uniform(WarpIndex());
  if (warp < 4) return block.SumParameterGrads();
  if (warp < 8) return block.MultiplyInputGrads();
  if (ptx::IsLeader()) warp == 8 ? block.Load() : block.Store();
}

// Matrices of `rows` by `columns`, in `outer` sets of `inner`.
cudaError_t DescribeMatrices(const Queue& queue, CUtensorMap& map, const void* array,
                             int64_t columns, int64_t rows, int64_t inner, int64_t outer = 1) {
  const int64_t bytes = 2 * columns * rows;
  return DescribePanels(queue, map, array, {columns, rows, inner, outer, 1},
                        {2 * columns, bytes, bytes * inner, bytes * inner}, {kTileRows, 1, 1, 1});
}

}  // namespace

bool FitsPanelBackward(const BatchFcArgs& args) {
  const bool is_plain = SizeOf(args.type) == 2 && args.activation == Activation::kNone &&
                        args.slots_first && !args.inner_is_result;
  // TMA is slow to store rows that end inside a sector of 32 bytes.
  const bool fits = args.inputs % 16 == 0 && args.inputs <= 2 * kPanelColumns &&
                    args.outputs % 8 == 0 && args.outputs <= kPanelColumns &&
                    args.instances <= kMostSplitInstances && args.layers() <= INT_MAX;
  const bool pays = args.inputs + args.outputs >= 48 && args.instances >= kTileRows;
  return is_plain && fits && pays &&
         AreAligned(16, args.x, args.weight.data, args.y_grad, args.x_grad, args.weight_grad,
                    args.bias_grad, args.partials);
}

cudaError_t LaunchPanelBackward(const BatchFcArgs& args, const Queue& queue) {
  Params params{.run = {args}};
  cudaError_t error =
      DescribeMatrices(queue, params.weight, args.weight.data, args.outputs, args.inputs,
                       args.slots, CeilDiv(args.batch, args.weight.repeat));
  const auto describe = [&](CUtensorMap& map, const void* array, int width, int64_t sharers = 1) {
    if (!error && array)
      error = DescribeMatrices(queue, map, array, width, args.instances, args.layers() / sharers);
  };
  describe(params.x, args.x, args.inputs, args.x_order().sharers);
  describe(params.x_grad, args.x_grad, args.inputs);
  describe(params.y_grad, args.y_grad, args.outputs);
  if (error) return error;
  return DispatchFloat(args.type, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      RunParams& run = params.run;
      run.CutIntoRuns(
          CountRuns(CeilDiv(args.instances, kTileRows), args.layers(), queue.device.multiprocessors,
                    /*startup_tiles=*/4, MostRuns<T>(args)),
          kTileRows);
      const auto launch = [&]<int kPanels>() {
        const Grid grid{args.layers() * run.runs, kThreads, sizeof(Memory<kPanels>)};
        return Launch("sm90/narrow_backward", PanelBackwardKernel<T, kPanels>, grid, queue, params);
      };
      error = args.inputs <= kPanelColumns ? launch.template operator()<1>()
                                           : launch.template operator()<2>();
      return error || run.runs == 1 ? error : LaunchAddShares(run, queue);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::batch_fc
