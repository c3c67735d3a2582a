"""A faster way to the same results, for a kernel that the compiler could not divide among devices.

It would copy an operand that all rows share for each of them. Only lowering knows how many devices
a program has, so both ways are traced, and one is lowered.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, xla

from jax_ops._core.custom_call import count_devices
from jax_ops._core.implementation import Implementation
from jax_ops._core.primitive import push_forward

Operands = TypeVar("Operands")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Ways:
    shortcut: ClosedJaxpr
    otherwise: ClosedJaxpr
    implementation: Implementation

    def choose(self, platform: str | None, devices: int) -> ClosedJaxpr:
        has_kernels = platform == "cuda" or self.implementation == "cuda"
        return self.shortcut if has_kernels and devices == 1 else self.otherwise


def on_one_gpu(
    implementation: Implementation,
    shortcut: Callable[[Operands], Result],
    otherwise: Callable[[Operands], Result],
    operands: Operands,
) -> Result:
    """Neither function may close over a tracer. The derivatives are those of `otherwise`."""
    first = jax.make_jaxpr(shortcut)(operands)
    second, shapes = jax.make_jaxpr(otherwise, return_shape=True)(operands)
    results = _primitive.bind(*jax.tree.leaves(operands), ways=Ways(first, second, implementation))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _batch(
    _: object, operands: Sequence[jax.Array], axes: Sequence[int | None], *, ways: Ways
) -> tuple[list[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return _primitive.bind(*operands, ways=ways), [None] * len(ways.otherwise.out_avals)

    def mapped(way: ClosedJaxpr) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
        return lambda arrays: jax.vmap(jaxpr_as_fun(way), tuple(axes))(*arrays)

    results = on_one_gpu(
        ways.implementation, mapped(ways.shortcut), mapped(ways.otherwise), operands
    )
    return results, [0] * len(results)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, ways: Ways
) -> tuple[list[jax.Array], list[jax.Array]]:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    results = _primitive.bind(*operands, ways=ways)
    return results, push_forward(jaxpr_as_fun(ways.otherwise), operands, moving)


def _lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: ir.Value, ways: Ways
) -> Sequence[ir.Value]:
    return mlir.lower_fun(jaxpr_as_fun(ways.choose(platform, count_devices(ctx))))(ctx, *operands)


_primitive = Primitive("jax_ops_on_one_gpu")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(lambda *_, ways: ways.otherwise.out_avals)
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
mlir.register_lowering(_primitive, functools.partial(_lower, None))
mlir.register_lowering(_primitive, functools.partial(_lower, "cuda"), "cuda")
