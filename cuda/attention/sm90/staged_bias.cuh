// A warp's part of a tile of the bias, which it copies to shared memory a tile ahead.
#pragma once

#include "arch/sm90/panels.cuh"
#include "attention/pairs.cuh"

namespace jax_ops::attention {

// The warp's 16 own indices by 64 streamed ones, laid out as the bias is: a line for each query
// row. The whole warp calls each function.
template <Side kOwn>
class StagedBias {
 public:
  static int CountBytes(const PairArray& bias) {
    if (!bias.whole.data) return 0;
    return kOriginBytes + kRows * (SizeOf(bias.type) == 4 ? kPitch<4> : kPitch<2>);
  }

  __device__ explicit StagedBias(ptx::SharedAddress memory) : memory_(memory + kOriginBytes) {}

  // Comes before an own tile's first Fetch. Where a lane's pieces are evenly spaced, it notes where
  // they start for streamed index 0: no register is free for that, and it takes long to work out.
  __device__ void Aim(const Problem& p, const Place& place) const {
    const char* origin = nullptr;
    if (p.has_aligned_bias && p.group == 1 && place.first + 16 <= p.Count<kOwn>()) {
      const int size_log2 = p.bias.type == DType::kFloat32 ? 2 : 1;
      const unsigned byte = ptx::Opaque(LaneIndex()) * 16, row = byte / kKeys >> size_log2;
      const unsigned stride = p.bias.token_stride;
      const unsigned offset = kOwnsRows ? (place.first + row) * stride : row * stride + place.first;
      origin = static_cast<const char*>(p.bias.whole.data) +
               ((BiasHeadOffset<int64_t>(p, place) + offset) << size_log2) +
               (byte & ((kKeys << size_log2) - 1));
    }
    ptx::StoreShared(OriginPlace(), origin);
  }

  // Starts to copy a tile's part. Rows past a short tile's end get zeros.
  __device__ void Fetch(const Problem& p, auto place_of, Range tile) const {
    ptx::WaitForCopies();  // Those for a tile that was skipped.
    __syncwarp();          // Every lane has read the last tile.
    const bool is_wide = p.bias.type == DType::kFloat32;
    if (const char* const origin = ptx::LoadShared<const char*>(OriginPlace())) {
      is_wide ? CopyEvenly<4>(p, origin, tile) : CopyEvenly<2>(p, origin, tile);
    } else {
      const Place place = place_of();
      const int key = kOwnsRows ? tile.begin : place.first;
      const Range rows =
          kOwnsRows ? Range{place.first, p.rows()} : Range{tile.begin, min(tile.end, p.rows())};
      is_wide ? Copy<uint32_t>(p, place, rows, key) : Copy<uint16_t>(p, place, rows, key);
    }
    ptx::CommitCopies();
  }

  __device__ void AddTo(Scores (&s)[4], DType type, const Logits& logits) const {
    ptx::WaitForCopies();
    __syncwarp();  // Every lane's copies have landed.
    if (type == DType::kBFloat16) return AddHalves<__nv_bfloat16>(s, logits);
    if (type == DType::kFloat16) return AddHalves<__half>(s, logits);
    const int lane = ptx::Opaque(LaneIndex());
    ForEachSum<4>([&](int g, int j, int i) {
      const int own = lane / 4 + i / 2 * 8, pair = 16 * g + 8 * j + lane % 4 * 2;
      const float bias =
          kOwnsRows ? ptx::LoadShared<Vector<float, 2>>(memory_ + own * kPitch<4> + 4 * pair)[i % 2]
                    : ptx::LoadShared<float>(memory_ + (pair + i % 2) * kPitch<4> + 4 * own);
      logits.AddClamped(s[g][j][i], logits.Clamp(bias));
    });
  }

 private:
  static constexpr bool kOwnsRows = kOwn == Side::kQueries;
  static constexpr int kRows = kOwnsRows ? 16 : kTileRows, kKeys = kOwnsRows ? kTileRows : 16;
  // The padding spreads each read over all banks.
  template <int kSize>
  static constexpr int kPitch = kKeys * kSize + (kOwnsRows && kSize == 4 ? 32 : 16);

  static constexpr int kOriginBytes = kWarpSize * sizeof(char*);

  __device__ ptx::SharedAddress OriginPlace() const {
    return memory_ - kOriginBytes + ptx::Opaque(LaneIndex()) * sizeof(char*);
  }

