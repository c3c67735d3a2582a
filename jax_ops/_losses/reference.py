"""The definition in plain `jax.numpy`."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core.checks import divisor_range, sum_type
from jax_ops._core.split import Split
from jax_ops._core.sums import divide_or_zero, rescale
from jax_ops._core.symbolic import is_static
from jax_ops._losses import shares, top_k
from jax_ops._losses.arguments import Factors, Operands, Options


class Aux(NamedTuple):
    """Of each row's softmax, after the cap and the temperature."""

    logsumexp: jax.Array
    entropy: jax.Array
    prediction: jax.Array
    """The first class with the largest logit."""


jax.export.register_namedtuple_serialization(Aux, serialized_name="jax_ops.cross_entropy.Aux")

Loss = jax.Array | tuple[jax.Array, Aux]


class Terms(NamedTuple):
    """Of each row. All are 0 in a row of weight 0."""

    soft: jax.Array | None
    """`temperature**2 * D`, if there is a teacher."""
    hard: jax.Array | None
    """The cross-entropy, if there are labels."""
    aux: Aux | None = None


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> Loss:
    factors = settle(options, operands.factors, operands.student.shape)
    factors = shares.localise(options.split, factors, operands.student.shape[-1])
    return finish(options, factors, row_terms(options, operands._replace(factors=factors)))


def settle(options: Options, factors: Factors, shape: tuple[int, ...]) -> Factors:
    """Folds the ignored labels and the mean's divisor into the weights, and completes a list."""
    weights, labels, dtype = factors.weights, factors.labels, factors.temperature.dtype
    if labels is not None:
        weights = jnp.where(labels < 0, 0, weights)
    if options.reduction == "mean":
        if options.is_weighted:
            weights = rescale(weights)
        repeats = math.prod(shape[:-1]) if weights.size == 1 else 1
        total = weights.sum() * (float(repeats) if is_static(repeats) else jnp.asarray(repeats))
        weights = divide_or_zero(weights, total)
    ids, log_probs = factors.teacher_ids, factors.teacher_log_probs
    if ids is not None and log_probs is not None:
        classes = options.split.whole(shape[-1])
        log_probs = top_k.teacher_outcomes(log_probs, ids, classes, options.renormalize)

    def within(least: float, most: float, x: jax.Array | None) -> Any:
        """A traced option cannot raise."""
        return None if x is None else jnp.where((least <= x) & (x <= most), x, jnp.nan)

    return factors._replace(
        temperature=within(*divisor_range(dtype), factors.temperature),
        weights=weights,
        hard_weight=within(0, 1, factors.hard_weight),
        label_smoothing=within(0, 1, factors.label_smoothing),
        z_loss=within(0, float(jnp.finfo(dtype).max), factors.z_loss),
        teacher_log_probs=log_probs,
    )


