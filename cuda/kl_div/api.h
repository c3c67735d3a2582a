#pragma once

#include "common/cotangent.h"
#include "common/types.h"

namespace jax_ops {

struct KlDivArgs {
  DType prediction_type, target_type;
  const void* log_predictions;  // [rows, classes]
  const void* targets;          // [rows, classes]
  Cotangent cotangent;
  // Each result may be null.
  void* sums;             // [rows, parts], in the sum type: partial sums of each row's terms.
  void* prediction_grad;  // [rows, classes]
  void* target_grad;      // [rows, classes]
  int64_t rows, classes, parts;
  double eps;
  double grad_scale;  // Multiplies the cotangent.
  bool log_target;
};

cudaError_t LaunchKlDiv(const KlDivArgs& args, cudaStream_t stream);

}  // namespace jax_ops
