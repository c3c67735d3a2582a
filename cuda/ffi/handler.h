// Turns a function of a Call into an XLA FFI handler, for the initialize and execute stages.
//
// CUDA loads a kernel at its first launch, and may then wait for the kernels that are running. If
// one is a collective that waits for this device, neither ends. So in a program for several
// devices the initialize stage, which comes before any collective, loads the call's kernels.
#pragma once

#include "ffi/call.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jax_ops {

class Handler {
 public:
  explicit Handler(Status (*function)(Call&));
  XLA_FFI_Error* operator()(XLA_FFI_CallFrame* frame) const;

 private:
  // Each an xla::ffi::Ffi. Opaque, so that one file alone compiles XLA's headers.
  const void *initialize_, *execute_;
};

template <Status (*kFunction)(Call&)>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static const Handler handler(kFunction);
  return handler(frame);
}

}  // namespace jax_ops
