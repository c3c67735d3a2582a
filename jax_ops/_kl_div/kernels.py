"""The kernels, and the gradient rules over them."""

import functools
import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.buffers import Buffer
from jax_ops._core.checks import sum_type
from jax_ops._core.gradient import Wanted, can_scale_later, differentiable, scale_gradients
from jax_ops._core.plan import Plan
from jax_ops._core.primitive import Extents, Kernel
from jax_ops._core.sharding import count_possible_shards
from jax_ops._core.symbolic import is_static, resize
from jax_ops._kl_div import reference
from jax_ops._kl_div.arguments import Operands, Options, finish

_JOINED_ROW_SIZE = 65536
_ROWS_KEPT = 128  # Joined rows stay a multiple of this, so that devices can still divide them.

_Gradient = Annotated[jax.Array | None, Buffer("c", optional=True)]


class _Inputs(NamedTuple):
    operands: Operands
    unit_prediction_grad: _Gradient = None
    unit_target_grad: _Gradient = None
    cotangent: Annotated[jax.Array | None, Buffer("", shared=True)] = None


class _Results(NamedTuple):
    sums: Annotated[jax.Array | None, Buffer("p", optional=True)] = None
    prediction_grad: _Gradient = None
    target_grad: _Gradient = None


class _Gradients(NamedTuple):
    log_predictions_grad: jax.Array | None
    targets_grad: jax.Array | None


def _row_reference(options: Options, inputs: _Inputs, extents: Extents) -> _Results:
    x, t, where = inputs.operands
    terms, pullback = jax.vjp(lambda x, t: reference.terms(options, Operands(x, t, where)), x, t)
    cotangent = 1.0 if inputs.cotangent is None else inputs.cotangent
    gradients = pullback(jnp.zeros_like(terms) + cotangent * options.grad_scale)
    return _Results(resize(terms.sum(keepdims=True), extents.get("p", 1)), *gradients)


_kernel = Kernel(
    "jax_ops_kl_div_v1",
    _Results,
    _row_reference,
    aliases={"prediction_grad": "unit_prediction_grad", "target_grad": "unit_target_grad"},
)


def _gradient_types(wanted: Wanted) -> dict[str, np.dtype | None]:
    return {"prediction_grad": wanted.get("log_predictions"), "target_grad": wanted.get("targets")}


def _forward(options: Options, operands: Operands, wanted: Wanted) -> tuple[jax.Array, _Inputs]:
    inputs, types = _Inputs(operands), {"sums": sum_type(operands.log_predictions)}
    parts = _kernel.plan(options, inputs, {}).extents.get("p", 1)
    is_scalar = options.reduction not in ("none", "row")
    # A scalar loss nearly always has the cotangent 1, so write its gradients now, while the
    # operands are on chip.
    sums, *unit_gradients = _kernel(
        options, inputs, types | _gradient_types(wanted if is_scalar else {}), p=parts
    )
    assert sums is not None
    if not is_scalar:
        return sums.sum(-1), inputs
    # Scaling first saves XLA a launch, and with a power of two it rounds nothing.
    scale = options.grad_scale
    loss = (sums * scale).sum() if math.frexp(scale)[0] == 0.5 else sums.sum() * scale
    return loss, _Inputs(operands, *unit_gradients)


def _backward(options: Options, saved: _Inputs, cotangent: jax.Array, wanted: Wanted) -> _Gradients:
    early = _Gradients(saved.unit_prediction_grad, saved.unit_target_grad)
    if jax.tree.leaves(early) and can_scale_later(wanted):
        return scale_gradients(early, cotangent)
    # The kernel keeps the early gradients for a cotangent of 1, and otherwise starts again.
    missing_axes = tuple(range(cotangent.ndim, saved.operands.targets.ndim - 1))
    inputs = saved._replace(cotangent=jnp.expand_dims(cotangent, missing_axes))
    results = _kernel(options, inputs, _gradient_types(wanted))
    return _Gradients(results.prediction_grad, results.target_grad)


_loss = differentiable(_forward, _backward)


def _join_short_rows(operands: Operands) -> Operands:
    """Where only the total matters, longer rows stream faster and leave fewer sums to add."""
    shape, arrays = operands.targets.shape, jax.tree.leaves(operands)
    *batch, classes = shape
    is_alike = all(x.shape == shape and not any(jax.typeof(x).sharding.spec) for x in arrays)
    if not batch or not is_alike or not is_static(*shape) or 0 in shape or batch[-1] % _ROWS_KEPT:
        return operands
    candidates = range(1, _JOINED_ROW_SIZE // classes + 1)
    joined = max((n for n in candidates if batch[-1] // _ROWS_KEPT % n == 0), default=1)
    return jax.tree.map(lambda x: x.reshape(*batch[:-1], -1, joined * classes), operands)


def preview(_: Options, operands: Operands) -> Plan:
    """The kernel needs whole rows, and gains too little over XLA to risk their being gathered."""
    may_be_divided = any(x.ndim and count_possible_shards(x, -1) > 1 for x in operands[:2])
    return Plan(why_xla="devices may divide the last axis" if may_be_divided else "")


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> jax.Array:
    shape = operands.targets.shape
    if options.reduction == "none" or not shape:
        operands = jax.tree.map(lambda x: x[..., None], operands)
    elif options.reduction != "row":
        operands = _join_short_rows(operands)
    return finish(options, shape, _loss(options, operands))
