// Axes: d the hidden width, v classes, or with a tail (e) only its bulk, b the bulk beside all the
// classes, k listed classes, o outcomes (k + 1), p parts of a row, r the numbers in a part's
// partial result, w the same in 32-bit words, n the devices that divide the classes.

#include "ffi/call.h"
#include "losses/api.h"

namespace jax_ops {
namespace {

ModelLogits ReadModel(Call& call, const std::string& name) {
  const DType type = call.FloatTypeOf(name);
  const ModelLogits model{type,
                          call.Input(name, "v", type),
                          call.OptionalOutput(name + "_grad", "v", type),
                          call.Real(name + "_soft_cap"),
                          call.OptionalInput(name + "_tail", "e", type),
                          call.OptionalOutput(name + "_tail_grad", "e", type)};
  call.Require(!model.tail_grad == !(model.tail && model.grad),
               "the gradient of logits with a tail needs one too");
  return model;
}

void CheckTail(Call& call, const LossArgs& args) {
  call.Require(
      call.extent('e') == kTailClasses && args.bulk % kTailClasses == 0 && args.bulk < (1 << 30),
      "a tail must have 64 classes, and follow a multiple of 64");
  call.Require(args.rows * (args.bulk / kTailClasses) <= INT_MAX,
               "logits with a tail must be fewer than 2^37");
}

// What all targets have.
LossArgs ReadRows(Call& call, ModelLogits student, LossTarget target) {
  LossArgs args{.student = student, .target = target};
  const DType sum_type = SumType(args.student.type);
  args.teacher.type = args.student.type;
  args.rows = call.batch();
  args.classes = args.bulk = call.SmallExtent('v');
  if (student.tail) CheckTail(call, args), args.classes += kTailClasses * call.is_valid();
  args.temperature = call.SharedInput("temperature", "", sum_type);
  args.weights = call.SharedInput("weights", "", sum_type);
  call.Require(args.temperature.data && args.weights.data,
               "temperature and weights are both required");
  args.cotangent.values = call.SharedInput("cotangent", "", sum_type);
  args.labels = call.SharedInput("labels", "", DType::kInt32);
  args.hard = call.OptionalOutput("hard", "", sum_type);
  if (target == LossTarget::kLabel) return args;
  args.beta = call.Real("beta");
  args.hard_weight = call.SharedInput("hard_weight", "", sum_type);
  call.Require(args.hard_weight.data, "hard_weight is missing");
  args.soft = call.OptionalOutput("soft", "", sum_type);
  return args;
}

LossArgs ReadLabelledRows(Call& call, ModelLogits student) {
  LossArgs args = ReadRows(call, student, LossTarget::kLabel);
  const DType sum_type = SumType(args.student.type);
  call.Require(args.labels.data, "labels is missing");
  args.label_smoothing = call.SharedInput("label_smoothing", "", sum_type);
  args.z_loss = call.SharedInput("z_loss", "", sum_type);
  args.padding = call.Integer("padding", 0, args.classes - 1);
  args.logsumexp = call.OptionalOutput("logsumexp", "", sum_type);
  args.entropy = call.OptionalOutput("entropy", "", sum_type);
  args.prediction = static_cast<int32_t*>(call.OptionalOutput("prediction", "", DType::kInt32));
  return args;
}

// Partial results travel as integers, whose bits no collective or debugging mode looks at.
LossShares ReadShares(Call& call, const LossArgs& args) {
  const DType sum_type = SumType(args.student.type);
  const LossShares shares{.partial = call.OptionalOutput("partial", "w", DType::kInt32),
                          .moments = call.OptionalInput("all_moments", "nw", DType::kInt32),
                          .mixtures = call.OptionalInput("all_mixtures", "nw", DType::kInt32),
                          .count = call.SmallExtent('n'),
                          .label_logit = call.OptionalInput("label_logit", "", sum_type),
                          .listed_logits = call.OptionalInput("listed_logits", "k", sum_type),
                          .has_aux = call.Flag("return_aux", false)};
  if (!shares.exist()) return shares;
  call.Require(call.extent('w') * 4 == kLossPartialSize * SizeOf(sum_type) &&
                   AreAligned(SizeOf(sum_type), shares.partial, shares.moments, shares.mixtures),
               "partial, all_moments and all_mixtures must hold 8 aligned sums for each row");
  call.Require(shares.count <= kMaxLossParts && int64_t{shares.count} * args.classes < INT_MAX,
               "the kernels divide fewer than 2^31 classes among up to 256 devices");
  if (shares.partial) return shares;
  call.Require(shares.mixtures || !args.IsDenseMixture(), "all_mixtures is missing");
  call.Require(shares.label_logit || !args.labels.data, "label_logit is missing");
  call.Require(shares.listed_logits || !args.teacher_ids, "listed_logits is missing");
  return shares;
}

Status LaunchWithWorkspace(Call& call, LossArgs args) {
  args.shares = ReadShares(call, args);
  if (args.shares.exist()) return call.Launch(LaunchLoss, args);
  const int parts = CountLossParts(args);
  args.partials = call.Workspace("records", "pr", SumType(args.student.type), parts > 1,
                                 {UpTo({'p', parts}), {'r', kLossPartialSize}});
  // Over its logits, one part's gradient would destroy a label's logit that another still reads.
  const bool is_in_place = args.student.grad == args.student.logits && !call.is_plan();
  if (args.partials && !is_in_place) args.parts = std::min(parts, call.SmallExtent('p'));
  return call.Launch(LaunchLoss, args);
}

void ReadFusedGradient(Call& call, FusedLossArgs& args) {
  constexpr DType kFloat = DType::kFloat32;
  args.bulk = call.SmallExtent('b');
  args.student.tail_grad = call.OptionalOutput("student_tail_grad", "e", args.student.type);
  if (args.student.tail_grad) CheckTail(call, args);
  call.Require(args.student.tail_grad
                   ? RoundUp(args.classes, kTailClasses) - kTailClasses == args.bulk
                   : args.bulk == args.classes,
               "student_grad and any tail must have the classes of the embedding");
  call.Require(args.student.type == DType::kBFloat16 && args.bulk % 8 == 0 &&
                   AreAligned(16, args.student.grad, args.student.tail_grad) &&
                   !args.label_smoothing.data,
               "student_grad needs bfloat16, rows of whole 16 bytes and no label_smoothing");
  args.guesses = static_cast<const float*>(call.Input("guesses", "", kFloat));
  args.logsumexp_grad = call.OptionalInput("logsumexp_grad", "", kFloat);
  args.grad_scale = static_cast<float*>(call.Output("grad_scale", "", kFloat));
  args.peak = call.Workspace("peak", "", kFloat, true);
  args.mass = call.Workspace("mass", "", kFloat, true);
  args.shifts = static_cast<float*>(call.Workspace("shifts", "", kFloat, true));
  call.Require(args.peak && args.mass && args.shifts, "peak, mass or shifts is missing");
}

}  // namespace

Status Distillation(Call& call) {
  LossArgs args = ReadRows(call, ReadModel(call, "student"), LossTarget::kDense);
  args.teacher = ReadModel(call, "teacher");
  call.Require(!args.student.tail == !args.teacher.tail, "both models or neither must have a tail");
  // Programs saved by the first release bring these.
  const void* unit_student_grad = call.OptionalInput("unit_student_grad", "v", args.student.type);
  const void* unit_teacher_grad = call.OptionalInput("unit_teacher_grad", "v", args.teacher.type);
  args.cotangent.holds_unit_grads =
      !args.soft && !args.hard && (unit_student_grad || unit_teacher_grad) &&
      args.student.grad == unit_student_grad && args.teacher.grad == unit_teacher_grad;
  return LaunchWithWorkspace(call, args);
}

Status CrossEntropy(Call& call) {
  LossArgs args = ReadLabelledRows(call, ReadModel(call, "student"));
  const DType sum_type = SumType(args.student.type);
  args.logsumexp_grad = call.OptionalInput("logsumexp_grad", "", sum_type);
  args.entropy_grad = call.OptionalInput("entropy_grad", "", sum_type);
  args.peak = call.OptionalOutput("peak", "", sum_type);
  args.mass = call.OptionalOutput("mass", "", sum_type);
  args.known_peak = call.OptionalInput("known_peak", "", sum_type);
  args.known_mass = call.OptionalInput("known_mass", "", sum_type);
  const bool has_terms =
      args.hard || args.logsumexp || args.entropy || args.prediction || args.peak || args.mass;
  call.Require(!args.known_peak || !has_terms, "known_peak is for the gradient alone");
  return LaunchWithWorkspace(call, args);
}

Status LinearCrossEntropy(Call& call) {
  const DType type = call.FloatTypeOf("hidden");
  const void* const hidden = call.Input("hidden", "d", type);
  const Shared embedding = call.SharedInput("embedding", "vd", type);
  FusedLossArgs args{ReadLabelledRows(call, {.type = type,
                                             .grad = call.OptionalOutput("student_grad", "b", type),
                                             .soft_cap = call.Real("student_soft_cap")}),
                     call.SmallExtent('d'), hidden, embedding,
                     call.SharedInput("bias", "v", DType::kFloat32)};
  call.Require(args.rows < (1 << 30), "hidden must have fewer than 2^30 rows");
  call.Require(embedding.data, "embedding is missing");
  call.Require(SizeOf(type) == 2 && args.width % 8 == 0,
               "hidden must be of a 16-bit type, with a width that is a multiple of 8");
  if (args.student.grad) ReadFusedGradient(call, args);
  args.partials = call.Workspace("partials", "pr", DType::kFloat32, true,
                                 {UpTo({'p', kMaxFusedParts}), {'r', kLossPartialSize}});
  args.label_logits =
      static_cast<float*>(call.Workspace("label_logits", "", DType::kFloat32, true));
  call.Require(args.partials && args.label_logits, "partials or label_logits is missing");
  args.parts = std::min(call.SmallExtent('p'), kMaxFusedParts);
  call.PreferXla(WhyXlaIsFaster(args, call.device()));
  return call.Launch(LaunchFusedLoss, args);
}

Status TopKDistillation(Call& call) {
  LossArgs args = ReadRows(call, ReadModel(call, "student"), LossTarget::kList);
  args.teacher_ids = static_cast<const int32_t*>(call.Input("teacher_ids", "k", DType::kInt32));
  args.teacher_log_probs = call.Input("teacher_log_probs", "o", SumType(args.student.type));
  args.listed = call.SmallExtent('k');
  call.Require(call.extent('o') == args.listed + 1, "teacher_log_probs must have k + 1 outcomes");
  call.Require(args.listed <= kMaxListedClasses, "the kernels take lists of up to 1,024 classes");
  return LaunchWithWorkspace(call, args);
}

}  // namespace jax_ops
