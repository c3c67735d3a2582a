// TMA. A load lands when its barrier is waited for, and until then its destination holds NaN.

#include <cuda.h>

#include "arch/sm90/ptx.cuh"

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int, int rank, void* array,
                                const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, int, int, int, int) {
  *map = {static_cast<char*>(array)};
  bool is_valid = rank == 5 && reinterpret_cast<uintptr_t>(array) % 16 == 0 && box[0] == 64;
  for (int i = 0; i < 5; ++i) {
    map->extents[i] = extents[i], map->box[i] = box[i];
    is_valid &= extents[i] - 1 < 1ull << 32 && box[i] - 1 < 256;
    if (i == 4) continue;
    map->strides[i] = strides[i];
    is_valid &= strides[i] % 16 == 0 && strides[i] < 1ull << 40;
  }
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

namespace jax_ops::ptx {
namespace {

// A box of an array, and its swizzled rows of 128 bytes in a block's shared memory.
class Box {
 public:
  Box(int rank, SharedAddress address, const void* map, const Corner& at)
      : map_(*static_cast<const CUtensorMap*>(map)),
        at_(std::to_array(at)),
        address_(address),
        shared_(emulator::CheckedShared(rank, address, bytes(), 128)) {}

  int bytes() const { return 128 * map_.box[1] * map_.box[2] * map_.box[3] * map_.box[4]; }
  char* shared() const { return shared_; }

  // Calls `visit(shared, global, bytes)` for the part of each piece of 16 that is in the array.
  template <typename Visit>
  void ForEachPiece(Visit visit) const {
    for (int row = 0; row < bytes() / 128; ++row) {
      char* global = map_.array;
      bool exists = true;
      for (int axis = 1, rest = row; axis < 5; rest /= map_.box[axis++]) {
        const int64_t index = int64_t{at_[axis]} + rest % map_.box[axis];
        exists &= 0 <= index && index < map_.extents[axis];
        global += index * map_.strides[axis - 1];
      }
      for (int piece = 0; exists && piece < 8; ++piece) {
        const int64_t column = at_[0] + 8 * piece;
        visit(shared_ + (Swizzled(address_ + row * 128 + piece * 16) - address_),
              global + 2 * column, 2 * std::clamp<int64_t>(map_.extents[0] - column, 0, 8));
      }
    }
  }

 private:
  CUtensorMap map_;
  std::array<int, 5> at_;
  SharedAddress address_;
  char* shared_;
};

char* CheckedRun(SharedAddress address, const void* global, int bytes) {
  if ((reinterpret_cast<uintptr_t>(global) | bytes) % 16) emulator::Fail(cudaErrorIllegalAddress);
  return emulator::CheckedShared(ClusterRank(), address, bytes, 16);
}

}  // namespace

void LoadBoxToBlock(int rank, SharedAddress destination, const void* map, const Corner& at,
                    Barrier& barrier) {
  const Box box(rank, destination, map, at);
  std::memset(box.shared(), 0xff, box.bytes());
  InCluster<Barrier>(InBlock(rank, barrier.address())).Receive(box.bytes(), [box] {
    std::memset(box.shared(), 0, box.bytes());
    box.ForEachPiece([](char* to, const char* from, int bytes) { std::memcpy(to, from, bytes); });
  });
}

void StoreBox(SharedAddress source, const void* map, const Corner& at) {
  emulator::Defer(emulator::Queue::kStores, [box = Box(ClusterRank(), source, map, at)] {
    box.ForEachPiece([](const char* from, char* to, int bytes) { std::memcpy(to, from, bytes); });
  });
}

void LoadBytes(SharedAddress destination, const void* source, int bytes, Barrier& barrier) {
  char* const to = CheckedRun(destination, source, bytes);
  std::memset(to, 0xff, bytes);
  barrier.Receive(bytes, [=] { std::memcpy(to, source, bytes); });
}

void StoreBytes(void* destination, SharedAddress source, int bytes) {
  const char* const from = CheckedRun(source, destination, bytes);
  emulator::Defer(emulator::Queue::kStores, [=] { std::memcpy(destination, from, bytes); });
}

void AddFloats(float* destination, SharedAddress source, int bytes) {
  const auto* const from = reinterpret_cast<const float*>(CheckedRun(source, destination, bytes));
  emulator::Defer(emulator::Queue::kStores, [=] {
    for (int i = 0; i < bytes / 4; ++i) destination[i] += from[i];
  });
}

}  // namespace jax_ops::ptx
