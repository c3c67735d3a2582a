// XLA's CPU back end has no stream to hand to a handler, so decode a null one.
#pragma once

#include <cuda_runtime_api.h>

#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;

  template <typename... Context>
  static std::optional<Type> Decode(Context&&...) {
    return Type{};
  }
};
