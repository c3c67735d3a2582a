"""The kernels, and the gradient rules over them."""

import functools
import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._batch_fc import reference
from jax_ops._batch_fc.arguments import Operands, Options
from jax_ops._core.buffers import Buffer, stand_in
from jax_ops._core.checks import sum_type
from jax_ops._core.gradient import Wanted, gradient_types
from jax_ops._core.plan import Plan
from jax_ops._core.precision import for_xla
from jax_ops._core.primitive import Extents, Kernel
from jax_ops._core.sharding import (
    count_possible_shards,
    leading_spec,
    leave_to_compiler,
)
from jax_ops._core.sums import product
from jax_ops._core.symbolic import is_static

_MANY = 2**15  # Mapped this often, a layer has enough slots.


_Parameters = tuple[jax.Array, jax.Array | None]


class _SharedOperands(Operands):
    x: Annotated[jax.Array, Buffer("ni", shared=True)]


class _Output(NamedTuple):
    y: Annotated[jax.Array, Buffer("sno")]


class _BackwardOperands(NamedTuple):
    layers: Operands
    y_grad: Annotated[jax.Array, Buffer("sno")]


class _Gradients(NamedTuple):
    x_grad: Annotated[jax.Array | None, Buffer("sni", optional=True)] = None
    weight_grad: Annotated[jax.Array | None, Buffer("sio", optional=True)] = None
    bias_grad: Annotated[jax.Array | None, Buffer("so", optional=True)] = None
    product_grad: Annotated[jax.Array | None, Buffer("nso", optional=True)] = None
    """For a shared x: the gradient of `x @ weight`."""


def _forward_reference(options: Options, operands: Operands, _: Extents) -> _Output:
    return _Output(reference.compute(options, operands))


def _backward_reference(options: Options, operands: _BackwardOperands, _: Extents) -> _Gradients:
    x, weight, bias = operands.layers
    products, through_product = jax.vjp(functools.partial(reference.multiply, options), x, weight)
    through_rest = jax.vjp(functools.partial(reference.finish, options), products, bias)[1]
    grad, bias_grad = through_rest(operands.y_grad)
    x_grad, weight_grad = through_product(grad)
    return _Gradients(x_grad, weight_grad, bias_grad, grad.swapaxes(0, 1 - options.slot_axis))


def _backward(options: Options, layers: Operands, cotangent: _Output, wanted: Wanted) -> _Gradients:
    kernel = _kernels(options.slot_axis, options.shared_x).backward
    inputs, types = _BackwardOperands(layers, cotangent.y), dict(gradient_types(wanted))
    if not options.shared_x or "x" not in wanted:
        return kernel(options, inputs, types)

    dtype = types.pop("x_grad")
    is_given = options.slot_axis and not options.activation
    types |= {} if is_given else {"product_grad": dtype}
    gradients = kernel(options, inputs, types) if types else _Gradients()
    grad = cotangent.y if gradients.product_grad is None else gradients.product_grad
    x_grad = leave_to_compiler(
        lambda pair: _sum_over_slots(options, *pair),
        (grad, layers.weight.astype(dtype)),
        leading_spec(grad, grad.ndim - 2),
    )
    return gradients._replace(x_grad=x_grad)


def _sum_over_slots(options: Options, product_grad: jax.Array, weight: jax.Array) -> jax.Array:
    """The gradient of a shared x."""
    multiply = functools.partial(product, precision=for_xla(options.full_precision, None))
    (instances, slots, _), inputs = product_grad.shape[-3:], weight.shape[-2]
    if weight.ndim == 3 and reference.is_small(slots, instances, inputs):
        each = multiply("nso,sio->sni", product_grad, weight)
        return each.sum(0, sum_type(each)).astype(each.dtype)
    # One product of depth S * O, which XLA runs at the speed of memory after two transposes.
    return multiply("...nso,...sio->...ni", product_grad, weight)


class _Kernels(NamedTuple):
    forward: Kernel[Options, Operands, _Output]
    backward: Kernel[Options, _BackwardOperands, _Gradients]


