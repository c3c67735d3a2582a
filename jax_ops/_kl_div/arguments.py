"""Checks the arguments, and puts them in one form for the kernels and the reference."""

import math
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import checks
from jax_ops._core.buffers import Buffer
from jax_ops._core.implementation import Implementation, resolve
from jax_ops._core.sharding import broadcast_over_batch
from jax_ops._core.symbolic import is_static

Reduction = Literal["none", "row", "sum", "mean", "batchmean"]


class Options(NamedTuple):
    reduction: str
    log_target: bool
    eps: float
    grad_scale: float
    """What the reduction multiplies the sum by, unless that is symbolic."""
    implementation: Implementation


class Operands(NamedTuple):
    log_predictions: Annotated[jax.Array, Buffer("c")]
    targets: Annotated[jax.Array, Buffer("c")]
    where: Annotated[jax.Array | None, Buffer("w", shared=True)] = None
    """Of the others' rank, and not broadcast."""


def parse(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction,
    log_target: bool,
    eps: float,
    where: ArrayLike | None,
    implementation: Implementation,
) -> tuple[Options, Operands]:
    x, t = checks.promote_loss_pair(
        checks.float_array("log_predictions", log_predictions),
        checks.float_array("targets", targets),
    )
    shape = checks.broadcast_shapes(log_predictions=x.shape, targets=t.shape)
    reduction = checks.choice("reduction", reduction, ("none", "row", "sum", "mean", "batchmean"))
    if reduction == "row" and not shape:
        raise ValueError(
            'reduction="row" needs log_predictions with at least one axis, got a scalar'
        )
    eps = checks.real("eps", eps, checks.sum_type(x))
    if eps < 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    count = _count(reduction, shape)
    options = Options(
        reduction,
        checks.flag("log_target", log_target),
        eps,
        1 / max(count, 1) if is_static(count) else 1.0,
        resolve(implementation),
    )
    mask = None if where is None else checks.mask("where", where, shape)
    return options, Operands(_expand(x, shape, t), _expand(t, shape, x), mask)


def finish(options: Options, shape: tuple[int, ...], loss: jax.Array) -> jax.Array:
    """Divides by a symbolic count, which the options cannot hold."""
    count = _count(options.reduction, shape)
    return loss if is_static(count) else loss / jnp.maximum(count, 1).astype(loss.dtype)


def _count(reduction: str, shape: tuple[int, ...]) -> int:
    return math.prod({"mean": shape, "batchmean": shape[:1]}.get(reduction, ()))


def _expand(x: jax.Array, shape: tuple[int, ...], other: jax.Array) -> jax.Array:
    """Widens before it broadcasts, so that the gradient's sum does not run in 16 bits."""
    if x.shape == shape:
        return x
    return broadcast_over_batch(x.astype(checks.sum_type(x)), shape, 0, like=other)
