// Tiles for the Hopper kernels: their tensor maps, and a warpgroup's products on them.
#pragma once

#include <initializer_list>
#include <numeric>

#include "arch/sm90/panels.cuh"
#include "attention/window.cuh"
#include "common/dispatch.cuh"
#include "common/vector.cuh"

namespace jax_ops::attention {

// The most keys that a tile of rows meets, counted from the multiple of `alignment` before them.
inline int64_t KeyReach(const AttentionArgs& args, int alignment) {
  const int tokens = kTileRows / args.group;
  const int stride = args.query_offset.data ? 1 : std::gcd(tokens, alignment);
  // Windows start at the multiples of `stride`, less `left`.
  return alignment - stride + RoundUp(args.left, stride) + tokens + args.right;
}

// A map for each array that is there, with boxes of `rows` rows by one panel. A box has whole
// tokens, or with `of_one_head` one row of each.
inline cudaError_t DescribeArrays(const Queue& queue, CUtensorMap* maps, const AttentionArgs& args,
                                  std::initializer_list<HeadArray> arrays, Side side, int rows,
                                  bool of_one_head = false) {
  const int group = side == Side::kQueries ? args.group : 1, boxed = of_one_head ? 1 : group;
  const int tokens = side == Side::kQueries ? args.queries : args.keys;
  for (const HeadArray& array : arrays) {
    CUtensorMap& map = *maps++;
    if (!array.data) continue;
    const cudaError_t error = DescribePanels(
        queue, map, array.data, {array.row_bytes / 2, group, args.kv_heads, tokens, args.batch},
        {array.row_bytes, group * array.row_bytes, array.token_bytes, array.sequence_bytes},
        {boxed, 1, rows / boxed, 1});
    if (error) return error;
  }
  return cudaSuccess;
}

// Calls `visit(panel, corner)` for the tile from index `first` on. `where` has a sequence and a
// head.
template <typename Mma, Side kSide, typename Where, typename Visit>
__device__ void ForEachPanel(const Problem& p, const Where& where, int first, Visit visit) {
  const int token = p.Locate<kSide>(first).quotient;
#pragma unroll
  for (int panel = 0; panel < Mma::kPanels; ++panel) {
    const ptx::Corner corner = {Mma::FirstColumn() + panel * kPanelColumns, 0, where.head, token,
                                where.sequence};
    visit(panel, corner);
  }
}

// Starts to load `rows` rows, which `filled` then waits for. Past the array's end they are zeros.
template <typename Mma, Side kSide, typename Where>
__device__ void LoadTile(const Problem& p, const Where& where, int first, int rows,
                         const CUtensorMap& map, ptx::SharedAddress tile, int panel_bytes,
                         ptx::Barrier& filled) {
  filled.Expect(Mma::kPanels * rows * 128);
  ForEachPanel<Mma, kSide>(p, where, first, [&](int panel, const auto& corner) {
    ptx::LoadBox(tile + panel * panel_bytes, &map, corner, filled);
  });
}

// Starts to store a tile with room for kTileRows rows.
template <typename Mma, Side kSide, typename Where>
__device__ void StoreTile(const Problem& p, const Where& where, int first, const CUtensorMap& map,
                          ptx::SharedAddress tile) {
  ForEachPanel<Mma, kSide>(p, where, first, [&](int panel, const auto& corner) {
    ptx::StoreBox(tile + panel * Mma::kOwnPanelBytes, &map, corner);
  });
}

// The type of the heads, and the columns of queries and keys, and of values, that products cover.
template <typename Element, int kKeyColumns_, int kValueColumns_ = kKeyColumns_>
struct Heads {
  using T = Element;
  // A head of eight panels is cut in halves (exchange.cuh), and the rest here is of one half.
  static constexpr int kHalves = kKeyColumns_ > kMaxUsualHeadSize ? 2 : 1;
  static constexpr int kKeyColumns = kKeyColumns_ / kHalves,
                       kValueColumns = kValueColumns_ / kHalves;
  static constexpr int kPanels = CeilDiv(kKeyColumns, kPanelColumns);
  static_assert(kValueColumns <= kKeyColumns);
};

// A tile is kPanels panels side by side. An own tile has 64 rows, and a streamed one kGroups * 16.
template <typename H, int kGroups_ = 4>
struct WarpgroupMma : H {
  using H::kHalves, H::kPanels, typename H::T;
  static constexpr int kGroups = kGroups_;
  static constexpr int kOwnPanelBytes = kPanelBytes, kStreamedPanelBytes = kGroups * 16 * 128;
  static constexpr int kOwnBytes = kPanels * kOwnPanelBytes;
  static constexpr int kStreamedBytes = kPanels * kStreamedPanelBytes;

  __device__ static int FirstColumn() {
    return kHalves > 1 ? ptx::ClusterRank() * kPanels * kPanelColumns : 0;
  }

  // Starts s = own * transpose(streamed), of queries and keys, for a whole streamed tile or its
  // first groups.
  template <int kCount>
  __device__ static void StartScores(Scores (&s)[kCount], ptx::SharedAddress own,
                                     ptx::SharedAddress streamed) {
    StartPanelProducts<T, H::kKeyColumns>(s, own, streamed, kStreamedPanelBytes);
  }

  // The same of the cotangent and the values.
  __device__ static void StartWeightGrads(Scores (&grad)[kGroups], ptx::SharedAddress own,
                                          ptx::SharedAddress streamed) {
    StartPanelProducts<T, H::kValueColumns>(grad, own, streamed, kStreamedPanelBytes);
  }

  // Scores, rounded to be the left operand of a product.
  template <int kCount>
  struct WeightsOf {
    uint32_t fragments[kCount][4];