@functools.cache
def _kernels(slot_axis: int, shared_x: bool) -> _Kernels:
    # Devices could divide the slots of a shared x only with a copy of it for each slot.
    shardable = "" if shared_x else "s"

    def reorder(axes: str) -> str:
        return axes.replace("sn", "ns") if slot_axis else axes

    return _Kernels(
        # A pullback, and not `differentiable`: whether XLA runs a layer can depend on a `vmap`
        # around it, and a layer that XLA runs has `jvp`.
        Kernel(
            "jax_ops_batch_fc_forward_v1",
            _Output,
            _forward_reference,
            shardable=shardable,
            reorder=reorder,
            pullback=_backward,
        ),
        Kernel(
            "jax_ops_batch_fc_backward_v1",
            _Gradients,
            _backward_reference,
            shardable=shardable,
            reorder=reorder,
        ),
    )


def _output_shape(options: Options, operands: Operands) -> tuple[int, ...]:
    x, (slots, _, outputs) = operands.x, operands.weight.shape
    instances = x.shape[0 if options.shared_x else 1 - options.slot_axis]
    return (instances, slots, outputs) if options.slot_axis else (slots, instances, outputs)


def preview(options: Options, operands: Operands) -> Plan:
    """Of the backward, where the kernels gain most: alone, and then under a large `vmap`."""
    if options.algorithm:
        return Plan(f"the kernels do not have the precision {options.algorithm}")
    inputs = _BackwardOperands(
        _SharedOperands(*operands) if options.shared_x else operands,
        stand_in(_output_shape(options, operands), operands.x.dtype),
    )
    kernel = _kernels(options.slot_axis, options.shared_x).backward
    ask = functools.partial(kernel.plan, options, inputs, {})
    alone = ask(1)
    return alone if not alone.why_xla or ask(_MANY).why_xla else Plan(alone.obstacle)


def _layers(options: Options, x: jax.Array, parameters: _Parameters) -> jax.Array:
    operands = (_SharedOperands if options.shared_x else Operands)(x, *parameters)
    kernel = _kernels(options.slot_axis, options.shared_x).forward
    return kernel(options, operands, {"y": x.dtype}).y


def _in_shards(options: Options, shards: int, operands: Operands) -> jax.Array:
    """Makes each shard of the instances a batch element, which is what devices can divide.

    Each shard has its own gradient of the parameters, and those are then added up.
    """
    x, parameters = operands.x, operands[1:]
    slots, inputs, outputs = operands.weight.shape
    size = x.shape[1 - options.slot_axis] // shards
    run = jax.vmap(functools.partial(_layers, options), (0, None))
    if options.slot_axis:
        y = run(x.reshape(shards, size, slots, inputs), parameters)
    else:  # The slots lie outside the shards, so they must become a batch axis too.
        one_slot = jax.tree.map(lambda array: array[:, None], parameters)
        y = jax.vmap(run)(x.reshape(slots, shards, 1, size, inputs), one_slot)
    return y.reshape(*x.shape[:2], outputs)


def _shared_in_shards(options: Options, shards: int, groups: int, operands: Operands) -> jax.Array:
    """The same for a shared x, where each of `groups` of slots becomes a batch element too."""
    x = operands.x.reshape(shards, -1, operands.x.shape[1])
    parameters = jax.tree.map(lambda a: a.reshape(groups, -1, *a.shape[1:]), operands[1:])
    run = jax.vmap(functools.partial(_layers, options), (0, None))
    y = jax.vmap(run, (None, 0))(x, parameters)
    y = jnp.transpose(y, (1, 2, 0, 3, 4) if options.slot_axis else (0, 2, 1, 3, 4))
    return y.reshape(_output_shape(options, operands))


def _count_shards(x: jax.Array, axis: int) -> int:
    divides = is_static(*x.shape) and x.size
    return math.gcd(x.shape[axis], count_possible_shards(x, axis)) if divides else 1


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> jax.Array:
    x, weight, _ = operands
    shards = _count_shards(x, 0 if options.shared_x else 1 - options.slot_axis)
    groups = _count_shards(weight, 0) if options.shared_x else 1
    if shards * groups == 1 or 0 in (*x.shape, *weight.shape):
        return _layers(options, x, operands[1:])
    if not options.shared_x:
        divided = functools.partial(_in_shards, options, shards)
        return leave_to_compiler(divided, operands, leading_spec(x, 2))
    divided = functools.partial(_shared_in_shards, options, shards, groups)
    return leave_to_compiler(divided, operands, reference.result_spec(options, operands))
