// The part of the driver's API that describes an array to TMA.
#pragma once

#include <cuda_runtime_api.h>

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };

// The one choice of each kind that the emulator has.
enum {
  CU_TENSOR_MAP_DATA_TYPE_UINT16,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
  cudaEnableDefault,
};

struct alignas(64) CUtensorMap {
  char* array;
  int64_t extents[5], strides[4];
  int box[5];
};

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int type, int rank, void* array,
                                const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps, int, int, int, int);

inline void cudaGetDriverEntryPointByVersion(const char*, void** function, int, int) {
  *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
}