def _mix(share: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """`share` of the second. A term with no share adds nothing, even where it is not finite."""
    first = jnp.where((share == 1) & ~jnp.isfinite(first), 0, first)
    second = jnp.where((share == 0) & jnp.isinf(second), 0, second)
    return (1 - share) * first + share * second


def finish(options: Options, factors: Factors, terms: Terms) -> Loss:
    """Weights and reduces the rows."""
    soft, hard, aux = terms
    if soft is None or factors.hard_weight is None:
        assert hard is not None
        rows = hard
    elif hard is None:
        rows = (1 - factors.hard_weight) * soft
    else:
        rows = _mix(factors.hard_weight, soft, hard)
    rows = factors.weights * rows
    loss = rows if options.reduction == "none" else rows.sum()
    return options.split.on_first(loss if aux is None else (loss, aux))


def row_terms(options: Options, operands: Operands) -> Terms:
    student, teacher, factors = operands
    unread = factors.weights == 0
    if factors.hard_weight is None:
        terms = _against_labels(options, student, factors, unread)
    else:
        terms = _against_teacher(options, student, teacher, factors, unread)
    return jax.tree.map(lambda x: jnp.where(unread, 0, x), terms)


def below_peak(
    options: Options, logits: jax.Array, factors: Factors
) -> tuple[jax.Array, jax.Array]:
    """Each row's largest capped logit, and the logits less that, over the temperature."""
    capped = _prepare(logits, factors.weights == 0, options.student_soft_cap)
    top = options.split.max(jnp.maximum(capped.max(-1), jnp.finfo(capped.dtype).min))
    return top, _divide(capped - top[..., None], factors.temperature)


def _against_labels(
    options: Options, logits: jax.Array, factors: Factors, unread: jax.Array
) -> Terms:
    assert factors.labels is not None
    (top, x), classes = below_peak(options, logits, factors), logits.shape[-1]
    split, exponentials, own = options.split, jnp.exp(x), classes - options.padding
    total = split.sum(exponentials.sum(-1))
    logsumexp = top / factors.temperature + jnp.log(total)
    chosen = _at_labels(split, x, factors.labels)
    if factors.label_smoothing is not None:
        mean = split.sum(x[..., :own].mean(-1)) / split.count
        chosen = _mix(factors.label_smoothing, chosen, mean)
    loss = jnp.log(total) - chosen
    if factors.z_loss is not None:
        loss += factors.z_loss * logsumexp**2
    loss = _spoil(loss, ~unread & shares.is_bad_label(split, factors.labels, classes))
    if not options.return_aux:
        return Terms(None, loss)
    depth = split.sum((exponentials * jnp.where(exponentials == 0, 0, x)).sum(-1))
    entropy = jnp.log(total) - depth / total
    return Terms(None, loss, Aux(logsumexp, entropy, _first_largest(split, logits, own)))


def _first_largest(split: Split, logits: jax.Array, own: int) -> jax.Array:
    logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
    first, top = logits.argmax(-1).astype(jnp.int32), logits.max(-1)
    if not split:
        return first
    return -split.max(-jnp.where(top == split.max(top), split.start(own) + first, split.whole(own)))


def _against_teacher(
    options: Options,
    student: jax.Array,
    teacher: jax.Array | None,
    factors: Factors,
    unread: jax.Array,
) -> Terms:
    labels, ids, split = factors.labels, factors.teacher_ids, options.split
    student = _prepare(student, unread, options.student_soft_cap)

    def if_shared(x: jax.Array) -> jax.Array:
        """A soft term with no share must not send back 0 * NaN."""
        if labels is None:
            return x
        return jnp.where(factors.hard_weight == 1, jax.lax.stop_gradient(x), x)

    temperature = if_shared(factors.temperature)
    log_q = _log_softmax(split, if_shared(student), temperature)
    classes = student.shape[-1]
    is_bad = jnp.asarray(False if labels is None else shares.is_bad_label(split, labels, classes))
    if teacher is None:
        assert ids is not None and factors.teacher_log_probs is not None
        log_q, has_bad_ids = top_k.student_outcomes(split, log_q, ids)
        log_p = jnp.where(
            unread[..., None], jax.lax.stop_gradient(log_q), factors.teacher_log_probs
        )
        is_bad |= has_bad_ids
    else:
        teacher = _prepare(teacher, unread, options.teacher_soft_cap)
        log_p = _log_softmax(split, if_shared(teacher), temperature)
    if options.beta == 0:
        divergence = _kl(log_p, log_q)
    elif options.beta == 1:
        divergence = _kl(log_q, log_p)
    else:
        divergence = _jensen_shannon(log_p, log_q, options.beta)
    if teacher is not None:  # Every device has all the outcomes of a list.
        divergence = split.sum(divergence)
    hard = None if labels is None else -_at_labels(split, _log_softmax(split, student), labels)
    terms = Terms(temperature**2 * divergence, hard)
    return jax.tree.map(lambda x: _spoil(x, is_bad & ~unread), terms)


def _at_labels(split: Split, x: jax.Array, labels: jax.Array) -> jax.Array:
    """Not a gather, whose gradient is a scatter."""
    return split.sum(jnp.where(jnp.arange(x.shape[-1]) == labels[..., None], x, 0).sum(-1))


def _spoil(term: jax.Array, is_bad: jax.Array) -> jax.Array:
    """As a factor, so that the row's gradients are NaN too."""
    return term * jnp.where(is_bad, jnp.nan, 1).astype(term.dtype)


def _prepare(logits: jax.Array, unread: jax.Array, cap: float) -> jax.Array:
    logits = jnp.where(unread[..., None], 0, logits.astype(sum_type(logits)))
    return jnp.where(logits == -jnp.inf, -jnp.inf, cap * jnp.tanh(logits / cap)) if cap else logits


def _divide(shifted: jax.Array, temperature: jax.Array) -> jax.Array:
    # A masked class must not put 0 * inf in the temperature's gradient.
    masked = shifted < -1e30
    return jnp.where(
        masked,
        shifted / jax.lax.stop_gradient(temperature),
        jnp.where(masked, 0, shifted) / temperature,
    )


def _log_softmax(
    split: Split, logits: jax.Array, temperature: jax.Array | None = None
) -> jax.Array:
    # The maximum goes first, so that dividing large logits does not round their differences.
    shifted = logits - split.max(logits.max(-1, keepdims=True))
    scaled = shifted if temperature is None else _divide(shifted, temperature)
    return scaled - jnp.log(split.sum(jnp.exp(scaled).sum(-1, keepdims=True)))


def _kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
    a = jnp.exp(log_a)
    return (a * jnp.where(a == 0, 0, log_a - log_b)).sum(-1)


def _jensen_shannon(log_p: jax.Array, log_q: jax.Array, beta: float) -> jax.Array:
    absent = (log_p == -jnp.inf) & (log_q == -jnp.inf)
    log_mixture = jnp.logaddexp(
        jnp.where(absent, 0, log_p) + math.log(beta),
        jnp.where(absent, 0, log_q) + math.log1p(-beta),
    )
    return beta * _kl(log_p, log_mixture) + (1 - beta) * _kl(log_q, log_mixture)
