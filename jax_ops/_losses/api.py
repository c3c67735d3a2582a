"""The public functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ops._core.dispatch import Operator
from jax_ops._core.implementation import Implementation
from jax_ops._core.modes import standard_modes
from jax_ops._core.sharding import shard_alike
from jax_ops._core.split import AxisName
from jax_ops._losses import gradient_rules, linear, linear_reference, models, reference, shares
from jax_ops._losses.arguments import Arguments, LinearOperands, Operands, Reduction, parse_rows

_logits_operator = Operator(
    shares.divided(gradient_rules.compute), shares.divided(reference.compute)
)
_hidden_operator = Operator(linear.compute, linear_reference.compute)


def _from_logits(name: str, parsed: Arguments, *logits: jax.Array) -> Any:
    operands = Operands.of(logits, parsed.factors)
    if not parsed.options.split:  # Divided classes are left to the compiler.
        operands = shard_alike(operands, logits[0].ndim - 1)
    return _logits_operator(name, logits, parsed.options, operands)


def _from_hidden(name: str, parsed: Arguments, chunk_size: int | None, *both: models.Model) -> Any:
    operands = LinearOperands(parsed.factors, *both[0]).with_models(both)
    shown = [x for model in both for x in model[:2]]
    options = parsed.in_chunks(chunk_size).options
    options = options._replace(row_spec=linear_reference.divide_rows(options, operands))
    return _hidden_operator(name, shown, options, operands)


@standard_modes()
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    logits_soft_cap: float | None = None,
    reduction: Reduction = "mean",
    return_aux: bool = False,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """The softmax cross-entropy of integer labels.

    With `x` the capped logits over the temperature, `e` the smoothing and `lse = logsumexp(x)`, a
    row's loss is `lse - (1 - e) * x[label] - e * mean(x) + z_loss * lse**2`.

    Args:
      logits: `[..., V]`.
      labels: Integers `[...]`. A negative label gives its row weight 0. One of `V` or more
        raises, or gives NaN when it is traced.
      weights: `[...]`, float or bool. A row of weight 0 is not read, and gives zeros.
      label_smoothing: A scalar from 0 to 1, which may be traced.
      z_loss: A scalar from 0 up, which may be traced.
      temperature: A positive scalar, which may be traced.
      logits_soft_cap: `c`: the logits become `c * tanh(logit / c)`. `-inf` stays `-inf`.
      reduction: `"none"` (weighted rows), `"sum"`, or `"mean"` (the sum over the sum of the
        weights, or 0 when that is 0).
      return_aux: Also return a named tuple of `[...]` arrays, which are not weighted: `logsumexp`
        and `entropy` of `x`, both differentiable, and `prediction`, the first largest class.
      axis_name: The mesh axis that divides the classes. An Explicit mesh needs none. Inside
        `shard_map` the logits are this device's share, and labels count from the first share.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      The loss, in float32 (float64 for float64 logits); or `(loss, aux)`.
    """
    student = models.parse_logits("logits", logits)
    parsed = parse_rows(student, temperature, weights, labels, reduction, axis_name, implementation)
    parsed = parsed.against_labels(label_smoothing, z_loss, logits_soft_cap, return_aux)
    return _from_logits("cross_entropy", parsed, student)


@standard_modes()
def linear_cross_entropy(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    head_bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    logits_soft_cap: float | None = None,
    reduction: Reduction = "mean",
    return_aux: bool = False,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """`cross_entropy` of `hidden @ head + head_bias`, without holding all the logits.

    Args:
      hidden: `[..., D]`.
      head: `[D, V]`, such as `embedding.T`. Its gradient accumulates in float32.
      head_bias: `[V]`, or None.
      chunk_size: The most rows whose logits exist at once. The default is 2,048, or more for a
        vocabulary of up to 65,536, or where that takes no more memory. Smaller chunks save memory
        and cost time. With `reduction="none"` the backward pass computes the logits again, unless
        all fit one chunk.

    The other arguments and the result are those of `cross_entropy`.
    """
    student = models.parse_model("", hidden, head, "head_bias", head_bias)
    parsed = parse_rows(student, temperature, weights, labels, reduction, axis_name, implementation)
    parsed = parsed.against_labels(label_smoothing, z_loss, logits_soft_cap, return_aux)
    return _from_hidden("linear_cross_entropy", parsed, chunk_size, student)


@standard_modes()
def distillation_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    beta: float = 0.0,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    student_soft_cap: float | None = None,
    teacher_soft_cap: float | None = None,
    reduction: Reduction = "mean",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The divergence between two models' softmaxes, with an optional hard-label cross-entropy.

    After the caps, `q = softmax(student / temperature)` and `p = softmax(teacher / temperature)`.
    A row's loss is `(1 - hard_weight) * temperature**2 * D + hard_weight * cross_entropy`. A class
    that is `-inf` in both models adds nothing.

    Args:
      student_logits: `[..., V]`.
      teacher_logits: `[..., V]`. Their gradient is computed only when it is asked for.
      temperature: A positive scalar, which may be traced.
      beta: `D` is `KL(p || q)` for 0 and `KL(q || p)` for 1. In between it is
        `beta * KL(p || m) + (1 - beta) * KL(q || m)`, with `m = beta * p + (1 - beta) * q`.
      weights: `[...]`, float or bool. A row of weight 0 is not read, and gives zeros.
      labels: Integers `[...]`. A negative label gives its row weight 0. One of `V` or more
        raises, or gives NaN when it is traced.
      hard_weight: A scalar from 0 to 1, which may be traced. It needs `labels`.
      student_soft_cap: `c`: the student's logits become `c * tanh(logit / c)`. `-inf` stays `-inf`.
      teacher_soft_cap: The same for the teacher.
      reduction: `"none"` (weighted rows), `"sum"`, or `"mean"` (the sum over the sum of the
        weights, or 0 when that is 0).
      axis_name: The mesh axis that divides the classes. An Explicit mesh needs none. Inside
        `shard_map` the logits are this device's share, and labels count from the first share.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      The loss, in float32 (float64 for float64 logits).
    """
    student, teacher = models.parse_logits_pair(student_logits, teacher_logits)
    parsed = parse_rows(student, temperature, weights, labels, reduction, axis_name, implementation)
    parsed = parsed.against_teacher(beta, hard_weight, student_soft_cap, teacher_soft_cap)
    return _from_logits("distillation_loss", parsed, student, teacher)