    WeightsOf() = default;
    __device__ explicit WeightsOf(const Scores (&s)[kCount]) {
#pragma unroll
      for (int g = 0; g < kCount; ++g) {
        PackSums<T>(s[g], fragments[g]);
        // Opaque, so that they are packed before the products begin.
#pragma unroll
        for (uint32_t& bits : fragments[g]) bits = ptx::Opaque(bits);
      }
    }

    __device__ void Stage(ptx::SharedAddress tile) const {
      StageGroups<kCount>(tile,
                          [&](int g, uint32_t (&to)[4]) { memcpy(to, fragments[g], sizeof(to)); });
    }
  };
  using Weights = WeightsOf<kGroups>;

  template <int kColumns>
  struct Sums {
    // A block is as many columns as one instruction covers.
    static constexpr int kBlockColumns = kColumns <= 128 ? kColumns : std::gcd(kColumns, 128);
    static constexpr int kBlockGroups = kBlockColumns / 16;
    Scores blocks[kColumns / kBlockColumns][kBlockGroups] = {};

    __device__ void Pin() {
#pragma unroll
      for (auto& block : blocks) ptx::Pin(block);
    }

    __device__ void Scale(const float (&factors)[2]) {
#pragma unroll
      for (auto& block : blocks) {
        ForEachSum<kBlockGroups>([&](int g, int j, int i) { block[g][j][i] *= factors[i / 2]; });
      }
    }

    __device__ void Scale(float factor) { Scale({factor, factor}); }

    // Starts to add weights * streamed.
    template <int kCount>
    __device__ void StartAdd(const WeightsOf<kCount>& weights, ptx::SharedAddress streamed) {
      const uint32_t b = ptx::PanelDescriptor(streamed, kStreamedPanelBytes);
#pragma unroll
      for (int g = 0; g < kCount; ++g) {
#pragma unroll
        for (int column = 0; column < kColumns; column += kBlockColumns) {
          const int panel = column / kPanelColumns;
          ptx::MultiplyColumns<T>(blocks[column / kBlockColumns], weights.fragments[g],
                                  b + (panel * kStreamedPanelBytes + g * 16 * 128) / 16);
        }
      }
    }

    // Writes the sums over an own tile, for TMA to store.
    __device__ void Stage(ptx::SharedAddress tile) const {
      StageGroups<kColumns / 16>(tile, [&](int g, uint32_t (&fragments)[4]) {
        PackSums<T>(blocks[g / kBlockGroups][g % kBlockGroups], fragments);
      });
    }
  };
  using KeySums = Sums<H::kKeyColumns>;  // Also of queries.
  using ValueSums = Sums<H::kValueColumns>;

  // Where 16-byte piece `piece` of a row is in an own tile.
  __device__ static int PieceOffset(int row, int piece) {
    return piece / 8 * kOwnPanelBytes + row * 128 + (piece % 8 ^ row % 8) * 16;
  }
};

// Calls `launch.template operator()<Heads>()`, with whole panels.
template <typename Launcher>
cudaError_t DispatchPanels(const AttentionArgs& args, Launcher launch) {
  const int row_bytes = args.head_size() * SizeOf(args.type);
  return DispatchFloat(args.type, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      if (row_bytes <= 128) return launch.template operator()<Heads<T, 64>>();
      if (row_bytes <= 256) return launch.template operator()<Heads<T, 128>>();
      if (row_bytes <= 512) return launch.template operator()<Heads<T, 256>>();
      return launch.template operator()<Heads<T, 512>>();
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

// The same, with only the columns that some common head sizes need, where products bound the time.
template <typename Launcher>
cudaError_t DispatchColumns(const AttentionArgs& args, Launcher launch) {
  return DispatchPanels(args, [&]<typename H>() {
    using T = typename H::T;
    if constexpr (H::kPanels == 2) {
      if (args.head_size() <= 80) return launch.template operator()<Heads<T, 80>>();
      if (args.head_size() <= 96) return launch.template operator()<Heads<T, 96>>();
    } else if constexpr (H::kPanels == 4 && H::kHalves == 1) {
      if (args.head_size() <= 192 && args.value.row_bytes <= 128 * sizeof(T))
        return launch.template operator()<Heads<T, 192, 128>>();
    }
    return launch.template operator()<H>();
  });
}

// Which options a pass takes beyond the usual ones.
enum class Form {
  kUsual,
  kRanged,    // Key ranges and masks.
  kWeighted,  // A bias and dropout.
  kGeneral,   // Both kinds, on up to two panels.
};

template <Form kForm>
inline constexpr bool kTakesRanges = kForm == Form::kRanged || kForm == Form::kGeneral;
template <Form kForm>
inline constexpr bool kChangesWeights = kForm == Form::kWeighted || kForm == Form::kGeneral;

// Calls `launch.template operator()<Heads, kForm>()`.
template <typename Launcher>
cudaError_t DispatchForm(const AttentionArgs& args, Launcher launch) {
  if (args.IsGeneral()) {
    return DispatchPanels(args, [&]<typename H>() {
      // A single panel's products are too short to hide the jumps over unused code.
      if constexpr (H::kPanels == 1) {
        if (!args.key_ranges) return launch.template operator()<H, Form::kWeighted>();
      }
      return launch.template operator()<H, (H::kPanels <= 2 ? Form::kGeneral : Form::kRanged)>();
    });
  }
  return DispatchColumns(args, [&]<typename H>() {
    return launch.template operator()<H, (H::kHalves == 1 ? Form::kUsual : Form::kRanged)>();
  });
}

}  // namespace jax_ops::attention
