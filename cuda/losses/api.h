#pragma once

#include "common/cotangent.h"
#include "common/queue.h"

namespace jax_ops {

struct ModelLogits {
  DType type;
  const void* logits;  // [rows, bulk]
  void* grad;          // Like the logits, or null.
  double soft_cap;     // 0 for none.
  const void* tail;    // [rows, kTailClasses]: the logits after the bulk, if there are any.
  void* tail_grad;
};

inline constexpr int kTailClasses = 64;
inline constexpr int kMaxLossParts = 256;
inline constexpr int kLossPartialSize = 8;
inline constexpr int kMaxListedClasses = 1024;

// What the student's softmax is compared with.
enum class LossTarget { kDense, kLabel, kList };

// Where devices divide the classes, each is a part of the row, and each pass is a call of its own.
// The caller gathers the devices' partial results between them.
//
// Labels and listed ids then count from this device's first class. Another device's label is
// `classes`, and its id is INT_MAX.
struct LossShares {
  void* partial;                   // [rows, kLossPartialSize]: of the pass that this call makes.
  const void *moments, *mixtures;  // [rows, count, kLossPartialSize]: of those already made.
  int count = 1;
  // Before the cap, from whichever device has them: [rows], and [rows, listed].
  const void *label_logit, *listed_logits;
  bool has_aux;  // The last call will want the entropy and the prediction.

  bool exist() const { return partial || moments; }
};

// All but the logits, their gradients and the classes' indices are in the sum type.
struct LossArgs {
  ModelLogits student, teacher;  // Only a dense target has the teacher's.
  int64_t rows;
  int classes;
  // All the classes, or else a multiple of kTailClasses: a head of any size can then be multiplied
  // in place, but for its last few classes.
  int bulk;
  double beta;
  Shared temperature, hard_weight;
  // The gradient is that of the sum of cotangent * weight * row. A row of weight 0 is not read.
  Cotangent cotangent;
  Shared weights;     // [rows]
  Shared labels;      // [rows] int32, or absent.
  void *soft, *hard;  // [rows]: temperature^2 * divergence, and the cross-entropy. May be null.
  // With few rows, `parts` blocks share each through this workspace.
  int parts = 1;
  void* partials;  // [rows, parts, kLossPartialSize]

  LossTarget target = LossTarget::kDense;

  // A label, whose loss goes to `hard`. The arrays may be absent, and have an entry for each row.
  Shared label_smoothing, z_loss;
  int padding;  // So many of the last classes are -inf, and take no part in the smoothing.
  void *logsumexp, *entropy;
  int32_t* prediction;
  const void *logsumexp_grad, *entropy_grad;
  // The largest capped logit, and the softmax's sum relative to it. One call can keep them for
  // another that wants only the gradient.
  void *peak, *mass;
  const void *known_peak, *known_mass;

  // A list.
  int listed;
  const int32_t* teacher_ids;     // [rows, listed]; a negative one is an unused slot.
  const void* teacher_log_probs;  // [rows, listed + 1]; the last is of all other classes.

  LossShares shares;

  bool IsDenseMixture() const { return target == LossTarget::kDense && beta != 0 && beta != 1; }
};

inline constexpr int kMaxFusedParts = 32;

// The loss against labels, straight from 16-bit hidden states. It has no logits. Their gradient is
// `student.grad` times each row's `grad_scale`, and only for bfloat16 (fused_gradient.cu).
struct FusedLossArgs : LossArgs {
  int width;            // A multiple of 8.
  const void* hidden;   // [rows, width]
  Shared embedding;     // [classes, width]: the head, transposed.
  Shared bias;          // [classes] float32, or absent.
  float* label_logits;  // Workspace, [rows].

  // With the gradient. All are [rows].
  float* grad_scale;
  const float* guesses;  // At the largest capped logit. A bad one costs only time.
  float* shifts;         // Workspace: the guesses, or the largest logit where that is far from one.
  bool is_repair;        // The product leaves out the rows whose guess was good.
};

// Null where the kernel is faster than XLA's product and a pass over the logits.
const char* WhyXlaIsFaster(const FusedLossArgs& args, const Device& device);
cudaError_t LaunchFusedLoss(const FusedLossArgs& args, const Queue& queue);

// Few long rows are cut into parts, to give every multiprocessor several blocks.
int CountLossParts(const LossArgs& args);
cudaError_t LaunchLoss(const LossArgs& args, const Queue& queue);

}  // namespace jax_ops
