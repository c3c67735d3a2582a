"""KL divergence and distillation workloads, and their peers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops._losses.arguments import Reduction
from jax_ops.bench._case import Case, Function, arithmetic_of, normal, size_of

TEMPERATURE = 2.0
_HARD_WEIGHT = 0.25


def kl_div(rows: int, classes: int, dtype: str, where: str | None = None) -> Case:
    @jax.jit
    def make_operands() -> tuple[jax.Array, jax.Array]:
        student, teacher = (normal(seed, (rows, classes), "float32") for seed in (0, 1))
        return jax.nn.log_softmax(student).astype(dtype), jax.nn.softmax(teacher).astype(dtype)

    def plain(x: jax.Array, t: jax.Array, where: jax.Array | None = None) -> jax.Array:
        x, t = x.astype(jnp.float32), t.astype(jnp.float32)
        terms = t * (jnp.log(jnp.maximum(t, 1e-10)) - x)
        return terms.sum(where=where) / rows

    def ours(x: jax.Array, t: jax.Array, where: jax.Array | None = None) -> jax.Array:
        return jax_ops.kl_div(x, t, where=where)

    shapes = {None: [], "rows": [(rows, 1)], "terms": [(rows, classes)]}[where]
    operands = (*make_operands(), *(normal(2, shape, "float32") > -1 for shape in shapes))
    moved = size_of(*operands)
    return Case(operands, 1, ours, {"XLA": plain}, (moved, moved + size_of(operands[0])))


def distillation_loss(
    rows: int,
    classes: int,
    dtype: str,
    beta: float = 0.0,
    labelled: bool = False,
    reduction: Reduction = "mean",
) -> Case:
    student, teacher = (normal(seed, (rows, classes), dtype, 2.0) for seed in (0, 1))
    moved = (size_of(student, teacher), size_of(student, teacher, student))
    if not labelled:
        return Case(
            (student, teacher),
            1,
            functools.partial(
                jax_ops.distillation_loss, temperature=TEMPERATURE, beta=beta, reduction=reduction
            ),
            {"XLA": lambda s, t: getattr(plain_divergence(s, t, TEMPERATURE, beta), reduction)()},
            moved,
            torch_peers={"torch.compile": _compiled_kl} if beta == 0 else {},
        )

    def ours(s: jax.Array, t: jax.Array, temperature: Any, weights: Any, labels: Any) -> jax.Array:
        return jax_ops.distillation_loss(
            s,
            t,
            temperature=temperature,
            beta=beta,
            weights=weights,
            labels=labels,
            hard_weight=_HARD_WEIGHT,
        )

    def plain(
        gathers: bool, s: jax.Array, t: jax.Array, temperature: Any, weights: Any, labels: Any
    ) -> jax.Array:
        # A gather reads least, but its gradient is a scatter.
        wide = s.astype(jnp.float32)
        if gathers:
            chosen = jnp.take_along_axis(s, labels[:, None], -1)[:, 0].astype(jnp.float32)
        else:
            chosen = jnp.where(jnp.arange(classes) == labels[:, None], wide, 0).sum(-1)
        top = jax.lax.stop_gradient(wide.max(-1))
        hard = jnp.log(jnp.exp(wide - top[:, None]).sum(-1)) + top - chosen
        losses = (1 - _HARD_WEIGHT) * plain_divergence(
            s, t, temperature, beta
        ) + _HARD_WEIGHT * hard
        return (weights * losses).sum() / weights.sum()

    extras = (
        jnp.float32(TEMPERATURE),
        1 + abs(normal(2, (rows,), "float32")),
        jnp.arange(rows) * 31 % classes,
    )
    peers: dict[str, Function] = {
        "XLA": functools.partial(plain, False),
        "XLA gather": functools.partial(plain, True),
    }
    return Case((student, teacher, *extras), 1, ours, peers, moved)


def linear_distillation_loss(
    rows: int, classes: int, student_width: int, teacher_width: int, dtype: str
) -> Case:
    operands = []
    for seed, width in ((0, student_width), (2, teacher_width)):
        operands += [
            normal(seed, (rows, width), dtype),
            normal(seed + 1, (width, classes), dtype, 2 * width**-0.5),
        ]

    def plain(*arrays: jax.Array) -> jax.Array:
        return plain_divergence(arrays[0] @ arrays[1], arrays[2] @ arrays[3], TEMPERATURE, 0).mean()

    return Case(
        operands,
        2,
        functools.partial(jax_ops.linear_distillation_loss, temperature=TEMPERATURE),
        {"XLA": plain},
        (size_of(*operands), size_of(*operands, *operands[:2])),
        (
            2 * rows * classes * (student_width + teacher_width),
            2 * rows * classes * (3 * student_width + teacher_width),
        ),
        arithmetic_of(dtype),
        {"Liger": _liger},
    )


def plain_divergence(
    student: jax.Array, teacher: jax.Array, temperature: Any, beta: float
) -> jax.Array:
    """With the maxima held constant, XLA takes a KL's three sums in one pass."""

    def shifted(logits: jax.Array) -> jax.Array:
        wide = logits.astype(jnp.float32)
        return (wide - jax.lax.stop_gradient(wide.max(-1, keepdims=True))) / temperature

    s, t = shifted(student), shifted(teacher)
    if beta in (0, 1):
        return temperature**2 * (_kl(jnp, s, t) if beta else _kl(jnp, t, s))
    log_q, log_p = (x - jnp.log(jnp.exp(x).sum(-1, keepdims=True)) for x in (s, t))
    p, q = beta * jnp.exp(log_p), (1 - beta) * jnp.exp(log_q)
    log_m = jnp.log(p + q)
    return temperature**2 * (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1)


def _kl(library: Any, a: Any, b: Any) -> Any:
    """Of logits less their maxima, in `jax.numpy` or PyTorch."""
    weights = library.exp(a)
    total = weights.sum(-1)
    return (weights * (a - b)).sum(-1) / total + library.log(library.exp(b).sum(-1) / total)


def _compiled_kl() -> Function:
    import torch

    def loss(*logits: Any) -> Any:
        s, t = ((x.float() - x.detach().amax(-1, keepdim=True)) / TEMPERATURE for x in logits)
        return TEMPERATURE**2 * _kl(torch, t, s).mean()

    return torch.compile(loss, dynamic=False)


def _liger() -> Function:
    from liger_kernel.transformers import LigerFusedLinearJSD

    loss = LigerFusedLinearJSD(jsd_beta=0.0, temperature=TEMPERATURE)
    # It takes [V, D] heads.
    return lambda s, s_head, t, t_head: TEMPERATURE**2 * loss(s, s_head.T, t, t_head.T, None)
