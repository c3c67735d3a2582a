"""A language model's loss against any target, from logits or hidden states, and its peers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench._case import Case, Function, arithmetic_of, normal, size_of
from jax_ops.bench._losses import TEMPERATURE, plain_divergence

_OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-4, "temperature": 0.9, "logits_soft_cap": 30.0}


class _Target(NamedTuple):
    operands: list[jax.Array]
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
    width: int = 0,
    teacher_width: int = 0,
    tied: bool = False,
    per_row: bool = False,
    scaled: bool = False,
    options: bool = False,
    portable: bool = False,
) -> Case:
    def model(seed: int, width: int) -> list[jax.Array]:
        if not width:
            return [normal(seed, (rows, classes), dtype, 2.0)]
        shape = (classes, width) if tied else (width, classes)
        return [normal(seed, (rows, width), dtype), normal(seed + 1, shape, dtype, 2 * width**-0.5)]

    student = model(0, width)
    if teacher == "dense":
        target = _dense(model(2, teacher_width))
    else:
        target = _top_k(rows, classes, listed) if teacher else _labels(rows, classes, options)
    heads = [1, 3][: bool(width) + bool(teacher_width)] if tied else []

    def call(function: Function, *operands: jax.Array) -> jax.Array:
        result = function(*(x.T if i in heads else x for i, x in enumerate(operands)))
        return result / 8 if scaled else result

    def plain(peer: Function, *operands: jax.Array) -> jax.Array:
        losses = peer(operands[0] @ operands[1], *operands[2:]) if width else peer(*operands)
        return losses if per_row else losses.mean()

    ours = functools.partial(
        target.from_hidden if width else target.from_logits, reduction="none" if per_row else "mean"
    )
    operands = [*student, *target.operands]
    return Case(
        operands,
        len(student),
        functools.partial(call, ours),
        {x: functools.partial(call, functools.partial(plain, f)) for x, f in target.peers.items()},
        (size_of(*operands), size_of(*operands, *student)),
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


def plain_top_k(logits: jax.Array, log_p: jax.Array, ids: jax.Array) -> jax.Array:
    """Takes the student's rest as a difference, which is faster and loses a small one."""
    log_q = jnp.take_along_axis(logits, ids, -1) - _logsumexp(logits.astype(jnp.float32))[:, None]
    p_rest, q_rest = 1 - jnp.exp(log_p).sum(-1), 1 - jnp.exp(log_q).sum(-1)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1) + p_rest * jnp.log(p_rest / q_rest)


def _labels(rows: int, classes: int, has_options: bool) -> _Target:
    options: dict[str, Any] = _OPTIONS if has_options else {}
    return _Target(
        [jnp.arange(rows) * 31 % classes],
        functools.partial(jax_ops.cross_entropy, **options),
        functools.partial(jax_ops.linear_cross_entropy, **options),
        {
            name: functools.partial(plain_cross_entropy, gathers, options)
            for name, gathers in (("XLA", False), ("XLA gather", True))
        },
    )


def _top_k(rows: int, classes: int, listed: int) -> _Target:
    log_probs = jax.nn.log_softmax(normal(2, (rows, listed), "float32", 2.0)) - 0.1
    ids = (jnp.arange(rows)[:, None] * 31 + jnp.arange(listed) * (classes // listed)) % classes
    return _Target(
        [log_probs, ids],
        jax_ops.top_k_distillation_loss,
        jax_ops.linear_top_k_distillation_loss,
        {"XLA": plain_top_k},
    )


def _dense(teacher: list[jax.Array]) -> _Target:
    def plain(logits: jax.Array, *teacher: jax.Array) -> jax.Array:
        return plain_divergence(logits, functools.reduce(jnp.matmul, teacher), TEMPERATURE, 0)

    return _Target(
        teacher,
        functools.partial(jax_ops.distillation_loss, temperature=TEMPERATURE),
        functools.partial(jax_ops.linear_distillation_loss, temperature=TEMPERATURE),
        {"XLA": plain},
    )


def _logsumexp(x: jax.Array) -> jax.Array:
    top = jax.lax.stop_gradient(x.max(-1))
    return jnp.log(jnp.exp(x - top[:, None]).sum(-1)) + top