  template <int kSize>
  __device__ void CopyEvenly(const Problem& p, const char* origin, Range tile) const {
    constexpr int kPieces = kKeys * kSize / 16, kStep = kWarpSize / kPieces;
    const unsigned lane = ptx::Opaque(LaneIndex()), stride = p.bias.token_stride;
    const int local = lane / kPieces, piece = lane % kPieces;
    const int left =
        kOwnsRows ? p.keys - tile.begin - piece * 16 / kSize : p.queries - tile.begin - local;
    const char* const first = origin + uint64_t{tile.begin * (kOwnsRows ? 1 : stride)} * kSize;
#pragma unroll
    for (int row = 0; row < kRows; row += kStep) {
      ptx::CopyAsync<16>(memory_ + (local + row) * kPitch<kSize> + piece * 16,
                         first + uint64_t{stride} * (row * kSize), (kOwnsRows ? 0 : row) < left);
    }
  }

  template <typename Bits>
  __device__ void Copy(const Problem& p, const Place& place, Range rows, int first_key) const {
    constexpr int kSize = sizeof(Bits), N = kVectorSize<Bits>;
    const unsigned lane = ptx::Opaque(LaneIndex());
    const Bits* const head =
        static_cast<const Bits*>(p.bias.whole.data) + BiasHeadOffset<int64_t>(p, place);
    // Calls `move(destination, source, exists)` for this lane's pieces of `length` elements.
    const auto for_piece = [&](unsigned piece, int length, auto move) {
      const int local = piece / (kKeys / length), column = piece % (kKeys / length) * length;
      const auto [token, member] = p.by_group.DivMod(rows.begin + local);
      const unsigned offset = member * static_cast<unsigned>(p.bias.head_stride) +
                              token * static_cast<unsigned>(p.bias.token_stride) +
                              (first_key + column) * p.bias.key_stride;
      move(memory_ + local * kPitch<kSize> + column * kSize, head + offset,
           rows.begin + local < rows.end && first_key + column < p.keys);
    };
    if (p.has_aligned_bias) {
#pragma unroll 2
      for (int done = 0; done < kRows * kKeys / N; done += kWarpSize)
        for_piece(done + lane, N, ptx::CopyAsync<16>);
      return;
    }
#pragma unroll 4
    for (int done = 0; done < kRows * kKeys; done += kWarpSize) {
      for_piece(done + lane, 1, [](ptx::SharedAddress to, const Bits* from, bool exists) {
        ptx::StoreShared(to, exists ? __ldg(from) : Bits{0});
      });
    }
  }

  // Beside two gradients, the registers hold the bias of only two groups.
  template <typename T, int kFirst = 0, int kCount = kOwnsRows ? 4 : 2>
  __device__ void AddHalves(Scores (&s)[4], const Logits& logits) const {
    const unsigned lane = ptx::Opaque(LaneIndex());
    uint32_t pairs[kCount][4], lowest = 0;
#pragma unroll
    for (int g = 0; g < kCount; ++g) {
      const int first = 16 * (kFirst + g);
      if constexpr (kOwnsRows) {
        ptx::LoadMatrices(pairs[g], memory_ + lane % 16 * kPitch<2> + lane / 16 * 16 + 2 * first);
      } else {
        const int row = first + lane / 16 * 8 + lane % 8;
        ptx::LoadMatricesTransposed(pairs[g], memory_ + row * kPitch<2> + lane / 8 % 2 * 16);
      }
      // As unsigned numbers, the bits of negative values rise as they fall.
      lowest = __vimax3_u16x2(__vimax3_u16x2(lowest, pairs[g][0], pairs[g][1]), pairs[g][2],
                              pairs[g][3]);
    }
    const auto add = [&](auto clamp) {
      ForEachSum<kCount>([&](int g, int j, int i) {
        logits.AddClamped(s[kFirst + g][j][i],
                          clamp(Vector<T, 2>{{pairs[g][2 * j + i / 2]}}[i % 2]));
      });
    };
    const Vector<T, 2> least{{lowest}};
    if (__all_sync(kAllLanes, (least[0] >= logits.least_bias) & (least[1] >= logits.least_bias))) {
      add([](float bias) { return bias; });
    } else {
      add([&](float bias) { return logits.Clamp(bias); });
    }
    if constexpr (kFirst + kCount < 4) AddHalves<T, kFirst + kCount>(s, logits);
  }

  ptx::SharedAddress memory_;
};

}  // namespace jax_ops::attention
