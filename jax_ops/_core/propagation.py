"""Keeps a sharding that an operator guessed for itself out of the caller's model.

On an Auto mesh the compiler propagates shardings both ways. A guess would reach every layer before
the operator, and each would then exchange its activations.
"""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir, xla

_FORWARD, _BACKWARD = 1, 2  # Shardy's `PropagationDirection`.


def enter(operand: jax.Array) -> jax.Array:
    """The same values. How they are sharded has no bearing on `operand` or on its gradient."""
    return _barrier.bind(_with_gradient_alike(operand), direction=_FORWARD)


def leave(result: jax.Array, like: jax.Array) -> jax.Array:
    """The same values, sharded as the caller's `like` is."""
    return _sharded_like(_barrier.bind(result, direction=_BACKWARD), like)


def _sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    # Ones carry the sharding. On a GPU, XLA would fold them before it propagates, were it not for
    # the barrier; it does so afterwards.
    always = _barrier.bind(jnp.array(True), direction=_FORWARD)
    return x * jnp.where(always, 1, jax.lax.stop_gradient(like)).astype(x.dtype)


@jax.custom_jvp
def _with_gradient_alike(x: jax.Array) -> jax.Array:
    return x


_with_gradient_alike.defjvps(lambda tangent, _, x: _sharded_like(tangent, x))


def _lower(_: mlir.LoweringRuleContext, x: ir.Value, *, direction: int) -> list[ir.Value]:
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):  # Older JAX can turn it off.
        return [x]
    allowed = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), direction)
    return [sdy.propagation_barrier(x, allowed)]


def _transpose(cotangent: jax.Array | ad.Zero, _: object, *, direction: int) -> list[jax.Array]:
    opposite = _BACKWARD if direction == _FORWARD else _FORWARD
    return [_barrier.bind(cotangent, direction=opposite)]


_barrier = Primitive("jax_ops_propagation_barrier")
_barrier.def_impl(functools.partial(xla.apply_primitive, _barrier))
_barrier.def_abstract_eval(lambda x, *, direction: x)
ad.deflinear2(_barrier, _transpose)
batching.defvectorized(_barrier)
mlir.register_lowering(_barrier, _lower)
