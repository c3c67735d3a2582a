"""A language model's loss against any target, from logits or hidden states, and its peers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

import jax_ops
from jax_ops.bench._case import Case, Function, arithmetic_of, normal, size_of
from jax_ops.bench._losses import TEMPERATURE, plain_divergence

_OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-4, "temperature": 0.9, "logits_soft_cap": 30.0}
_BONUS = 0.1


class _Target(NamedTuple):
    operands: dict[str, jax.Array]
    """By the name of our argument."""
    from_logits: Function
    from_hidden: Function
    peers: dict[str, Function]
    """Each row's loss, from the logits and the operands."""


def loss(
    rows: int,
    classes: int,
    dtype: str,
    teacher: str | None = None,
    listed: int = 64,
    beta: float = 0.0,
    renormalize: bool = False,
    width: int = 0,
    teacher_width: int = 0,
    tied: bool = False,
    bias: bool = False,
    per_row: bool = False,
    scaled: bool = False,
    weighted: bool = False,
    options: bool = False,
    aux: bool = False,
    portable: bool = False,
) -> Case:
    def model(seed: int, width: int, prefix: str) -> dict[str, jax.Array]:
        if not width:
            return {f"{prefix}logits": normal(seed, (rows, classes), dtype, 2.0)}
        shape = (classes, width) if tied else (width, classes)
        arrays = {
            f"{prefix}hidden": normal(seed, (rows, width), dtype),
            f"{prefix}head": normal(seed + 1, shape, dtype, 2 * width**-0.5),
        }
        name = f"{prefix}bias" if teacher == "dense" else "head_bias"
        return arrays | ({name: normal(seed + 4, (classes,), dtype)} if bias else {})

    student = model(0, width, "student_" if teacher else "")
    if teacher == "dense":
        target = _dense(model(2, teacher_width, "teacher_"))
    elif teacher:
        target = _top_k(rows, classes, listed, beta, renormalize)
    else:
        target = _labels(rows, classes, options, aux)
    # The first quarter of every 512 tokens is a prompt.
    weights = {"weights": jnp.float32(jnp.arange(rows) % 512 >= min(128, rows // 4))}
    named = student | target.operands | (weights if weighted else {})

    def call(function: Function, *operands: jax.Array) -> jax.Array:
        pairs = zip(named, operands, strict=True)
        result = function(**{name: x.T if tied and name[-4:] == "head" else x for name, x in pairs})
        return result / 8 if scaled else result

    def plain(peer: Function, weights: jax.Array | None = None, **arrays: jax.Array) -> jax.Array:
        losses = peer(_logits_of(*(arrays.pop(name) for name in student)), *arrays.values())
        if weights is not None:
            return weights * losses if per_row else (weights * losses).sum() / weights.sum()
        return losses if per_row else losses.mean()

    ours = functools.partial(
        target.from_hidden if width else target.from_logits, reduction="none" if per_row else "mean"
    )
    operands = list(named.values())
    used = 0.75 if weighted and not width else 1
    return Case(
        operands,
        len(student),
        functools.partial(call, ours),
        {x: functools.partial(call, functools.partial(plain, f)) for x, f in target.peers.items()},
        (used * size_of(*operands), used * size_of(*operands) + size_of(*student.values())),
        (
            2 * rows * classes * (width + teacher_width),
            2 * rows * classes * (3 * width + teacher_width),
        ),
        arithmetic_of(dtype),
        portable=portable,
    )


def plain_cross_entropy(
    gathers: bool, options: dict[str, Any], logits: jax.Array, labels: jax.Array
) -> jax.Array:
    """Each row's. It takes all of `cross_entropy`'s options, or none."""

    def widen(x: jax.Array) -> jax.Array:
        x, cap = x.astype(jnp.float32), options.get("logits_soft_cap")
        return cap / options["temperature"] * jnp.tanh(x / cap) if cap else x

    # A gather reads least, but its gradient is a scatter.
    x = widen(logits)
    if gathers:
        chosen = widen(jnp.take_along_axis(logits, labels[:, None], -1)[:, 0])
    else:
        chosen = jnp.where(jnp.arange(x.shape[-1]) == labels[:, None], x, 0).sum(-1)
    lse = _logsumexp(x)
    if not options:
        return lse - chosen
    chosen += options["label_smoothing"] * (x.mean(-1) - chosen)
    return lse - chosen + options["z_loss"] * lse**2


def plain_top_k(
    logits: jax.Array, log_p: jax.Array, ids: jax.Array, beta: float = 0, renormalize: bool = False
) -> jax.Array:
    """Takes the student's rest as a difference, which is faster and loses a small one."""
    log_q = jnp.take_along_axis(logits, ids, -1) - _logsumexp(logits.astype(jnp.float32))[:, None]
    log_p = jax.nn.log_softmax(log_p) if renormalize else log_p
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    p_rest, q_rest = 0 if renormalize else 1 - p.sum(-1), 1 - q.sum(-1)

    def terms(p: Any, q: jax.Array) -> jax.Array:
        if beta in (0, 1):
            return q * jnp.log(q / p) if beta else xlogy(p, p) - p * jnp.log(q)
        m = beta * p + (1 - beta) * q
        return beta * (xlogy(p, p) - p * jnp.log(m)) + (1 - beta) * q * jnp.log(q / m)

    return terms(p, q).sum(-1) + terms(p_rest, q_rest)


def _labels(rows: int, classes: int, has_options: bool, has_aux: bool) -> _Target:
    options: dict[str, Any] = _OPTIONS if has_options else {}

    # With `aux`, the result also has an entropy bonus and whether the prediction was right.
    def ours(function: Function, **arguments: Any) -> jax.Array:
        if not has_aux:
            return function(**arguments, **options)
        losses, aux = function(**arguments, return_aux=True)
        extra = (aux.prediction == arguments["labels"]) - _BONUS * aux.entropy
        return losses + (extra if losses.ndim else extra.mean())

    def plain(gathers: bool, logits: jax.Array, labels: jax.Array) -> jax.Array:
        losses = plain_cross_entropy(gathers, options, logits, labels)
        if not has_aux:
            return losses
        x = logits.astype(jnp.float32)
        x -= jax.lax.stop_gradient(x.max(-1, keepdims=True))
        total = jnp.exp(x).sum(-1)
        entropy = jnp.log(total) - (jnp.exp(x) * x).sum(-1) / total
        return losses + (logits.argmax(-1) == labels) - _BONUS * entropy

    return _Target(
        {"labels": jnp.arange(rows) * 31 % classes},
        functools.partial(ours, jax_ops.cross_entropy),
        functools.partial(ours, jax_ops.linear_cross_entropy),
        {"XLA": functools.partial(plain, False), "XLA gather": functools.partial(plain, True)},
    )


def _top_k(rows: int, classes: int, listed: int, beta: float, renormalize: bool) -> _Target:
    log_probs = jax.nn.log_softmax(normal(2, (rows, listed), "float32", 2.0)) - 0.1
    ids = (jnp.arange(rows)[:, None] * 31 + jnp.arange(listed) * (classes // listed)) % classes
    options: dict[str, Any] = {"beta": beta, "renormalize": renormalize}
    return _Target(
        {"teacher_log_probs": log_probs, "teacher_ids": ids},
        functools.partial(jax_ops.top_k_distillation_loss, **options),
        functools.partial(jax_ops.linear_top_k_distillation_loss, **options),
        {"XLA": functools.partial(plain_top_k, **options)},
    )


def _dense(teacher: dict[str, jax.Array]) -> _Target:
    def plain(logits: jax.Array, *teacher: jax.Array) -> jax.Array:
        return plain_divergence(logits, _logits_of(*teacher), TEMPERATURE, 0)

    return _Target(
        teacher,
        functools.partial(jax_ops.distillation_loss, temperature=TEMPERATURE),
        functools.partial(jax_ops.linear_distillation_loss, temperature=TEMPERATURE),
        {"XLA": plain},
    )


def _logits_of(
    x: jax.Array, head: jax.Array | None = None, bias: jax.Array | None = None
) -> jax.Array:
    return x if head is None else x @ head if bias is None else x @ head + bias


def _logsumexp(x: jax.Array) -> jax.Array:
    top = jax.lax.stop_gradient(x.max(-1))
    return jnp.log(jnp.exp(x - top[:, None]).sum(-1)) + top