@standard_modes()
def linear_distillation_loss(
    student_hidden: ArrayLike,
    student_head: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_head: ArrayLike,
    *,
    student_bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    temperature: ArrayLike = 1.0,
    beta: float = 0.0,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    student_soft_cap: float | None = None,
    teacher_soft_cap: float | None = None,
    reduction: Reduction = "mean",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`distillation_loss` of `hidden @ head + bias` for each model, without holding all the logits.

    Args:
      student_hidden: `[..., D]`.
      student_head: `[D, V]`. Its gradient accumulates in float32.
      teacher_hidden: `[..., E]`, where `E` need not be `D`.
      teacher_head: `[E, V]`.
      student_bias: `[V]`, or None.
      teacher_bias: The same for the teacher.
      chunk_size: As for `linear_cross_entropy`.

    The other arguments and the result are those of `distillation_loss`.
    """
    student, teacher = models.match_models(
        models.parse_model("student_", student_hidden, student_head, "student_bias", student_bias),
        models.parse_model("teacher_", teacher_hidden, teacher_head, "teacher_bias", teacher_bias),
    )
    parsed = parse_rows(student, temperature, weights, labels, reduction, axis_name, implementation)
    parsed = parsed.against_teacher(beta, hard_weight, student_soft_cap, teacher_soft_cap)
    return _from_hidden("linear_distillation_loss", parsed, chunk_size, student, teacher)


@standard_modes()
def top_k_distillation_loss(
    student_logits: ArrayLike,
    teacher_log_probs: ArrayLike,
    teacher_ids: ArrayLike,
    *,
    renormalize: bool = False,
    temperature: ArrayLike = 1.0,
    beta: float = 0.0,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    student_soft_cap: float | None = None,
    reduction: Reduction = "mean",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`distillation_loss` from a teacher of which only some classes are known.

    The divergence is over `k + 1` outcomes: the listed classes, and all the rest as one, whose
    teacher probability is `max(0, 1 - sum)`. The teacher is a constant.

    Args:
      student_logits: `[..., V]`.
      teacher_log_probs: `[..., k]`, under the teacher's whole softmax and already at
        `temperature`. The kernels take `k` up to 1,024.
      teacher_ids: Integers `[..., k]`, distinct in each row. A negative one is an unused slot. One
        of `V` or more, or a repeated one, raises, or gives NaN when it is traced.
      renormalize: First scale the listed probabilities to a sum of 1. The rest then has none, so
        `beta=1` is infinite.

    The other arguments and the result are those of `distillation_loss`.
    """
    student = models.parse_logits("student_logits", student_logits)
    parsed = parse_rows(student, temperature, weights, labels, reduction, axis_name, implementation)
    parsed = parsed.against_teacher(beta, hard_weight, student_soft_cap)
    parsed = parsed.with_list(teacher_log_probs, teacher_ids, renormalize)
    return _from_logits("top_k_distillation_loss", parsed, student)


@standard_modes()
def linear_top_k_distillation_loss(
    student_hidden: ArrayLike,
    student_head: ArrayLike,
    teacher_log_probs: ArrayLike,
    teacher_ids: ArrayLike,
    *,
    head_bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    renormalize: bool = False,
    temperature: ArrayLike = 1.0,
    beta: float = 0.0,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    student_soft_cap: float | None = None,
    reduction: Reduction = "mean",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`top_k_distillation_loss` of `hidden @ head + head_bias`, without holding all the logits.

    The hidden states, the head, its bias and `chunk_size` are as for `linear_cross_entropy`.
    """
    student = models.parse_model("student_", student_hidden, student_head, "head_bias", head_bias)
    parsed = parse_rows(student, temperature, weights, labels, reduction, axis_name, implementation)
    parsed = parsed.against_teacher(beta, hard_weight, student_soft_cap)
    parsed = parsed.with_list(teacher_log_probs, teacher_ids, renormalize)
    return _from_hidden("linear_top_k_distillation_loss", parsed, chunk_size, student)
