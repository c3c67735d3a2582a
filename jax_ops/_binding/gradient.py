"""Joins a forward and a backward rule into one differentiable function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

Arrays = Mapping[str, jax.Array]
Wanted = Mapping[str, Any]
"""The type, as `jax.typeof` gives it, of each operand whose gradient is asked for."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Request:
    """Travels from the forward rule to the backward rule among the residuals."""

    operands: tuple[str, ...]
    wanted: tuple[tuple[str, Any], ...]


def differentiable(
    forward: Callable[[Any, Arrays, Wanted], tuple[Any, Any]],
    backward: Callable[[Any, Any, Any, Wanted], Mapping[str, jax.Array | None]],
) -> Callable[[Any, Mapping[str, jax.Array | None]], Any]:
    """Returns `function(options, operands)`, which ignores the operands that are None.

    `forward(options, operands, wanted)` returns the result and what to save for
    `backward(options, saved, cotangent, wanted)`, which returns the wanted gradients by name.
    A result that the loss does not depend on has the cotangent None.
    """

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def function(options: Any, operands: Arrays) -> Any:
        return forward(options, operands, {})[0]

    def forward_rule(options: Any, operands: Mapping[str, Any]) -> tuple[Any, Any]:
        wanted = {
            name: jax.typeof(x.value)
            for name, x in operands.items()
            if x.perturbed and jax.dtypes.issubdtype(x.value.dtype, jax.numpy.floating)
        }
        result, saved = forward(options, {name: x.value for name, x in operands.items()}, wanted)
        return result, (saved, _Request(tuple(operands), tuple(wanted.items())))

    def backward_rule(options: Any, residuals: Any, cotangent: Any) -> tuple[dict[str, Any]]:
        saved, request = residuals
        wanted = dict(request.wanted)
        cotangent = jax.tree.map(lambda c: None if isinstance(c, SymbolicZero) else c, cotangent)
        gradients = dict.fromkeys(request.operands)
        if wanted and jax.tree.leaves(cotangent):
            computed = backward(options, saved, cotangent, wanted)
            gradients |= {name: _sharded_as(computed[name], wanted[name]) for name in wanted}
        return (gradients,)

    function.defvjp(forward_rule, backward_rule, symbolic_zeros=True)

    def call(options: Any, operands: Mapping[str, jax.Array | None]) -> Any:
        return function(
            options, _vary_together({k: x for k, x in operands.items() if x is not None})
        )

    return call


def _sharded_as(gradient: Any, aval: Any) -> Any:
    if gradient is None or jax.typeof(gradient).sharding.spec == aval.sharding.spec:
        return gradient
    return jax.sharding.reshard(
        gradient, aval.sharding.update(mesh=jax.typeof(gradient).sharding.mesh)
    )


def _vary_together(operands: Arrays) -> Arrays:
    """Under `shard_map`, makes autodiff add the `psum` that a replicated operand needs."""
    varying = {name: jax.typeof(x).mat.varying for name, x in operands.items()}
    union = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(x, tuple(sorted(union - varying[name])), to="varying")
        if union != varying[name]
        else x
        for name, x in operands.items()
    }
