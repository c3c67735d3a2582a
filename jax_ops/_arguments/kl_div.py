import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._arguments import common

Reduction = Literal["none", "row", "sum", "mean", "batchmean"]


class Options(NamedTuple):
    reduction: str
    log_target: bool
    eps: float
    grad_scale: float
    """What the reduction multiplies the sum by."""
    implementation: common.Implementation


def parse(
    log_predictions: Any,
    targets: Any,
    reduction: Any,
    log_target: Any,
    eps: Any,
    implementation: Any,
) -> tuple[Options, jax.Array, jax.Array]:
    x, t = common.promote_loss_pair(
        common.float_array("log_predictions", log_predictions),
        common.float_array("targets", targets),
    )
    shape = common.broadcast_shapes(log_predictions=x.shape, targets=t.shape)
    reduction = common.choice("reduction", reduction, ("none", "row", "sum", "mean", "batchmean"))
    if reduction == "row" and not shape:
        raise ValueError(
            'reduction="row" needs log_predictions with at least one axis, got a scalar'
        )
    eps = common.real("eps", eps)
    if eps < 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    count = math.prod({"mean": shape, "batchmean": shape[:1]}.get(reduction, ()))
    options = Options(
        reduction,
        common.flag("log_target", log_target),
        eps,
        1 / max(count, 1),
        common.implementation(implementation),
    )
    return options, _expand(x, shape), _expand(t, shape)


def _expand(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Widens before it broadcasts, so that the gradient's sum does not run in 16 bits."""
    return x if x.shape == shape else jnp.broadcast_to(x.astype(common.sum_type(x)), shape)
